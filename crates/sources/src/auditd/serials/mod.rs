//! Notices audit events that never reached the plugin, from the kernel's serial numbers.
//!
//! An auditd that collects from other hosts passes their records on too, so each `node=` has a count of its own. This
//! host's name can change at a reload, and then its count goes on under the new one.

use std::collections::{BTreeMap, VecDeque};

use custos_audit_log::Record;
use custos_evidence::Timestamp;
use serde::{Deserialize, Serialize};

/// CPUs number their events and then race to queue them. One that is this many records late is not coming.
const PATIENCE_RECORDS: u64 = 20_000;
const MAX_HOLES: usize = 1024;
const MAX_NAMES: usize = 256;
/// A name that has been silent for so long gives its place to a new one.
const SILENCE_SECONDS: u64 = 3600;
/// Records that were queued before a reload may come for so long after it.
const RELOAD_SECONDS: u64 = 2;
/// A lower serial on an event that is this much newer than all before it is from a new boot.
const REBOOT_SECONDS: u64 = 5;

/// Empty for records without `node=`.
type Name = Vec<u8>;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Serials {
    counts: BTreeMap<Name, Count>,
    /// This host's.
    own_name: Option<Name>,
    /// Whether auditd has accepted a connection from another host.
    is_listening: bool,
    /// In seconds, until the own name has shown whether it changed.
    reloaded_at: Option<u64>,
    has_seen_run: bool,
    excuse: Option<Excuse>,
    records: u64,
    /// Oldest first.
    holes: VecDeque<Hole>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Count {
    highest: Option<u32>,
    /// In seconds: the latest time in an event, and when the last record arrived.
    latest_event: u64,
    heard_at: u64,
    /// Whether auditd has started since the highest serial.
    has_restarted: bool,
    /// This host seemed to have that name once, and nothing has come under it since.
    is_former_name: bool,
}

/// Serials that later ones have overtaken.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hole {
    pub(crate) name: Name,
    pub(crate) first: u32,
    pub(crate) count: u32,
    /// How many records had been seen when it opened.
    since: u64,
    /// When it opened, if an overflow of this host's queue may be its cause.
    pub(crate) overflow_at: Option<Timestamp>,
}

/// A loss that is reported already, and whose hole may yet show. All in seconds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Excuse {
    /// The last event before the hole is from between these times.
    pub(crate) events_from: u64,
    pub(crate) events_until: u64,
    pub(crate) expires_at: u64,
}

/// What version 0.1.0 saved. It counted under one name.
#[derive(Serialize, Deserialize)]
pub(super) struct OldSerials {
    highest: Option<u32>,
    node: Name,
    has_seen_run: bool,
    has_restarted: bool,
    records: u64,
    holes: Vec<OldHole>,
}

#[derive(Serialize, Deserialize)]
struct OldHole {
    first: u32,
    count: u32,
    since: u64,
}

/// The fixed beginning of a record. Users can write the rest.
struct Head<'a> {
    name: &'a [u8],
    kind: &'a str,
    seconds: u64,
    serial: u32,
}

impl Serials {
    pub(crate) fn observe(&mut self, record: &[u8], arrival: Timestamp) {
        let Some(head) = Head::parse(record) else { return };
        let is_first_of_run = !std::mem::replace(&mut self.has_seen_run, true);
        let now = arrival.0 / 1_000_000;
        if *self.own_name.get_or_insert_with(|| head.name.into()) == head.name {
            self.reloaded_at.take_if(|at| at.abs_diff(now) > RELOAD_SECONDS);
        } else if self.is_new_own_name(&head, is_first_of_run) {
            self.rename(head.name, now);
        }
        if head.is_of_auditd() {
            self.observe_auditd(&head);
        } else if self.make_room_for(head.name, now) {
            self.count(&head, arrival);
        }
    }

    /// A mark for [`Serials::take_opened_by`], if any serial is awaited.
    pub(crate) fn awaited(&self) -> Option<u64> {
        self.holes.back().map(|hole| hole.since)
    }

