//! `custos-reconstruct archive`.

mod head_file;
mod monitor;
mod rounds;
mod verification;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use custos_archive::Address;
use custos_host::cli::terminal::Outcome;
use custos_host::cli::text;
use ureq::http::Uri;

use crate::access::ReaderOptions;
use crate::servers::S3Options;

const LONGEST_LOCK: Duration = Duration::from_secs(100 * 366 * 86_400);

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    reader: ReaderOptions,
    /// A folder, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "WHERE")]
    to: Address,
    /// Archive what there is now, and end
    #[arg(long)]
    once: bool,
    /// How often to add a run
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = text::parse_duration, conflicts_with = "once")]
    every: Duration,
    /// Lock each object for this long, such as 7y. Nobody can undo that [default: as the bucket has it]
    #[arg(long, value_name = "TIME", value_parser = text::parse_duration)]
    lock_for: Option<Duration>,
    /// Have each run stamped by this RFC 3161 authority
    #[arg(long, value_name = "URL", value_parser = custos_web::parse_url)]
    time_stamp: Option<Uri>,
    /// Write nothing, and look for objects that are absent, changed or hidden
    #[arg(long, conflicts_with_all = ["once", "every", "lock_for", "time_stamp", "http"])]
    verify: bool,
    /// With --verify: only the runs from this time on, such as 2026-03-04 or '30d ago'
    #[arg(long, value_name = "TIME", requires = "verify")]
    since: Option<String>,
    /// With --verify: one object a line for each fault, and then the sums
    #[arg(long, requires = "verify")]
    json: bool,
    #[command(flatten)]
    s3: S3Options,
    /// Serve /metrics and /health here, such as 127.0.0.1:7482
    #[arg(long, value_name = "ADDRESS", value_parser = text::parse_listen)]
    http: Option<SocketAddr>,
}

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    let Options { to, every, lock_for, .. } = options;
    ensure!(
        (Duration::from_secs(1)..=Duration::from_secs(7 * 86_400)).contains(every),
        "--every must be between 1s and 7d"
    );
    ensure!(
        lock_for.is_none() || matches!(to, Address::S3 { .. }),
        "--lock-for needs a bucket; a folder cannot be locked"
    );
    ensure!(
        lock_for.is_none_or(|it| (Duration::from_secs(60)..=LONGEST_LOCK).contains(&it)),
        "--lock-for must be between 1m and 100y"
    );
    let (key, store) = (options.reader.key()?, options.s3.open(to, *lock_for)?);
    if options.verify { verification::run(options, store, &key) } else { rounds::run(options, store, key) }
}
