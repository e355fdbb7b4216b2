//! The flags of `fetch`, and what they ask for.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use custos_archive::Address;
use custos_evidence::bundle::Inquiry;
use custos_evidence::delegation::NamePattern;
use custos_evidence::{Name, Span, Timestamp, Window};
use custos_host::cli::terminal;
use custos_host::cli::when::{Calendar, Edge};

use super::records::Format;
use crate::access::ReaderOptions;
use crate::servers::S3Options;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").args(["source", "bundle", "format", "case"]).required(true).multiple(true))]
pub(crate) struct Options {
    #[command(flatten)]
    pub(super) reader: ReaderOptions,
    /// Whose log. With --case it may be a pattern such as 'web-*', and be repeated
    #[arg(long = "node", value_name = "NODE", required_unless_present = "all")]
    pub(super) nodes: Vec<NamePattern>,
    /// With --case: every node
    #[arg(long, requires = "case", conflicts_with = "nodes")]
    pub(super) all: bool,
    /// Put a bundle of each node into this folder, or add to the case that is there
    #[arg(long, value_name = "DIR", conflicts_with_all = ["source", "output", "format", "bundle", "summary", "blocks", "generation", "branch"])]
    pub(super) case: Option<PathBuf>,
    /// With --case: also fetch the nodes that it has already
    #[arg(long, requires = "case")]
    pub(super) again: bool,
    /// Whose records to write out, such as audit. With --format json, the default is all
    #[arg(long)]
    pub(super) source: Option<Name>,
    /// Where to write the records [default: standard output, unless there is a --bundle]
    #[arg(long, value_name = "FILE")]
    pub(super) output: Option<PathBuf>,
    /// How to write the records [default: raw]
    #[arg(long, value_enum, ignore_case = true)]
    pub(super) format: Option<Format>,
    /// Also write a file from which anyone can verify the log. It holds whole blocks, with every source of the node
    #[arg(long, value_name = "FILE")]
    pub(super) bundle: Option<PathBuf>,
    /// Also write the verdict and the gaps as JSON
    #[arg(long, value_name = "FILE")]
    pub(super) summary: Option<PathBuf>,
    /// From this time on: 2026-03-04, '2026-03-04 15:30', 2026-03-04T15:30:00Z or '2h ago'
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Up to this time. A date includes that whole day [default: now]
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Say which records peers had signed for before this time
    #[arg(long, value_name = "TIME")]
    compromised_at: Option<String>,
    /// The zone of times that name none, such as Europe/Berlin or UTC [default: this machine's]
    #[arg(long)]
    zone: Option<String>,
    /// Only these blocks, such as 120-180, 120- or 120
    #[arg(long, value_name = "RANGE", value_parser = parse_blocks, conflicts_with_all = ["since", "until"])]
    pub(super) blocks: Option<Span>,
    /// Only this key generation [default: all, or the latest with --blocks]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) generation: Option<u32>,
    /// Which branch of a forked log to follow. They are listed when there is a fork
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) branch: u16,
    /// Ask every node for findings and blocks, and not only the holders that a collector names
    #[arg(long)]
    pub(super) ask_everyone: bool,
    /// Take what no holder has from this archive: a folder, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "WHERE")]
    pub(super) archive: Option<Address>,
    /// Use the archive alone, and ask no member of the fleet
    #[arg(long, requires = "archive")]
    pub(super) offline: bool,
    #[command(flatten)]
    pub(super) s3: S3Options,
}

impl Options {
    /// `--since '2h ago'` is another time at each run, so a case goes by the words.
    pub(super) fn window_as_typed(&self) -> String {
        let flags = [
            ("since", &self.since),
            ("until", &self.until),
            ("compromised-at", &self.compromised_at),
            ("zone", &self.zone),
        ];
        Vec::from_iter(flags.into_iter().filter_map(|(flag, typed)| Some(format!("--{flag} {}", typed.as_ref()?))))
            .join(" ")
    }

    /// Says how each time was understood.
    pub(super) fn inquiry(&self) -> Result<Inquiry> {
        let is_partial = self.blocks.is_some() || self.since.is_some() || self.until.is_some();
        if [&self.since, &self.until, &self.compromised_at].iter().all(|typed| typed.is_none()) {
            return Ok(Inquiry { is_partial, ..Inquiry::default() });
        }
        let calendar = Calendar::new(self.zone.as_deref())?;
        let read = |flag: &str, typed: &Option<String>, edge| -> Result<Option<Timestamp>> {
            let Some(typed) = typed else { return Ok(None) };
            let (time, understood) =
                calendar.read(typed, edge).with_context(|| format!("cannot use {typed:?} as {flag}"))?;
            terminal::note(format_args!("{flag} is {understood}"));
            Ok(Some(time))
        };
        let (since, until) = (read("--since", &self.since, Edge::Beginning)?, read("--until", &self.until, Edge::End)?);
        ensure!(since <= Some(calendar.now()), "--since is in the future; is --zone right?");
        let window = Window {
            since: since.unwrap_or_default(),
            until: until.map_or(calendar.now(), |it| it.min(calendar.now())),
        };
        ensure!(window.since <= window.until, "--since is after --until");
        let compromised_at = read("--compromised-at", &self.compromised_at, Edge::Beginning)?;
        Ok(Inquiry { is_partial, window: since.or(until).map(|_| window), compromised_at })
    }
}

fn parse_blocks(text: &str) -> Result<Span> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let last = if last.trim().is_empty() { Some(Span::MAX) } else { last.trim().parse().ok() };
    let blocks = first.trim().parse().ok().zip(last).and_then(|(first, last)| Span::new(first, last));
    blocks.context("write block numbers from 1, the lower first, such as 120-180, 120- or 120")
}
