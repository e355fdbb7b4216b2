//! Drives the machines, as `custos_net::Driver` does in a daemon: events in, and actions carried out.

use std::collections::VecDeque;
use std::time::Duration;

use custos_evidence::PublicKey;
use custos_protocol::Node;
use custos_protocol::audit::ROUND_AUDIT;
use custos_protocol::machine::{Action, Bug, Event, Job, JobResult, Machine, Member, Received, StreamError, StreamId};
use custos_protocol::wire::{Gossip, Request};
use custos_report::{Collector, REFUSED_STATEMENT};

use super::faults::{Refusal, Refused};
use super::streams::Opening;
use super::{COLLECTOR, World, name_of};

/// A machine while its process runs.
pub(crate) struct Process<M: Member> {
    pub(crate) machine: Machine<M>,
    /// Tells this run from the member's others, whose timers and jobs end with them.
    pub(super) run: u64,
    /// A node's first job opens its index.
    pub(super) first_job_takes: Option<Duration>,
    wakes_at: Option<Duration>,
    /// What came while the machine was not listening.
    backlog: VecDeque<Arrival>,
}

/// What the network brings, to either kind of machine.
pub(super) enum Arrival {
    Request { stream: StreamId, from: PublicKey, request: Box<Request> },
    Gossip { stream: StreamId, gossip: Box<Gossip> },
    Result { stream: StreamId, result: Result<Received, StreamError> },
}

/// What differs between driving a node and driving the collector.
pub(super) trait Driven: Member {
    fn process(world: &mut World, member: usize) -> Option<&mut Process<Self>>;
    /// `None` if the process has ended.
    fn run_job(world: &mut World, member: usize, job: Job<Self>) -> Option<JobResult<Self>>;
    fn job_delay(world: &mut World, member: usize) -> Duration;
    /// What the process around the machine does after each event.
    fn look_after(world: &mut World, member: usize);
}

impl<M: Member> Process<M> {
    pub(super) fn new(machine: Machine<M>, run: u64) -> Self {
        Self { machine, run, first_job_takes: None, wakes_at: None, backlog: VecDeque::new() }
    }
}

impl<M: Member> From<Arrival> for Event<M> {
    fn from(arrival: Arrival) -> Self {
        match arrival {
            Arrival::Request { stream, from, request } => Self::Request { stream, from, request },
            Arrival::Gossip { stream, gossip } => Self::Gossip { stream, gossip },
            Arrival::Result { stream, result } => Self::Stream { stream, result },
        }
    }
}

impl World {
    pub(crate) fn is_up(&self, member: usize) -> bool {
        match self.hosts.get(member) {
            Some(host) => host.daemon.is_some(),
            None => self.collector.process.is_some(),
        }
    }

    pub(crate) fn pass_to_node(&mut self, host: usize, event: Event<Node>) {
        self.pass(host, event);
    }

    pub(super) fn pass_to_collector(&mut self, event: Event<Collector>) {
        self.pass(COLLECTOR, event);
    }

    pub(super) fn arrive(&mut self, member: usize, arrival: Arrival) {
        match member {
            COLLECTOR => self.admit::<Collector>(member, arrival),
            _ => self.admit::<Node>(member, arrival),
        }
    }

    /// Passes an event whose actions the caller will see to.
    pub(super) fn handle<M: Driven>(&mut self, member: usize, event: Event<M>) {
        let now = self.clocks_of(member);
        if let Some(process) = M::process(self, member) {
            process.machine.handle(now, event);
        }
    }

    fn admit<M: Driven>(&mut self, member: usize, arrival: Arrival) {
        let Some(process) = M::process(self, member) else { return };
        if process.machine.member().is_listening() || matches!(arrival, Arrival::Result { .. }) {
            self.pass::<M>(member, arrival.into());
        } else {
            process.backlog.push_back(arrival);
        }
    }

