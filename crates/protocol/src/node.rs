//! A node's state, and which exchange each event begins.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use custos_evidence::{Fleet, NodeId, PublicKey, SignedRoster};

use crate::access::{self, Permit};
use crate::audit::{self, Agenda, Incidents, Sightings, UrgentBlock, UrgentBlocks};
use crate::coverage::{self, Reported, SourcesReport};
use crate::host::Host;
use crate::lifecycle::{self, Lifecycle, LogState, Start};
use crate::lots::{self, Lots};
use crate::machine::{self, Member, Next};
use crate::notes::{self, Outboxes};
use crate::replication::{self, Reads, Room, Storage};
use crate::retention::{self, ArchiversWord, Clocks};
use crate::wire::{Denial, Gossip, Request};
use crate::work::Brief;

pub(crate) type Context<'a> = machine::Context<'a, Node>;
pub(crate) type Step = machine::Step<Node>;
pub(crate) type Work<'a> = machine::Work<'a, Node>;

/// Everything that a node remembers and that is not on its disk. A [`crate::Machine`] owns it.
pub struct Node {
    pub(crate) id: NodeId,
    transport_key: PublicKey,
    /// The newest, whether or not it lists this node.
    pub(crate) roster: Option<Arc<SignedRoster>>,
    /// The enclave has taken that roster, and it lists this node.
    pub(crate) is_enrolled: bool,
    pub(crate) log: LogState,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) lots: Lots,
    pub(crate) agenda: Agenda,
    pub(crate) sightings: Sightings,
    pub(crate) incidents: Arc<Incidents>,
    /// Those whose proof is on its way to the disk.
    pub(crate) proofs_waiting: Incidents,
    pub(crate) urgent: UrgentBlocks,
    pub(crate) clocks: Clocks,
    pub(crate) archived: Option<ArchiversWord>,
    pub(crate) room: Room,
    /// No repair begins a page before this time.
    pub(crate) next_repair_page: Duration,
    pub(crate) reads: Reads,
    pub(crate) outboxes: Outboxes,
    pub(crate) reported: Reported,
    /// When a collector last took its notes, on the monotonic clock.
    pub(crate) last_visit: Option<Duration>,
    pub(crate) audits: AuditCounts,
    /// Why the last write to the replicas failed, if it did.
    pub(crate) replica_error: Option<String>,
}

/// What a node's machine begins with.
pub struct Setup {
    pub id: NodeId,
    pub transport_key: PublicKey,
    pub start: Start,
    pub log: LogState,
    pub storage: Storage,
    /// Says where in the period this node's rounds fall.
    pub random: u32,
}

/// News from the node's own host.
pub enum Local {
    /// A commit has succeeded or failed, or the watermark has moved.
    Log(Box<LogState>),
    Urgent(UrgentBlock),
    /// Somebody waits for the copies of the blocks up to this one.
    Awaited(u64),
    /// The configuration has been read again.
    Storage(Storage),
    /// How the sources are now. It comes every few seconds.
    Sources(SourcesReport),
    /// The sources have handed over their last records. [`Node::stopped`] tells how it ends.
    Stop {
        closes_the_log: bool,
    },
    /// A node that closes its log waits for the copies of its last block, until it is told this.
    StopWaiting,
}

/// Since this start.
#[derive(Debug, Clone, Copy, Default)]
pub struct AuditCounts {
    pub answered: u64,
    pub made: u64,
    pub unanswered: u64,
}

impl Node {
    pub fn new(Setup { id, transport_key, start, log, storage, random }: Setup) -> Self {
        Self {
            agenda: Agenda::new(id.clone(), random),
            id,
            transport_key,
            roster: None,
            is_enrolled: false,
            log,
            lifecycle: Lifecycle::new(start),
            lots: Lots::default(),
            sightings: Sightings::default(),
            incidents: Arc::default(),
            proofs_waiting: Incidents::default(),
            urgent: UrgentBlocks::default(),
            clocks: Clocks::default(),
            archived: None,
            room: Room::new(storage),
            next_repair_page: Duration::ZERO,
            reads: Reads::default(),
            outboxes: Outboxes::default(),
            reported: Reported::default(),
            last_visit: None,
            audits: AuditCounts::default(),
            replica_error: None,
        }
    }

    /// The newest roster, if it lists this node and the enclave has it too.
    pub fn enrolled(&self) -> Option<Arc<SignedRoster>> {
        self.roster.clone().filter(|_| self.is_enrolled)
    }

