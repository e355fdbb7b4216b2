//! What a file's name says of it: whose rotated copy it is, and how it is packed.

use std::cmp::Reverse;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    Plain,
    Gzip,
    Zstd,
    /// Packed in a way that cannot be read here.
    Other,
}

/// The name without its packing's ending.
pub(crate) fn unpack(name: &[u8]) -> (&[u8], Packing) {
    let endings: [(&[u8], _); 6] = [
        (b".gz", Packing::Gzip),
        (b".zst", Packing::Zstd),
        (b".xz", Packing::Other),
        (b".bz2", Packing::Other),
        (b".lz4", Packing::Other),
        (b".zip", Packing::Other),
    ];
    let found = endings.iter().find_map(|(ending, packing)| Some((name.strip_suffix(*ending)?, *packing)));
    found.unwrap_or((name, Packing::Plain))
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
    Counter(Reverse<u32>),
    Date(Vec<u8>),
    /// The log itself, packed.
    Packed,
}

/// The forms are `app.log.1`, `app.log.old`, `app.log-20260131`, `app.log.2026-01-31`, `app-20260131.log` and
/// `app.1.log`, packed or not.
pub(crate) fn rotation_of(name: &[u8]) -> Option<Rotation> {
    let (name, _) = unpack(name);
    let (stem, ending) = split_ending(name);
    let (log, age, is_doubtful) = if let Some((log, date)) = split_date(name) {
        (log.to_vec(), Age::Date(date.into()), false)
    } else if let Some(age) = counter(ending) {
        (stem.to_vec(), age, false)
    } else if let Some((log, date)) = split_date(stem) {
        ([log, ending].concat(), Age::Date(date.into()), false)
    } else {
        let (log, number) = split_ending(stem);
        ([log, ending].concat(), counter(number)?, true)
    };
    (!log.is_empty()).then_some(Rotation { log, age, is_doubtful })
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

/// Splits off a separator and a date, or a count of seconds, with whatever digits follow it.
fn split_date(name: &[u8]) -> Option<(&[u8], &[u8])> {
    let is_separator = |byte: &u8| b".-_".contains(byte);
    let is_in_date = |byte: &u8| byte.is_ascii_digit() || is_separator(byte) || b"T:".contains(byte);
    let earliest = name.iter().rposition(|byte| !is_in_date(byte)).map_or(0, |at| at + 1);
    let is_date = |date: &[u8]| {
        let shape: Vec<u8> = date.iter().take(10).map(|byte| if byte.is_ascii_digit() { b'0' } else { b'-' }).collect();
        (shape.starts_with(b"00000000") || shape == b"0000-00-00") && date.last().is_some_and(u8::is_ascii_digit)
    };
    (earliest..name.len()).find(|at| is_separator(&name[*at]) && is_date(&name[at + 1..])).map(|at| name.split_at(at))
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
    }
}
