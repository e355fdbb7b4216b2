//! `custos-reconstruct search`.

use std::net::IpAddr;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use custos_audit_log::{Record, Socket};
use custos_host::cli::terminal::{Outcome, count, note};
use regex::bytes::{Regex, RegexBuilder};
use rusqlite::types::Value;

use super::Input;
use super::rows::Printer;
use crate::database::{Columns, Depth, Loaded};

const MAX_TEXT_BYTES: usize = 4096;
/// Threads take turns at stretches of so many records, and the results are printed in order.
const STRETCH: i64 = 50_000;
const MAX_THREADS: usize = 8;
const COLUMNS: [&str; 6] = ["node", "generation", "source", "number", "time", "text"];

/// The ends of the names of fields that hold numbers, whose digits only look like hex.
const NUMBERED: [&str; 7] = ["id", "ses", "inode", "exit", "syscall", "mode", "arch"];

#[derive(clap::Args)]
pub(crate) struct SearchOptions {
    #[command(flatten)]
    input: Input,
    /// An IP address, or any other text. Letter case does not matter
    #[arg(allow_hyphen_values = true)]
    text: String,
    /// Take the text as a regular expression
    #[arg(long)]
    regex: bool,
}

#[derive(Clone)]
struct Matcher {
    text: Regex,
    /// A record that lacks this has the text neither in plain nor in hex. `None` for a regular expression.
    sieve: Option<Regex>,
    address: Option<IpAddr>,
}

pub(crate) fn search(SearchOptions { input, text, regex }: &SearchOptions) -> Result<Outcome> {
    let (matcher, mut printer, mut found) = (Matcher::new(text, *regex)?, Printer::new(&input.format), 0);
    let loaded = input.source.load(Columns::All, Depth::Records)?;
    let last: i64 = loaded.database.query_one("SELECT coalesce(max(id), 0) FROM _records", [], |row| row.get(0))?;
    let cores = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let helpers = (0..cores).map_while(|_| loaded.share().transpose()).collect::<Result<Vec<_>>>()?;
    let (stretches, threads) = ((1..=last).step_by(STRETCH as usize), helpers.len());
    printer.begin(None, COLUMNS.map(Into::into).into())?;
    std::thread::scope(|scope| {
        let start = |(turn, helper): (usize, Loaded)| {
            let (results, inbox) = mpsc::sync_channel(1);
            let (matcher, mut firsts) = (matcher.clone(), stretches.clone().skip(turn).step_by(threads));
            scope.spawn(move || firsts.try_for_each(|first| results.send(matcher.find_in(&helper, first))).is_ok());
            inbox
        };
        let inboxes = Vec::from_iter(helpers.into_iter().enumerate().map(start));
        let mut select = loaded
            .database
            .prepare("SELECT node, generation, source, number, time, CAST(bytes AS TEXT) FROM _records WHERE id = ?")?;
        loaded.within_limit(|| {
            for (turn, first) in stretches.clone().enumerate() {
                let ids =
                    if threads == 0 { matcher.find_in(&loaded, first)? } else { inboxes[turn % threads].recv()?? };
                for id in ids {
                    select.raw_bind_parameter(1, id)?;
                    super::for_each_row(&mut select, |mut values| {
                        if let Some(Value::Text(text)) = values.last_mut() {
                            text.truncate(text.trim_ascii_end().len());
                        }
                        printer.row(&values)
                    })?;
                    found += 1;
                }
                // This is where the time limit takes hold if nothing is found.
                ensure!(!loaded.database.is_interrupted(), "interrupted");
            }
            printer.flush()
        })
    })?;
    note(format_args!("Found in {}.", count(found, "record")));
    Ok(Outcome::AllIsWell)
}

impl Matcher {
    fn new(text: &str, is_regex: bool) -> Result<Self> {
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

    /// The ids of the records that match, in the stretch that begins at `first`.
    fn find_in(&self, loaded: &Loaded, first: i64) -> Result<Vec<i64>> {
        let mut select = loaded.database.prepare_cached("SELECT id, bytes FROM _records WHERE id BETWEEN ? AND ?")?;
        let (mut rows, mut ids) = (select.query([first, first + STRETCH - 1])?, Vec::new());
        while let Some(row) = rows.next()? {
            if self.matches(row.get_ref(1)?.as_bytes()?) {
                ids.push(row.get(0)?);
            }
        }
        Ok(ids)
    }

    fn matches(&self, record: &[u8]) -> bool {
        if self.sieve.as_ref().is_some_and(|sieve| !sieve.is_match(record)) {
            return false;
        }
        let mut decoded = Vec::new();
        let is_in_hex = |digits: &[u8]| {
            decoded.resize(digits.len() / 2, 0);
            let is_hex = hex::decode_to_slice(digits, &mut decoded).is_ok();
            // A NUL parts the words of a command line.
            decoded.iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = b' ');
            is_hex && self.text.is_match(&decoded)
        };
        let in_socket = || Some(Socket::read(&Record::find(record)?)?.address?.parse::<IpAddr>().ok()?.to_canonical());
        self.text.is_match(record)
            || hex_values(record).any(is_in_hex)
            || (self.address.is_some() && in_socket() == self.address)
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
