//! Gathering the records of each audit event. Those of different events may be mixed, and lie in different blocks.

use std::time::Duration;

use custos_audit_log::Record;
use custos_evidence::{Name, Timestamp};
use serde::{Deserialize, Serialize};

use crate::provenance::Provenance;

/// Of one log. Past either, its oldest event is passed on as it is.
const MAX_OPEN_EVENTS: usize = 64;
const MAX_OPEN_BYTES: usize = 256 << 10;
/// By the times at which the records reached the node. auditd's own tools wait as long.
const LONGEST_EVENT: Duration = Duration::from_secs(2);

/// The oldest first.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct OpenEvents(Vec<Event>);

/// The records of an audit event, or one record of another kind.
#[derive(Serialize, Deserialize)]
pub(crate) struct Event {
    pub(crate) first: Provenance,
    pub(super) records: Vec<Vec<u8>>,
    key: Option<Key>,
}

/// What the records of one event in one source share.
#[derive(PartialEq, Serialize, Deserialize)]
struct Key {
    host: Vec<u8>,
    time: Timestamp,
    serial: u32,
}

impl OpenEvents {
    /// Gives the events that are complete now.
    pub(crate) fn add(
        &mut self,
        line: &[u8],
        provenance: impl FnOnce() -> Provenance,
        source: &Name,
        time: Timestamp,
    ) -> Vec<Event> {
        let mut complete = Vec::from_iter(self.0.extract_if(.., |event| time > event.first.time.plus(LONGEST_EVENT)));
        let Some(record) = Record::find(line) else {
            complete.push(Event { first: provenance(), records: vec![line.into()], key: None });
            return complete;
        };
        let key =
            Some(Key { host: record.host().into(), time: Timestamp(record.stamp.micros), serial: record.stamp.serial });
        let known = self.0.iter().position(|event| event.key == key && event.first.source == *source);
        // It says nothing else, and mostly comes after the event has been passed on.
        if record.is_end_of_event() {
            complete.extend(known.map(|place| self.0.remove(place)));
            return complete;
        }
        let place = known.unwrap_or_else(|| {
            self.0.push(Event { first: provenance(), records: Vec::new(), key });
            self.0.len() - 1
        });
        self.0[place].records.push(line.into());
        if record.kind == "PROCTITLE" || (known.is_none() && is_from_a_program(&record, line)) {
            complete.push(self.0.remove(place));
        }
        while self.0.len() > MAX_OPEN_EVENTS
            || self.0.iter().flat_map(|it| &it.records).map(Vec::len).sum::<usize>() > MAX_OPEN_BYTES
        {
            complete.push(self.0.remove(0));
        }
        complete
    }

    pub(crate) fn close_all(self) -> Vec<Event> {
        self.0
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Event {
    /// With the count of records, so that a part of an event never hides the whole under the same id.
    pub(crate) fn id(&self) -> String {
        match self.records.len() {
            1 => self.first.id.clone(),
            count => format!("{}+{}", self.first.id, count - 1),
        }
    }

    /// The kernel's, if there is one.
    pub(crate) fn time(&self) -> Timestamp {
        self.key.as_ref().map_or(self.first.time, |key| key.time)
    }
}

/// Such a message is an event by itself.
fn is_from_a_program(record: &Record<'_>, line: &[u8]) -> bool {
    record.kind.starts_with("DAEMON_") || memchr::memmem::find(line, b" msg='").is_some()
}
