//! A long history without the time that it takes, for `cargo xtask measure year`. The formats are the real ones.

use custos_evidence::{Fleet, NodeId, Span, Timestamp};

use super::History;
use super::journal::{Change, Entries, Seat};
use super::parts::{Condition, Part, Parts};
use super::past::seconds;
use super::roll::HolderSet;
use crate::{Alerts, Ledger, RangeState, Report};

/// Every so manyth log has the same files, in which none of those logs' nodes is a holder.
const VARIANTS: usize = 10;

impl Report {
    /// Every log has `blocks`, one a second until `end`, in lots of 7 and 8 as at the default parameters. The blocks before
    /// have expired. `write` gets each file. Also gives the number of lots.
    pub fn with_synthetic_history(
        fleet: &Fleet,
        blocks: Span,
        end: Timestamp,
        mut write: impl FnMut(&NodeId, u64, &[u8]),
    ) -> (Self, u64) {
        let mut report = Self::new(Ledger::default(), Alerts::default(), 1);
        report.ledger.history = History::empty();
        let history = &mut report.ledger.history;
        let logs = Vec::from_iter(fleet.active_nodes().map(|node| node.id()));
        let numbers = Vec::from_iter(logs.iter().map(|id| history.roll.number_of(id, fleet)));
        let replicas = fleet.roster().parameters.replicas as usize;
        let mut lots = 0;
        for variant in 0..VARIANTS {
            let origins = || logs.iter().skip(variant).step_by(VARIANTS);
            let pool = Vec::from_iter(numbers.iter().copied().filter(|number| *number as usize % VARIANTS != variant));
            let mut part = Part::new(
                blocks,
                Condition { state: RangeState::Replicated, copies: replicas, sites: 1, ..Condition::UNKNOWN },
            );
            for stretch in history.stretches.around(blocks).numbers() {
                let Some(within) = history.stretches.blocks(stretch).and_then(|all| all.overlap(blocks)) else {
                    continue;
                };
                let first_date = seconds(end) - (blocks.last() - within.first());
                let (file, count) =
                    make_file(within, first_date, &pool, replicas, history.kept_ranges, &mut part.holders);
                origins().for_each(|origin| write(origin, stretch, &file));
                lots += count * origins().count() as u64;
            }
            for origin in origins() {
                let past = history.logs.entry(origin.clone()).or_default();
                past.parts = Parts(vec![part.clone()]);
                past.files.add(history.stretches.around(blocks));
                let holders = &mut report.ledger.logs.entry(origin.clone()).or_default().holders;
                Span::new(1, blocks.first() - 1).into_iter().for_each(|expired| holders.expire(expired));
                holders.archive_up_to(blocks.last());
                report.placements.note_settled(origin, blocks.last());
                report.placements.kinds.add(origin, blocks, true);
            }
        }
        (report, lots)
    }
}

fn make_file(
    blocks: Span,
    first_date: u64,
    pool: &[u32],
    replicas: usize,
    lots_per_frame: usize,
    holders: &mut HolderSet,
) -> (Vec<u8>, u64) {
    let mut random = fastrand::Rng::with_seed(blocks.first() + u64::from(pool[0]));
    let (mut file, mut entries, mut lots) = (Vec::new(), Entries::default(), 0);
    let mut first = blocks.first();
    while let Some(lot) = Span::new(first, blocks.last().min(first + 6 + lots % 2)) {
        let mut seats: Vec<Seat> = Vec::new();
        while seats.len() <= replicas {
            let number = pool[random.usize(..pool.len())];
            let is_new = seats.iter().all(|seat| seat.number() != number);
            seats.extend(is_new.then(|| Seat::new(number, true, seats.len() < replicas)));
        }
        seats.iter().filter(|seat| seat.holds()).for_each(|seat| holders.insert(seat.number()));
        entries.push(lot, first_date + lot.last() - blocks.first(), Change::Settle(seats));
        first = lot.last() + 1;
        lots += 1;
        if lots % lots_per_frame as u64 == 0 || first > blocks.last() {
            file.extend(std::mem::take(&mut entries).as_frame());
        }
    }
    (file, lots)
}
