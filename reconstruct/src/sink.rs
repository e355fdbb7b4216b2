//! Where `fetch` puts what it gets: the records of one source, a bundle, and the account of both.

use std::io::IsTerminal;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use custos_evidence::attestation::MAX_ATTESTATION_BYTES;
use custos_evidence::block::VerifiedBlock;
use custos_evidence::body::Run;
use custos_evidence::bundle::{Account, Encoder, Entry};
use custos_evidence::{Fleet, Name, NodeId};
use custos_host::enrol_file::attestation_path;
use custos_host::fleet_file::ROSTER_FILE;
use custos_host::{files, terminal};

use crate::fetch::Options;
use crate::output::Output;

/// Takes verified blocks in order.
pub(crate) struct Sink<'a> {
    dir: &'a Path,
    source: Option<&'a Name>,
    has_seen_source: bool,
    pub(crate) records: Option<Output<'a>>,
    pub(crate) bundle: Option<(Output<'a>, Encoder)>,
    pub(crate) account: Account,
}

impl<'a> Sink<'a> {
    pub(crate) fn create(options: &'a Options) -> Result<Self> {
        let records = options.output.as_deref().or(options.bundle.is_none().then_some(Path::new("-")));
        let absolute = |path: Option<&Path>| path.and_then(|path| std::path::absolute(path).ok());
        ensure!(absolute(records) != absolute(options.bundle.as_deref()), "--output and --bundle name the same file");
        for path in records.into_iter().chain(options.bundle.as_deref()) {
            let is_in_dir =
                path.canonicalize().is_ok_and(|path| path.parent() == options.dir.canonicalize().ok().as_deref());
            let is_ours =
                path.ends_with(ROSTER_FILE) || path.extension().is_some_and(|kind| kind == "key" || kind == "toml");
            ensure!(!(is_in_dir && is_ours), "{} is one of the fleet's own files; choose another name", path.display());
        }
        let is_to_terminal = options.output.is_none() && options.bundle.is_none() && std::io::stdout().is_terminal();
        ensure!(
            !is_to_terminal,
            "raw log text could take over this terminal; use --output FILE or a pipe, or insist with --output -"
        );
        let mut bundle = None;
        if let Some(path) = &options.bundle {
            let (mut file, (encoder, preamble)) = (Output::create(path)?, Encoder::begin());
            file.write(&preamble)?;
            bundle = Some((file, encoder));
        }
        let records = records.map(Output::create).transpose()?;
        Ok(Self {
            dir: &options.dir,
            source: options.source.as_ref(),
            has_seen_source: false,
            records,
            bundle,
            account: Account::default(),
        })
    }

    pub(crate) fn add_to_bundle(&mut self, entry: &Entry<'_>) -> Result<()> {
        self.bundle.as_mut().map_or(Ok(()), |(file, encoder)| file.write(&encoder.entry(entry)))
    }

    /// A log is worth having even if its quote has been mislaid. The verdict then says that the quote is absent.
    pub(crate) fn add_attestation(&mut self, origin: &NodeId, fleet: &Fleet) -> Result<()> {
        let Some(digest) = fleet.generation(origin).and_then(|generation| generation.attestation) else {
            return Ok(());
        };
        let encoded = files::read_limited(&attestation_path(self.dir, &digest), MAX_ATTESTATION_BYTES);
        match encoded.and_then(|encoded| Ok(self.account.add_attestation(&encoded, fleet).map(|()| encoded)?)) {
            Ok(encoded) => self.add_to_bundle(&Entry::Attestation(&encoded))?,
            Err(error) => terminal::note(format_args!("Going on without the quote of {origin}: {error:#}.")),
        }
        Ok(())
    }

    pub(crate) fn add_block(&mut self, block: &VerifiedBlock) -> Result<()> {
        self.account.add_block(block)?;
        self.add_to_bundle(&Entry::Block(block.encoded()))?;
        let Some(source) = self.source else { return Ok(()) };
        if !block.sources().iter().any(|(name, _)| name == source || (name.is_own_source() && !self.has_seen_source)) {
            return Ok(());
        }
        block.for_each_run(|run| {
            self.has_seen_source |= run.source == *source || names_source(&run, source);
            match &mut self.records {
                Some(records) if run.source == *source => records.write(run.data),
                _ => Ok(()),
            }
        })
    }

    /// An empty file for a mistyped source would read as "nothing happened".
    pub(crate) fn check_source(&self) -> Result<()> {
        let is_whole = !self.account.is_empty() && !self.account.has_gaps();
        let Some(source) = self.source.filter(|_| is_whole && !self.has_seen_source) else { return Ok(()) };
        let names = self.account.logs.iter().flat_map(|log| log.sources.keys()).filter(|name| !name.is_own_source());
        let names = terminal::list(names, 20);
        let is_open = self.account.logs.last().is_some_and(|log| log.head.is_none());
        bail!(
            "{} has no source {source}; it has {}",
            if is_open { "what was replicated of the log" } else { "the log" },
            if names.is_empty() { "none" } else { &names }
        )
    }
}

/// A source may exist and have no record.
fn names_source(run: &Run<'_>, source: &Name) -> bool {
    let is_that_event = |event: serde_json::Value| {
        (event["event"] == "empty-input" || event["event"] == "source") && event["source"] == source.as_str()
    };
    run.source.is_own_source() && run.records().any(|record| serde_json::from_slice(record).is_ok_and(is_that_event))
}
