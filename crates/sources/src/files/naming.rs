//! What a file's name says of it: whose rotated copy it is, and how old.

use std::cmp::Reverse;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Larger numbers are dates or times, of which most are never used.
pub(super) const MAX_COUNTER: u32 = 1000;
const PACKED_ENDINGS: [&str; 13] =
    [".gz", ".zst", ".zstd", ".xz", ".bz2", ".lz4", ".zip", ".Z", ".lz", ".lzma", ".lzo", ".br", ".7z"];

/// The name without the ending that a packer added. How it is packed, only its bytes can tell.
pub(super) fn without_packing(name: &[u8]) -> &[u8] {
    PACKED_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending.as_bytes())).unwrap_or(name)
}

pub(super) fn has_packed_ending(name: &[u8]) -> bool {
    without_packing(name).len() < name.len()
}

/// A name's numbers, and what lies between them.
pub(super) fn parts(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    name.chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit())
}

pub(super) fn is_number(part: &[u8]) -> bool {
    part.first().is_some_and(u8::is_ascii_digit)
}

pub(super) fn numbers(name: &[u8]) -> Vec<u64> {
    let value = |part| str::from_utf8(part).ok().and_then(|digits| digits.parse().ok()).unwrap_or(u64::MAX);
    parts(name).filter(|part| is_number(part)).map(value).collect()
}

/// The name with a 0 for each of its numbers.
pub(super) fn shape(name: &[u8]) -> Vec<u8> {
    parts(name).flat_map(|part| if is_number(part) { b"0" } else { part }).copied().collect()
}

/// What a name would mean as that of a rotated copy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Rotation {
    pub(crate) log: Vec<u8>,
    pub(crate) age: Age,
    /// `app.1.log` is as likely to be a log of its own.
    pub(crate) is_doubtful: bool,
}

/// The older of two copies comes first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Age {
    /// As logrotate counts. Where the highest is the newest, the order is corrected later.
    Counter(Reverse<u32>),
    Date(Vec<u64>),
    /// The numbers in the path of a file that the log's link has passed.
    Series(Vec<u64>),
    /// The log itself, packed.
    Packed,
    /// Only its times can tell.
    Unknown,
}

/// `docs/files.md` lists the forms. Each may be packed.
pub(crate) fn rotation_of(name: &[u8]) -> Option<Rotation> {
    let name = without_packing(name);
    let (stem, ending) = split_ending(name);
    let dated = |is_date: fn(&[u8]) -> bool| {
        let in_the_middle = || split_date(stem, is_date).map(|(log, date)| ([log, ending].concat(), date));
        split_date(name, is_date).map(|(log, date)| (log.to_vec(), date)).or_else(in_the_middle)
    };
    let (log, age, is_doubtful) = if let Some(age) = tai64n(stem, ending) {
        (b"current".to_vec(), age, false)
    } else if let Some((log, date)) = split_date(name, is_day) {
        (log.to_vec(), Age::Date(numbers(date)), false)
    } else if let Some(age) = counter(ending) {
        (stem.to_vec(), age, false)
    } else if let Some((log, date)) = dated(is_day) {
        (log, Age::Date(numbers(date)), false)
    } else if let Some((log, _)) = dated(is_day_before_its_year) {
        (log, Age::Unknown, true)
    } else if let Some((log, date)) = dated(is_month) {
        (log, Age::Date(numbers(date)), true)
    } else {
        let (log, number) = split_ending(stem);
        ([log, ending].concat(), counter(number)?, true)
    };
    (!log.is_empty()).then_some(Rotation { log, age, is_doubtful })
}

/// The name of the file that is packed or processed into `name`. While that is there, it is the whole one.
pub(super) fn raw_form(name: &[u8]) -> Option<Vec<u8>> {
    let unprocessed = name.strip_suffix(b".s").filter(|_| may_be_processed(name)).map(|stamp| [stamp, b".u"].concat());
    unprocessed.or_else(|| has_packed_ending(name).then(|| without_packing(name).to_vec()))
}

/// Whether svlogd or multilog has passed the copy through a program of the operator's choice.
pub(super) fn may_be_processed(name: &[u8]) -> bool {
    name.starts_with(b"@") && name.ends_with(b".s")
}

/// svlogd, multilog and s6-log rename `current` to `@`, the time in hex, and `.s` or `.u`.
fn tai64n(stem: &[u8], ending: &[u8]) -> Option<Age> {
    let digits = stem.strip_prefix(b"@").filter(|digits| digits.len() == 24 && matches!(ending, b".s" | b".u"))?;
    let number = |digits| u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    Some(Age::Date(vec![number(&digits[..16])?, number(&digits[16..])?]))
}

