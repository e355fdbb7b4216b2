//! Which blocks and records lie in a window, by the host's clock and by its auditors'.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use custos_evidence::audit::MAX_PAGE_BLOCKS;
use custos_evidence::body::Summary;
use custos_evidence::{Span, Timestamp, Window};
use custos_protocol::wire::PAGE_BYTES;

use crate::audit_line::AuditLine;

/// The records of one audit event arrive within this time. auditd's own tools wait as long.
const EVENT_SPREAD: Duration = Duration::from_secs(2);
const EVENTS_REMEMBERED: usize = 4096;
const AUDITS_REMEMBERED: usize = 65_536;
/// An audit takes some time, so a block's dates may lie this much and µ outside its receipts'.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(5);

pub(super) struct Selection {
    window: Window,
    tolerance: Duration,
    /// When the latest audits that brought new blocks were, in rising order.
    audits: VecDeque<Timestamp>,
    /// The bytes of the latest blocks, as many as a page can hold.
    sizes: VecDeque<usize>,
    /// Whether each recent audit event is in the window.
    events: HashMap<(Timestamp, u32), bool>,
    event_order: VecDeque<(Timestamp, u32)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    Before,
    /// Each record's own time decides.
    Near,
    /// The host's dates cannot be right, and the auditors' put the block in the window.
    WithinByWitness,
    After,
}

impl Selection {
    pub(super) fn new(window: Window, timeout: Duration) -> Self {
        let (audits, sizes, events, event_order) = Default::default();
        Self { window, tolerance: CLOCK_TOLERANCE + timeout, audits, sizes, events, event_order }
    }

    /// The window, with room for the events that straddle its edges.
    pub(super) fn widened(&self) -> Window {
        Window { since: self.window.since.minus(EVENT_SPREAD), until: self.window.until.plus(EVENT_SPREAD) }
    }

    /// Takes the blocks in order. `witnessed` is the time of the block's first receipt, or now if it has none.
    pub(super) fn place(&mut self, block: &Summary, witnessed: Timestamp) -> Place {
        // Blocks that came later than this one, with a backlog or a repair, say nothing of its time.
        self.audits.truncate(self.audits.partition_point(|audit| *audit < witnessed));
        if self.audits.len() == AUDITS_REMEMBERED {
            self.audits.pop_front();
        }
        self.audits.push_back(witnessed);
        let (wide, audit_before) = (self.widened(), self.audit_before().unwrap_or_default());
        let is_misdated = self.is_misdated(block);
        if is_misdated && self.window.overlaps(audit_before, witnessed) {
            Place::WithinByWitness
        } else if block.latest < wide.since
            || (is_misdated && witnessed < self.window.since && block.earliest > wide.until)
        {
            Place::Before
        } else if block.earliest > wide.until {
            Place::After
        } else {
            Place::Near
        }
    }

    /// Whether the last block placed is dated after its first receipt, or before the audit that did not find it.
    pub(super) fn is_misdated(&self, block: &Summary) -> bool {
        let is_early = self.audit_before().is_some_and(|before| block.earliest.plus(self.tolerance) < before);
        is_early || self.audits.back().is_some_and(|witnessed| block.latest > witnessed.plus(self.tolerance))
    }

    /// Leaves the last block placed. `page` is what its first receipt is for, if that ends with this block.
    pub(super) fn pass(&mut self, bytes: usize, page: Option<Span>) {
        self.sizes.push_front(bytes);
        self.sizes.truncate(MAX_PAGE_BLOCKS);
        let is_full =
            |blocks: usize| blocks >= MAX_PAGE_BLOCKS || self.sizes.iter().take(blocks).sum::<usize>() >= PAGE_BYTES;
        // Later blocks may have been there already, with no room for them in the page.
        if page.is_some_and(|page| is_full(page.count() as usize)) {
            self.audits.pop_back();
        }
    }

    fn audit_before(&self) -> Option<Timestamp> {
        self.audits.iter().nth_back(1).copied()
    }

