//! What the node machine and the collector machine have in common.
//!
//! A member does several things at once: it audits one peer, answers another, and sends its notes. Each of them is an
//! *exchange*: a struct with one method for each thing that can happen to it. Such a method changes the member's state,
//! and ends by naming what the exchange waits for [`Next`] and which method takes it. An error ends the exchange. Its
//! stream is then closed, and what it held of any [`Budget`] is given back.

mod budgets;
mod context;
mod events;
mod exchanges;
mod streams;

use std::sync::Arc;
use std::time::Duration;

use custos_evidence::{PublicKey, SignedRoster, Timestamp};

pub use self::budgets::{Budget, Limits};
pub use self::context::{Context, Then};
pub use self::events::{Action, Bug, Event, Job, JobResult, Peer, Received, StreamError, StreamId, StreamOp, Work};
pub use self::exchanges::{ExchangeId, Next, Step};
use self::exchanges::{Exchanges, Input};
use crate::wire::{Gossip, Request};

/// Statements carry the wall clock. Every wait runs on the monotonic one, so a clock step raises nothing.
#[derive(Debug, Clone, Copy)]
pub struct Now {
    pub wall: Timestamp,
    /// Since any fixed moment.
    pub monotonic: Duration,
}

/// The state and the rules of one kind of member.
pub trait Member: Sized + Send + 'static {
    /// What jobs run on: the enclave and the disk, or their stand-ins.
    type Host: ?Sized;
    /// What a job is told of the member's state, and where it notes what the member should learn.
    type Brief: Send + 'static;
    /// News from the member's own host.
    type Local: Send + 'static;

    fn handle_request(cx: &mut Context<'_, Self>, from: PublicKey, request: Request) -> Step<Self>;
    fn handle_gossip(cx: &mut Context<'_, Self>, gossip: Gossip) -> Step<Self>;
    fn handle_roster(cx: &mut Context<'_, Self>, roster: Arc<SignedRoster>) -> Step<Self>;
    fn handle_local(cx: &mut Context<'_, Self>, news: Self::Local) -> Step<Self>;

    /// Starts the exchanges that are due, and says when more will be. It is called after every event.
    fn start_what_is_due(cx: &mut Context<'_, Self>) -> Option<Duration>;

    fn brief_job(&self) -> Self::Brief;
    fn debrief_job(cx: &mut Context<'_, Self>, brief: Self::Brief);

    /// While this is false, the driver keeps requests and gossip waiting.
    fn is_listening(&self) -> bool;
}

/// One member's decisions, without sockets, disk, clock or threads.
///
/// Pass it each event with [`Machine::handle`], and then call [`Machine::poll`] until it gives `None`. If nothing else
/// has happened by [`Machine::poll_timeout`], pass it [`Event::Tick`].
pub struct Machine<M: Member> {
    member: M,
    exchanges: Exchanges<M>,
    member_wakes_at: Option<Duration>,
}

impl<M: Member> Machine<M> {
    pub fn new(member: M, limits: Limits) -> Self {
        Self { member, exchanges: Exchanges::new(limits), member_wakes_at: Some(Duration::ZERO) }
    }

    pub fn handle(&mut self, now: Now, event: Event<M>) {
        let exchanges = &mut self.exchanges;
        match event {
            Event::Request { stream, from, request } => {
                let id = exchanges.begin("a request", move |cx| M::handle_request(cx, from, *request));
                exchanges.set_stream(id, Some(stream), Some(from));
            }
            Event::Gossip { stream, gossip } => {
                let id = exchanges.begin("gossip", |cx| M::handle_gossip(cx, *gossip));
                exchanges.set_stream(id, Some(stream), None);
            }
            Event::Roster(roster) => _ = exchanges.begin("a new roster", |cx| M::handle_roster(cx, roster)),
            Event::Local(news) => _ = exchanges.begin("local news", |cx| M::handle_local(cx, news)),
            Event::Stream { stream, result } => exchanges.handle_stream(stream, result),
            Event::JobDone(JobResult { exchange, brief, value }) => {
                M::debrief_job(&mut Context::new(&mut self.member, exchanges, None, now), brief);
                exchanges.wake(exchange, Input::Job(value));
            }
            Event::CaughtUp(exchange) => exchanges.wake(exchange, Input::Ready),
            Event::Dialled(exchange, result) => {
                exchanges.wake(exchange, Input::Stream(result.map(|()| Received::Nothing)));
            }
            Event::Tick => {}
        }
        loop {
            self.exchanges.run(&mut self.member, now);
            self.member_wakes_at =
                M::start_what_is_due(&mut Context::new(&mut self.member, &mut self.exchanges, None, now));
            if self.exchanges.is_at_rest() {
                return;
            }
        }
    }

    pub fn poll(&mut self) -> Option<Action<M>> {
        self.exchanges.actions.pop_front()
    }

    /// On the monotonic clock.
    pub fn poll_timeout(&self) -> Option<Duration> {
        self.exchanges.next_timer().into_iter().chain(self.member_wakes_at).min()
    }

    pub fn member(&self) -> &M {
        &self.member
    }

    /// After a change, pass [`Event::Tick`], so that what waits for it goes on.
    pub fn member_mut(&mut self) -> &mut M {
        &mut self.member
    }
}