    pub(crate) fn awaits_an_overflow(&self) -> bool {
        self.holes.iter().any(|hole| hole.overflow_at.is_some())
    }

    pub(crate) fn take_opened_by(&mut self, mark: u64) -> Vec<Hole> {
        let count = self.holes.partition_point(|hole| hole.since <= mark);
        self.holes.drain(..count).collect()
    }

    pub(crate) fn take_overdue(&mut self) -> Vec<Hole> {
        let overdue = self.holes.partition_point(|hole| hole.since + PATIENCE_RECORDS <= self.records);
        self.holes.drain(..overdue.max(self.holes.len().saturating_sub(MAX_HOLES))).collect()
    }

    pub(crate) fn begin_run(&mut self) {
        self.has_seen_run = false;
    }

    pub(crate) fn note_reload(&mut self, time: Timestamp) {
        self.reloaded_at = Some(time.0 / 1_000_000);
    }

    pub(crate) fn excuse(&mut self, excuse: Excuse) {
        self.excuse = Some(excuse);
    }

    /// For after a loss that is counted in another way.
    pub(crate) fn forget_numbers(&mut self) {
        self.counts.values_mut().for_each(|count| count.highest = None);
        self.holes.clear();
    }

    /// A record does not say whether it is from this host. In doubt it is not, since that raises nothing.
    fn is_new_own_name(&self, head: &Head<'_>, is_first_of_run: bool) -> bool {
        let known = self.counts.get(head.name);
        if known.is_some_and(|count| !count.is_former_name) {
            return false;
        }
        if head.is_of_auditd() {
            return is_first_of_run && head.kind == "DAEMON_START";
        }
        let Some(own_name) = &self.own_name else { return false };
        let Some(highest) = self.counts.get(own_name).and_then(|count| count.highest) else { return false };
        let ahead = distance(highest, head.serial);
        let was_overtaken = self.reloaded_at.is_some() && self.hole_with(own_name, head.serial).is_some();
        let goes_on = ahead == 1 || (ahead > 1 && known.is_some()) || was_overtaken;
        let is_alone = || self.counts.iter().all(|(name, count)| name == own_name || count.is_former_name);
        let is_expected = self.reloaded_at.is_some() || head.name.is_empty();
        goes_on || (is_expected && ahead >= 0 && !self.is_listening && is_alone())
    }

    fn rename(&mut self, name: &[u8], now: u64) {
        if !self.make_room_for(name, now) {
            return;
        }
        self.reloaded_at = None;
        let former = self.own_name.replace(name.into()).unwrap_or_default();
        self.holes.iter_mut().filter(|hole| hole.name == former).for_each(|hole| hole.name = name.into());
        if let Some(count) = self.counts.get_mut(&former) {
            let carried_on = Count { is_former_name: false, ..*count };
            count.is_former_name = true;
            self.counts.insert(name.into(), carried_on);
        }
    }

    /// Says whether the name has a count now.
    fn make_room_for(&mut self, name: &[u8], now: u64) -> bool {
        if self.counts.contains_key(name) {
            return true;
        }
        if self.counts.len() >= MAX_NAMES {
            let is_own = |name: &Name| self.own_name.as_ref() == Some(name);
            self.counts.retain(|name, count| is_own(name) || count.heard_at.abs_diff(now) < SILENCE_SECONDS);
        }
        let has_room = self.counts.len() < MAX_NAMES;
        self.counts.extend(has_room.then(|| (name.into(), Count { heard_at: now, ..Count::default() })));
        has_room
    }

    fn observe_auditd(&mut self, head: &Head<'_>) {
        self.is_listening |= head.kind == "DAEMON_ACCEPT";
        let is_own = self.own_name.as_deref() == Some(head.name);
        match self.counts.get_mut(head.name).filter(|_| head.kind == "DAEMON_START") {
            Some(count) if is_own => count.has_restarted = true,
            // Nothing tells whether another host has been rebooted as well.
            Some(count) => count.highest = None,
            None => {}
        }
    }

