//! `custos-reconstruct fetch`.

mod complaints;
mod log;
mod options;
mod records;
mod selection;
mod sink;

use anyhow::{Result, ensure};
use custos_client::archived;
use custos_client::reader::{Manner, Reader};
use custos_evidence::bundle::Inquiry;
use custos_evidence::{NodeId, Span};
use custos_host::cli::terminal::{self, Outcome};
use custos_protocol::wire::Wanted;
pub(crate) use options::Options;
use sink::Sink;

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    let inquiry = options.inquiry()?;
    let mut progress = log::Progress::default();
    let manner = if options.offline { Manner::Offline } else { Manner::Fetch };
    let archive = options.archive.as_ref().map(|address| options.s3.open(address, None)).transpose()?;
    let outcome = options.access.run_with(archive.map(|store| (store, manner)), async |reader| {
        fetch(reader, options, inquiry, &mut progress).await
    });
    // They follow the verdict, so that its first line is the first.
    progress.absences.iter().filter(|_| !options.offline).for_each(terminal::note);
    if options.offline && outcome.as_ref().is_ok_and(|outcome| *outcome == Outcome::Finding) {
        terminal::note("With --offline no node was asked, so a gap says only that the archive lacks those blocks.");
    }
    outcome
}

async fn fetch(reader: &Reader, options: &Options, inquiry: Inquiry, progress: &mut log::Progress) -> Result<Outcome> {
    let NodeId { name, generation: latest } = options.access.node(reader)?;
    ensure!(options.generation <= Some(latest), "the latest generation of {name} is {latest}");
    let only = options.generation.or(options.blocks.map(|_| latest));
    let mut sink = Sink::create(options, inquiry, reader)?;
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