    pub fn audit_counts(&self) -> AuditCounts {
        self.audits
    }

    /// When a collector last took this node's notes, on the monotonic clock.
    pub fn last_visit(&self) -> Option<Duration> {
        self.last_visit
    }

    pub fn replica_error(&self) -> Option<&str> {
        self.replica_error.as_deref()
    }

    pub fn room(&self) -> &Room {
        &self.room
    }

    pub(crate) fn require_enrolled(&self) -> Result<Arc<SignedRoster>> {
        self.enrolled().context("this node is not enrolled")
    }

    /// Whether the fleet keeps this node's log. It keeps none of a central auditor.
    pub(crate) fn has_log_in(&self, fleet: &Fleet) -> bool {
        fleet.active(&self.id).is_some_and(|me| me.role.logs())
    }
}

impl Member for Node {
    type Host = dyn Host;
    type Brief = Brief;
    type Local = Local;

    fn handle_request(cx: &mut Context<'_>, from: PublicKey, request: Request) -> Step {
        let Some(roster) = cx.state.enrolled() else { return cx.deny(Denial::Unable) };
        match access::authorize(request, &from, &cx.state.id, &roster.fleet) {
            Some(Permit::Challenge(challenge)) => audit::answer_challenge(cx, challenge, &roster.fleet),
            Some(Permit::Invitation { from }) => audit::accept_invitation(cx, from, roster),
            Some(Permit::Greeting) => cx.answer(&()),
            Some(Permit::Archiver(name)) => retention::take_archived(cx, name),
            Some(Permit::Delivery { from, lot, blocks }) => lots::accept_delivery(cx, from, lot, blocks, roster),
            Some(Permit::Repair(order)) => replication::obey(cx, order, roster),
            Some(Permit::Query(query)) => replication::serve(cx, query, roster),
            None => cx.deny(Denial::NotAllowed),
        }
    }

    fn handle_gossip(cx: &mut Context<'_>, gossip: Gossip) -> Step {
        match cx.state.enrolled() {
            Some(roster) => audit::handle_gossip(cx, gossip, &roster.fleet),
            None => Next::end(),
        }
    }

    fn handle_roster(cx: &mut Context<'_>, roster: Arc<SignedRoster>) -> Step {
        let for_enclave = Arc::clone(&roster);
        cx.quick_job(
            move |work| Ok(work.host.set_roster(&for_enclave)?),
            move |cx, taken| {
                let node = &mut *cx.state;
                let is_listed =
                    roster.fleet.member(&node.transport_key).is_some() && roster.fleet.active(&node.id).is_some();
                node.is_enrolled = is_listed && taken.is_ok();
                let is_logging = node.is_enrolled && node.has_log_in(&roster.fleet);
                node.lots.handle_roster(roster.fleet.lots_begin(&node.id).filter(|_| is_logging));
                node.sightings.forget_unknown(&roster.fleet);
                node.agenda.forget_unknown(&roster.fleet);
                node.room.forget_unknown(&roster.fleet);
                node.roster = Some(roster);
                if let Err(error) = taken {
                    tracing::warn!("{error}");
                }
                Next::end()
            },
        )
    }

    fn handle_local(cx: &mut Context<'_>, news: Local) -> Step {
        match news {
            Local::Log(log) => cx.state.log = *log,
            Local::Urgent(urgent) => cx.start("an urgent block", move |cx| audit::send_off(cx, urgent)),
            Local::Awaited(block) => cx.state.lots.hurry(block),
            Local::Storage(storage) => cx.state.room.configure(storage),
            Local::Sources(report) => coverage::handle_report(cx, report),
            Local::Stop { closes_the_log } => cx.start("the stop", move |cx| lifecycle::stop(cx, closes_the_log)),
            Local::StopWaiting => cx.state.lifecycle.is_impatient = true,
        }
        Next::end()
    }

    fn start_what_is_due(cx: &mut Context<'_>) -> Option<Duration> {
        lifecycle::start_what_is_due(cx);
        let roster = cx.state.enrolled().filter(|_| cx.state.lifecycle.takes_part())?;
        notes::start_couriers(cx, &roster.fleet);
        audit::follow_agenda(cx, &roster.fleet)
    }

    fn brief_job(&self) -> Brief {
        Brief::of(self)
    }

    fn debrief_job(cx: &mut Context<'_>, brief: Brief) {
        brief.report_to(cx);
    }

    fn is_listening(&self) -> bool {
        self.lifecycle.has_tried_index
    }
}
