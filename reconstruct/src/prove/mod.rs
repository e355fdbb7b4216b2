//! `custos-reconstruct prove`.

mod choice;
pub(crate) mod describe;
mod excerpt;
mod record;
mod witnesses;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use choice::Choice;
use clap::ArgGroup;
use custos_evidence::excerpt::{Excerpt, MAX_EXCERPT_BYTES};
use custos_evidence::{Digest, Name, Span, Timestamp};
use custos_host::cli::terminal::{self, Outcome, count, list};
use custos_host::cli::when::{Calendar, Edge};
use custos_host::fleet::fleet_file::{FLEET_FILE, FleetFile};

use crate::bundle_file::{self, BundleFile};
use crate::case::{self, Case, bundle_path};
use crate::output::Output;

#[derive(clap::Args)]
#[command(
    group(ArgGroup::new("what").required(true).multiple(true).args(["record", "event", "violation", "records", "since", "until", "condition"])),
    group(ArgGroup::new("one").args(["record", "event", "violation", "records", "condition"]).conflicts_with_all(["since", "until"])),
    group(ArgGroup::new("window").multiple(true).args(["since", "until"])),
    group(ArgGroup::new("times").multiple(true).args(["since", "until", "compromised_at"])),
)]
pub(crate) struct Options {
    /// A file that `fetch --bundle` wrote, or the folder of a case
    #[arg(value_name = "BUNDLE")]
    input: PathBuf,
    /// The host, in a case of several
    #[arg(long, conflicts_with = "condition")]
    node: Option<Name>,
    /// The records' source, such as audit
    #[arg(long, required_unless_present = "condition", conflicts_with = "condition")]
    source: Option<Name>,
    /// One record, by its number in that source, from 1, as `query`, `check` and `diff` show it
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    record: Option<u64>,
    /// All records of the audit event that has record N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(1..))]
    event: Option<i64>,
    /// A gateway's record N, at which `check --gateway` finds a violation, with the records that it contradicts
    #[arg(long, value_name = "N")]
    violation: Option<u64>,
    /// The records with these numbers, such as 100-250
    #[arg(long, value_name = "FIRST-LAST", value_parser = parse_numbers)]
    records: Option<Span>,
    /// The records that reached the node from this time on
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// The records that reached the node up to this time
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
    /// Show also the record before that window and the one after it, which prove that nothing at its edges is left out
    #[arg(long, requires = "window", conflicts_with = "one")]
    with_neighbours: bool,
    /// The rows of the table `records` for which this SQL holds, such as "text LIKE '%alice%'"
    #[arg(long = "where", value_name = "CONDITION", allow_hyphen_values = true)]
    condition: Option<String>,
    /// The key generation, if several have a record with that number
    #[arg(long, value_name = "N", conflicts_with = "condition")]
    generation: Option<u32>,
    /// The fleet's public file. Without it, a bundle's word is taken for its fleet
    #[arg(long, value_name = "FILE")]
    fleet: Option<PathBuf>,
    /// Say whether a peer had signed for the records before this time [default: the one that `fetch` was given]
    #[arg(long, value_name = "TIME")]
    compromised_at: Option<String>,
    /// The zone of a time that names none, such as Europe/Berlin or UTC [default: this machine's]
    #[arg(long, requires = "times")]
    zone: Option<String>,
    /// Where to write the proof
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    let Options { input, output, .. } = options;
    case::ensure_spared(input, output)?;
    let compromised_at = options.time("--compromised-at", &options.compromised_at, Edge::Beginning)?;
    let usual_file = input.is_dir().then(|| Path::new(custos_host::DEFAULT_ADMIN_DIR).join(FLEET_FILE));
    let fleet_id = match (&options.fleet, usual_file) {
        (Some(file), _) => Some(FleetFile::read(file)?.id()),
        (None, Some(file)) => {
            Some(FleetFile::read(&file).context("a case needs the fleet's file; give it with --fleet")?.id())
        }
        (None, None) => None,
    };
    let case = fleet_id.filter(|_| input.is_dir()).map(|id| Case::open(input, id)).transpose()?;
    let bundle_of = |node: &Name| if case.is_some() { bundle_path(input, node) } else { input.clone() };
    let node = match &case {
        Some(case) if options.condition.is_none() => Some(node_in(case, options.node.as_ref())?),
        _ => None,
    };
    let bundle = node.as_ref().map_or(input.clone(), bundle_of);
    if let (Some(named), None) = (&options.node, &case) {
        let (account, _) = BundleFile::open(input, fleet_id)?.finish()?;
        ensure!(
            account.logs.iter().all(|log| log.node.name == *named),
            "{} is not the bundle of {named}",
            input.display()
        );
    }
    if let (Some(source), Some(record)) = (&options.source, options.record) {
        let wanted = record::Wanted { source, record, generation: options.generation };
        return record::prove(&bundle, fleet_id, &wanted, compromised_at, output);
    }

