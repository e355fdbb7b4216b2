//! The parsers, for `crates/dev/fuzz`. Each says whether the input was accepted.

use std::collections::HashMap;
use std::hint::black_box;

use custos_audit_log::event::Event;
use custos_audit_log::paths::Files;
use custos_audit_log::processes::{Changes, Tracker};
use custos_audit_log::{Glance, Record, Socket, SystemCall, looks_like_audit, program};
use custos_evidence::Timestamp;
use custos_host::cli::when::{Calendar, Edge, precise};

/// The whole input as one record, and its lines as one event.
pub fn audit_line(input: &[u8]) -> bool {
    black_box(looks_like_audit(input));
    if let Glance::SystemCall(call) = Glance::at(input) {
        black_box(call.sets_user_ids());
    }
    let (mut files, mut tracker, mut changes) = (Files::default(), Tracker::default(), Changes::default());
    for (number, record) in (0..).zip(input.split(|byte| *byte == b'\n').filter_map(Record::find)) {
        files.add(number, &record);
        let mut event = Event::default();
        event.add(number, &record);
        black_box((event.command(), tracker.take(record.kind, record.stamp, &event, &mut changes)));
    }
    let folders = HashMap::from_iter(files.folders_sought().take(1).map(|folder| (folder, "/known".to_owned())));
    for resolved in files.items.iter().flat_map(|item| files.resolve(item, &folders)) {
        assert!(resolved.path.starts_with('/') && !resolved.path.contains("/../") && !resolved.path.contains("//"));
    }

    let Some(record) = Record::find(input) else { return false };
    precise(Timestamp(record.stamp.micros));
    black_box((record.host(), record.succeeded(), record.hides_another(), Socket::read(&record)));
    black_box(SystemCall::read(&record).has_key(<[u8]>::is_empty));
    for field in record.fields() {
        let text = field.text().unwrap_or_default();
        assert!(text.len() <= input.len());
        assert!(field.number().is_none_or(|number| *number.to_string().as_bytes() == *text));
        black_box((field.argument(), program(&text)));
    }
    true
}

pub fn typed_sql(input: &str) {
    assert!(crate::sql::literals::loosen(input).len() >= input.len());
    assert!(crate::sql::literals::doubts(input).is_ok());
}

pub fn typed_time(input: &str) -> bool {
    let Ok(calendar) = Calendar::new(Some("UTC")) else { return false };
    calendar.read(input, Edge::Beginning).is_ok() & calendar.read(input, Edge::End).is_ok()
}

pub fn syslog_line(input: &[u8]) {
    black_box(crate::database::Speech::read(input).map(|speech| speech.pid));
    assert!(crate::diff::syslog::Message::parse(input).is_none_or(|message| input.get(message.text).is_some()));
}
