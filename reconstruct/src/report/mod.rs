//! `custos-reconstruct report`: a case as one HTML file, with no script and nothing to load.

mod figure;
mod gather;

use std::path::PathBuf;

use anyhow::Result;
use askama::Template;
use custos_evidence::Digest;
use custos_evidence::bundle::{Account, Seal};
use custos_host::cli::terminal::{self, Outcome, time};
use figure::Figure;
use gather::{Excerpt, Gathered};

use crate::bundle_file::{BundleFile, Trust};
use crate::output::{self, Output};
use crate::verdict;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    trust: Trust,
    /// A file that `fetch --bundle` wrote
    bundle: PathBuf,
    /// Where to write the page
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Leave out the last records before each gap and before the end, so that the page holds no log text
    #[arg(long)]
    no_records: bool,
}

pub(crate) fn run(Options { trust, bundle, output, no_records }: &Options) -> Result<Outcome> {
    output::ensure_distinct([bundle.as_path(), output])?;
    let (fleet_id, mut file) = (trust.fleet_id()?, Output::create(output)?);
    let (account, seal) = BundleFile::open(bundle, Some(fleet_id))?.finish()?;
    let mut gathered = gather::gather(BundleFile::open(bundle, Some(fleet_id))?, &account)?;
    gathered.excerpts.retain(|_| !no_records);
    let name = bundle.file_name().unwrap_or_default().to_string_lossy();
    file.write(render(&account, &seal, &fleet_id, &gathered, &name)?.as_bytes()).and_then(|()| file.finish(false))?;
    terminal::note(verdict::headline(&account));
    Ok(Outcome::finding_if(account.verdict().is_finding()))
}

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    account: &'a Account,
    seal: &'a Seal,
    fleet_id: &'a Digest,
    bundle: &'a str,
    node: &'a str,
    /// The verdict, and what it means.
    word: &'a str,
    meaning: &'a str,
    figures: Vec<Figure>,
    excerpts: &'a [Excerpt],
}

fn render(account: &Account, seal: &Seal, fleet_id: &Digest, gathered: &Gathered, bundle: &str) -> Result<String> {
    let node = account.logs.first().map_or("no node", |log| log.node.name.as_str());
    let headline = verdict::headline(account);
    let (word, meaning) = headline.split_once(": ").unwrap_or_default();
    let charts = &gathered.charts;
    let figures = charts.iter().enumerate().map(|(place, it)| Figure::of(it, account, charts.get(place + 1))).collect();
    Ok(Page { account, seal, fleet_id, bundle, node, word, meaning, figures, excerpts: &gathered.excerpts }.render()?)
}

fn is_bad(label: &str) -> bool {
    matches!(label, "Gap" | "Finding" | "Dropped" | "Absent")
}
