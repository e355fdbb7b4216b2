//! `custos-gateway rebuild`. The host cannot read its own encrypted log, so a reader has to fetch the records.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use custos_host::cli::terminal::{self, count};
use custos_host::os::process;
use custos_invariants::Module;
use serde::Deserialize;

use crate::config::Config;
use crate::sealing::store::{self, DATABASE_FILE, Store};

/// A record has 1 MiB, which JSON may spell six times as long.
const MAX_LINE_BYTES: u64 = 8 << 20;
const HOW: &str = "give what `custos-reconstruct fetch --source SOURCE --format json` writes";

#[derive(Deserialize)]
struct Fetched {
    node: String,
    generation: u32,
    source: String,
    number: u64,
    #[serde(default)]
    text: String,
}

pub(crate) fn run(config: &Config, records: &Path) -> Result<()> {
    let input: Box<dyn Read> = match records.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(records).with_context(|| format!("cannot read {}", records.display()))?),
    };
    let dir = &config.sealing.dir;
    process::become_owner_of(dir)?;
    let _lock = store::lock(dir)?;
    let scratch = tempfile::tempdir_in(dir)?;
    let mut store = Store::open(&scratch.path().join(DATABASE_FILE))?;
    let (mut log, mut applied) = (None, 0);
    let numbered = read(BufReader::new(input)).map(|record| {
        let Fetched { node, generation, source, number, text } = record?;
        let own = (node, generation, source);
        ensure!(
            *log.get_or_insert_with(|| own.clone()) == own,
            "the records are of several logs; fetch one --source and one --generation"
        );
        applied += 1;
        Ok((number, text))
    });
    store.apply(numbered)?;
    let ((node, _, source), sealed) = log
        .zip(store.module().map(Module::name))
        .with_context(|| format!("there is no record of a gateway that names its module; {HOW}"))?;
    let own = config.module.as_ref().map_or("none", |module| module.definition().name());
    ensure!(
        sealed == own,
        "{source} of {node} is of the module {sealed}, not {own}; fetch this gateway's own --source"
    );
    // They have raised their alerts, or `custos-reconstruct check` lists them.
    store.findings.mark_as_told();
    store.apply::<String>([])?;
    let (last, violations) = (store.coverage().last, store.findings.violations);
    drop(store);

    for ending in ["-wal", "-shm"] {
        let _ = fs::remove_file(dir.join(format!("{DATABASE_FILE}{ending}")));
    }
    fs::rename(scratch.path().join(DATABASE_FILE), dir.join(DATABASE_FILE))?;
    terminal::note(format_args!(
        "Rebuilt from {} in {source} of {node}, up to record {last}. They show {}.",
        count(applied, "record"),
        count(violations, "violation")
    ));
    Ok(())
}

fn read(mut input: impl BufRead) -> impl Iterator<Item = Result<Fetched>> {
    let lines = std::iter::from_fn(move || {
        let mut line = String::new();
        input.by_ref().take(MAX_LINE_BYTES).read_line(&mut line).map(|size| (size > 0).then_some(line)).transpose()
    });
    let parse = |(line, number): (io::Result<String>, u64)| {
        let record = line.ok().and_then(|line| serde_json::from_str(line.trim_start_matches('\u{feff}')).ok());
        record.with_context(|| format!("line {number} is no record; {HOW}"))
    };
    lines.zip(1..).filter(|(line, _)| !line.as_ref().is_ok_and(|line| line.trim().is_empty())).map(parse)
}