    fn pass<M: Driven>(&mut self, member: usize, event: Event<M>) {
        self.handle(member, event);
        while let Some(process) = M::process(self, member) {
            let run = process.run;
            if let Some(action) = process.machine.poll() {
                self.carry_out(member, run, action);
            } else if let Some(arrival) = process.backlog.pop_front_if(|_| process.machine.member().is_listening()) {
                self.handle::<M>(member, arrival.into());
            } else {
                break;
            }
        }
        self.set_timer::<M>(member);
        M::look_after(self, member);
    }

    fn set_timer<M: Driven>(&mut self, member: usize) {
        let Some(process) = M::process(self, member) else { return };
        let is_sooner = |at: &Duration| process.wakes_at.is_none_or(|set| *at < set);
        let Some(at) = process.machine.poll_timeout().filter(is_sooner) else { return };
        process.wakes_at = Some(at);
        let run = process.run;
        self.later_in::<M>(member, run, at.saturating_sub(self.now), move |world| {
            if M::process(world, member).and_then(|process| process.wakes_at.take_if(|set| *set == at)).is_some() {
                world.pass::<M>(member, Event::Tick);
            }
        });
    }

    /// Unless that run of the member has ended by then.
    pub(super) fn later_in<M: Driven>(
        &mut self,
        member: usize,
        run: u64,
        delay: Duration,
        happening: impl FnOnce(&mut Self) + 'static,
    ) {
        self.after(delay, move |world| {
            if M::process(world, member).is_some_and(|process| process.run == run) {
                happening(world);
            }
        });
    }

    fn carry_out<M: Driven>(&mut self, member: usize, run: u64, action: Action<M>) {
        match action {
            Action::Ask { stream, purpose, peer, request, limit, wait } => {
                let (to, is_of_a_round) = (self.members[&peer.key], purpose == ROUND_AUDIT);
                self.open_stream(Opening {
                    from: member,
                    to,
                    stream: Some(stream),
                    request,
                    is_of_a_round,
                    limit,
                    wait,
                });
            }
            Action::Stream { stream, op } => {
                if let Some(end) = self.streams.end_of(member, stream) {
                    self.operate(end, op);
                }
            }
            Action::Publish(gossip) => self.publish(member, &gossip),
            Action::CatchUp(exchange) => self.later_in::<M>(member, run, Duration::from_millis(20), move |world| {
                world.catch_up(member);
                world.pass::<M>(member, Event::CaughtUp(exchange));
            }),
            Action::Dial { exchange, peer, wait } => {
                let (takes, result) = self.dial(member, self.members[&peer.key], wait);
                self.later_in::<M>(member, run, takes, move |world| {
                    world.pass::<M>(member, Event::Dialled(exchange, result));
                });
            }
            Action::Job(job) if job.is_quick || self.is_large => {
                if let Some(result) = M::run_job(self, member, job) {
                    self.handle(member, Event::JobDone(result));
                }
            }
            Action::Job(job) => {
                let first = M::process(self, member).and_then(|process| process.first_job_takes.take());
                let delay = first.unwrap_or_else(|| M::job_delay(self, member));
                self.later_in::<M>(member, run, delay, move |world| {
                    if let Some(result) = M::run_job(world, member, job) {
                        world.pass(member, Event::JobDone(result));
                    }
                });
            }
            Action::Failed { what, peer, error } => {
                self.note_failure(member, peer.map(|key| self.members[&key]), what, &error)
            }
            Action::Exercised(rule) => self.count(rule),
        }
    }

    fn note_failure(&mut self, member: usize, peer: Option<usize>, what: &'static str, error: &anyhow::Error) {
        let stream_error = error.chain().find_map(|cause| cause.downcast_ref::<StreamError>());
        if matches!(stream_error, Some(StreamError::Denied(_))) {
            // It is on record already, as the refusal of the other end.
            return;
        }
        let kind = if what == REFUSED_STATEMENT {
            self.tell("refused note", format!("from {}: {error:#}", peer.map(name_of).unwrap_or_default()));
            Refused::Statement
        } else if error.is::<Bug>() {
            Refused::Bug
        } else if stream_error.is_some() {
            Refused::Stream
        } else {
            Refused::Exchange
        };
        if !self.is_large {
            self.refusals.push(Refusal { at: self.now, by: member, peer, kind, detail: format!("{what}: {error:#}") });
        }
    }
}
