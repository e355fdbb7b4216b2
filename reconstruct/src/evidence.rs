//! `custos-reconstruct evidence`: the proof behind an alert, as a bundle that holds nothing else.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use custos_client::reader::Reader;
use custos_evidence::NodeId;
use custos_evidence::bundle::Inquiry;
use custos_host::cli::terminal::{self, Outcome};

use crate::access::Access;
use crate::case_file::CaseFile;
use crate::output::Output;
use crate::verdict;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    access: Access,
    /// Where to write it. `verify` checks it like any bundle
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    options.access.run(async |reader| export(reader, options).await)
}

async fn export(reader: &Reader, Options { access, output }: &Options) -> Result<Outcome> {
    let NodeId { name, generation: latest } = access.node(reader)?;
    reader.ensure_not_ours(output)?;
    let mut case = CaseFile::create(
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
            case.begin_log(&origin, 1)?;
            survey.findings.into_values().try_for_each(|(_, finding)| case.add_finding(finding))?;
        }
    }
    let (account, file) = case.seal()?;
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
