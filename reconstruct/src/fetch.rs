//! `custos-reconstruct fetch`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::bundle::Entry;
use custos_evidence::{Member, Name, NodeId, SecretKey};
use custos_host::terminal::{self, Outcome};
use custos_host::{DEFAULT_ADMIN_DIR, READER_KEY_FILE, files, text};
use custos_net::StopSignal;

use crate::sink::Sink;
use crate::survey::{Reader, Survey};
use crate::{log_fetch, verdict};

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
    /// Which branch of a forked log to follow. They are listed when there is a fork
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    branch: u16,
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
    let (mut anyone_answered, mut branches, branch) = (false, 1, usize::from(options.branch));
    for generation in 1..=node.id().generation {
        let origin = NodeId { name: node.name.clone(), generation };
        let survey = reader.survey(&origin, true).await?;
        anyone_answered |= survey.head.is_some() || !survey.holdings.is_empty();
        report_absences(&survey);
        branches = branches.max(log_fetch::run(reader, origin, survey, branch, &mut sink).await?);
    }
    ensure!(anyone_answered, "no node answered; check that they are running and that this host can reach them");
    ensure!(branch <= branches, "there is no branch {branch}; the log has {branches}");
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
