//! The collector machine: it takes the nodes' notes into the [`Report`], and asks of the nodes what the report wants.

mod greetings;
mod history;
mod hosts;
mod repair_orders;
mod requests;
mod restoring;
mod spot_checks;

use std::collections::BTreeMap;
use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use custos_evidence::block_key::ChainCache;
use custos_evidence::enrolment::Enrolment;
use custos_evidence::keyring::Epoch;
use custos_evidence::pass::Pass;
use custos_evidence::{Fleet, Name, NodeId, PublicKey, SecretKey, Signed, SignedRoster};
use custos_protocol::machine::{self, Member, Next, Now, Peer};
use custos_protocol::wire::{Gossip, Request};

pub use self::greetings::Readiness;
pub use self::restoring::SavedReport;
use crate::{Archive, Parting, Report, Retired, RetiredHosts, Task};

type Context<'a> = machine::Context<'a, Collector>;
type Step = machine::Step<Collector>;
type Work<'a> = machine::Work<'a, Collector>;

/// A `custos_protocol::Machine` owns it. Saving the report and telling people of alerts are left to the driver.
pub struct Collector {
    pub report: Report,
    /// As the network has it.
    newest: Arc<SignedRoster>,
    /// The same, with the closed hosts that the report has in memory.
    roster: Arc<SignedRoster>,
    /// Signs repair orders.
    key: SecretKey,
    /// The members that have said that they can follow lots.
    greetings: BTreeMap<PublicKey, greetings::Greeting>,
    is_reviewing: bool,
    is_closing_hosts: bool,
    reviews: u64,
}

/// What a collector's jobs run on.
pub trait CollectorHost {
    /// Nobody may be able to foresee it.
    fn nonce(&self) -> Result<[u8; 16]>;
    /// The certificates of `origin` that have been verified. Jobs on other threads may want them too.
    fn cache_for(&self, origin: &Name) -> Box<dyn DerefMut<Target = ChainCache> + '_>;
    fn archive(&self) -> &dyn Archive;
    /// Enrols a host that has connected with a join token's key, and gives the roster that lists it.
    fn admit(&self, token: &PublicKey, joiner: &Joiner) -> Result<Vec<u8>>;
    /// What a host that has connected with that key is to make its keys for.
    fn next_generation(&self, token: &PublicKey, name: &Name) -> Result<u32>;
    /// Takes these hosts out of the register.
    fn close(&self, partings: &[(NodeId, Parting)]) -> Result<()>;
    fn retired_hosts(&self) -> Result<&dyn RetiredHosts>;
}

/// What a host that comes with a token says of itself.
pub struct Joiner {
    pub enrolment: Signed<Enrolment>,
    pub site: Option<Name>,
    pub epoch: Option<Epoch>,
    pub draws_lots: bool,
}

impl Collector {
    pub fn new(report: Report, roster: Arc<SignedRoster>, key: SecretKey) -> Self {
        let (newest, greetings) = (Arc::clone(&roster), BTreeMap::new());
        let mut collector =
            Self { report, newest, roster, key, greetings, is_reviewing: false, is_closing_hosts: false, reviews: 0 };
        collector.follow_hosts();
        collector
    }

    /// Takes a closed host back into the report. `pass` is verified.
    pub fn wake(&mut self, pass: Signed<Pass>, file: Option<Retired>) {
        if self.roster.fleet.host(&pass.unchecked().name).is_none() {
            Arc::make_mut(&mut Arc::make_mut(&mut self.roster).fleet).recall(pass.clone());
        }
        self.report.handle_waking(pass, file);
    }

    fn follow_hosts(&mut self) {
        self.roster = Arc::clone(&self.newest);
        if self.report.has_hosts() || self.newest.fleet.hosts().next().is_some() {
            self.report.follow_register(Arc::make_mut(&mut Arc::make_mut(&mut self.roster).fleet));
        }
    }

    pub fn roster(&self) -> Arc<SignedRoster> {
        Arc::clone(&self.roster)
    }

    /// How often it has raised and resolved what depends on time. After each, the alerts are worth saving.
    pub fn reviews(&self) -> u64 {
        self.reviews
    }

    /// Where to reach an active node, and how long to wait for it.
    fn way_to(&self, node: &NodeId) -> Result<(Peer, Duration)> {
        let listed = self.roster.fleet.active(node).with_context(|| format!("{node} has left"))?;
        Ok((listed.into(), self.roster.fleet.parameters(&node.name).timeout()))
    }
}

impl Member for Collector {
    type Host = dyn CollectorHost;
    type Brief = ();
    type Local = std::convert::Infallible;

    fn handle_request(cx: &mut Context<'_>, from: PublicKey, request: Request) -> Step {
        requests::handle(cx, from, request)
    }

    fn handle_gossip(cx: &mut Context<'_>, gossip: Gossip) -> Step {
        match gossip {
            Gossip::Milestone(header) if header.unchecked().is_milestone() => {
                update(cx, |report, fleet, now| report.handle_header(header, fleet, now))?;
            }
            Gossip::Unanswered(accusation) => _ = accusation.verify(&cx.state.roster.fleet)?,
            _ => return Next::end(),
        }
        cx.pass_on();
        Next::end()
    }

    fn handle_roster(cx: &mut Context<'_>, roster: Arc<SignedRoster>) -> Step {
        // Or hosts that come and go would fill the memory.
        cx.state.greetings.retain(|key, _| roster.fleet.member(key).is_some());
        cx.state.newest = roster;
        cx.state.follow_hosts();
        hosts::wake_those_wanted(cx);
        Next::end()
    }

    fn handle_local(_: &mut Context<'_>, news: Self::Local) -> Step {
        match news {}
    }

    fn start_what_is_due(cx: &mut Context<'_>) -> Option<Duration> {
        if !std::mem::replace(&mut cx.state.is_reviewing, true) {
            cx.start("the review", review);
            cx.start("greeting collectors", greetings::keep_greeting);
        }
        None
    }

    fn brief_job(&self) {}

    fn debrief_job(_: &mut Context<'_>, (): ()) {}

    fn is_listening(&self) -> bool {
        true
    }
}

/// An exchange that runs as long as the collector does.
fn review(cx: &mut Context<'_>) -> Step {
    cx.state.reviews += 1;
    for task in update(cx, Report::poll) {
        match task {
            Task::Probe(node) => cx.start("a probe", |cx| spot_checks::probe(cx, node)),
            Task::Dial(holder) => cx.start("a dial", |cx| spot_checks::dial(cx, holder)),
            Task::AskForRoom { holder, origin } => {
                cx.start("asking for room", |cx| spot_checks::ask_for_room(cx, holder, origin));
            }
            Task::SpotCheck(check) => cx.start("a spot check", |cx| spot_checks::spot_check(cx, check)),
            Task::Repair(repair) => cx.start("a repair", |cx| repair_orders::order(cx, repair)),
            Task::HandOn(to, expiry) => cx.start("handing on", move |cx| repair_orders::hand_on(cx, &to, expiry)),
        }
    }
    history::start_tasks(cx);
    hosts::review(cx);
    let pause = (cx.state.roster.fleet.roster().parameters.period() / 5).min(Duration::from_secs(1));
    // A job's result brings the time anew. Counted from before a long review, the pause would leave none for notes.
    cx.quick_job(|_| Ok(()), move |cx, _| cx.sleep(pause, review))
}

fn update<T>(cx: &mut Context<'_>, change: impl FnOnce(&mut Report, &Fleet, Now) -> T) -> T {
    change(&mut cx.state.report, &cx.state.roster.fleet, cx.now)
}
