//! Keeps the running exchanges, and wakes each when what it waits for has come.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use anyhow::Result;
use custos_evidence::PublicKey;

use super::budgets::Counters;
use super::events::{ChildFailed, Value};
use super::{Action, Budget, Context, Limits, Member, Now, Received, StreamError, StreamId, StreamOp};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExchangeId(u64);

/// What each method of an exchange gives. An error ends the exchange.
pub type Step<M> = Result<Next<M>>;

/// What an exchange waits for, and what takes it. The methods of [`Context`] make one.
#[must_use]
pub struct Next<M: Member>(pub(super) Course<M>);

pub(super) enum Course<M: Member> {
    End(Value),
    Wait(Wait<M>),
}

pub(super) type Continuation<M> = Box<dyn FnOnce(&mut Context<'_, M>, Input) -> Step<M> + Send>;
pub(super) type Condition<M> = Box<dyn Fn(&M) -> bool + Send>;

/// It ends with the first of these to come, or else with the stream's or the job's result.
pub(super) struct Wait<M: Member> {
    pub(super) then: Continuation<M>,
    pub(super) timeout: Option<Duration>,
    pub(super) condition: Option<Condition<M>>,
    pub(super) for_children: bool,
    pub(super) for_budget: Option<Budget>,
    /// A budget to give back if the wait lasts until then. The wait goes on.
    pub(super) lease: Option<(Duration, Budget)>,
}

/// Why a wait has ended.
pub(super) enum Input {
    Ready,
    TimedOut,
    Stream(Result<Received, StreamError>),
    Job(Result<Value>),
    Children(Vec<Result<Value>>),
}

pub(super) struct Exchange<M: Member> {
    pub(super) what: &'static str,
    pub(super) stream: Option<StreamId>,
    /// Who is at the other end of the stream, or of the last one.
    pub(super) peer: Option<PublicKey>,
    pub(super) held: Vec<(Budget, usize)>,
    pub(super) parent: Option<ExchangeId>,
    /// The children that have not ended, and what the others gave.
    pub(super) children: BTreeSet<ExchangeId>,
    results: Vec<Result<Value>>,
    wait: Option<Wait<M>>,
}

pub(super) struct Exchanges<M: Member> {
    pub(super) actions: VecDeque<Action<M>>,
    pub(super) counters: Counters,
    pub(super) running: BTreeMap<ExchangeId, Exchange<M>>,
    pub(super) by_stream: BTreeMap<StreamId, ExchangeId>,
    woken: VecDeque<(ExchangeId, Continuation<M>, Input)>,
    timers: BTreeSet<(Duration, ExchangeId)>,
    with_conditions: BTreeSet<ExchangeId>,
    last_number: u64,
}

impl<M: Member> Next<M> {
    pub fn end() -> Step<M> {
        Self::end_with(())
    }

    /// Ends the exchange, with a value for the one that waits for it.
    pub fn end_with(value: impl Send + 'static) -> Step<M> {
        Ok(Self(Course::End(Box::new(value))))
    }

    /// If the wait lasts until `deadline`, the exchange gives back what it holds of `budget`, and goes on waiting.
    pub fn releasing_at(mut self, deadline: Duration, budget: Budget) -> Self {
        if let Course::Wait(wait) = &mut self.0 {
            wait.lease = Some((deadline, budget));
        }
        self
    }
}

impl<M: Member> Wait<M> {
    pub(super) fn new(then: impl FnOnce(&mut Context<'_, M>, Input) -> Step<M> + Send + 'static) -> Self {
        Self {
            then: Box::new(then),
            timeout: None,
            condition: None,
            for_children: false,
            for_budget: None,
            lease: None,
        }
    }

    pub(super) fn begin(self) -> Step<M> {
        Ok(Next(Course::Wait(self)))
    }

    fn times(&self) -> impl Iterator<Item = Duration> {
        self.timeout.into_iter().chain(self.lease.as_ref().map(|(deadline, _)| *deadline))
    }
}

impl<M: Member> Exchanges<M> {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            actions: VecDeque::new(),
            counters: Counters::new(limits),
            running: BTreeMap::new(),
            by_stream: BTreeMap::new(),
            woken: VecDeque::new(),
            timers: BTreeSet::new(),
            with_conditions: BTreeSet::new(),
            last_number: 0,
        }
    }

    pub(super) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(super) fn begin(
        &mut self,
        what: &'static str,
        first: impl FnOnce(&mut Context<'_, M>) -> Step<M> + Send + 'static,
    ) -> ExchangeId {
        let id = ExchangeId(self.next_number());
        let exchange = Exchange {
            what,
            stream: None,
            peer: None,
            held: Vec::new(),
            parent: None,
            children: BTreeSet::new(),
            results: Vec::new(),
            wait: None,
        };
        self.running.insert(id, exchange);
        self.woken.push_back((id, Box::new(|cx, _| first(cx)), Input::Ready));
        id
    }

    /// Closes the stream that the exchange had before.
    pub(super) fn set_stream(&mut self, id: ExchangeId, stream: Option<StreamId>, peer: Option<PublicKey>) {
        let Some(exchange) = self.running.get_mut(&id) else { return };
        exchange.peer = peer.or(exchange.peer);
        if let Some(earlier) = std::mem::replace(&mut exchange.stream, stream) {
            self.by_stream.remove(&earlier);
            self.actions.push_back(Action::Stream { stream: earlier, op: StreamOp::Close });
        }
        self.by_stream.extend(stream.map(|stream| (stream, id)));
    }

    pub(super) fn handle_stream(&mut self, stream: StreamId, result: Result<Received, StreamError>) {
        if let Some(id) = self.by_stream.get(&stream) {
            self.wake(*id, Input::Stream(result));
        }
    }

    pub(super) fn wake(&mut self, id: ExchangeId, input: Input) {
        let Some(exchange) = self.running.get_mut(&id) else { return };
        let Some(wait) = exchange.wait.take() else { return };
        if wait.for_children {
            // Those that are still running go on by themselves.
            exchange.children.clear();
            exchange.results.clear();
        }
        for time in wait.times() {
            self.timers.remove(&(time, id));
        }
        self.with_conditions.remove(&id);
        if let (Some(budget), Input::TimedOut) = (&wait.for_budget, &input) {
            self.counters.leave_queue(budget, id);
            self.give_back(budget, 0);
        }
        self.woken.push_back((id, wait.then, input));
    }

    pub(super) fn release(&mut self, id: ExchangeId, budget: &Budget) {
        let Some(exchange) = self.running.get_mut(&id) else { return };
        if let Some(place) = exchange.held.iter().position(|(held, _)| held == budget) {
            let (_, amount) = exchange.held.swap_remove(place);
            self.give_back(budget, amount);
        }
    }

    /// Runs exchanges until each is waiting for something that has not come.
    pub(super) fn run(&mut self, member: &mut M, now: Now) {
        loop {
            while let Some((id, then, input)) = self.woken.pop_front() {
                match then(&mut Context::new(member, self, Some(id), now), input) {
                    Ok(Next(Course::Wait(wait))) => self.park(id, wait),
                    Ok(Next(Course::End(value))) => self.end(id, Ok(value)),
                    Err(error) => self.end(id, Err(error)),
                }
            }
            self.check_conditions(member);
            self.check_timers(now.monotonic);
            if self.is_at_rest() {
                return;
            }
        }
    }

    pub(super) fn is_at_rest(&self) -> bool {
        self.woken.is_empty()
    }

    pub(super) fn next_timer(&self) -> Option<Duration> {
        self.timers.first().map(|(time, _)| *time)
    }

    fn park(&mut self, id: ExchangeId, wait: Wait<M>) {
        self.timers.extend(wait.times().map(|time| (time, id)));
        if wait.condition.is_some() {
            self.with_conditions.insert(id);
        }
        if let Some(exchange) = self.running.get_mut(&id) {
            exchange.wait = Some(wait);
        }
        self.check_children(id);
    }

    fn end(&mut self, id: ExchangeId, result: Result<Value>) {
        self.set_stream(id, None, None);
        let Some(Exchange { what, peer, held, parent, .. }) = self.running.remove(&id) else { return };
        for (budget, amount) in held {
            self.give_back(&budget, amount);
        }
        let result = result.map_err(|error| {
            if !error.is::<ChildFailed>() {
                self.actions.push_back(Action::Failed { what, peer, error });
            }
            ChildFailed(what).into()
        });
        if let Some(parent) = parent.and_then(|parent| self.running.get_mut(&parent))
            && parent.children.remove(&id)
        {
            parent.results.push(result);
        }
        if let Some(parent) = parent {
            self.check_children(parent);
        }
    }

    fn give_back(&mut self, budget: &Budget, amount: usize) {
        for (id, amount) in self.counters.give_back(budget, amount) {
            if let Some(exchange) = self.running.get_mut(&id) {
                exchange.held.push((budget.clone(), amount));
            }
            self.wake(id, Input::Ready);
        }
    }

    fn check_children(&mut self, id: ExchangeId) {
        let Some(exchange) = self.running.get_mut(&id) else { return };
        if exchange.children.is_empty() && exchange.wait.as_ref().is_some_and(|wait| wait.for_children) {
            let results = std::mem::take(&mut exchange.results);
            self.wake(id, Input::Children(results));
        }
    }

    fn check_conditions(&mut self, member: &M) {
        let condition_of = |id: &ExchangeId| self.running.get(id)?.wait.as_ref()?.condition.as_ref();
        let is_met = |id: &&ExchangeId| condition_of(id).is_some_and(|condition| condition(member));
        let met: Vec<ExchangeId> = self.with_conditions.iter().filter(is_met).copied().collect();
        for id in met {
            self.wake(id, Input::Ready);
        }
    }

    fn check_timers(&mut self, now: Duration) {
        while let Some((time, id)) = self.timers.first().copied().filter(|(time, _)| *time <= now) {
            self.timers.pop_first();
            let Some(wait) = self.running.get_mut(&id).and_then(|exchange| exchange.wait.as_mut()) else { continue };
            if wait.timeout == Some(time) {
                self.wake(id, Input::TimedOut);
            } else if let Some((_, budget)) = wait.lease.take() {
                self.release(id, &budget);
            }
        }
    }
}
