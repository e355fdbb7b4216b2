//! `custos-reconstruct evidence`: the proof behind an alert, as a bundle that holds nothing else.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use custos_evidence::bundle::Inquiry;
use custos_evidence::{Name, NodeId};
use custos_host::cli::terminal::{self, Outcome};

use crate::access::{Access, ReaderOptions};
use crate::bundle_writer::BundleWriter;
use crate::output::Output;
use crate::verdict;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    reader: ReaderOptions,
    /// Whose log
    #[arg(long)]
    node: Name,
    /// Where to write it. `verify` checks it like any bundle
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    options.reader.run(None, async |access| export(access, options).await)
}

async fn export(access: &Access, Options { node, output, .. }: &Options) -> Result<Outcome> {
    let (reader, NodeId { name, generation: latest }) = access.to(node).await?;
    let reader = &reader;
    reader.ensure_not_ours(output)?;
    let mut bundle = BundleWriter::create(
        reader,
        &name,
        Some(Output::create(output)?),
        Inquiry { is_partial: true, ..Inquiry::default() },
    )?;
    for generation in 1..=latest {
        let origin = NodeId { name: name.clone(), generation };
        let mut survey = reader.survey(&origin, true).await?;
        survey.absences().iter().for_each(terminal::note);
        ensure!(
            !survey.answered.is_empty() || reader.has_collector(&survey),
            "no auditor or collector answered; check that this host can reach them"
        );
        survey.findings.retain(|(_, kind), _| kind.is_misconduct());
        if !survey.findings.is_empty() {
            bundle.begin_log(&origin, 1)?;
            survey.findings.into_values().try_for_each(|(_, finding)| bundle.add_finding(finding))?;
        }
    }
    let (account, file) = bundle.seal()?;
    if !account.has_misconduct() {
        terminal::note(format_args!(
            "Nobody who answered has proof that {name} altered, lost or forked blocks, so no file was written."
        ));
        return Ok(Outcome::AllIsWell);
    }
    file.map(|file| file.finish(true)).transpose()?;
    terminal::note(verdict::describe(&account));
    Ok(Outcome::Finding)
}
