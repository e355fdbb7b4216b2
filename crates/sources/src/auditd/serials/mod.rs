//! Notices audit events that never reached the plugin, from the kernel's serial numbers.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// CPUs number their events and then race to queue them. One that is this many records late is not coming.
const PATIENCE_RECORDS: u64 = 20_000;
const MAX_HOLES: usize = 1024;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Serials {
    highest: Option<u32>,
    /// The `node=` of this host's own records. An auditd that collects from others passes theirs on too.
    node: Vec<u8>,
    has_seen_run: bool,
    /// Whether auditd has started since the highest serial.
    has_restarted: bool,
    records: u64,
    /// Oldest first.
    holes: VecDeque<Hole>,
}

/// Serials that later ones have overtaken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hole {
    pub(crate) first: u32,
    pub(crate) count: u32,
    /// How many records had been seen when it opened.
    since: u64,
}

impl Serials {
    pub(crate) fn observe(&mut self, record: &[u8]) {
        let Some((node, kind, serial)) = parse(record) else { return };
        let is_first_of_run = !std::mem::replace(&mut self.has_seen_run, true);
        match (self.node == node, is_first_of_run) {
            (true, _) => {}
            (false, true) => (self.node, self.highest) = (node.to_vec(), None),
            (false, false) => return,
        }
        // auditd numbers its own records, types 1200 to 1299, by itself.
        if kind.starts_with(b"DAEMON_") || (kind.starts_with(b"UNKNOWN[12") && kind.len() == 13) {
            self.has_restarted |= kind == b"DAEMON_START";
            return;
        }
        self.records += 1;
        let highest = *self.highest.get_or_insert(serial);
        // Read as signed, the distance is right across the wrap from 2^32 - 1 to 0.
        match serial.wrapping_sub(highest).cast_signed() {
            0 => {}
            ahead @ 1.. => {
                let hole =
                    Hole { first: highest.wrapping_add(1), count: ahead.cast_unsigned() - 1, since: self.records };
                // The kernel's notice that auditd has left goes to the auditd that has left, and so reaches nobody.
                let is_that_notice = std::mem::take(&mut self.has_restarted) && hole.count == 1;
                self.holes.extend((hole.count > 0 && !is_that_notice).then_some(hole));
                self.highest = Some(serial);
            }
            _ => self.fill(serial),
        }
    }

    /// A mark for [`Serials::take_opened_by`], if any serial is awaited.
    pub(crate) fn awaited(&self) -> Option<u64> {
        self.holes.back().map(|hole| hole.since)
    }

    pub(crate) fn take_opened_by(&mut self, mark: u64) -> Vec<Hole> {
        let count = self.holes.partition_point(|hole| hole.since <= mark);
        self.holes.drain(..count).collect()
    }

    pub(crate) fn take_overdue(&mut self) -> Vec<Hole> {
        let overdue = self.holes.partition_point(|hole| hole.since + PATIENCE_RECORDS <= self.records);
        self.holes.drain(..overdue.max(self.holes.len().saturating_sub(MAX_HOLES))).collect()
    }

    /// The first record of the plugin's run says what this host is called, since `name_format` may have changed.
    pub(crate) fn begin_run(&mut self) {
        self.has_seen_run = false;
    }

    fn fill(&mut self, serial: u32) {
        let Some(index) = self.holes.iter().rposition(|hole| serial.wrapping_sub(hole.first) < hole.count) else {
            return;
        };
        let Some(hole) = self.holes.remove(index) else { return };
        let before = serial.wrapping_sub(hole.first);
        let after = Hole { first: serial.wrapping_add(1), count: hole.count - before - 1, ..hole };
        for part in [after, Hole { count: before, ..hole }].into_iter().filter(|part| part.count > 0) {
            self.holes.insert(index, part);
        }
    }
}

