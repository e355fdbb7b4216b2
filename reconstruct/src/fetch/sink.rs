//! Where `fetch` puts what it gets: the records, a bundle, and the account of both.

use std::io::IsTerminal;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use custos_client::reader::Reader;
use custos_client::resume::Resume;
use custos_evidence::audit::Receipt;
use custos_evidence::block::VerifiedBlock;
use custos_evidence::body::Run;
use custos_evidence::bundle::{Account, Inquiry};
use custos_evidence::{Name, Signed, Timestamp};
use custos_host::cli::terminal::{self, count};

use super::records::{Format, Records};
use super::selection::{Place, Selection};
use super::{Options, Target};
use crate::bundle_writer::BundleWriter;
use crate::output::{self, Output};
use crate::{summary, verdict};

/// A block of the chosen branch, with what its holders signed for it.
pub(super) struct Fetched {
    pub(super) block: VerifiedBlock,
    pub(super) place: Place,
    /// The time of its first receipt.
    pub(super) witnessed: Option<Timestamp>,
    /// Those that end with it.
    pub(super) receipts: Vec<Signed<Receipt>>,
}

/// Takes verified blocks in order.
pub(super) struct Sink<'a> {
    pub(super) bundle: BundleWriter<'a>,
    pub(super) selection: Option<Selection>,
    pub(super) resume: Option<Arc<Resume>>,
    source: Option<&'a Name>,
    has_seen_source: bool,
    pub(super) is_one_of_many: bool,
    misdated_blocks: u64,
    records: Option<Records<'a>>,
    summary: Option<Output<'a>>,
}

impl<'a> Sink<'a> {
    pub(super) fn create(
        options: &'a Options,
        Target { name, bundle }: Target<'a>,
        inquiry: Inquiry,
        reader: &'a Reader,
    ) -> Result<Self> {
        let Options { source, output, summary, .. } = options;
        let (format, records) =
            (options.format.unwrap_or(Format::Raw), output.as_deref().or(bundle.is_none().then_some(Path::new("-"))));
        ensure!(
            records.is_none() || source.is_some() || format == Format::Json,
            "raw output is of one source; name it with --source"
        );
        let is_raw_to_terminal =
            output.is_none() && records.is_some() && format == Format::Raw && std::io::stdout().is_terminal();
        ensure!(
            !is_raw_to_terminal,
            "raw log text could take over this terminal; use --output FILE or a pipe, or insist with --output -"
        );
        let paths = [records, bundle, summary.as_deref()];
        output::ensure_distinct(paths.into_iter().flatten())?;
        paths.into_iter().flatten().try_for_each(|path| reader.ensure_not_ours(path))?;

        let resumable = [bundle, records].into_iter().flatten().find(|path| output::is_regular(path));
        let resume = resumable.map(Resume::open).transpose()?.map(Arc::new);
        let create = |path: Option<&'a Path>| {
            path.map(if resume.is_some() { Output::create_again } else { Output::create }).transpose()
        };
        Ok(Self {
            bundle: BundleWriter::create(reader, name, create(bundle)?, inquiry)?,
            selection: inquiry
                .window
                .map(|window| Selection::new(window, reader.fleet().roster().parameters.timeout())),
            source: source.as_ref(),
            has_seen_source: false,
            is_one_of_many: options.case.is_some(),
            misdated_blocks: 0,
            records: create(records)?.map(|output| Records {
                output,
                format,
                compromised_at: inquiry.compromised_at,
                written: 0,
            }),
            summary: create(summary.as_deref())?,
            resume,
        })
    }

    pub(super) fn add_block(&mut self, Fetched { block, place, witnessed, receipts }: Fetched) -> Result<()> {
        self.bundle.add_block(&block)?;
        receipts.into_iter().try_for_each(|receipt| self.bundle.add_receipt(receipt))?;
        self.misdated_blocks += u64::from(place == Place::WithinByWitness);
        let is_wanted = |name: &Name| self.source.is_none_or(|source| source == name);
        let is_looking = self.source.is_some() && !self.has_seen_source;
        if !block.sources().iter().any(|(name, _)| (is_wanted(name) && self.records.is_some()) || is_looking) {
            return Ok(());
        }
        block.for_each_run(|run| {
            self.has_seen_source |=
                self.source.is_some_and(|source| run.source == *source || names_source(&run, source));
            let Some(records) = self.records.as_mut().filter(|_| is_wanted(&run.source)) else { return Ok(()) };
            let selection = &mut self.selection;
            records.write(block.header(), witnessed, &run, |record| {
                selection.as_mut().is_none_or(|it| it.takes(place, run.time, record))
            })
        })
    }

    pub(super) fn finish(self, reader: &Reader) -> Result<Account> {
        self.check_source().inspect_err(|_| self.resume.iter().for_each(|resume| resume.remove()))?;
        let (mut account, bundle) = self.bundle.seal()?;
        if let (Some(source), None) = (self.source, &bundle) {
            account.forget_drops_outside(source);
        }
        let (written, mut summary) = (self.records.as_ref().map(|records| records.written), self.summary);
        summary.iter_mut().try_for_each(|file| {
            file.write((summary::of_bundle(&account, reader.fleet().id(), None)? + "\n").as_bytes())
        })?;
        if !self.is_one_of_many {
            terminal::note(verdict::describe(&account));
        }
        let is_finding = account.verdict().is_finding();
        let may_be_worse = is_finding || account.is_excerpt();
        let files =
            [(bundle, may_be_worse), (self.records.map(|records| records.output), may_be_worse), (summary, false)];
        output::finish_together(
            files.into_iter().filter_map(|(file, may_be_worse)| Some((file?, may_be_worse))).collect(),
        )?;
        self.resume.iter().for_each(|resume| resume.remove());

        if self.misdated_blocks > 0 {
            terminal::note(format_args!(
                "Taken whole by its auditors' clocks: {} whose own dates do not fit, as after a clock step or a time offline.",
                count(self.misdated_blocks, "block")
            ));
        }
        written.iter().for_each(|written| terminal::note(format_args!("Wrote {}.", count(*written, "record"))));
        if self.selection.is_some() && !self.is_one_of_many {
            terminal::note(
                "The window goes by when records reached the node, not by the dates in them. The counts above include \
                 the blocks at its edges.",
            );
        }
        Ok(account)
    }

    /// An empty file for a mistyped source would read as "nothing happened".
    fn check_source(&self) -> Result<()> {
        let account = &self.bundle.account;
        let Some(source) = self.source.filter(|_| !account.is_empty() && !self.has_seen_source) else { return Ok(()) };
        let names = account.logs.iter().flat_map(|log| log.sources.keys()).filter(|name| !name.is_own_source());
        let names = Some(terminal::list(names, 20)).filter(|names| !names.is_empty()).unwrap_or("none".into());
        if account.has_gaps() || account.is_excerpt() {
            terminal::note(format_args!("No block here has a source {source}. They have: {names}."));
            return Ok(());
        }
        let is_open = account.logs.last().is_some_and(|log| log.head.is_none());
        bail!(
            "{} has no source {source}; it has {names}",
            if is_open { "what was replicated of the log" } else { "the log" }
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