    fn count(&mut self, head: &Head<'_>, arrival: Timestamp) {
        self.records += 1;
        let Some(&before) = self.counts.get(head.name) else { return };
        let highest = before.highest.unwrap_or(head.serial);
        let mut after = Count {
            highest: Some(highest),
            latest_event: before.latest_event.max(head.seconds),
            heard_at: arrival.0 / 1_000_000,
            is_former_name: false,
            ..before
        };
        match distance(highest, head.serial) {
            0 => {}
            ahead @ 1.. => {
                self.open_hole(head.name, &before, ahead.cast_unsigned() - 1, arrival);
                after.highest = Some(head.serial);
                after.has_restarted = false;
            }
            _ if self.fill(head.name, head.serial) => {}
            _ if before.latest_event > 0 && head.seconds > before.latest_event.saturating_add(REBOOT_SECONDS) => {
                after.highest = Some(head.serial);
            }
            _ => {}
        }
        if let Some(count) = self.counts.get_mut(head.name) {
            *count = after;
        }
    }

    fn open_hole(&mut self, name: &[u8], before: &Count, count: u32, arrival: Timestamp) {
        // The kernel's notice that auditd has left goes to the auditd that has left, and so reaches nobody.
        if count == 0 || (count == 1 && before.has_restarted) {
            return;
        }
        let may_be_overflow = self.own_name.as_deref() == Some(name) && !before.has_restarted;
        let fits = |excuse: Excuse| {
            (excuse.events_from..=excuse.events_until).contains(&before.latest_event)
                && arrival.0 / 1_000_000 <= excuse.expires_at
        };
        if may_be_overflow && self.excuse.take().is_some_and(fits) {
            return;
        }
        let first = before.highest.unwrap_or_default().wrapping_add(1);
        let overflow_at = may_be_overflow.then_some(arrival);
        self.holes.push_back(Hole { name: name.into(), first, count, since: self.records, overflow_at });
    }

    fn hole_with(&self, name: &[u8], serial: u32) -> Option<usize> {
        self.holes.iter().rposition(|hole| serial.wrapping_sub(hole.first) < hole.count && hole.name == name)
    }

    /// Says whether the serial was awaited.
    fn fill(&mut self, name: &[u8], serial: u32) -> bool {
        let Some(index) = self.hole_with(name, serial) else { return false };
        let Some(hole) = self.holes.remove(index) else { return false };
        let before = serial.wrapping_sub(hole.first);
        let after = Hole { first: serial.wrapping_add(1), count: hole.count - before - 1, ..hole.clone() };
        for part in [after, Hole { count: before, ..hole }].into_iter().filter(|part| part.count > 0) {
            self.holes.insert(index, part);
        }
        true
    }
}

impl From<OldSerials> for Serials {
    fn from(old: OldSerials) -> Self {
        let name = old.node;
        let count = Count { highest: old.highest, has_restarted: old.has_restarted, ..Count::default() };
        let hole =
            |OldHole { first, count, since }| Hole { name: name.clone(), first, count, since, overflow_at: None };
        Self {
            holes: old.holes.into_iter().map(hole).collect(),
            counts: old.highest.map(|_| (name.clone(), count)).into_iter().collect(),
            own_name: old.highest.map(|_| name),
            has_seen_run: old.has_seen_run,
            records: old.records,
            ..Self::default()
        }
    }
}

impl<'a> Head<'a> {
    fn parse(record: &'a [u8]) -> Option<Self> {
        let Record { node, kind, stamp, .. } = Record::parse(record)?;
        Some(Self { name: node, kind, seconds: stamp.micros / 1_000_000, serial: stamp.serial })
    }

    /// auditd numbers its own records, types 1200 to 1299, by itself.
    fn is_of_auditd(&self) -> bool {
        self.kind.starts_with("DAEMON_") || (self.kind.starts_with("UNKNOWN[12") && self.kind.len() == 13)
    }
}

/// Read as signed, it is right across the wrap from 2^32 - 1 to 0.
fn distance(from: u32, to: u32) -> i32 {
    to.wrapping_sub(from).cast_signed()
}

#[cfg(test)]
mod tests;
