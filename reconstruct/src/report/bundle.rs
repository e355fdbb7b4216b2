//! The report on one bundle.

use std::path::Path;

use anyhow::Result;
use askama::Template;
use custos_evidence::Digest;
use custos_evidence::bundle::{Account, Seal};
use custos_host::cli::terminal::{self, Outcome, time};

use super::figure::{self, Figure};
use super::gather::{self, Excerpt, Gathered};
use crate::bundle_file::BundleFile;
use crate::verdict;

pub(super) fn write(bundle: &Path, fleet_id: Digest, no_records: bool) -> Result<(String, Outcome)> {
    let (account, seal) = BundleFile::open(bundle, Some(fleet_id))?.finish()?;
    let mut gathered = gather::gather(BundleFile::open(bundle, Some(fleet_id))?, &account)?;
    gathered.excerpts.retain(|_| !no_records);
    let page =
        render(&account, &seal, &fleet_id, &gathered, &bundle.file_name().unwrap_or_default().to_string_lossy())?;
    terminal::note(verdict::headline(&account));
    Ok((page, Outcome::finding_if(account.verdict().is_finding())))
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

pub(super) fn is_bad(label: &str) -> bool {
    matches!(label, "Gap" | "Finding" | "Dropped" | "Absent")
}
