//! Writes the records that were asked for, as they are or as JSON lines.

use anyhow::Result;
use custos_evidence::body::Run;
use custos_evidence::header::Header;
use custos_evidence::{Name, Timestamp};
use custos_host::cli::terminal::harmless;
use custos_host::cli::when::precise;
use serde::Serialize;

use crate::output::Output;
use crate::summary::Bytes;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Format {
    /// The bytes as they were logged
    Raw,
    /// One object a line, with each record's source, number, times and block
    Json,
}

pub(super) struct Records<'a> {
    pub(super) output: Output<'a>,
    pub(super) format: Format,
    pub(super) compromised_at: Option<Timestamp>,
    pub(super) written: u64,
}

/// `docs/commands.md` describes the fields.
#[derive(Serialize)]
struct RecordJson<'a> {
    node: &'a Name,
    generation: u32,
    block: u64,
    source: &'a Name,
    number: u64,
    time: &'a str,
    witnessed: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    before_compromise: Option<bool>,
    #[serde(flatten)]
    bytes: Bytes<'a>,
}

impl Records<'_> {
    pub(super) fn write(
        &mut self,
        header: &Header,
        witnessed: Option<Timestamp>,
        run: &Run<'_>,
        mut is_wanted: impl FnMut(&[u8]) -> bool,
    ) -> Result<()> {
        let times = (self.format == Format::Json).then(|| (precise(run.time), witnessed.map(precise)));
        let before_compromise = self.compromised_at.map(|at| witnessed.is_some_and(|witnessed| witnessed < at));
        for (number, record) in (run.first_number..).zip(run.records()).filter(|(_, record)| is_wanted(record)) {
            self.written += 1;
            let Some((time, witnessed)) = &times else {
                self.output.write(record)?;
                continue;
            };
            let (node, generation, block, source) =
                (&header.node.name, header.node.generation, header.number, &run.source);
            let (witnessed, bytes) = (witnessed.as_deref(), Bytes::of(record));
            let json =
                RecordJson { node, generation, block, source, number, time, witnessed, before_compromise, bytes };
            self.output.write((harmless(&serde_json::to_string(&json)?) + "\n").as_bytes())?;
        }
        Ok(())
    }
}
