//! `custos-reconstruct report`: a bundle or a case as one HTML file, with no script and nothing to load.

mod bundle;
mod case;
mod figure;
mod gather;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use custos_archive::time_stamp::{self, Authority};
use custos_evidence::Digest;
use custos_host::cli::terminal::{self, Outcome};
use custos_web::Tls;
use ureq::http::Uri;

use crate::bundle_file::Trust;
use crate::output::{self, Output};
use crate::servers::TlsOptions;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    trust: Trust,
    /// A file that `fetch --bundle` wrote, or the folder of a case
    #[arg(value_name = "BUNDLE")]
    input: PathBuf,
    /// Where to write the page
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Leave out every record, so that the page holds no log text
    #[arg(long, conflicts_with_all = ["trace", "diff", "diff_syslog", "exhibit"])]
    no_records: bool,
    /// Have this RFC 3161 service sign the page's SHA-256 and the time, and save that beside the page as FILE.tsr
    #[arg(long, value_name = "URL", value_parser = custos_web::parse_url)]
    time_stamp: Option<Uri>,
    #[command(flatten)]
    tls: TlsOptions,
    #[command(flatten, next_help_heading = "For a case")]
    contents: case::Contents,
}

pub(crate) fn run(
    Options { trust, input, output, no_records, time_stamp, tls, contents }: &Options,
) -> Result<Outcome> {
    let stamp_path = output.with_added_extension("tsr");
    crate::case::ensure_spared(input, output)?;
    for read in contents.files().chain([input.as_path()]) {
        output::ensure_distinct([read, output, &stamp_path])?;
    }
    ensure!(time_stamp.is_none() || output::is_regular(output), "a time stamp needs a file as --output");
    ensure!(
        input.is_dir() || contents.is_empty(),
        "the flags under \"For a case\" need a folder that `fetch --case` made, and {} is a file",
        input.display()
    );
    let (fleet_id, tls, mut file) =
        (trust.fleet_id()?, time_stamp.as_ref().map(|_| tls.read()).transpose()?, Output::create(output)?);
    if output.extension().is_some_and(|kind| kind.eq_ignore_ascii_case("pdf")) {
        terminal::note("The report is HTML, whatever its name. For a PDF, print it from a browser.");
    }
    let (page, outcome) = match input.is_dir() {
        true => case::write(input, fleet_id, contents, *no_records, time_stamp.as_ref().map(|_| output.as_path()))?,
        false => bundle::write(input, fleet_id, *no_records)?,
    };
    let Some((url, tls)) = time_stamp.as_ref().zip(tls) else {
        return file.write(page.as_bytes()).and_then(|()| file.finish(false)).map(|()| outcome);
    };
    // The page says that it has a stamp, so it is not written without one.
    let (reply, time) = stamp(url, &tls, &page).context("the report got no time stamp, and was not written")?;
    let mut stamp_file = Output::create(&stamp_path)?;
    file.write(page.as_bytes())?;
    stamp_file.write(&reply)?;
    output::finish_together(vec![(file, false), (stamp_file, false)])?;
    terminal::note(format_args!(
        "The service's stamp says {}. Its signature is not checked here: run `openssl ts -verify -data {} -in {} -CAfile ITS-CA.pem`.",
        time,
        output.display(),
        stamp_path.display()
    ));
    Ok(outcome)
}

/// Gives the service's reply, and the time in it.
fn stamp(url: &Uri, tls: &Tls, page: &str) -> Result<(Vec<u8>, String)> {
    let reply = Authority::new(url.clone(), tls).stamp(&Digest::of(&[page.as_bytes()]))?;
    let written = time_stamp::read(&reply)?.time;
    // A fraction of a second may follow.
    let seconds = written.get(.."YYYYMMDDhhmmss".len()).unwrap_or_default();
    Ok((reply, format!("{}Z", jiff::civil::DateTime::strptime("%Y%m%d%H%M%S", seconds)?)))
}