/// The node, the type and the serial. Only the fixed beginning is read, since users can write the rest.
fn parse(record: &[u8]) -> Option<(&[u8], &[u8], u32)> {
    fn until(bytes: &[u8], end: u8) -> Option<(&[u8], &[u8])> {
        memchr::memchr(end, bytes).map(|at| (&bytes[..at], &bytes[at + 1..]))
    }
    let (node, rest) = record.strip_prefix(b"node=").map_or(Some((&[][..], record)), |rest| until(rest, b' '))?;
    let (kind, rest) = until(rest.strip_prefix(b"type=")?, b' ')?;
    let (serial, _) = until(until(rest.strip_prefix(b"msg=audit(")?, b':')?.1, b')')?;
    Some((node, kind, str::from_utf8(serial).ok()?.parse().ok()?)).filter(|_| node.len() <= 255)
}

#[cfg(test)]
mod tests {
    use custos_testkit::seeded;
    use proptest::prelude::*;

    use super::*;

    fn record(serial: u32) -> String {
        format!("type=SYSCALL msg=audit(1798194108.708:{serial}): arch=c000003e\n")
    }

    fn missing(records: impl IntoIterator<Item = String>) -> Vec<u32> {
        let mut serials = Serials::default();
        records.into_iter().for_each(|record| serials.observe(record.as_bytes()));
        let holes = serials.take_opened_by(u64::MAX);
        holes.iter().flat_map(|hole| (0..hole.count).map(|index| hole.first.wrapping_add(index))).collect()
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn exactly_the_absent_serials_are_missing_in_any_order_and_across_the_wrap(
            start in prop_oneof![0..9u32, u32::MAX - 60..=u32::MAX],
            arrivals in prop::collection::vec(1..60u32, 0..200),
        ) {
            let all = [0].into_iter().chain(arrivals.iter().copied()).chain([60]);
            let absent = (1..60).filter(|step| !arrivals.contains(step)).map(|step| start.wrapping_add(step));
            prop_assert_eq!(missing(all.map(|step| record(start.wrapping_add(step)))), absent.collect::<Vec<_>>());
        }
    }

    #[test]
    fn only_the_kernels_own_serials_count() {
        let others = [
            "type=DAEMON_ROTATE msg=audit(1.0:9263): op=rotate-logs\n",
            "type=UNKNOWN[1250] msg=audit(1.0:9264): op=new\n",
            "node=elsewhere type=SYSCALL msg=audit(1.0:777): a0=1\n",
            "type=USER msg=audit(1.0:5): msg='type=USER msg=audit(1.0:9999):'\n",
            "type=SYSCALL msg=audit(1.0:99999999999): too large\n",
            "\u{1d}not a record msg=audit(1.0:500):",
        ];
        assert_eq!(missing([record(5)].into_iter().chain(others.map(String::from)).chain([record(7)])), [6]);
    }

    #[test]
    fn a_restart_of_auditd_excuses_one_serial_and_no_more() {
        let start = || "type=DAEMON_START msg=audit(1.0:9263): op=start\n".to_owned();
        assert_eq!(missing([record(1), start(), record(3), record(5), start(), record(8)]), [4, 6, 7]);
    }

    #[test]
    fn a_hole_is_given_up_after_many_records_and_memory_stays_bounded() {
        let mut serials = Serials::default();
        for serial in [1].into_iter().chain(3..PATIENCE_RECORDS as u32 + 3) {
            serials.observe(record(serial).as_bytes());
            assert_eq!(serials.take_overdue(), []);
        }
        serials.observe(record(3).as_bytes());
        assert_eq!(serials.take_overdue().iter().map(|hole| (hole.first, hole.count)).collect::<Vec<_>>(), [(2, 1)]);
        (0..5000).for_each(|step| serials.observe(record(100_000 + 2 * step).as_bytes()));
        assert_eq!((serials.take_overdue().len(), serials.holes.len()), (5000 - MAX_HOLES, MAX_HOLES));
    }
}
