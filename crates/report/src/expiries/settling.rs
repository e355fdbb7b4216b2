//! The rule by which a range of blocks becomes expired in the report.

use custos_evidence::{Span, Timestamp};

use super::watch::Watch;
use crate::holders::{Fate, Holders, Holding};
use crate::presence::Presence;

pub(super) struct Settling<'a> {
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

impl Settling<'_> {
    /// Some proof shows that the blocks up to `proven` are dated before the retention.
    pub(super) fn expire(&self, holders: &mut Holders, proven: u64) -> Settled {
        let mut settled = Settled { level: holders.expired(), is_waiting: false };
        let mut due = Vec::new();
        for (blocks, holding) in Span::new(settled.level + 1, proven).into_iter().flat_map(|it| holders.within(it)) {
            let reach = self.reach(holders, holding);
            let expired = Span::new(blocks.first(), blocks.last().min(reach.now));
            settled.level = expired.map_or(settled.level, Span::last);
            settled.is_waiting |= reach.now < reach.eventually.min(blocks.last()) && reach.eventually >= blocks.first();
            due.extend(expired);
        }
        due.into_iter().for_each(|blocks| holders.expire(blocks));
        settled
    }

    fn reach(&self, holders: &Holders, holding: &Holding) -> Reach {
        // These blocks' receipts may have been gone before they could come here. Even then, no block is older than one
        // before it.
        let unwatched = self.watch.unwatched_up_to();
        let unknown = unwatched.min(self.watch.first_young(self.cutoff).map_or(Span::MAX, |young| young - 1));
        match (holders.names(holding).count(), holding.written_off) {
            (0, Some(Fate::Expired)) => Reach { now: Span::MAX, eventually: Span::MAX },
            // What is known to be lost stays lost.
            (0, Some(_)) => Reach { now: 0, eventually: 0 },
            // A block that nobody holds has nobody to let it expire.
            (0, None) => Reach { now: unknown, eventually: unwatched },
            (count, written_off) => {
                let given_up = self.given_up(holders, holding);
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
    fn given_up(&self, holders: &Holders, holding: &Holding) -> u64 {
        let Presence { counted, leaving, .. } = self.presence;
        let present = holders.names(holding).filter(|holder| counted.contains(holder) || leaving.contains(holder));
        let by_any = || holders.names(holding).map(|holder| self.watch.given_up_by(holder, self.cutoff)).max();
        present.map(|holder| self.watch.given_up_by(holder, self.cutoff)).min().or_else(by_any).unwrap_or(0)
    }
}
