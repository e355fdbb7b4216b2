//! `custos-reconstruct report`: a case as one HTML file, with no script and nothing to load.

mod figure;
mod gather;

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use custos_evidence::Digest;
use custos_evidence::bundle::{Account, Seal};
use custos_host::html::Text;
use custos_host::terminal::{self, Outcome, time};

use crate::bundle_file::{BundleFile, Trust};
use crate::output::{self, Output};
use crate::verdict;
use gather::Gathered;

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

fn render(account: &Account, seal: &Seal, fleet_id: &Digest, gathered: &Gathered, bundle: &str) -> Result<String> {
    let node = account.logs.first().map_or("no node", |log| log.node.name.as_str());
    let headline = verdict::headline(account);
    let (word, meaning) = headline.split_once(": ").unwrap_or_default();
    let mut out = format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\
         <title>Case report: {node}</title><style>{}</style><h1>Case report: {node}</h1>\
         <p class='verdict {}'><b>{word}:</b> {}</p>",
        include_str!("style.css"),
        if account.verdict().is_finding() { "bad" } else { "good" },
        Text(meaning)
    );
    verdict::describe_window(account).into_iter().try_for_each(|window| write!(out, "<p>{}</p>", Text(window)))?;
    for (chart, title) in gathered.charts.iter().zip(["Timeline", "Close-up"]) {
        write!(out, "<h2>{title}</h2><p class=note>{} to {}</p>", time(chart.span.since), time(chart.span.until))?;
        out += &figure::draw(chart, account, gathered.charts.get(1).filter(|_| title == "Timeline"))?;
    }
    if !gathered.charts.is_empty() {
        out += figure::LEGEND;
    }
    for log in &account.logs {
        write!(out, "<h2>{}</h2><table>", Text(verdict::title(log)))?;
        for (label, text) in verdict::lines(account, log) {
            let class = if matches!(label, "Gap" | "Finding" | "Dropped" | "Absent") { "bad" } else { "" };
            write!(out, "<tr><th class='{class}'>{label}<td>{}", Text(text))?;
        }
        out += "</table>";
    }
    for excerpt in &gathered.excerpts {
        write!(out, "<h2>{}</h2><table class=records>", Text(&excerpt.title))?;
        for record in &excerpt.records {
            let (arrival, text) = (time(record.time), Text(&record.text));
            write!(out, "<tr><th>{} {}<td class=time>{arrival}<td><code>{text}</code>", record.source, record.number)?;
        }
        out += "</table>";
    }
    writeln!(
        out,
        "<footer><p>{}</p><p>This page proves nothing by itself. The proof is the bundle. Get the fingerprint from the \
         fleet's administrator, and run <code>custos-reconstruct verify --fingerprint {fleet_id} {}</code></p></footer></html>",
        Text(verdict::describe_seal(seal, fleet_id)),
        Text(bundle)
    )?;
    Ok(out)
}
