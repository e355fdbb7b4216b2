//! `custos-reconstruct fetch`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::audit::Sighting;
use custos_evidence::bundle::{Entry, GapCause};
use custos_evidence::finding::{Finding, Kind};
use custos_evidence::{Member, Name, NodeId, SecretKey, Span};
use custos_host::terminal::{self, Outcome};
use custos_host::{DEFAULT_ADMIN_DIR, READER_KEY_FILE, files, text};
use custos_net::StopSignal;

use crate::download::{Download, Piece};
use crate::holders::Holders;
use crate::output;
use crate::sink::Sink;
use crate::survey::{Reader, Survey};
use crate::verdict;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The administrator's folder, or a reader's own from `custos-reconstruct init`
    #[arg(long, default_value = DEFAULT_ADMIN_DIR)]
    pub(crate) dir: PathBuf,
    /// Whose log to rebuild
    #[arg(long)]
    node: Name,
    /// Whose records to write out, exactly as they were fed
    #[arg(long, required_unless_present = "bundle")]
    pub(crate) source: Option<Name>,
    /// Where to write the records [default: standard output, unless there is a --bundle]
    #[arg(long, value_name = "FILE", requires = "source")]
    pub(crate) output: Option<PathBuf>,
    /// Also write a file from which anyone can verify the log. It holds every source of the node
    #[arg(long, value_name = "FILE")]
    pub(crate) bundle: Option<PathBuf>,
    /// How long to wait for a node before turning to another
    #[arg(long, default_value = "5s", value_parser = text::parse_duration)]
    timeout: Duration,
}

pub(crate) fn run(options: Options) -> Result<Outcome> {
    custos_host::process::prepare_for_transfers();
    let dir = &options.dir;
    ensure!(
        dir.join(READER_KEY_FILE).try_exists().unwrap_or(true),
        "{} has no {READER_KEY_FILE}; give --dir the administrator's folder",
        dir.display()
    );
    ensure!(
        (Duration::from_millis(10)..=Duration::from_secs(3600)).contains(&options.timeout),
        "--timeout must be between 10ms and 1h"
    );
    let key = files::read_key(&dir.join(READER_KEY_FILE))?;
    custos_net::run(async {
        let reader = Reader::connect(dir, key.clone(), options.timeout).await?;
        let mut stop_signal = StopSignal::listen()?;
        tokio::select! {
            outcome = fetch(&reader, &key, &options) => outcome,
            () = stop_signal.wait() => bail!("interrupted; no file was written"),
        }
    })
}

async fn fetch(reader: &Reader, key: &SecretKey, options: &Options) -> Result<Outcome> {
    let fleet = reader.fleet();
    let Some(Member::Reader(me)) = fleet.member(&key.public()) else {
        bail!("the roster does not list {} as a reader's key", options.dir.join(READER_KEY_FILE).display());
    };
    let node = fleet.node(&options.node).with_context(|| {
        let names = terminal::list(fleet.roster().nodes.iter().map(|node| &node.name), 20);
        format!("the roster has no node {}; it has {}", options.node, if names.is_empty() { "none" } else { &names })
    })?;
    let mut sink = Sink::create(options)?;
    sink.add_to_bundle(&Entry::Roster(&reader.roster.encoded))?;
    let mut anyone_answered = false;
    for generation in 1..=node.id().generation {
        let origin = NodeId { name: node.name.clone(), generation };
        let survey = reader.survey(&origin, true).await?;
        anyone_answered |= survey.head.is_some() || !survey.holdings.is_empty();
        report_absences(&survey);
        fetch_log(reader, origin, survey, &mut sink).await?;
    }
    ensure!(anyone_answered, "no node answered; check that they are running and that this host can reach them");
    sink.check_source()?;

    let Sink { records, bundle, mut account, .. } = sink;
    if let (Some(source), None) = (&options.source, &bundle) {
        account.forget_drops_outside(source);
    }
    let may_be_worse = verdict::outcome(&account) == Outcome::Finding;
    if let Some((mut file, encoder)) = bundle {
        file.write(&encoder.seal(me.name.clone(), custos_host::now(), key))?;
        file.finish(may_be_worse)?;
    }
    records.map(|records| records.finish(may_be_worse)).transpose()?;
    terminal::note(verdict::describe(&account));
    Ok(verdict::outcome(&account))
}

