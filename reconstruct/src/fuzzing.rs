//! The parsers, for `crates/fuzz`. Each says whether the input was accepted.

use crate::audit_line::AuditLine;
use crate::when::{Calendar, Edge, precise};

pub fn audit_line(input: &[u8]) -> bool {
    let Some(line) = AuditLine::parse(input) else { return false };
    precise(line.time);
    for field in line.fields() {
        assert!(field.text().is_none_or(|text| text.len() <= input.len()));
        std::hint::black_box((field.number(), field.argument()));
    }
    true
}

pub fn typed_time(input: &str) -> bool {
    let Ok(calendar) = Calendar::new(Some("UTC")) else { return false };
    calendar.read(input, Edge::Beginning).is_ok() & calendar.read(input, Edge::End).is_ok()
}

pub fn syslog_line(input: &[u8]) {
    assert!(crate::diff::syslog::Message::parse(input).is_none_or(|message| input.get(message.text).is_some()));
}
