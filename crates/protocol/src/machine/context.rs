//! What an exchange can do, apart from using its stream.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::events::Value;
use super::exchanges::{Exchange, Exchanges, Input, Wait};
use super::{Action, Budget, Bug, ExchangeId, Job, Limits, Member, Now, Step, Work};
use crate::wire::Gossip;

/// The method of an exchange that takes a `T` when it has come.
pub trait Then<M: Member, T>: FnOnce(&mut Context<'_, M>, T) -> Step<M> + Send + 'static {}

impl<M: Member, T, F: FnOnce(&mut Context<'_, M>, T) -> Step<M> + Send + 'static> Then<M, T> for F {}

/// An exchange's view of its machine.
pub struct Context<'a, M: Member> {
    pub state: &'a mut M,
    pub now: Now,
    pub(super) exchanges: &'a mut Exchanges<M>,
    /// `None` between exchanges, where one can only start others.
    pub(super) id: Option<ExchangeId>,
}

impl<'a, M: Member> Context<'a, M> {
    pub(super) fn new(state: &'a mut M, exchanges: &'a mut Exchanges<M>, id: Option<ExchangeId>, now: Now) -> Self {
        Self { state, now, exchanges, id }
    }

    pub fn limits(&self) -> Limits {
        self.exchanges.counters.limits
    }

    /// The time on the monotonic clock when `delay` has passed.
    pub fn after(&self, delay: Duration) -> Duration {
        self.now.monotonic.saturating_add(delay)
    }

    pub fn has_passed(&self, deadline: Duration) -> bool {
        self.now.monotonic >= deadline
    }

    pub fn publish(&mut self, gossip: Gossip) {
        self.exchanges.actions.push_back(Action::Publish(Box::new(gossip)));
    }

    /// See [`Action::Exercised`].
    pub fn exercised(&mut self, rule: &'static str) {
        self.exchanges.actions.push_back(Action::Exercised(rule));
    }

    /// For a failure that does not end the exchange.
    pub fn note_failure(&mut self, what: &'static str, error: anyhow::Error) {
        let peer = self.peer();
        self.exchanges.actions.push_back(Action::Failed { what, peer, error });
    }

    /// Starts an exchange that runs by itself.
    pub fn start(&mut self, what: &'static str, first: impl FnOnce(&mut Context<'_, M>) -> Step<M> + Send + 'static) {
        self.exchanges.begin(what, first);
    }

    /// Starts an exchange whose result [`Context::join`] gives.
    pub fn spawn(&mut self, what: &'static str, first: impl FnOnce(&mut Context<'_, M>) -> Step<M> + Send + 'static) {
        let child = self.exchanges.begin(what, first);
        if let Some(exchange) = self.exchanges.running.get_mut(&child) {
            exchange.parent = self.id;
        }
        if let Some(exchange) = self.exchange() {
            exchange.children.insert(child);
        }
    }

    /// Waits for all that were spawned. Each has ended with an error or a `T`.
    pub fn join<T: 'static>(&mut self, then: impl Then<M, Vec<Result<T>>>) -> Step<M> {
        let wait = Wait::new(|cx, input| match input {
            Input::Children(results) => then(cx, results.into_iter().map(|result| downcast(result?)).collect()),
            _ => bail!(Bug("an exchange woke too early")),
        });
        Wait { for_children: true, ..wait }.begin()
    }

    /// As [`Context::join`], but it gives `None` as soon as `condition` holds or `patience` is over.
    pub fn join_unless(
        &mut self,
        condition: impl Fn(&M) -> bool + Send + 'static,
        patience: Duration,
        then: impl Then<M, Option<Result<()>>>,
    ) -> Step<M> {
        let wait = Wait::new(|cx, input| match input {
            Input::Children(results) => then(cx, Some(results.into_iter().try_for_each(|result| result.map(drop)))),
            _ => then(cx, None),
        });
        Wait { for_children: true, condition: Some(Box::new(condition)), timeout: Some(self.after(patience)), ..wait }
            .begin()
    }

    /// Spawns one exchange, and waits for it.
    pub fn call<T: 'static>(
        &mut self,
        what: &'static str,
        first: impl FnOnce(&mut Context<'_, M>) -> Step<M> + Send + 'static,
        then: impl Then<M, Result<T>>,
    ) -> Step<M> {
        self.spawn(what, first);
        self.join(|cx, mut results| then(cx, results.pop().unwrap_or_else(|| Err(anyhow!(Bug("it gave no result"))))))
    }

    pub fn sleep(
        &mut self,
        delay: Duration,
        then: impl FnOnce(&mut Context<'_, M>) -> Step<M> + Send + 'static,
    ) -> Step<M> {
        Wait { timeout: Some(self.after(delay)), ..Wait::new(|cx, _| then(cx)) }.begin()
    }

    /// `then` learns whether the condition holds. It does not if `patience` was over first.
    pub fn wait_until(
        &mut self,
        condition: impl Fn(&M) -> bool + Send + 'static,
        patience: Option<Duration>,
        then: impl Then<M, bool>,
    ) -> Step<M> {
        let wait = Wait::new(|cx, input| then(cx, matches!(input, Input::Ready)));
        Wait { condition: Some(Box::new(condition)), timeout: patience.map(|it| self.after(it)), ..wait }.begin()
    }

    /// Has some members asked for a newer roster. If one has it, the machine has it too before `then` runs.
    pub fn catch_up(&mut self, then: impl FnOnce(&mut Context<'_, M>) -> Step<M> + Send + 'static) -> Step<M> {
        let id = self.own_id()?;
        self.exchanges.actions.push_back(Action::CatchUp(id));
        Wait::new(|cx, _| then(cx)).begin()
    }

    /// If the job fails, so does the exchange.
    pub fn job<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Work<'_, M>) -> Result<T> + Send + 'static,
        then: impl Then<M, T>,
    ) -> Step<M> {
        self.try_job(work, |cx, result| then(cx, result?))
    }

    pub fn try_job<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Work<'_, M>) -> Result<T> + Send + 'static,
        then: impl Then<M, Result<T>>,
    ) -> Step<M> {
        self.start_job(false, work, then)
    }

    /// See [`Job::is_quick`].
    pub fn quick_job<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Work<'_, M>) -> Result<T> + Send + 'static,
        then: impl Then<M, Result<T>>,
    ) -> Step<M> {
        self.start_job(true, work, then)
    }

    pub fn used(&self, budget: &Budget) -> usize {
        self.exchanges.counters.used(budget)
    }

    /// Takes one of the budget, if that needs no wait.
    pub fn try_acquire(&mut self, budget: Budget) -> bool {
        self.try_take(&budget, 1)
    }

    /// Takes each amount, in order. If `patience` is over first, `then` gets `false`, and none of them is held.
    pub fn acquire(
        &mut self,
        claims: impl IntoIterator<Item = (Budget, usize)>,
        patience: Option<Duration>,
        then: impl Then<M, bool>,
    ) -> Step<M> {
        let deadline = patience.map(|patience| self.after(patience));
        self.acquire_rest(claims.into_iter().collect(), Vec::new(), deadline, then)
    }

    /// Gives back what this exchange holds of the budget, if anything.
    pub fn release(&mut self, budget: &Budget) {
        if let Some(id) = self.id {
            self.exchanges.release(id, budget);
        }
    }

    pub(super) fn exchange(&mut self) -> Option<&mut Exchange<M>> {
        self.exchanges.running.get_mut(&self.id?)
    }

    pub(super) fn own_id(&self) -> Result<ExchangeId> {
        self.id.ok_or_else(|| anyhow!(Bug("only an exchange can wait")))
    }

    fn start_job<T: Send + 'static>(
        &mut self,
        is_quick: bool,
        work: impl FnOnce(&mut Work<'_, M>) -> Result<T> + Send + 'static,
        then: impl Then<M, Result<T>>,
    ) -> Step<M> {
        let job = Job {
            is_quick,
            exchange: self.own_id()?,
            brief: self.state.brief_job(),
            work: Box::new(|given| Ok(Box::new(work(given)?) as Value)),
        };
        self.exchanges.actions.push_back(Action::Job(job));
        let wait = Wait::new(|cx, input| match input {
            Input::Job(result) => then(cx, result.and_then(downcast)),
            _ => bail!(Bug("an exchange woke too early")),
        });
        wait.begin()
    }

    fn try_take(&mut self, budget: &Budget, amount: usize) -> bool {
        let is_taken = self.id.is_some() && self.exchanges.counters.try_take(budget, amount);
        if let Some(exchange) = self.exchange().filter(|_| is_taken) {
            exchange.held.push((budget.clone(), amount));
        }
        is_taken
    }

    fn acquire_rest(
        &mut self,
        mut claims: VecDeque<(Budget, usize)>,
        mut taken: Vec<Budget>,
        deadline: Option<Duration>,
        then: impl Then<M, bool>,
    ) -> Step<M> {
        while let Some((budget, amount)) = claims.pop_front() {
            taken.push(budget.clone());
            if self.try_take(&budget, amount) {
                continue;
            }
            self.exercised("budget wait");
            let id = self.own_id()?;
            self.exchanges.counters.join_queue(&budget, id, amount);
            let wait = Wait::new(move |cx, input| {
                if matches!(input, Input::Ready) {
                    return cx.acquire_rest(claims, taken, deadline, then);
                }
                taken.iter().for_each(|budget| cx.release(budget));
                then(cx, false)
            });
            return Wait { for_budget: Some(budget), timeout: deadline, ..wait }.begin();
        }
        then(self, true)
    }
}

fn downcast<T: 'static>(value: Value) -> Result<T> {
    value.downcast().map(|value| *value).map_err(|_| anyhow!(Bug("it gave another type than was expected")))
}
