//! `custos-reconstruct search`.

use std::net::IpAddr;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use custos_audit_log::{Record, Socket};
use custos_host::cli::terminal::{Outcome, count, note};
use regex::bytes::{Regex, RegexBuilder};
use rusqlite::types::Value;

use super::rows::Printer;
use super::{Input, Needs};

const MAX_TEXT_BYTES: usize = 4096;
const COLUMNS: [&str; 6] = ["node", "generation", "source", "number", "time", "text"];

/// A field's value as the kernel writes it in hex.
static HEX_VALUE: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new("=(?:[0-9A-F]{2}){2,}").ok());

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

struct Matcher {
    text: Regex,
    /// A record that lacks this has the text neither in plain nor in hex. `None` for a regular expression.
    sieve: Option<Regex>,
    address: Option<IpAddr>,
}

pub(crate) fn search(SearchOptions { input, text, regex }: &SearchOptions) -> Result<Outcome> {
    let (matcher, mut printer, mut found) = (Matcher::new(text, *regex)?, Printer::new(&input.format), 0);
    let loaded = input.load(super::load::Columns::All, Needs { audit: false, paths: false })?;
    printer.begin(None, COLUMNS.map(Into::into).into())?;
    let mut all = loaded.database.prepare("SELECT bytes, node, generation, source, number, time FROM _records")?;
    loaded.within_limit(|| {
        let mut rows = all.raw_query();
        while let Some(row) = rows.next()? {
            let bytes = row.get_ref(0)?.as_bytes()?;
            if matcher.matches(bytes) {
                let mut values: Vec<Value> =
                    (1..COLUMNS.len()).map(|column| row.get(column)).collect::<Result<_, _>>()?;
                values.push(Value::Text(String::from_utf8_lossy(bytes.trim_ascii_end()).into()));
                printer.row(&values)?;
                found += 1;
            }
        }
        printer.flush()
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

    fn matches(&self, record: &[u8]) -> bool {
        if self.sieve.as_ref().is_some_and(|sieve| !sieve.is_match(record)) {
            return false;
        }
        let decoded = HEX_VALUE
            .iter()
            .flat_map(|value| value.find_iter(record))
            .filter_map(|it| hex::decode(&it.as_bytes()[1..]).ok());
        // A NUL parts the words of a command line.
        let mut decoded =
            decoded.map(|bytes| Vec::from_iter(bytes.into_iter().map(|byte| if byte == 0 { b' ' } else { byte })));
        let in_socket = || Some(Socket::read(&Record::find(record)?)?.address?.parse::<IpAddr>().ok()?.to_canonical());
        self.text.is_match(record)
            || decoded.any(|text| self.text.is_match(&text))
            || (self.address.is_some() && in_socket() == self.address)
    }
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
        assert!(finds("10.0.0.1", "from 10.0.0.1.") && !finds("10.0.0.1", "from 10.0.0.12 or 110.0.0.1"));
        assert!(finds("10.0.0.1", &socket("020000160A000001")) && !finds("10.0.0.1", &socket("02000A0000010203")));
        assert!(finds("10.0.0.1", &socket("0A0000160000000000000000000000000000FFFF0A00000100000000")));
        assert!(finds("2001:DB8:0::1", "addr=2001:db8::1 ") && finds("Größe", "name=4752C396C39F45"));
        assert!(Matcher::new("^rm .*/$", true).unwrap().matches(b"proctitle=726D002D7266002F"));
    }
}
