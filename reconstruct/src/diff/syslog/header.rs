//! Where a syslog message's header ends. A sender may leave out any part of it, and rsyslog decides what is what.

use std::ops::Range;

use super::until;

const MAX_PRIORITY: u8 = 191;
const MONTHS: [&[u8]; 12] =
    [b"jan", b"feb", b"mar", b"apr", b"may", b"jun", b"jul", b"aug", b"sep", b"oct", b"nov", b"dec"];

pub(crate) struct Message<'a> {
    line: &'a [u8],
    pub(super) facility: Option<u8>,
    /// Its time, if that is one word.
    stamp: &'a [u8],
    /// RFC 5424 has the program and the process in fields of their own.
    fields: Option<Fields<'a>>,
    /// What follows the header.
    pub(crate) text: Range<usize>,
}

struct Fields<'a> {
    program: &'a [u8],
    process: &'a [u8],
}

impl<'a> Message<'a> {
    /// A message as it was sent. Whatever is not empty is one.
    pub(crate) fn parse(line: &'a [u8]) -> Option<Self> {
        let (facility, rest) = match split_priority(line) {
            Some((facility, rest)) => (Some(facility), rest),
            None if *line.first()? == b'<' => return Some(Self::ending_in(line, line)),
            None => (None, line),
        };
        let message = match rest.strip_prefix(b"1 ") {
            Some(header) => Self::of_rfc_5424(line, header).unwrap_or(Self::ending_in(line, header)),
            None => {
                let rest = rest.trim_ascii_start();
                let (stamp, rest) = split_word(rest).filter(|(word, _)| is_rfc_3339(word)).unwrap_or((&[], rest));
                let rest = after_traditional_time(rest).filter(|_| stamp.is_empty()).unwrap_or(rest);
                let rest = split_word(rest).filter(|(word, _)| is_host(word)).map_or(rest, |(_, rest)| rest);
                Self { stamp, ..Self::ending_in(line, rest) }
            }
        };
        Some(Self { facility, ..message })
    }

    /// A line of a daemon's file, which always has a time and a host.
    pub(in crate::diff) fn parse_written(line: &'a [u8]) -> Option<Self> {
        // rsyslog writes that word for a priority that it could not read.
        let rest = split_priority(line).map(|(_, rest)| rest).or(line.strip_prefix(b"<invld>")).unwrap_or(line);
        if let Some(message) = rest.strip_prefix(b"1 ").and_then(|header| Self::of_rfc_5424(line, header)) {
            return Some(message);
        }
        let (stamp, rest) = match after_traditional_time(rest) {
            Some(rest) => (&[][..], rest),
            None => split_word(rest).filter(|(word, _)| word.first().is_some_and(u8::is_ascii_digit))?,
        };
        let (_host, rest) = split_word(rest.trim_ascii_start())?;
        Some(Self { stamp, ..Self::ending_in(line, rest) })
    }

    pub(in crate::diff) fn is_rfc_5424(&self) -> bool {
        self.fields.is_some()
    }

    /// `None` for a time with no year and zone.
    pub(crate) fn time(&self) -> Option<jiff::Timestamp> {
        str::from_utf8(self.stamp).ok()?.parse().ok()
    }

    /// The tag and the text, as rsyslog writes them after the host.
    pub(crate) fn body(&self) -> Vec<u8> {
        let text = self.line[self.text.clone()].trim_ascii_start();
        match self.fields {
            Some(Fields { program, process: b"-" }) => [program, b" ", text].concat(),
            Some(Fields { program, process }) => [program, b"[", process, b"] ", text].concat(),
            None => text.to_vec(),
        }
    }

    fn ending_in(line: &'a [u8], text: &[u8]) -> Self {
        Self { line, facility: None, stamp: &[], fields: None, text: line.len() - text.len()..line.len() }
    }

    /// `TIME HOST PROGRAM PROCESS KIND DATA TEXT`.
    fn of_rfc_5424(line: &'a [u8], header: &'a [u8]) -> Option<Self> {
        let (stamp, rest) = split_word(header).filter(|(word, _)| *word == b"-" || is_rfc_3339(word))?;
        let (_host, rest) = split_word(rest)?;
        let (program, rest) = split_word(rest)?;
        let (process, rest) = split_word(rest)?;
        let (_kind, rest) = split_word(rest).unwrap_or_default();
        Some(Self { stamp, fields: Some(Fields { program, process }), ..Self::ending_in(line, after_data(rest)) })
    }
}

/// Gives the facility.
fn split_priority(line: &[u8]) -> Option<(u8, &[u8])> {
    let (digits, rest) = until(line.strip_prefix(b"<")?, b'>')?;
    let priority: u8 = str::from_utf8(digits).ok()?.parse().ok()?;
    (priority <= MAX_PRIORITY).then_some((priority / 8, rest))
}

/// `None` at the end.
fn split_word(text: &[u8]) -> Option<(&[u8], &[u8])> {
    (!text.is_empty()).then(|| until(text, b' ').unwrap_or((text, &[])))
}

fn is_host(word: &[u8]) -> bool {
    word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte))
}

fn is_rfc_3339(word: &[u8]) -> bool {
    word.get(10) == Some(&b'T') && str::from_utf8(word).is_ok_and(|word| word.parse::<jiff::Timestamp>().is_ok())
}

/// `Jan  2 15:04:05`, perhaps with a year before the month or the hour, and a fraction or a colon at its end.
fn after_traditional_time(text: &[u8]) -> Option<&[u8]> {
    let is_number =
        |word: &[u8], digits: Range<usize>| digits.contains(&word.len()) && word.iter().all(u8::is_ascii_digit);
    let after_year = |text| split_word(text).filter(|(word, _)| is_number(word, 4..5)).map_or(text, |(_, rest)| rest);
    let is_month = |word: &[u8]| MONTHS.iter().any(|month| word.eq_ignore_ascii_case(month));
    let (_, rest) = split_word(after_year(text)).filter(|(word, _)| is_month(word))?;
    let (_, rest) = split_word(rest.trim_ascii_start()).filter(|(word, _)| is_number(word, 1..3))?;
    let (clock, rest) = split_word(after_year(rest))?;
    let clock = clock.strip_suffix(b":").unwrap_or(clock);
    let parts: Vec<_> = until(clock, b'.').map_or(clock, |(whole, _)| whole).splitn(4, |byte| *byte == b':').collect();
    (parts.len() == 3 && parts.iter().all(|part| is_number(part, 1..3))).then_some(rest)
}

/// Structured data is `-`, or elements in brackets, inside which `\` escapes a bracket.
fn after_data(text: &[u8]) -> &[u8] {
    if !text.starts_with(b"[") {
        return text.strip_prefix(b"-").unwrap_or(text);
    }
    let mut is_escaped = false;
    for (at, byte) in text.iter().enumerate() {
        if *byte == b']' && !is_escaped && text.get(at + 1).is_none_or(|next| *next == b' ') {
            return &text[at + 1..];
        }
        is_escaped = *byte == b'\\' && !is_escaped;
    }
    &[]
}
