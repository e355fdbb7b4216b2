//! What of a message is the same in a syslog daemon's file and as it was sealed: its program and its text.

mod header;

use std::collections::HashSet;
use std::net::Ipv6Addr;
use std::str::FromStr;

use anyhow::{Context, Result};

pub(crate) use self::header::Message;

const FACILITIES: [&str; 24] = [
    "kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron", "authpriv", "ftp", "ntp",
    "audit", "alert", "clock", "local0", "local1", "local2", "local3", "local4", "local5", "local6", "local7",
];
/// A guest can make up any number of names. Past this, the lines of every program are compared.
const MAX_PROGRAMS: usize = 100_000;
const MAX_PROGRAM_BYTES: usize = 255;
/// rsyslog cuts a message at 8,096 bytes, its header included. No line that it has cut is shorter than this.
pub(super) const CUT_LINE_BYTES: usize = 8000;
/// It takes the rest of a longer tag for text.
const MAX_TAG_BYTES: usize = 510;
/// It keeps so much of a message that it folds.
const FOLDED_BYTES: usize = 800;
/// As rsyslog writes them. One daemon trims them from a message's ends, and another does not.
const BLANKS: [&[u8]; 5] = [b" ", b"#000", b"#011", b"#012", b"#015"];

/// A bit for each facility that goes to the files.
#[derive(Debug, Clone, Copy)]
pub(super) struct Facilities(u32);

/// The programs that have any sealed message. The lines of others never came by way of the source.
#[derive(Default)]
pub(super) struct Programs(HashSet<Vec<u8>>);

/// What is compared of a message.
pub(super) struct Gist {
    facility: Option<u8>,
    pub(super) program: Vec<u8>,
    /// The program and the text.
    pub(super) compared: Vec<u8>,
    /// rsyslog folds messages that are the same.
    pub(super) times: u64,
    pub(super) is_cut_by_folding: bool,
}

/// `PROGRAM[PID]: TEXT`, of which the last parts may lack.
struct Tagged<'a> {
    program: &'a [u8],
    has_colon: bool,
    text: &'a [u8],
}

impl Message<'_> {
    pub(super) fn gist(&self, has_short_programs: bool) -> Gist {
        let body = escape(&self.body());
        let mut tagged = Tagged::of(&body);
        // rsyslog takes an IPv6 host for a program and some text, and writes `-` for a program that has no name.
        if let Some(rest) = tagged.after_ipv6_address().or(matches!(tagged.program, b"-" | b"").then_some(tagged.text))
        {
            tagged = Tagged::of(rest);
        }
        let Tagged { mut program, has_colon, text } = tagged;
        if has_short_programs {
            program = until(program, b'/').map_or(program, |(short, _)| short);
        }
        let folded = unfold(text);
        let is_cut_by_folding = folded.is_some_and(|(_, text)| text.len() >= FOLDED_BYTES);
        let (times, text) = folded.unwrap_or((1, text));
        let text = if has_colon { trim(text).to_vec() } else { without_pid(trim(text)) };
        let compared = trim(&[program, b" ", &text].concat()).to_vec();
        Gist { facility: self.facility, program: program.to_vec(), compared, times, is_cut_by_folding }
    }
}

impl<'a> Tagged<'a> {
    /// As in rsyslog, the tag ends at the first colon or space.
    fn of(body: &'a [u8]) -> Self {
        let body = trim(body);
        let length = body.iter().take(MAX_TAG_BYTES).take_while(|byte| !b": ".contains(byte)).count();
        let (tag, rest) = body.split_at(length);
        let program = until(tag, b'[').map_or(tag, |(program, _)| program);
        Self { program, has_colon: rest.starts_with(b":"), text: trim(rest.strip_prefix(b":").unwrap_or(rest)) }
    }

    fn after_ipv6_address(&self) -> Option<&'a [u8]> {
        let (word, rest) = until(self.text, b' ')?;
        let address = [self.program, b":", word].concat();
        let address = until(&address, b'%').map_or(&address[..], |(address, _zone)| address);
        str::from_utf8(address).ok()?.parse::<Ipv6Addr>().is_ok().then_some(rest)
    }
}

impl Facilities {
    pub(super) fn include(self, gist: &Gist) -> bool {
        gist.facility.is_none_or(|facility| self.0 & (1 << facility) != 0)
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

/// rsyslog writes a control character as `#` and its number in octal.
fn escape(text: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(text.len());
    for &byte in text {
        match byte {
            ..b' ' => escaped.extend([b'#', b'0', b'0' + byte / 8, b'0' + byte % 8]),
            _ => escaped.push(byte),
        }
    }
    escaped
}

fn trim(mut text: &[u8]) -> &[u8] {
    while let Some(rest) = BLANKS.iter().find_map(|blank| text.strip_prefix(*blank).or(text.strip_suffix(*blank))) {
        text = rest;
    }
    text
}

/// For the rest of a program's name that has a space in it, to which journald adds a process id.
fn without_pid(text: &[u8]) -> Vec<u8> {
    let without = || {
        let (tag, rest) = until(text, b':')?;
        let (name, pid) = until(tag.strip_suffix(b"]")?, b'[')?;
        pid.iter().all(u8::is_ascii_digit).then(|| [name, b":", rest].concat())
    };
    without().unwrap_or_else(|| text.to_vec())
}

fn unfold(text: &[u8]) -> Option<(u64, &[u8])> {
    let (times, rest) = until(text.strip_prefix(b"message repeated ")?, b' ')?;
    Some((str::from_utf8(times).ok()?.parse().ok()?, rest.strip_prefix(b"times: [")?.strip_suffix(b"]")?))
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
            let gist = Message::parse_written(line.as_bytes()).unwrap().gist(false);
            assert_eq!(
                (&gist.program[..], &gist.compared[..]),
                (&b"postfix/smtpd"[..], &b"postfix/smtpd a: b [c]"[..])
            );
        }
        assert!(["", "<", "<x>1 a b: c", "Jan 2"].iter().all(|it| Message::parse_written(it.as_bytes()).is_none()));
    }

    #[test]
    fn a_process_id_and_an_ipv6_host_are_left_out_wherever_a_daemon_puts_them() {
        let compared = |message: Option<Message<'_>>| message.unwrap().gist(false).compared;
        for (sent, written) in [
            ("<14>Jan  2 15:04:05 web my app: text", "Jan  2 15:04:05 web my app[7]: text"),
            ("<14>Jan  2 15:04:05 2001:db8::1 app: text", "Jan  2 15:04:05 2001:db8::1 app: text"),
            ("<14>Jan  2 15:04:05 ::1 app: text", "Jan  2 15:04:05 ::1 : :1 app: text"),
        ] {
            assert_eq!(compared(Message::parse(sent.as_bytes())), compared(Message::parse_written(written.as_bytes())));
        }
    }

    #[test]
    fn facilities_are_listed_or_left_out() {
        let authpriv = Message::parse(b"<86>2026 host sudo: x").unwrap().gist(false);
        let lists = ["all", " Auth, AUTHPRIV", "all,-authpriv", "-auth", "mail"];
        assert_eq!(
            lists.map(|it| it.parse::<Facilities>().unwrap().include(&authpriv)),
            [true, true, false, true, false]
        );
        assert!("auth,".parse::<Facilities>().is_err());
    }
}
