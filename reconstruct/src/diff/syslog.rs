//! What of a message is the same in a syslog daemon's file and as it was sealed: its program and its text.

use std::collections::HashSet;
use std::ops::Range;
use std::str::FromStr;

use anyhow::{Context, Result};

const FACILITIES: [&str; 24] = [
    "kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron", "authpriv", "ftp", "ntp",
    "audit", "alert", "clock", "local0", "local1", "local2", "local3", "local4", "local5", "local6", "local7",
];
/// A guest can make up any number of names. Past this, the lines of every program are compared.
const MAX_PROGRAMS: usize = 100_000;
const MAX_PROGRAM_BYTES: usize = 255;

/// A bit for each facility that goes to the files.
#[derive(Debug, Clone, Copy)]
pub(super) struct Facilities(u32);

/// The programs that have any sealed message. The lines of others never came by way of the source.
#[derive(Default)]
pub(super) struct Programs(HashSet<Vec<u8>>);

pub(crate) struct Message<'a> {
    facility: Option<u8>,
    pub(super) program: &'a [u8],
    pub(crate) text: Range<usize>,
    /// rsyslog folds messages that are the same.
    pub(super) times: u64,
    /// Its first word.
    stamp: &'a [u8],
}

impl<'a> Message<'a> {
    /// `[<PRIORITY>]TIME HOST PROGRAM[[PID]]: TEXT`, with the time in one word or as `Jan  2 15:04:05`.
    pub(crate) fn parse(line: &'a [u8]) -> Option<Self> {
        let (facility, rest) = match line.strip_prefix(b"<").and_then(|rest| until(rest, b'>')) {
            Some((priority, rest)) => (Some(str::from_utf8(priority).ok()?.parse::<u16>().ok()? / 8), rest),
            None => (None, line),
        };
        let words_before = if rest.first()?.is_ascii_digit() { 2 } else { 4 };
        let stamp = until(rest, b' ')?.0;
        let rest = (0..words_before).try_fold(rest, |rest, _| Some(until(rest, b' ')?.1.trim_ascii_start()))?;
        let colon = (0..rest.len()).find(|at| matches!(rest[*at..], [b':'] | [b':', b' ', ..]))?;
        let program = until(&rest[..colon], b'[').map_or(&rest[..colon], |(program, _)| program);
        // journald trims a message.
        let whole = rest[colon + 1..].trim_ascii_start();
        let (times, text) = unfold(whole).unwrap_or((1, whole));
        let start = line.len() - text.len();
        let text = if text.len() == whole.len() { text } else { text.trim_ascii_end().strip_suffix(b"]")? };
        let facility = facility.map(|facility| facility.min(31) as u8);
        Some(Self { facility, program, text: start..start + text.trim_ascii_end().len(), times, stamp })
    }

    /// `None` for a time with no year and zone.
    pub(super) fn time(&self) -> Option<jiff::Timestamp> {
        str::from_utf8(self.stamp).ok()?.parse().ok()
    }
}

impl Facilities {
    pub(super) fn include(self, message: &Message<'_>) -> bool {
        message.facility.is_none_or(|facility| self.0 & (1 << facility) != 0)
    }
}

impl FromStr for Facilities {
    type Err = anyhow::Error;

    fn from_str(typed: &str) -> Result<Self> {
        let words = typed.split(',').map(|word| word.trim().to_lowercase());
        words.enumerate().try_fold(Self(0), |Self(bits), (index, word)| {
            let name = word.trim_start_matches('-');
            let named = FACILITIES.iter().position(|known| *known == name).map(|number| 1 << number);
            let named = named.or((name == "all").then_some(u32::MAX)).with_context(|| {
                format!("{name:?} is no facility; write a list such as auth,authpriv or all,-auth,-authpriv")
            })?;
            Ok(Self(if name == word { bits | named } else { (if index == 0 { u32::MAX } else { bits }) & !named }))
        })
    }
}

impl Programs {
    pub(super) fn add(&mut self, program: &[u8]) {
        if self.0.len() < MAX_PROGRAMS && program.len() <= MAX_PROGRAM_BYTES && !self.0.contains(program) {
            self.0.insert(program.into());
        }
    }

    pub(super) fn may_have(&self, program: &[u8]) -> bool {
        self.0.len() >= MAX_PROGRAMS || program.len() > MAX_PROGRAM_BYTES || self.0.contains(program)
    }
}

fn unfold(text: &[u8]) -> Option<(u64, &[u8])> {
    let (times, rest) = until(text.strip_prefix(b"message repeated ")?, b' ')?;
    Some((str::from_utf8(times).ok()?.parse().ok()?, rest.strip_prefix(b"times: [")?.trim_ascii_start()))
}

fn until(bytes: &[u8], end: u8) -> Option<(&[u8], &[u8])> {
    bytes.iter().position(|byte| *byte == end).map(|at| (&bytes[..at], &bytes[at + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_form_gives_the_same_program_and_text() {
        for line in [
            "<86>2026-01-02T15:04:05.123456Z web-1 postfix/smtpd[12]: a: b [c] ",
            "2026-01-02T16:04:05.123999+01:00 web-1 postfix/smtpd[12]: a: b [c]",
            "Jan  2 15:04:05 web-1 postfix/smtpd:  a: b [c]",
            "Jan  2 15:04:05 web-1 postfix/smtpd[12]: message repeated 2 times: [ a: b [c]]",
        ] {
            let message = Message::parse(line.as_bytes()).unwrap();
            assert_eq!((message.program, &line[message.text]), (&b"postfix/smtpd"[..], "a: b [c]"));
        }
        assert!(
            ["", "<", "<x>1 a b: c", "Jan 2", "2026 host no tag"]
                .iter()
                .all(|it| Message::parse(it.as_bytes()).is_none())
        );
    }

    #[test]
    fn facilities_are_listed_or_left_out() {
        let authpriv = Message::parse(b"<86>2026 host sudo: x").unwrap();
        let lists = ["all", " Auth, AUTHPRIV", "all,-authpriv", "-auth", "mail"];
        assert_eq!(
            lists.map(|it| it.parse::<Facilities>().unwrap().include(&authpriv)),
            [true, true, false, true, false]
        );
        assert!("auth,".parse::<Facilities>().is_err());
    }
}