fn split_ending(name: &[u8]) -> (&[u8], &[u8]) {
    name.split_at(name.iter().rposition(|byte| *byte == b'.').unwrap_or(name.len()))
}

fn counter(ending: &[u8]) -> Option<Age> {
    let counter = match str::from_utf8(ending.get(1..)?).ok()? {
        "old" => 1,
        digits if digits.len() < 8 && digits.bytes().all(|byte| byte.is_ascii_digit()) => digits.parse().ok()?,
        _ => return None,
    };
    Some(Age::Counter(Reverse(counter)))
}

/// Splits off a separator and a date, with whatever digits follow it.
fn split_date(name: &[u8], is_date: fn(&[u8]) -> bool) -> Option<(&[u8], &[u8])> {
    let is_separator = |byte: &u8| b".-_".contains(byte);
    let is_in_date = |byte: &u8| byte.is_ascii_digit() || is_separator(byte) || b"T:".contains(byte);
    let earliest = name.iter().rposition(|byte| !is_in_date(byte)).map_or(0, |at| at + 1);
    let begins_one = |at: &usize| is_separator(&name[*at]) && is_date(&name[at + 1..]);
    (earliest..name.len())
        .find(begins_one)
        .filter(|_| name.last().is_some_and(u8::is_ascii_digit))
        .map(|at| name.split_at(at))
}

/// A count of seconds passes too.
fn is_day(date: &[u8]) -> bool {
    begins_as(date, b"00000000") || begins_as(date, b"0000-00-00")
}

fn is_day_before_its_year(date: &[u8]) -> bool {
    begins_as(date, b"00-00-0000") && date[6..].starts_with(b"20")
}

/// Or a week.
fn is_month(date: &[u8]) -> bool {
    begins_as(date, b"0000-00") && date.starts_with(b"20")
}

/// In `form`, `0` stands for a digit and `-` for anything else.
fn begins_as(date: &[u8], form: &[u8]) -> bool {
    date.len() >= form.len() && date.iter().zip(form).all(|(byte, wanted)| byte.is_ascii_digit() == (*wanted == b'0'))
}

/// The log's name without its ending.
pub(super) fn stem_of(log: &Path) -> &[u8] {
    log.file_stem().unwrap_or_default().as_bytes()
}

/// Whether two names differ only in the numbers after the log's stem.
pub(super) fn is_like(name: &[u8], example: &[u8], stem: &[u8]) -> bool {
    without_packing(name).strip_prefix(stem).map(shape) == example.strip_prefix(stem).map(shape)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_of(name: &str) -> Option<String> {
        rotation_of(name.as_bytes()).filter(|it| !it.is_doubtful).map(|it| String::from_utf8(it.log).unwrap())
    }

    #[test]
    fn the_usual_rotated_names_lead_to_their_log() {
        let names = "app.log.1 app.log.12.gz app.log.old app.log-20260131 app.log-20260131-1769817600.zst \
                     app.log.2026-01-31_23 app-20260131.log app.2026-01-31.3.log.gz app-2026-01-31T23-59-59.123.log";
        names.split_whitespace().for_each(|name| assert_eq!(log_of(name).as_deref(), Some("app.log"), "{name}"));
        assert_eq!(log_of("@400000006952a1c80a1b2c3d.s").as_deref(), Some("current"));
        assert_eq!(log_of("web-1.2.gz").as_deref(), Some("web-1"));
        assert_eq!(log_of("web-1-20260131").as_deref(), Some("web-1"));
    }

    #[test]
    fn names_that_may_be_logs_of_their_own_lead_nowhere() {
        for name in ["app.log", "app-1.log", "app.1.log", "app-1", "10.0.0.1.log", ".1", "app.", "", "app.log.gz"] {
            assert_eq!(log_of(name), None, "{name}");
        }
    }

    #[test]
    fn a_higher_counter_and_an_earlier_date_are_older() {
        let age = |name: &str| rotation_of(name.as_bytes()).unwrap().age;
        assert!(age("a.10.gz") < age("a.9") && age("a-20251231") < age("a-20260101.gz"));
        assert!(age("a.2026-01-31.9.log") < age("a.2026-01-31.10.log") && age("a.2025-12") < age("a.2026-01"));
    }
}
