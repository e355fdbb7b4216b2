//! Finds a text in a record, in plain or in hex.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use custos_audit_log::{Record, Socket};
use regex::bytes::{Regex, RegexBuilder};

const MAX_TEXT_BYTES: usize = 4096;
/// The ends of the names of fields that hold numbers, whose digits only look like hex.
const NUMBERED: [&str; 7] = ["id", "ses", "inode", "exit", "syscall", "mode", "arch"];

#[derive(Clone)]
pub(crate) struct Matcher {
    text: Regex,
    /// A record that lacks this has the text neither in plain nor in hex. `None` for a regular expression.
    sieve: Option<Regex>,
    address: Option<IpAddr>,
}

impl Matcher {
    pub(crate) fn new(text: &str, is_regex: bool) -> Result<Self> {
        ensure!((1..=MAX_TEXT_BYTES).contains(&text.len()), "give a text of 1 to {MAX_TEXT_BYTES} bytes");
        let compile = |pattern: &str| {
            RegexBuilder::new(pattern).case_insensitive(true).build().context("that is no valid pattern")
        };
        if is_regex {
            return Ok(Self { text: compile(text)?, sieve: None, address: None });
        }
        let address = text.trim().parse::<IpAddr>().ok().map(|address| address.to_canonical());
        let literal = address.map_or(text.into(), |address| address.to_string());
        let (plain, mut forms) = (regex::escape(&literal), vec![String::from_iter(literal.chars().map(in_hex))]);
        forms.push(plain.clone());
        // 10.0.0.1 is not in 10.0.0.12.
        let bounded = match address {
            Some(IpAddr::V4(address)) => {
                forms.push(hex::encode(address.octets()));
                format!(r"(?-u:^|[^0-9.]){plain}(?-u:$|[^0-9.]|\.$|\.[^0-9])")
            }
            Some(IpAddr::V6(address)) => {
                forms.push(hex::encode(address.octets()));
                format!("(?-u:^|[^0-9a-f:]){plain}(?-u:$|[^0-9a-f:])")
            }
            None => plain,
        };
        Ok(Self { text: compile(&bounded)?, sieve: Some(compile(&forms.join("|"))?), address })
    }

    pub(crate) fn matches(&self, record: &[u8]) -> bool {
        if self.sieve.as_ref().is_some_and(|sieve| !sieve.is_match(record)) {
            return false;
        }
        self.text.is_match(record) || self.decoded_match(record).is_some()
    }

    /// The value in hex that has the text, made readable.
    pub(crate) fn decoded_match(&self, record: &[u8]) -> Option<String> {
        let mut decoded = Vec::new();
        for digits in hex_values(record) {
            decoded.resize(digits.len() / 2, 0);
            hex::decode_to_slice(digits, &mut decoded).ok()?;
            // A NUL parts the words of a command line.
            decoded.iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = b' ');
            if self.text.is_match(&decoded) {
                return Some(String::from_utf8_lossy(&decoded).into());
            }
        }
        let wanted = self.address?;
        let Socket { address, port, .. } = Socket::read(&Record::find(record)?)?;
        let is_wanted = address?.parse::<IpAddr>().ok()?.to_canonical() == wanted;
        is_wanted.then(|| format!("{wanted} port {}", port.unwrap_or(0)))
    }
}

/// The fields' values that the kernel may have written in hex.
fn hex_values(record: &[u8]) -> impl Iterator<Item = &[u8]> {
    memchr::memchr_iter(b'=', record).filter_map(|at| {
        let (name, rest) = (&record[..at], &record[at + 1..]);
        let length = rest.iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'A'..=b'F')).count() / 2 * 2;
        (length >= 4 && !NUMBERED.iter().any(|end| name.ends_with(end.as_bytes()))).then(|| &rest[..length])
    })
}

/// A pattern for the character's hex, in either case.
fn in_hex(character: char) -> String {
    let cases = [character.to_string(), character.to_lowercase().collect(), character.to_uppercase().collect()];
    let forms = cases.map(hex::encode).join("|");
    format!("(?:{forms}{})", if character == ' ' { "|00" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_found_in_hex_and_an_address_only_whole() {
        let finds = |text: &str, record: &str| Matcher::new(text, false).unwrap().matches(record.as_bytes());
        let socket = |saddr: &str| format!("type=SOCKADDR msg=audit(1.000:1): saddr={saddr}");
        assert!(finds("RM -rf", "proctitle=726D002D7266002F") && !finds("rm -rf", "a=1726D002D72660"));
        assert!(finds("a b", "name=612062") && !finds("a b", "pid=612062"));
        assert!(finds("10.0.0.1", "from 10.0.0.1.") && !finds("10.0.0.1", "from 10.0.0.12 or 110.0.0.1"));
        assert!(finds("10.0.0.1", &socket("020000160A000001")) && !finds("10.0.0.1", &socket("02000A0000010203")));
        assert!(finds("10.0.0.1", &socket("0A0000160000000000000000000000000000FFFF0A00000100000000")));
        assert!(finds("2001:DB8:0::1", "addr=2001:db8::1 ") && finds("Größe", "name=4752C396C39F45"));
        assert!(Matcher::new("^rm .*/$", true).unwrap().matches(b"proctitle=726D002D7266002F"));
    }
}