    /// An audit event goes whole, one way or the other, as its first record does.
    pub(super) fn takes(&mut self, place: Place, arrival: Timestamp, record: &[u8]) -> bool {
        let is_in = place == Place::WithinByWitness || self.window.contains(arrival);
        let Some(line) = AuditLine::parse(record) else { return is_in };
        let event = (line.time, line.serial);
        if self.event_order.len() > EVENTS_REMEMBERED {
            self.event_order.pop_front().map(|oldest| self.events.remove(&oldest));
        }
        *self.events.entry(event).or_insert_with(|| {
            self.event_order.push_back(event);
            is_in || self.window.contains(line.time)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Duration::from_secs(seconds).into()
    }

    fn selection() -> Selection {
        Selection::new(Window { since: at(1000), until: at(1100) }, Duration::from_secs(3))
    }

    /// A block every 50 s from 900 to 1250, witnessed at once and dated by `clock`.
    fn places(clock: fn(u64) -> u64) -> Vec<Place> {
        let mut selection = selection();
        let block =
            |time| Summary { records: 1, length: 1, earliest: at(time), latest: at(time), root: Default::default() };
        (0..8).map(|step| 895 + 50 * step).map(|time| selection.place(&block(clock(time)), at(time + 1))).collect()
    }

    #[test]
    fn a_clock_step_in_either_direction_hides_no_block_of_the_window() {
        use Place::*;
        assert_eq!(places(|time| time), [Before, Before, Before, Near, Near, After, After, After]);
        let by_witness = [Before, Before, Before, WithinByWitness, WithinByWitness, WithinByWitness];
        assert_eq!(places(|time| if time > 900 { time - 800 } else { time })[..6], by_witness);
        assert_eq!(places(|time| time + 9000), [&by_witness[..], &[After, After]].concat());
    }

    #[test]
    fn a_fast_clock_ends_no_window_early_whenever_the_audits_come() {
        for first_audit in 980..1000 {
            let mut selection = selection();
            for time in (first_audit..1100).step_by(3) {
                let (earliest, latest) = (at(time + 9000), at(time + 9000));
                let block = Summary { records: 1, length: 1, earliest, latest, root: Default::default() };
                let expected = if time < 1000 { Place::Before } else { Place::WithinByWitness };
                assert_eq!(selection.place(&block, at(time)), expected, "{time}");
            }
        }
    }

    #[test]
    fn blocks_that_were_witnessed_late_hide_no_later_one() {
        let last_place = |blocks: &[(u64, u64)]| {
            let mut selection = selection();
            let block = |time| Summary {
                records: 1,
                length: 1,
                earliest: at(time),
                latest: at(time),
                root: Default::default(),
            };
            blocks.iter().fold(None, |_, (time, witnessed)| Some(selection.place(&block(*time), at(*witnessed))))
        };
        assert_eq!(last_place(&[(900, 5000), (950, 951)]), Some(Place::Before));
        assert_eq!(last_place(&[(900, 5000), (950, 951), (200, 1050)]), Some(Place::WithinByWitness));
        assert_eq!(last_place(&[(850, 851), (900, 1051), (910, 1052), (200, 1050)]), Some(Place::WithinByWitness));
    }

    #[test]
    fn a_full_page_dates_no_later_block() {
        let place_after_a_page = |blocks: u64, bytes: usize| {
            let mut selection = selection();
            let block = Summary { records: 1, length: 1, earliest: at(9), latest: at(9), root: Default::default() };
            selection.place(&block, at(900));
            selection.pass(PAGE_BYTES - 1, Span::new(1, 1));
            for number in 2..=blocks + 1 {
                selection.place(&block, at(2000));
                selection.pass(bytes, Span::new(2, number).filter(|page| page.count() == blocks));
            }
            selection.place(&block, at(2001))
        };
        let most = MAX_PAGE_BLOCKS as u64;
        assert_eq!([place_after_a_page(most, 1), place_after_a_page(2, PAGE_BYTES / 2)], [Place::WithinByWitness; 2]);
        assert_eq!([place_after_a_page(most - 1, 1), place_after_a_page(2, PAGE_BYTES / 2 - 1)], [Place::Before; 2]);
    }

    #[test]
    fn an_event_is_not_cut_at_either_edge() {
        let mut selection = selection();
        let mut takes = |arrival, stamp: &str| {
            selection.takes(Place::Near, at(arrival), format!("type=PATH msg=audit({stamp}): x").as_bytes())
        };
        assert_eq!([takes(999, "999.000:1"), takes(1000, "999.500:2"), takes(1000, "999.000:1")], [false, true, false]);
        assert_eq!([takes(1100, "5.000:3"), takes(1101, "1101.000:4"), takes(1101, "5.000:3")], [true, false, true]);
        assert!(takes(1101, "1099.999:5") && !takes(1101, "no stamp") && takes(1100, "no stamp"));
    }
}
