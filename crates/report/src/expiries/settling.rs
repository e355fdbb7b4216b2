//! The rule by which a range of blocks becomes expired in the report.

use custos_evidence::{NodeId, Span, Timestamp};

use super::watch::Watch;
use crate::holders::{Fate, Holders};
use crate::presence::Presence;

/// What a job needs to let blocks in history expire.
pub(crate) struct Terms {
    pub(super) watch: Watch,
    pub(super) copies: usize,
    pub(super) cutoff: Option<Timestamp>,
    pub(super) own_cutoff: Option<Timestamp>,
    /// Some proof shows that the blocks up to this one are dated before the retention.
    pub(crate) proven: u64,
}

pub(crate) struct Settling<'a> {
    pub(super) watch: &'a Watch,
    pub(super) presence: &'a Presence,
    /// A range that never had so many holders raises an alert, which an expiry must neither forestall nor end early.
    pub(super) copies: usize,
    /// So does a block after this one, whose holders the origin may have chosen.
    pub(super) placed: u64,
    /// By the earlier of the collector's clock and the nodes', for the dates that nodes have signed.
    pub(super) cutoff: Option<Timestamp>,
    /// By the collector's clock, for its own dates.
    pub(super) own_cutoff: Option<Timestamp>,
}

pub(super) struct Settled {
    /// The highest expired block.
    pub(super) level: u64,
    /// More may expire as time passes, with no further word.
    pub(super) is_waiting: bool,
}

/// How far into a range blocks may expire.
struct Reach {
    now: u64,
    eventually: u64,
}

impl Terms {
    pub(crate) fn settling<'a>(&'a self, presence: &'a Presence, placed: u64) -> Settling<'a> {
        let Self { watch, copies, cutoff, own_cutoff, .. } = self;
        Settling { watch, presence, copies: *copies, placed, cutoff: *cutoff, own_cutoff: *own_cutoff }
    }
}

impl Settling<'_> {
    /// Some proof shows that the blocks up to `proven` are dated before the retention.
    pub(super) fn expire(&self, holders: &mut Holders, proven: u64) -> Settled {
        let mut settled = Settled { level: holders.expired(), is_waiting: false };
        let mut due = Vec::new();
        for (blocks, holding) in Span::new(settled.level + 1, proven).into_iter().flat_map(|it| holders.within(it)) {
            let (expired, is_waiting) =
                self.beginning_of(blocks, &Vec::from_iter(holders.names(holding)), holding.written_off);
            settled.level = expired.map_or(settled.level, Span::last);
            settled.is_waiting |= is_waiting;
            due.extend(expired);
        }
        due.into_iter().for_each(|blocks| holders.expire(blocks));
        settled
    }

    /// Those of a range's blocks that expire now, and whether more may as time passes.
    pub(crate) fn beginning_of(
        &self,
        blocks: Span,
        holders: &[&NodeId],
        written_off: Option<Fate>,
    ) -> (Option<Span>, bool) {
        let reach = self.reach(holders, written_off);
        let is_waiting = reach.now < reach.eventually.min(blocks.last()) && reach.eventually >= blocks.first();
        (Span::new(blocks.first(), blocks.last().min(reach.now)), is_waiting)
    }

    fn reach(&self, holders: &[&NodeId], written_off: Option<Fate>) -> Reach {
        // These blocks' receipts may have been gone before they could come here. Even then, no block is older than one
        // before it.
        let unwatched = self.watch.unwatched_up_to();
        let unknown = unwatched.min(self.watch.first_young(self.cutoff).map_or(Span::MAX, |young| young - 1));
        match (holders.len(), written_off) {
            (0, Some(Fate::Expired)) => Reach { now: Span::MAX, eventually: Span::MAX },
            // What is known to be lost stays lost.
            (0, Some(_)) => Reach { now: 0, eventually: 0 },
            // A block that nobody holds has nobody to let it expire.
            (0, None) => Reach { now: unknown, eventually: unwatched },
            (count, written_off) => {
                let given_up = self.given_up(holders);
                let has_had_copies = match written_off {
                    Some(_) => Span::MAX,
                    None if count >= self.copies => self.placed,
                    None => self.watch.replicated_up_to(),
                };
                let limit = has_had_copies.max(unknown).max(self.watch.outlived_by(self.own_cutoff));
                Reach { now: given_up.min(limit), eventually: given_up }
            }
        }
    }

    /// By every holder that still counts. If none does, the word of one that has gone is enough.
    fn given_up(&self, holders: &[&NodeId]) -> u64 {
        let Presence { counted, leaving, .. } = self.presence;
        let present = holders.iter().filter(|holder| counted.contains(holder) || leaving.contains(holder));
        let by_any = || holders.iter().map(|holder| self.watch.given_up_by(holder, self.cutoff)).max();
        present.map(|holder| self.watch.given_up_by(holder, self.cutoff)).min().or_else(by_any).unwrap_or(0)
    }
}
