//! Streams. As with TCP, frames keep their order, and one that is lost holds up all behind it until a wait is over.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use custos_enclave::Gate;
use custos_evidence::audit::Offer;
use custos_evidence::encoding::{encode, encoded_size};
use custos_protocol::machine::{Received, StreamError, StreamId, StreamOp};
use custos_protocol::wire::{Denial, Request};

use super::driver::Arrival;
use super::faults::{Refusal, Refused};
use super::{COLLECTOR, World, name_of};

#[derive(Default)]
pub(super) struct Streams {
    ends: BTreeMap<EndId, End>,
    /// By the member, and what its machine calls the stream.
    by_owner: BTreeMap<(usize, StreamId), EndId>,
    numbers: u64,
    /// What the visitor is waiting for, once it has come.
    pub(super) visitor_result: Option<Result<Received, StreamError>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EndId {
    stream: u64,
    is_the_asker: bool,
}

struct End {
    member: usize,
    other_member: usize,
    /// `None` for a visitor, which is no machine.
    stream: Option<StreamId>,
    request: &'static str,
    inbox: VecDeque<Frame>,
    wait: Option<Wait>,
    /// What is sent at one moment travels together.
    last_flight: Option<Flight>,
    has_lost_a_frame: bool,
}

#[derive(Clone, Copy)]
struct Flight {
    left: Duration,
    arrives: Duration,
}

enum Frame {
    Bytes(Vec<u8>),
    /// In place of the reply.
    Failure(StreamError),
    Close,
}

#[derive(Clone, Copy)]
struct Wait {
    number: u64,
    purpose: Purpose,
}

#[derive(Clone, Copy)]
enum Purpose {
    Frame { limit: usize },
    Size { limit: usize },
    Close,
}

/// What opens a stream.
pub(super) struct Opening {
    pub(super) from: usize,
    pub(super) to: usize,
    /// `None` for a visitor.
    pub(super) stream: Option<StreamId>,
    pub(super) request: Box<Request>,
    pub(super) is_of_a_round: bool,
    pub(super) limit: usize,
    pub(super) wait: Duration,
}

/// What root on a taken host does with a request to or from it, before any machine has seen it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reaction {
    LetThrough,
    Refuse,
    /// A challenge gets the enclave's head, and no block.
    HeadOnly,
    /// Root is asked again after this time.
    Hold(Duration),
}

/// It is given the sender, the receiver, the request, and whether that has been held already.
pub(crate) type Interceptor = Rc<dyn Fn(&mut World, usize, usize, &Request, bool) -> Reaction>;

/// A request that has come to its receiver's host.
struct Knock {
    id: EndId,
    from: usize,
    to: usize,
    request: Box<Request>,
    is_of_a_round: bool,
    way_back: Duration,
}

impl EndId {
    fn other(self) -> Self {
        Self { is_the_asker: !self.is_the_asker, ..self }
    }
}

impl End {
    fn new(member: usize, other_member: usize, stream: Option<StreamId>, request: &Request) -> Self {
        let request = name_of_request(request);
        let inbox = VecDeque::new();
        Self { member, other_member, stream, request, inbox, wait: None, last_flight: None, has_lost_a_frame: false }
    }
}

impl Streams {
    pub(super) fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    pub(super) fn end_of(&self, member: usize, stream: StreamId) -> Option<EndId> {
        self.by_owner.get(&(member, stream)).copied()
    }

    fn insert(&mut self, id: EndId, end: End) {
        self.by_owner.extend(end.stream.map(|stream| ((end.member, stream), id)));
        self.ends.insert(id, end);
    }
}

impl World {
    pub(super) fn open_stream(&mut self, opening: Opening) -> EndId {
        let Opening { from, to, stream, request, is_of_a_round, limit, wait } = opening;
        let id = EndId { stream: self.streams.next_number(), is_the_asker: true };
        self.streams.insert(id, End::new(from, to, stream, &request));
        self.count_frame(to, encoded_size(&request));
        self.await_frame(id, Purpose::Frame { limit }, wait);
        let Some(delay) = self.flight(from, to) else { return id };
        let knock = Knock { id, from, to, request, is_of_a_round, way_back: delay };
        self.after(delay, move |world| world.knock(knock, false));
        id
    }