fn report_absences(survey: &Survey) {
    if let [(name, error)] = survey.silent.as_slice() {
        terminal::note(format_args!("No answer from {name}: {error}."));
    } else if let Some((name, error)) = survey.silent.first() {
        let names = terminal::list(survey.silent.iter().map(|(name, _)| name), 20);
        terminal::note(format_args!("No answer from {names}. For {name}, {error}."));
    }
    for (name, error) in &survey.silent_collectors {
        terminal::note(format_args!("No answer from {name}, so only what the nodes know is used: {error}."));
    }
    if survey.omitted_findings > 0 {
        terminal::note(format_args!(
            "Too large to include: {}.",
            terminal::count(survey.omitted_findings, "further finding")
        ));
    }
}

async fn fetch_log(reader: &Reader, origin: NodeId, mut survey: Survey, sink: &mut Sink<'_>) -> Result<()> {
    // A node that has recovered may still have its earlier generations on its disk.
    let has_recovered = reader.fleet().node(&origin.name).is_some_and(|node| node.is_active() && node.id() != origin);
    let own =
        survey.head.as_ref().map(|head| head.unchecked().header.number).or(has_recovered.then_some(survey.highest));
    let own = own.and_then(|last| Span::new(1, last));
    let mut holders = Holders::new(origin.clone(), own);
    for (name, holdings) in std::mem::take(&mut survey.holdings) {
        holders.add(name, 1, holdings, reader.fleet());
    }
    sink.account.begin_log(origin.clone(), 1, reader.fleet())?;
    sink.add_to_bundle(&Entry::Log { node: origin.clone(), first: 1 })?;
    sink.add_attestation(&origin, reader.fleet())?;
    for (proven, finding) in survey.findings.values() {
        sink.account.add_finding(proven.clone())?;
        sink.add_to_bundle(&Entry::Finding(finding.clone()))?;
    }

    let progress = output::progress_bar(survey.highest, "{bar:40} {human_pos}/{human_len} blocks, {eta} left");
    let (mut download, mut last_header) =
        (Download::new(reader.clone(), origin, holders, Span::new(1, survey.highest)), None);
    while let Some(piece) = download.next().await? {
        match piece {
            Piece::Block(block) => {
                sink.add_block(&block)?;
                // No auditor may have met the other branch yet.
                for (_, rival) in
                    survey.sightings.extract_if(.., |_, seen| seen.unchecked().conflicts_with(block.header()))
                {
                    let fork = Finding::Conflict(rival, Sighting::Header(block.signed_header().clone()));
                    sink.account.add_finding(fork.verify(reader.fleet(), &mut Default::default())?)?;
                    sink.add_to_bundle(&Entry::Finding(fork))?;
                }
                let receipts = download.take_receipts(block.header().number);
                for receipt in receipts.into_iter().filter(|receipt| receipt.unchecked().ends_with(block.header())) {
                    sink.account.add_receipt(receipt.unchecked())?;
                    sink.add_to_bundle(&Entry::Receipt(receipt))?;
                }
                progress.inc(1);
                last_header = Some(block.header().clone());
            }
            Piece::Gap(gap) => {
                let is_anyone_offline = !survey.silent.is_empty() || download.has_lost_a_holder();
                for (blocks, cause) in explain_gap(gap, &survey, is_anyone_offline) {
                    sink.account.add_gap(blocks, cause)?;
                    sink.add_to_bundle(&Entry::Gap { blocks, cause })?;
                }
                download.take_receipts(gap.last());
                progress.inc(gap.count());
                last_header = None;
            }
        }
    }
    if let Some(head) = survey.head.filter(|head| last_header.as_ref() == Some(&head.unchecked().header)) {
        sink.account.add_head(head.unchecked())?;
        sink.add_to_bundle(&Entry::Head(head))?;
    }
    Ok(())
}

/// Cuts a gap where its cause changes.
fn explain_gap(gap: Span, survey: &Survey, is_anyone_offline: bool) -> Vec<(Span, GapCause)> {
    let unproven = if is_anyone_offline { GapCause::HolderOffline } else { GapCause::NoCopy };
    let (mut parts, mut next) = (Vec::new(), gap.first());
    for (blocks, kind) in survey.findings.keys() {
        let cause = match kind {
            Kind::Tampered => GapCause::Tampered,
            Kind::Missing => GapCause::Lost,
            Kind::Fork | Kind::UncleanRestart | Kind::RecordsDropped => continue,
        };
        if let Some(proven) = Span::new(next, gap.last()).and_then(|rest| rest.overlap(*blocks)) {
            parts.extend(Span::new(next, proven.first() - 1).map(|before| (before, unproven)));
            parts.push((proven, cause));
            next = proven.last() + 1;
        }
    }
    parts.extend(Span::new(next, gap.last()).map(|rest| (rest, unproven)));
    parts
}
