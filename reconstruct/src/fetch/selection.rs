//! Which blocks and records lie in a window, by the host's clock and by its auditors'.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use custos_audit_log::{Carrier, Record, Stamp};
use custos_evidence::body::Summary;
use custos_evidence::{Timestamp, Window};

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
    /// When the last block began.
    began: Option<Began>,
    /// Whether each recent audit event is in the window.
    events: HashMap<Event, bool>,
    event_order: VecDeque<Event>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Event {
    node: Vec<u8>,
    stamp: Stamp,
    /// Otherwise a forged line could decide for the kernel's records.
    carrier: Carrier,
}

#[derive(Clone, Copy)]
struct Began {
    by_host: Timestamp,
    /// The same, unless the block is misdated: then the last good time, and what the host's clock has run since.
    reckoned: Timestamp,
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
        let (audits, events, event_order) = Default::default();
        Self { window, tolerance: CLOCK_TOLERANCE + timeout, audits, began: None, events, event_order }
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
        let reckoned = if is_misdated { self.reckon(block, witnessed) } else { block.earliest };
        self.began = Some(Began { by_host: block.earliest, reckoned });
        // A backlog gets its receipts in pages and out of turn, so a block can be older than the audit before it.
        let not_before = if reckoned == block.earliest { audit_before } else { audit_before.min(reckoned) };
        if is_misdated && self.window.overlaps(not_before, witnessed) {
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

    /// Whether the last block placed began after the window.
    pub(super) fn is_over(&self) -> bool {
        self.began.is_some_and(|began| began.reckoned > self.widened().until)
    }

    /// When a misdated block began. A step of the host's clock counts as no time.
    fn reckon(&self, block: &Summary, witnessed: Timestamp) -> Timestamp {
        let Some(last) = self.began else { return block.earliest.min(witnessed) };
        let ran_on = Timestamp(last.reckoned.0.saturating_add(block.earliest.0.saturating_sub(last.by_host.0)));
        let reckoned = if ran_on > witnessed.plus(self.tolerance) { last.reckoned } else { ran_on };
        // An audit within the window or before it cannot put a block past the window.
        self.audit_before().filter(|audit| *audit <= self.window.until).map_or(reckoned, |audit| audit.max(reckoned))
    }

    fn audit_before(&self) -> Option<Timestamp> {
        self.audits.iter().nth_back(1).copied()
    }

    /// An audit event goes whole, one way or the other, as its first record does.
    pub(super) fn takes(&mut self, place: Place, arrival: Timestamp, record: &[u8]) -> bool {
        let is_in = place == Place::WithinByWitness || self.window.contains(arrival);
        let Some(Record { node, stamp, carrier, .. }) = Record::find(record) else { return is_in };
        let event = Event { node: node.into(), stamp, carrier };
        if self.event_order.len() > EVENTS_REMEMBERED {
            self.event_order.pop_front().map(|oldest| self.events.remove(&oldest));
        }
        let is_event_in = *self.events.entry(event).or_insert_with_key(|event| {
            self.event_order.push_back(event.clone());
            is_in || self.window.contains(Timestamp(stamp.micros))
        });
        // Anyone can give a line of syslog an earlier event's stamp, and that must not keep it out.
        is_event_in || (is_in && carrier == Carrier::Text)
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

    /// A block every 50 s from 895 to 1195. All but the first get their receipts from 2000 on, in the order of `turns`.
    fn backlog(clock: impl Fn(u64) -> u64, turns: [u64; 6]) -> Vec<(Place, bool)> {
        let (mut selection, witnessed) = (selection(), [896].into_iter().chain(turns.map(|turn| 2000 + turn)));
        let place = |(time, witnessed)| {
            let (earliest, latest) = (at(clock(time)), at(clock(time)));
            let block = Summary { records: 1, length: 1, earliest, latest, root: Default::default() };
            (selection.place(&block, at(witnessed)), selection.is_over())
        };
        (895..).step_by(50).zip(witnessed).map(place).collect()
    }

    #[test]
    fn a_backlog_hides_no_block_of_the_window_in_whatever_order_it_gets_receipts() {
        use Place::*;
        for turns in [[0; 6], [0, 1, 2, 3, 4, 5], [0, 1, 1, 1, 1, 1], [4, 4, 0, 1, 5, 5]] {
            for (stepped_at, step) in [900, 950, 1000].into_iter().flat_map(|at| [(at, -800), (at, 9000)]) {
                let places = backlog(|time| if time < stepped_at { time } else { time.strict_add_signed(step) }, turns);
                assert_eq!(places[3..5], [(WithinByWitness, false); 2], "{turns:?}, {step} s at {stepped_at}");
                assert!(places[6].1, "{turns:?}, {step} s at {stepped_at}");
            }
        }
    }

    #[test]
    fn a_good_clock_decides_in_a_backlog_of_many_pages() {
        use Place::*;
        let (places, are_over): (Vec<_>, Vec<_>) = backlog(|time| time, [0, 1, 2, 3, 4, 5]).into_iter().unzip();
        assert_eq!(places[2..], [Before, Near, Near, After, After]);
        assert_eq!(are_over, [false, false, false, false, false, true, true]);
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

    #[test]
    fn an_event_in_syslog_is_kept_whole_and_no_other_line_can_keep_a_record_out() {
        let mut selection = selection();
        let mut takes = |arrival, before: &str, serial: u32| {
            let line = format!("{before}type=PATH msg=audit(5.000:{serial}): x");
            selection.takes(Place::Near, at(arrival), line.as_bytes())
        };
        let syslog = "<14>Dec 29 04:00:00 web audisp-syslog[7]: ";
        assert!(!takes(999, syslog, 1) && takes(1000, "", 1) && takes(1000, syslog, 1));
        assert!(!takes(999, "node=a ", 2) && takes(1000, "node=b ", 2));
        assert!(takes(1100, syslog, 3) && takes(1101, syslog, 3) && !takes(1101, syslog, 4));
    }
}
