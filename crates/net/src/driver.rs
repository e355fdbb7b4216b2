//! The task that owns a machine: it passes in what the network brings, and carries out what comes back.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use custos_evidence::{Member as Listed, PublicKey};
use custos_protocol::machine::{Action, Event, Job, JobResult, Machine, Member, Now, StreamId, StreamOp};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::{GossipTicket, Incoming, Net, carrier};

/// The way to a running machine, from any thread.
pub struct Driver<M: Member> {
    inbox: mpsc::UnboundedSender<Message<M>>,
}

enum Message<M: Member> {
    Event(Event<M>),
    Call(Call<M>),
    Watch(Watcher<M>),
}

type Call<M> = Box<dyn FnOnce(&mut M, Now) + Send>;
/// It is shown the member after every event, until it says that it has seen enough.
type Watcher<M> = Box<dyn FnMut(&M) -> bool + Send>;
type JobRunner<M> = Arc<dyn Fn(Job<M>) -> JobResult<M> + Send + Sync>;

/// A machine that has not been started yet.
#[must_use]
pub struct MachineTask<M: Member> {
    machine: Machine<M>,
    messages: mpsc::UnboundedReceiver<Message<M>>,
    incoming: mpsc::Receiver<Incoming>,
    net: Net,
    run_job: JobRunner<M>,
    driver: Driver<M>,
    /// Each stream has a task of its own, which takes its operations.
    streams: HashMap<StreamId, mpsc::UnboundedSender<StreamOp>>,
    gossip: HashMap<StreamId, GossipTicket>,
    incoming_streams: u64,
    watchers: Vec<Watcher<M>>,
    began: Instant,
}

impl<M: Member> Clone for Driver<M> {
    fn clone(&self) -> Self {
        Self { inbox: self.inbox.clone() }
    }
}

impl<M: Member> Driver<M> {
    /// What it is told waits until the task is started. `run_job` is called on threads that may block, but for quick jobs.
    pub fn new(
        machine: Machine<M>,
        net: Net,
        incoming: mpsc::Receiver<Incoming>,
        run_job: impl Fn(Job<M>) -> JobResult<M> + Send + Sync + 'static,
    ) -> (Self, MachineTask<M>) {
        let (inbox, messages) = mpsc::unbounded_channel();
        let driver = Self { inbox };
        let task = MachineTask {
            machine,
            messages,
            incoming,
            net,
            run_job: Arc::new(run_job),
            driver: driver.clone(),
            streams: HashMap::new(),
            gossip: HashMap::new(),
            incoming_streams: 0,
            watchers: Vec::new(),
            began: Instant::now(),
        };
        (driver, task)
    }

    /// It never waits.
    pub fn tell(&self, news: M::Local) {
        self.pass(Event::Local(news));
    }

    /// Blocks the thread until the machine's task has run `call`. Meanwhile that task does nothing else.
    pub fn call<T: Send + 'static>(&self, call: impl FnOnce(&mut M, Now) -> T + Send + 'static) -> Result<T> {
        let (reply, result) = std::sync::mpsc::sync_channel(1);
        let _ = self.inbox.send(Message::Call(Box::new(move |member, now| drop(reply.send(call(member, now))))));
        result.recv().context("the daemon is shutting down")
    }

    /// Waits until `look` gives something.
    pub async fn until<T: Send + 'static>(&self, look: impl Fn(&M) -> Option<T> + Send + 'static) -> Result<T> {
        let (reply, result) = oneshot::channel();
        let mut reply = Some(reply);
        let watcher = move |member: &M| {
            if let Some(seen) = look(member) {
                let _ = reply.take().map(|reply| reply.send(seen));
            }
            reply.as_ref().is_none_or(oneshot::Sender::is_closed)
        };
        let _ = self.inbox.send(Message::Watch(Box::new(watcher)));
        result.await.context("the daemon is shutting down")
    }

    fn pass(&self, event: Event<M>) {
        let _ = self.inbox.send(Message::Event(event));
    }
}

impl<M: Member> MachineTask<M> {
    /// For a machine whose every step is short. It then shares the network's threads, and wakes none.
    pub fn start(self) {
        tokio::spawn(self.run());
    }

    /// For one with long steps, which would hold up the network.
    pub fn start_on_own_thread(self) -> Result<()> {
        let runtime = tokio::runtime::Handle::current();
        std::thread::Builder::new().name("machine".into()).spawn(move || runtime.block_on(self.run()))?;
        Ok(())
    }

