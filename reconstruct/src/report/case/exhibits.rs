//! The records behind the trace, word for word, and the files that the investigator attaches.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use custos_evidence::{Digest, proof};
use custos_host::cli::terminal::one_line;

use crate::bundle_file;
use crate::database::Loaded;
use crate::trace::graph::{Citation, Trace};
use crate::trace::shortened;

const MAX_QUOTES: usize = 60;
/// Of one event.
const MAX_RECORDS: usize = 12;
const MAX_RECORD_CHARACTERS: usize = 1200;
const MAX_PROOF_LINES: usize = 120;

pub(super) struct Quote {
    /// From 1.
    pub(super) step: usize,
    pub(super) node: String,
    /// Each one's citation and text.
    pub(super) records: Vec<(String, String)>,
}

pub(super) struct Attachment {
    pub(super) name: String,
    /// What `verify` says, if it is a proof.
    pub(super) verified: Option<String>,
}

/// For each step that leads to the start: its records, with the arguments and the address of their events.
pub(super) fn quote(loaded: &Loaded, trace: &Trace) -> Result<Vec<Quote>> {
    let mut select = loaded.database.prepare(&format!(
        "SELECT number, bytes FROM _records WHERE id = ?1 OR id IN (SELECT record FROM _parts WHERE type IN \
         ('SYSCALL', 'EXECVE', 'SOCKADDR') AND event = (SELECT event FROM _parts WHERE record = ?1)) ORDER BY id LIMIT {MAX_RECORDS}"
    ))?;
    let mut quotes = Vec::new();
    let on_the_way =
        (1..).zip(&trace.steps).zip(trace.leads_to_start()).filter_map(|(step, leads)| leads.then_some(step));
    for (number, step) in on_the_way.take(MAX_QUOTES) {
        let mut records = Vec::new();
        for cited in &step.records {
            for row in select.query_map([cited.id], |row| row.try_into())? {
                let (number, bytes): (i64, Vec<u8>) = row?;
                let text = shortened(String::from_utf8_lossy(&bytes).trim_end(), MAX_RECORD_CHARACTERS);
                let record = (Citation { number, ..cited.clone() }.to_string(), text);
                records.extend((!records.contains(&record)).then_some(record));
            }
        }
        quotes.push(Quote { step: number, node: step.node().into(), records });
    }
    Ok(quotes)
}

impl Attachment {
    /// A proof that does not hold is an error, so that no report shows one.
    pub(super) fn read(path: &Path, fleet_id: &Digest) -> Result<Self> {
        let mut beginning = Vec::new();
        let read = bundle_file::open(path)?.take(proof::MAGIC.len() as u64).read_to_end(&mut beginning);
        read.with_context(|| format!("cannot read {}", path.display()))?;
        let verified = (beginning == proof::MAGIC).then(|| crate::verify::check(path, *fleet_id, false)).transpose()?;
        let shorten = |(text, _): (String, _)| {
            let lines = text.lines().take(MAX_PROOF_LINES).map(|line| shortened(line, MAX_RECORD_CHARACTERS));
            let rest = text.lines().nth(MAX_PROOF_LINES).map(|_| "… `verify` prints the rest.".into());
            Vec::from_iter(lines.chain(rest)).join("\n")
        };
        Ok(Self { name: one_line(&path.to_string_lossy()), verified: verified.map(shorten) })
    }
}
