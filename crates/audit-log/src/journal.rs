//! Entries in the Journal Export Format. journald takes a record's beginning apart, and keeps the rest as its message.

use crate::{Carrier, Record, Stamp, split_at_byte, types};

pub fn is_entry(bytes: &[u8]) -> bool {
    bytes.starts_with(b"__CURSOR=") || bytes.starts_with(b"__REALTIME_TIMESTAMP=")
}

/// The record in an entry that came from the kernel's audit socket.
pub(crate) fn record_of_kernel(entry: &[u8]) -> Option<Record<'_>> {
    field(entry, "_TRANSPORT").filter(|transport| *transport == b"audit")?;
    let text = |name| str::from_utf8(field(entry, name)?).ok();
    let time = text("_SOURCE_REALTIME_TIMESTAMP").or_else(|| text("__REALTIME_TIMESTAMP"))?;
    // The message's first word is the type once more.
    let message = field(entry, "MESSAGE")?;
    Some(Record {
        node: &[],
        kind: types::name(text("_AUDIT_TYPE")?),
        stamp: Stamp { micros: time.parse().ok()?, serial: text("_AUDIT_ID")?.parse().ok()? },
        carrier: Carrier::Journal,
        envelope: entry,
        body: &message[memchr::memchr(b' ', message).unwrap_or(message.len())..],
    })
}

/// It steps over binary fields by their length, since a program's message may have lines that imitate any field.
pub fn field<'a>(mut entry: &'a [u8], wanted: &str) -> Option<&'a [u8]> {
    loop {
        let (line, rest) = split_at_byte(entry, b'\n').filter(|(line, _)| !line.is_empty())?;
        let (name, value, rest) = match split_at_byte(line, b'=') {
            Some((name, value)) => (name, value, rest),
            None => {
                let (length, rest) = rest.split_first_chunk()?;
                let (value, rest) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
                (line, value, rest.strip_prefix(b"\n")?)
            }
        };
        if name == wanted.as_bytes() {
            return Some(value);
        }
        entry = rest;
    }
}
