//! `custos-reconstruct search`.

use std::sync::mpsc;

use anyhow::{Result, ensure};
use custos_host::cli::terminal::{Outcome, count, note};
use rusqlite::types::Value;

use super::Input;
use super::rows::Printer;
use crate::database::{Columns, Depth, Loaded};
use crate::matcher::Matcher;

/// Threads take turns at stretches of so many records, and the results are printed in order.
const STRETCH: i64 = 50_000;
const MAX_THREADS: usize = 8;
const COLUMNS: [&str; 7] = ["node", "generation", "source", "number", "time", "text", "decoded"];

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
            scope.spawn(move || firsts.try_for_each(|first| results.send(find_in(&matcher, &helper, first))).is_ok());
            inbox
        };
        let inboxes = Vec::from_iter(helpers.into_iter().enumerate().map(start));
        let mut select = loaded
            .database
            .prepare("SELECT node, generation, source, number, time, CAST(bytes AS TEXT) FROM _records WHERE id = ?")?;
        loaded.within_limit(|| {
            for (turn, first) in stretches.clone().enumerate() {
                let ids = if threads == 0 {
                    find_in(&matcher, &loaded, first)?
                } else {
                    inboxes[turn % threads].recv()??
                };
                for id in ids {
                    select.raw_bind_parameter(1, id)?;
                    super::for_each_row(&mut select, |mut values| {
                        if let Some(Value::Text(text)) = values.last_mut() {
                            text.truncate(text.trim_ascii_end().len());
                            let decoded = matcher.decoded_match(text.as_bytes());
                            values.push(decoded.map_or(Value::Null, Value::Text));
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
    let hint =
        if found == 0 && !regex && text.contains(['*', '[', '|', '^']) { " For a pattern, add --regex." } else { "" };
    note(format_args!("Found in {}.{hint}", count(found, "record")));
    Ok(Outcome::AllIsWell)
}

/// The ids of the records that match, in the stretch that begins at `first`.
fn find_in(matcher: &Matcher, loaded: &Loaded, first: i64) -> Result<Vec<i64>> {
    let mut select = loaded.database.prepare_cached("SELECT id, bytes FROM _records WHERE id BETWEEN ? AND ?")?;
    let (mut rows, mut ids) = (select.query([first, first + STRETCH - 1])?, Vec::new());
    while let Some(row) = rows.next()? {
        if matcher.matches(row.get_ref(1)?.as_bytes()?) {
            ids.push(row.get(0)?);
        }
    }
    Ok(ids)
}
