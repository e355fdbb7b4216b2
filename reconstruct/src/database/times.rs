//! The collation by which SQL compares times as moments, however they are written.

use std::borrow::Cow;

use anyhow::Result;
use custos_evidence::Timestamp;
use custos_host::cli::when::{Calendar, Edge, precise};
use rusqlite::Connection;

pub(crate) const COLLATION: &str = "moment";
/// How the tables hold a time, with a 0 for each digit.
const STORED_SHAPE: &[u8] = b"0000-00-00T00:00:00.000000Z";
const MAX_TYPED_BYTES: usize = 64;
/// From 1973 to 2286. A smaller number is more likely a year, or a date without its hyphens.
const UNIX_TIMES: std::ops::Range<f64> = 1e8..1e10;

/// Reads a time with no zone as UTC, like those in the tables.
pub(crate) struct Reader(Calendar);

pub(super) fn teach(database: &Connection) -> Result<()> {
    let reader = Reader::new()?;
    Ok(database.create_collation(COLLATION, move |one, other| {
        match reader.as_stored(one).zip(reader.as_stored(other)) {
            Some((one, other)) => one.cmp(&other),
            // A beginning such as '2026-03' still sorts where it should.
            None => one.cmp(other),
        }
    })?)
}

/// Whether it is the beginning of a time as the tables hold them, or all of one.
pub(crate) fn begins_as_stored(text: &str) -> bool {
    let fits = |(byte, shape): (u8, &u8)| if *shape == b'0' { byte.is_ascii_digit() } else { byte == *shape };
    text.len() <= STORED_SHAPE.len() && text.bytes().zip(STORED_SHAPE).all(fits)
}

impl Reader {
    pub(crate) fn new() -> Result<Self> {
        Calendar::new(Some("UTC")).map(Self)
    }

    /// A beginning has to end with a whole field, since '2026-12-8' would sort after every day of that month.
    pub(crate) fn is_time_or_its_beginning(&self, text: &str) -> bool {
        let rest = match text.len() {
            4 => "-01-01",
            7 => "-01",
            13 => ":00",
            _ => "",
        };
        self.as_stored(text).is_some() || (begins_as_stored(text) && self.as_stored(&format!("{text}{rest}")).is_some())
    }

    pub(crate) fn as_stored<'a>(&self, text: &'a str) -> Option<Cow<'a, str>> {
        if text.len() == STORED_SHAPE.len() && begins_as_stored(text) {
            return Some(text.into());
        }
        let time = match text.parse::<f64>() {
            _ if text.len() > MAX_TYPED_BYTES => return None,
            Ok(seconds) if UNIX_TIMES.contains(&seconds) => Timestamp((seconds * 1e6).round() as u64),
            _ => self.0.read(text, Edge::Beginning).ok()?.0,
        };
        Some(precise(time).into())
    }
}
