//! `custos-reconstruct fetch`.

mod case;
mod complaints;
mod log;
mod options;
mod records;
mod selection;
mod sink;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use custos_client::archived;
use custos_client::reader::Manner;
use custos_evidence::bundle::{Account, Inquiry};
use custos_evidence::{Name, NodeId, Span};
use custos_host::cli::terminal::{self, Outcome};
use custos_protocol::wire::Wanted;
pub(crate) use options::Options;
use sink::Sink;

use crate::access::Access;

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    let inquiry = options.inquiry()?;
    let manner = if options.offline { Manner::Offline } else { Manner::Fetch };
    let archive = options.archive.as_ref().map(|address| options.s3.open(address, None)).transpose()?;
    let archive = archive.map(|store| (store, manner));
    if let Some(dir) = &options.case {
        return options.reader.run(archive, async |access| case::fetch(access, options, inquiry, dir).await);
    }
    let name = options.nodes.first().filter(|_| options.nodes.len() == 1).and_then(|pattern| pattern.as_name());
    let name = name.context("name one node, or give --case DIR for several")?;
    let (target, mut progress) = (Target { name: &name, bundle: options.bundle.as_deref() }, log::Progress::default());
    let outcome = options.reader.run(archive, async |access| {
        let account = fetch(access, options, target, inquiry, &mut progress).await?;
        Ok(Outcome::finding_if(account.verdict().is_finding()))
    });
    // They follow the verdict, so that its first line is the first.
    progress.absences.iter().filter(|_| !options.offline).for_each(terminal::note);
    if options.offline && outcome.as_ref().is_ok_and(|outcome| *outcome == Outcome::Finding) {
        terminal::note("With --offline no node was asked, so a gap says only that the archive lacks those blocks.");
    }
    outcome
}

/// Whose log, and where its bundle goes.
#[derive(Clone, Copy)]
struct Target<'a> {
    name: &'a Name,
    bundle: Option<&'a Path>,
}

async fn fetch(
    access: &Access,
    options: &Options,
    target: Target<'_>,
    inquiry: Inquiry,
    progress: &mut log::Progress,
) -> Result<Account> {
    let (reader, NodeId { name, generation: latest }) = access.to(target.name).await?;
    let reader = &reader;
    ensure!(options.generation <= Some(latest), "the latest generation of {name} is {latest}");
    let only = options.generation.or(options.blocks.map(|_| latest));
    let mut sink = Sink::create(options, target, inquiry, reader)?;
    let window = sink.selection.as_ref().map(|selection| Wanted::Window(selection.widened()));
    let wanted = window.or(options.blocks.or(Span::new(1, Span::MAX)).map(Wanted::Blocks));
    let mut anyone_answered = false;
    for generation in (1..=latest).filter(|generation| only.is_none_or(|only| only == *generation)) {
        let origin = NodeId { name: name.clone(), generation };
        let mut survey = match wanted.filter(|_| !options.ask_everyone) {
            Some(wanted) => reader.survey_for(&origin, wanted).await,
            None => reader.survey(&origin, true).await?,
        };
        anyone_answered |= archived::add_to_survey(reader, &origin, &mut survey).await? || survey.has_any_answer();
        progress.note_absences(&survey);
        log::fetch(reader, origin, survey, options, &mut sink, progress).await?;
    }
    ensure!(anyone_answered || !options.offline, "the archive has no block of {name}");
    ensure!(
        anyone_answered,
        "no node answered; check that they are running, that this host can reach them, and that this reader is not revoked"
    );
    let (branch, branches) = (usize::from(options.branch), progress.branches.max(1));
    ensure!(branch <= branches, "there is no branch {branch}; the log has {branches}");
    sink.finish(reader)
}