    let (fleet_id, mut file) = (fleet_id.map_or_else(|| fleet_of(&bundle), Ok)?, Output::create(output)?);
    let (choice, mut parts, mut size) = (Choice::make(options, case.as_ref(), &bundle, fleet_id)?, Vec::new(), 0);
    let mut compromised_at = compromised_at;
    for (node, chosen) in &choice.nodes {
        let (part, account) =
            excerpt::take(BundleFile::open(&bundle_of(node), Some(fleet_id))?, chosen, choice.is_unbroken, &mut size)?;
        // A case's index has warned already.
        (options.event.or(options.violation.map(u64::cast_signed)).is_none() && options.condition.is_none())
            .then(|| bundle_file::warn_if_lacking(&account));
        compromised_at = compromised_at.or(account.inquiry.and_then(|inquiry| inquiry.compromised_at));
        parts.push(part);
    }
    let bytes = Excerpt::new(parts).encode();
    ensure!(bytes.len() <= MAX_EXCERPT_BYTES, excerpt::TOO_LARGE);
    let (excerpt, sequences) = Excerpt::open(&bytes, &fleet_id).context("the proof would not verify")?;
    file.write(&bytes).and_then(|()| file.finish(false))?;
    terminal::note(describe::summary(&sequences, &fleet_id, compromised_at));
    choice.remarks.iter().for_each(terminal::note);
    let headers = count(excerpt.links().count() as u64, "block");
    terminal::note(format_args!(
        "The proof has {}, and shows no other record. It gives away the headers of {headers}, with each one's size, times and \
         number of records, and the names and keys of the hosts and their witnesses.",
        count(bytes.len() as u64, "byte")
    ));
    let is_broken = choice.is_unbroken
        && (sequences.windows(2).any(|two| two[0].node == two[1].node)
            || sequences.iter().map(|it| it.numbers.count()).sum::<u64>() < choice.records);
    is_broken.then(|| terminal::note("The bundle lacks blocks of that range, so the proof is not complete."));
    Ok(Outcome::finding_if(is_broken))
}

impl Options {
    fn time(&self, flag: &str, typed: &Option<String>, edge: Edge) -> Result<Option<Timestamp>> {
        let Some(typed) = typed else { return Ok(None) };
        let read = Calendar::new(self.zone.as_deref())?.read(typed, edge);
        Ok(Some(read.with_context(|| format!("cannot use {typed:?} as {flag}"))?.0))
    }
}

fn node_in(case: &Case, named: Option<&Name>) -> Result<Name> {
    let nodes = Vec::from_iter(case.bundles().map(|(node, _)| node));
    match (named, &nodes[..]) {
        (Some(node), _) if nodes.contains(&node) => Ok(node.clone()),
        (None, [only]) => Ok((*only).clone()),
        _ => bail!("name one of the case's hosts with --node: {}", list(nodes, 20)),
    }
}

fn fleet_of(path: &Path) -> Result<Digest> {
    let mut bundle = BundleFile::open(path, None)?;
    bundle.next()?;
    match bundle.verifier.roster() {
        Some((fleet, _)) => Ok(*fleet.id()),
        None => bundle.finish().and_then(|_| bail!("{} has no roster", path.display())),
    }
}

fn parse_numbers(text: &str) -> Result<Span> {
    let numbers =
        text.split_once('-').and_then(|(first, last)| Span::new(first.trim().parse().ok()?, last.trim().parse().ok()?));
    numbers.context("write the first and the last number, as in 100-250")
}