    fn knock(&mut self, knock: Knock, was_held: bool) {
        let Knock { id, from, to, is_of_a_round, way_back, .. } = knock;
        if self.is_up(to) {
            self.compare_rosters(from, to);
        }
        let sender = self.keys[&from];
        let reaction = match self.interceptor.clone() {
            _ if !self.is_up(to) || self.roster_of(to).fleet.member(&sender).is_none() => Reaction::Refuse,
            Some(intercept) => intercept(self, from, to, &knock.request, was_held),
            None => Reaction::LetThrough,
        };
        match reaction {
            Reaction::LetThrough => {
                if let Some(meter) = self.meter.as_mut().filter(|_| is_of_a_round) {
                    meter.challenges[to].push(self.now);
                }
                let stream = StreamId::Incoming(id.stream);
                self.streams.insert(id.other(), End::new(to, from, Some(stream), &knock.request));
                self.arrive(to, Arrival::Request { stream, from: sender, request: knock.request });
            }
            Reaction::Hold(time) => self.after(time, move |world| world.knock(knock, true)),
            Reaction::Refuse | Reaction::HeadOnly => {
                let head = (reaction == Reaction::HeadOnly).then(|| self.head_alone(to, *knock.request)).flatten();
                let refused = Frame::Failure(StreamError::Unreachable("the connection is refused".into()));
                self.after(way_back, move |world| {
                    world.land(id, head.map_or(refused, Frame::Bytes));
                    world.land(id, Frame::Close);
                });
            }
        }
    }

    fn head_alone(&self, host: usize, request: Request) -> Option<Vec<u8>> {
        let Request::Challenge(challenge) = request else { return None };
        let response = self.hosts[host].logger()?.enclave.respond(challenge, Offer::Nothing, self.wall_clock(host));
        response.ok().map(|response| encode(&response))
    }

    pub(super) fn operate(&mut self, id: EndId, operation: StreamOp) {
        match operation {
            StreamOp::Reply(Ok(reply)) => {
                if let Some(request) = self.streams.ends.get(&id).map(|end| end.request) {
                    self.count(request);
                }
                self.transmit(id, Frame::Bytes(reply));
            }
            StreamOp::Reply(Err(denial)) => {
                self.note_denial(id, denial);
                self.transmit(id, Frame::Failure(StreamError::Denied(denial)));
            }
            StreamOp::Send(frame) => self.transmit(id, Frame::Bytes(frame.to_vec())),
            StreamOp::Flush => {
                let takes = self.streams.ends.get(&id).and_then(|end| end.last_flight).map(|flight| flight.arrives);
                self.after(takes.unwrap_or_default().saturating_sub(self.now), move |world| {
                    world.conclude(id, Ok(Received::Nothing));
                });
            }
            StreamOp::Receive { limit, wait } => self.await_frame(id, Purpose::Frame { limit }, wait),
            StreamOp::ReceiveSize { limit, wait } => self.await_frame(id, Purpose::Size { limit }, wait),
            StreamOp::ReceiveContents { size } => self.await_frame(id, Purpose::Frame { limit: size }, Duration::ZERO),
            StreamOp::Finish { wait } => {
                self.transmit(id, Frame::Close);
                self.await_frame(id, Purpose::Close, wait);
            }
            StreamOp::PassOn => {}
            StreamOp::Close => {
                self.transmit(id, Frame::Close);
                if let Some(End { member, stream: Some(stream), .. }) = self.streams.ends.remove(&id) {
                    self.streams.by_owner.remove(&(member, stream));
                }
            }
        }
    }

    /// The kernel closes a process's connections when it ends.
    pub(super) fn close_streams_of(&mut self, member: usize) {
        let all = (member, StreamId::Incoming(0))..=(member, StreamId::Outgoing(u64::MAX));
        let ends: Vec<EndId> = self.streams.by_owner.range(all).map(|(_, end)| *end).collect();
        ends.into_iter().for_each(|end| self.operate(end, StreamOp::Close));
    }

    fn note_denial(&mut self, id: EndId, denial: Denial) {
        let Some(End { member, other_member: asker, request, .. }) = self.streams.ends.get(&id) else { return };
        let detail = format!("{} is denied its {request}: {denial:?}", name_of(*asker));
        self.refusals.push(Refusal {
            at: self.now,
            by: *member,
            peer: Some(*asker),
            kind: Refused::Request(denial),
            detail,
        });
        self.count(match denial {
            Denial::NotAllowed => "denial: not allowed",
            Denial::Busy => "denial: busy",
            Denial::Unable => "denial: unable",
        });
    }

    fn transmit(&mut self, id: EndId, frame: Frame) {
        let Some(&End { member: from, other_member: to, last_flight, has_lost_a_frame, .. }) =
            self.streams.ends.get(&id)
        else {
            return;
        };
        let frame = match frame {
            Frame::Bytes(bytes) => {
                self.count_frame(to, bytes.len());
                self.count_statements(to, &bytes);
                Frame::Bytes(self.as_sent_by(from, to, bytes))
            }
            other => other,
        };
        let now = self.now;
        let flight = match last_flight {
            _ if has_lost_a_frame => None,
            Some(flight) if flight.left == now => Some(flight),
            earlier => self.flight(from, to).map(|delay| Flight {
                left: now,
                arrives: (now + delay).max(earlier.map_or(now, |earlier| earlier.arrives)),
            }),
        };
        if let Some(end) = self.streams.ends.get_mut(&id) {
            end.last_flight = flight;
            end.has_lost_a_frame = flight.is_none();
        }
        if let Some(flight) = flight {
            self.after(flight.arrives - now, move |world| world.land(id.other(), frame));
        }
    }

