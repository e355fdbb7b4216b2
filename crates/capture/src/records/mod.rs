//! Events as auditd's records. There is no I/O and no clock here.

mod calls;
mod event;
mod line;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::time::Duration;

use calls::container_id;
pub(crate) use event::Event;
use event::{Id, Kind, MARK_LOG_TEXT, MARK_MESSAGE, Part, until_nul};
use line::{Line, Stamp};

/// Of a log's text in one record. In hex, and with three names of at most `NAME_BYTES`, that is still a line that `ausearch` reads.
const TEXT_BYTES: usize = 2000;
const NAME_BYTES: usize = 400;
/// An event takes more than twice this in the buffer. So its offset gives it a serial of its own, in every run of the
/// helper, and leaves one for a record of the helper's.
const BYTES_FOR_EACH_SERIAL: u64 = 64;

/// `booted` is when the events' clock began, since 1970. `offset` is the event's place in the buffer.
pub(crate) fn write(event: &Event<'_>, offset: u64, booted: Duration, out: &mut Vec<u8>) {
    let stamp = Stamp { time: booted + event.began(), serial: serial_at(offset).wrapping_add(1) };
    if event.has(MARK_LOG_TEXT) {
        write_log_text(event, stamp, out);
    } else if event.has(MARK_MESSAGE) {
        write_message(event, stamp, out);
    } else {
        calls::write(event, stamp, out);
    }
}

/// A record of the helper's own, which comes before the event at `offset`.
pub(crate) fn write_notice(kind: &str, fields: &str, offset: u64, time: Duration, out: &mut Vec<u8>) {
    Line::begin(out, kind, Stamp { time, serial: serial_at(offset) }).plain(" ").fields(fields.as_bytes());
}

fn serial_at(offset: u64) -> u32 {
    (offset / BYTES_FOR_EACH_SERIAL) as u32
}

fn write_message(event: &Event<'_>, stamp: Stamp, out: &mut Vec<u8>) {
    let known = custos_audit_log::types::by_number(event.number() as usize);
    let kind = known.map_or_else(|| format!("UNKNOWN[{}]", event.number()), Into::into);
    let text = event.part(Kind::Text).map_or(&[][..], |text| until_nul(text.bytes).trim_ascii_end());
    begin_message(event, out, &kind, stamp).fields(text).plain("'");
}

fn write_log_text(event: &Event<'_>, mut stamp: Stamp, out: &mut Vec<u8>) {
    let mut rest = event.part(Kind::Text).map_or(&[][..], |text| text.bytes);
    loop {
        let piece;
        (piece, rest) = rest.split_at(length_of_first_piece(rest));
        let mut line = begin_message(event, out, "TRUSTED_APP", stamp);
        let path = event.part(Kind::Name).map(|name| name.within(NAME_BYTES));
        line.plain("op=log-write").text(" path=", &path.map(name_of).unwrap_or_default());
        line.plain(if path.is_some_and(|path| path.is_named_by_user()) { " userns=yes" } else { "" });
        write_program(event.part(Kind::Program).map(|name| name.within(NAME_BYTES)), &mut line);
        if let Some(cgroup) = event.part(Kind::Cgroup) {
            line.text(" container=", container_id(cgroup.bytes).unwrap_or(cgroup.within(NAME_BYTES).bytes));
        }
        line.text(" data=", piece);
        if rest.is_empty() && event.result() > 0 {
            line.number(" unread=", event.result());
        }
        line.plain(" res=success'");
        if rest.is_empty() {
            return;
        }
        stamp.serial = stamp.serial.wrapping_add(1);
    }
}

/// It ends with a line, if it can.
fn length_of_first_piece(text: &[u8]) -> usize {
    match text.get(..TEXT_BYTES).filter(|_| text.len() > TEXT_BYTES) {
        Some(most) => most.iter().rposition(|byte| *byte == b'\n').map_or(TEXT_BYTES, |end| end + 1),
        None => text.len(),
    }
}

fn begin_message<'a>(event: &Event<'_>, out: &'a mut Vec<u8>, kind: &str, stamp: Stamp) -> Line<'a> {
    let mut line = Line::begin(out, kind, stamp);
    line.number(" pid=", event.id(Id::Process)).number(" uid=", event.id(Id::User));
    line.number(" auid=", event.id(Id::LoginUser)).number(" ses=", event.id(Id::Session)).plain(" msg='");
    line
}

fn write_program(program: Option<Part<'_>>, line: &mut Line<'_>) {
    match program {
        Some(program) if program.is_deleted() => line.text(" exe=", &[&name_of(program), &b" (deleted)"[..]].concat()),
        Some(program) => line.text(" exe=", &name_of(program)),
        None => line.plain(" exe=(null)"),
    };
}

/// Of a name that is too long, the kernel keeps the end.
fn name_of(name: Part<'_>) -> Cow<'_, [u8]> {
    if name.is_cut() { [b"/...", name.bytes].concat().into() } else { name.bytes.into() }
}