    async fn run(mut self) {
        let mut rosters = self.net.rosters();
        rosters.mark_changed();
        let timer = sleep_until(self.began);
        tokio::pin!(timer);
        loop {
            let wake_at = self.machine.poll_timeout().and_then(|timeout| self.began.checked_add(timeout));
            if let Some(wake_at) = wake_at.filter(|wake_at| *wake_at != timer.deadline() || timer.is_elapsed()) {
                timer.as_mut().reset(wake_at);
            }
            // In this order, a request is judged by the roster that came with it, and by the latest commit.
            let event = tokio::select! {
                biased;
                Ok(()) = rosters.changed() => rosters.borrow_and_update().clone().map_or(Event::Tick, Event::Roster),
                Some(message) = self.messages.recv() => self.unpack(message),
                Some(arrival) = self.incoming.recv(), if self.machine.member().is_listening() => self.admit(arrival),
                () = &mut timer, if wake_at.is_some() => Event::Tick,
                else => return,
            };
            // It may have come just after the look above.
            if rosters.has_changed().unwrap_or(false) {
                let roster = rosters.borrow_and_update().clone();
                self.handle(roster.map_or(Event::Tick, Event::Roster));
            }
            self.handle(event);
        }
    }

    fn now(&self) -> Now {
        Now { wall: custos_host::now(), monotonic: self.began.elapsed() }
    }

    fn unpack(&mut self, message: Message<M>) -> Event<M> {
        let now = self.now();
        match message {
            Message::Event(event) => return event,
            Message::Call(call) => call(self.machine.member_mut(), now),
            Message::Watch(watcher) => self.watchers.push(watcher),
        }
        Event::Tick
    }

    fn admit(&mut self, arrival: Incoming) -> Event<M> {
        self.incoming_streams += 1;
        let stream = StreamId::Incoming(self.incoming_streams);
        match arrival {
            Incoming::Request { request, link } => {
                let from = *link.peer();
                let (operations, report) = self.open(stream);
                tokio::spawn(carrier::carry(link, operations, report));
                Event::Request { stream, from, request: Box::new(request) }
            }
            Incoming::Gossip { gossip, ticket } => {
                self.gossip.insert(stream, ticket);
                Event::Gossip { stream, gossip: Box::new(gossip) }
            }
        }
    }

    fn handle(&mut self, event: Event<M>) {
        self.machine.handle(self.now(), event);
        while let Some(action) = self.machine.poll() {
            self.carry_out(action);
        }
        let member = self.machine.member();
        self.watchers.retain_mut(|has_seen_enough| !has_seen_enough(member));
    }

    fn carry_out(&mut self, action: Action<M>) {
        match action {
            Action::Ask { stream, purpose, peer, request, limit, wait } => {
                let (operations, report) = self.open(stream);
                let question = carrier::Question { purpose, peer, request, limit, wait };
                tokio::spawn(carrier::ask_and_carry(self.net.clone(), question, operations, report));
            }
            Action::Stream { stream, op: StreamOp::PassOn } => {
                self.gossip.remove(&stream).into_iter().for_each(GossipTicket::pass_on);
            }
            Action::Stream { stream, op: StreamOp::Close } => {
                self.streams.remove(&stream);
                self.gossip.remove(&stream);
            }
            Action::Stream { stream, op } => _ = self.streams.get(&stream).map(|operations| operations.send(op)),
            Action::Publish(gossip) => self.net.publish(&gossip),
            Action::CatchUp(exchange) => {
                let net = self.net.clone();
                let driver = self.driver.clone();
                tokio::spawn(async move {
                    net.catch_up().await;
                    driver.pass(Event::CaughtUp(exchange));
                });
            }
            Action::Dial { exchange, peer, wait } => {
                let net = self.net.clone();
                let driver = self.driver.clone();
                tokio::spawn(
                    async move { driver.pass(Event::Dialled(exchange, net.dial((&peer).into(), wait).await)) },
                );
            }
            Action::Job(job) if job.is_quick => {
                let result = (self.run_job)(job);
                self.machine.handle(self.now(), Event::JobDone(result));
            }
            Action::Job(job) => {
                let run_job = Arc::clone(&self.run_job);
                let driver = self.driver.clone();
                tokio::task::spawn_blocking(move || driver.pass(Event::JobDone(run_job(job))));
            }
            Action::Failed { what, peer, error } => tracing::debug!("{what}{} ended early: {error:#}", self.with(peer)),
            Action::Exercised(rule) => tracing::trace!("met a rule: {rule}"),
        }
    }

    /// " with" and the member's name, or nothing.
    fn with(&self, peer: Option<PublicKey>) -> String {
        let roster = self.net.roster();
        match peer.zip(roster.as_ref()).and_then(|(key, roster)| roster.fleet.member(&key)) {
            Some(Listed::Node(node)) => format!(" with {}", node.name),
            Some(Listed::Collector(party) | Listed::Reader(party)) => format!(" with {}", party.name),
            None => String::new(),
        }
    }

    fn open(&mut self, stream: StreamId) -> (mpsc::UnboundedReceiver<StreamOp>, impl carrier::Report + use<M>) {
        let (sender, operations) = mpsc::unbounded_channel();
        self.streams.insert(stream, sender);
        let driver = self.driver.clone();
        (operations, move |result| driver.pass(Event::Stream { stream, result }))
    }
}