    fn land(&mut self, id: EndId, frame: Frame) {
        if let Some(end) = self.streams.ends.get_mut(&id) {
            end.inbox.push_back(frame);
            self.deliver(id);
        }
    }

    fn await_frame(&mut self, id: EndId, purpose: Purpose, patience: Duration) {
        let number = self.streams.next_number();
        let Some(end) = self.streams.ends.get_mut(&id) else { return };
        end.wait = Some(Wait { number, purpose });
        if !end.inbox.is_empty() {
            return self.after(Duration::ZERO, move |world| world.deliver(id));
        }
        self.after(patience, move |world| {
            if world.streams.ends.get_mut(&id).and_then(|end| end.wait.take_if(|it| it.number == number)).is_some() {
                world.conclude(id, Err(StreamError::Timeout));
            }
        });
    }

    /// Ends the wait, if something has come.
    fn deliver(&mut self, id: EndId) {
        let Some(End { inbox, wait, .. }) = self.streams.ends.get_mut(&id) else { return };
        let Some(Wait { purpose, .. }) = wait.take_if(|_| !inbox.is_empty()) else { return };
        let result = match (purpose, inbox.front_mut()) {
            (Purpose::Close, _) => Ok(Received::Nothing),
            (_, None | Some(Frame::Close)) => Err(StreamError::Closed),
            (_, Some(Frame::Failure(error))) => Err(error.clone()),
            (Purpose::Frame { limit } | Purpose::Size { limit }, Some(Frame::Bytes(bytes))) if bytes.len() > limit => {
                Err(StreamError::TooLarge { size: bytes.len(), limit })
            }
            (Purpose::Size { .. }, Some(Frame::Bytes(bytes))) => Ok(Received::Size(bytes.len())),
            (Purpose::Frame { .. }, Some(Frame::Bytes(bytes))) => Ok(Received::Frame(std::mem::take(bytes))),
        };
        if matches!(result, Ok(Received::Frame(_))) {
            inbox.pop_front();
        }
        self.conclude(id, result);
    }

    fn conclude(&mut self, id: EndId, result: Result<Received, StreamError>) {
        match self.streams.ends.get(&id) {
            Some(&End { member, stream: Some(stream), .. }) => self.arrive(member, Arrival::Result { stream, result }),
            Some(_) => self.streams.visitor_result = Some(result),
            None => {}
        }
    }

    fn count_frame(&mut self, to: usize, bytes: usize) {
        let Some(meter) = &mut self.meter else { return };
        meter.bytes += bytes as u64;
        if to == COLLECTOR {
            meter.collector_bytes += bytes as u64;
        }
    }

    fn count_statements(&mut self, to: usize, frame: &[u8]) {
        if let Some(meter) = self.meter.as_mut().filter(|_| to == COLLECTOR) {
            meter.note_frame_to_collector(frame);
        }
    }
}

fn name_of_request(request: &Request) -> &'static str {
    match request {
        Request::Challenge(_) => "request: challenge",
        Request::Invite(_) => "request: invite",
        Request::Roster => "request: roster",
        Request::Notes => "request: notes",
        Request::Head { .. } => "request: head",
        Request::Holdings { .. } => "request: holdings",
        Request::Blocks { .. } => "request: blocks",
        Request::Dossier { .. } => "request: dossier",
        Request::Repair(_) => "request: repair",
        Request::Copy { .. } => "request: copy",
        Request::Leaving => "request: leaving",
        Request::Join(_) => "request: join",
        Request::Expiry { .. } => "request: expiry",
        Request::Rivals { .. } => "request: rivals",
        Request::Dates { .. } => "request: dates",
        Request::Neighbours { .. } => "request: neighbours",
        Request::KeepExpiry(_) => "request: keep expiry",
        Request::Terms => "request: terms",
        Request::JoinAt { .. } => "request: join at",
        Request::Greeting { .. } => "request: greeting",
        Request::Deliver { .. } => "request: deliver",
        Request::Lots { .. } => "request: lots",
        Request::Room { .. } => "request: room",
        Request::WholeDossier { .. } => "request: whole dossier",
        Request::Complain => "request: complain",
        Request::EarlierNotes { .. } => "request: earlier notes",
        Request::Holders { .. } => "request: holders",
        Request::Register { .. } => "request: register",
        Request::Pass { .. } => "request: pass",
        Request::NextGeneration { .. } => "request: next generation",
        Request::Changes { .. } => "request: changes",
        Request::Sources(_) => "request: sources",
        Request::DialBack => "request: dial back",
        Request::Await { .. } => "request: await",
        Request::OngoingRead { .. } => "request: ongoing read",
        Request::Tips { .. } => "request: tips",
        Request::Hosts { .. } => "request: hosts",
        Request::Archived => "request: archived",
    }
}
