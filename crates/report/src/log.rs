//! What the report knows about one node's log.

use std::collections::BTreeMap;
use std::time::Duration;

use custos_evidence::audit::{Head, Sighting};
use custos_evidence::finding::{Finding, Kind};
use custos_evidence::{Digest, Fleet, NodeId, Span, Statement, Timestamp};
use serde::{Deserialize, Serialize};

use crate::Incident;
use crate::holders::{Holders, Holding};

const RECENT_HEADERS: usize = 6;
/// Each of these holds a block, and one proves the point. The auditors keep the others.
const MAX_BAD_BLOCKS: usize = 4;
const MAX_FINDINGS_PER_KIND: usize = 128;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Log {
    pub(crate) holders: Holders,
    pub(crate) last_audit: Option<Timestamp>,
    /// Lowest first. Each new header is checked against all of them.
    recent: Vec<Sighting>,
    evidence: BTreeMap<Incident, Finding>,
    watermark: u64,
    /// The block that the latest head was at, and the records that it said were waiting.
    pending: (u64, u64),
    /// No block up to this one is short of copies.
    #[serde(skip)]
    settled: u64,
    /// The first block that is short of copies, and since when it has been the first.
    #[serde(skip)]
    stall: Option<(u64, Duration)>,
    /// The head when a stall was last reported.
    #[serde(skip)]
    reported_up_to: Option<u64>,
}

pub(crate) enum Shortfall {
    /// Below the node's own watermark, with no holder known.
    Unaccounted(Span),
    TooFewCopies(Span, usize),
    Uncommitted(u64),
}

impl Log {
    pub(crate) fn highest(&self) -> Option<&Sighting> {
        self.recent.last()
    }

    pub(crate) fn head(&self) -> u64 {
        self.highest().map_or(0, |highest| highest.unchecked().number)
    }

    pub(crate) fn evidence(&self) -> impl Iterator<Item = &Finding> {
        self.evidence.values()
    }

    pub(crate) fn hash_of(&self, number: u64) -> Option<Digest> {
        self.recent.iter().map(Sighting::unchecked).find(|header| header.number == number).map(Statement::digest)
    }

    /// Takes a verified sighting, and gives the proof if it conflicts with a recent one.
    pub(crate) fn observe(&mut self, sighting: Sighting) -> Option<Finding> {
        let header = sighting.unchecked();
        if self.recent.iter().any(|known| known.unchecked() == header) {
            return None;
        }
        let rival = self.recent.iter().rfind(|known| known.unchecked().conflicts_with(header));
        let fork = rival.map(|rival| Finding::Conflict(rival.clone(), sighting.clone()));
        let place = self.recent.partition_point(|known| known.unchecked().number <= header.number);
        self.recent.insert(place, sighting);
        if self.recent.len() > RECENT_HEADERS {
            // The last header of an earlier boot is the one that a rollback would contradict, so those stay longest.
            let is_superseded = |pair: &[Sighting]| pair[0].unchecked().boot == pair[1].unchecked().boot;
            self.recent.remove(self.recent.windows(2).position(is_superseded).unwrap_or(0));
        }
        fork
    }

    pub(crate) fn take_fresh_head(&mut self, head: &Head) {
        self.watermark = head.watermark.min(head.header.number);
        self.pending = (head.header.number, head.pending);
    }

    pub(crate) fn keep_evidence(&mut self, incident: Incident, finding: Finding) {
        if let Incident::Blocks(kind @ (Kind::Tampered | Kind::Missing), blocks) = incident {
            self.holders.write_off(blocks, kind);
        }
        let limit = if incident.kind() == Kind::Tampered { MAX_BAD_BLOCKS } else { MAX_FINDINGS_PER_KIND };
        if self.evidence.keys().filter(|known| known.kind() == incident.kind()).count() < limit {
            self.evidence.entry(incident).or_insert(finding);
        }
    }

    pub(crate) fn drop_holder(&mut self, blocks: Span, holder: &NodeId) {
        self.holders.remove(blocks, holder);
        self.settled = self.settled.min(blocks.first() - 1);
    }

    /// After a change of the roster, which may have raised r or revoked a holder.
    pub(crate) fn recount(&mut self) {
        self.settled = 0;
    }

    pub(crate) fn copies(&self, holding: &Holding, fleet: &Fleet) -> usize {
        self.holders.names(holding).filter(|holder| fleet.active(holder).is_some()).count()
    }

    /// What is wrong with the oldest unsettled blocks, if they have been the oldest for all of `patience`.
    pub(crate) fn stalled_shortfall(
        &mut self,
        replicas: usize,
        fleet: &Fleet,
        patience: Duration,
        now: Duration,
    ) -> Option<Shortfall> {
        let head = self.head();
        let unsettled = Span::new(self.settled + 1, head).into_iter().flat_map(|rest| self.holders.within(rest));
        let short = unsettled
            .filter(|(_, holding)| holding.written_off.is_none())
            .map(|(blocks, holding)| (blocks, self.copies(holding, fleet)))
            .find(|(_, copies)| *copies < replicas);
        self.settled = short.map_or(head, |(blocks, _)| blocks.first() - 1);
        let shortfall = match (short, self.pending) {
            (Some((blocks, copies)), _) => match Span::new(blocks.first(), blocks.last().min(self.watermark)) {
                Some(claimed) if copies == 0 => Some(Shortfall::Unaccounted(claimed)),
                _ => Some(Shortfall::TooFewCopies(blocks, copies)),
            },
            (None, (at, records)) => (at == head && records > 0).then_some(Shortfall::Uncommitted(records)),
        };
        let earlier = self.stall.filter(|(first, _)| *first == self.settled + 1);
        self.stall = shortfall.as_ref().map(|_| earlier.unwrap_or((self.settled + 1, now)));
        let shortfall = shortfall.filter(|_| self.stall.is_some_and(|(_, since)| now >= since + patience));
        if shortfall.is_some() {
            self.reported_up_to = Some(head.max(self.settled + 1));
        }
        shortfall
    }

    /// Whether everything that was short when a stall was reported has its copies now.
    pub(crate) fn has_caught_up(&self) -> bool {
        self.stall.is_none() || self.reported_up_to.is_some_and(|head| self.settled >= head)
    }
}
