use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use custos_host::cli::manuals;
use custos_host::cli::terminal::{self, Outcome};
use custos_host::fleet::fleet_file::FleetFile;

use crate::bundle_file::as_finding;
use crate::{archive, diff, evidence, export, fetch, follow, init, prove, report, sql, trace, verify};

/// Rebuilds a host's log from its peers, verifies it offline, and helps to read it.
#[derive(Parser)]
#[command(name = "custos-reconstruct", version, after_help = terminal::EXIT_STATUS_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make a key of your own for fetching, and enrol.json for the administrator
    Init(init::Options),
    /// Get a node's log, or a part of it, from whoever holds it, verifying every block
    Fetch(Box<fetch::Options>),
    /// Pass every node's records on as they come, verified: as JSON lines, or to syslog, OTLP or OpenSearch
    Follow(Box<follow::Options>),
    /// Copy every node's blocks to a folder or a locked bucket as they come, or check such an archive
    Archive(Box<archive::Options>),
    /// Export the proof behind a node's tampered, missing or fork alerts
    Evidence(evidence::Options),
    /// Check a case, a bundle or a proof with the fleet's public file alone, and say what it proves
    Verify(verify::Options),
    /// Make a proof of a record, an event, a range or what SQL selects, that shows no other record
    Prove(prove::Options),
    /// Compare a bundle with a host's own log files, or a backup of them
    Diff(diff::Options),
    /// Find an address, a name or a pattern in every source of a case or a bundle, in hex too
    Search(sql::SearchOptions),
    /// Show a process's ancestors and descendants
    Tree(trace::TreeOptions),
    /// Follow a record back to its causes and on to its effects, through processes, files and logins on other hosts
    Trace(trace::TraceOptions),
    /// Write the records of a case or a bundle for Timesketch, or in the Elastic Common Schema
    Export(export::Options),
    /// Run SQL on the records of a case or a bundle
    Query(sql::QueryOptions),
    /// List the records that break a set of invariants
    Check(sql::CheckOptions),
    /// Write one HTML file on a bundle, or on a whole case for counsel: summary, timeline, trace and exhibits
    Report(Box<report::Options>),
    /// Print a fleet's fingerprint, which stands for its public file
    Fingerprint {
        /// The fleet's public file
        file: PathBuf,
    },
    #[command(hide = true)]
    WriteManuals(manuals::Options),
}

pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let (command, done) = (Cli::parse_from(arguments).command, |()| Outcome::AllIsWell);
    terminal::run("custos-reconstruct", || {
        // Packaging writes the manuals under an emulator, which could not follow a command that executes itself anew.
        if !matches!(command, Command::WriteManuals(_)) {
            custos_host::os::process::prepare_for_transfers();
        }
        as_finding(match command {
            Command::Init(options) => init::run(options).map(done),
            Command::Fetch(options) => fetch::run(&options),
            Command::Follow(options) => follow::run(*options),
            Command::Archive(options) => archive::run(&options),
            Command::Evidence(options) => evidence::run(&options),
            Command::Verify(options) => verify::run(&options),
            Command::Prove(options) => prove::run(&options),
            Command::Diff(options) => diff::run(options),
            Command::Search(options) => sql::search(&options),
            Command::Tree(options) => trace::tree(&options),
            Command::Trace(options) => trace::trace(&options),
            Command::Export(options) => export::run(&options),
            Command::Query(options) => sql::query(&options),
            Command::Check(options) => sql::check(&options),
            Command::Report(options) => report::run(&options),
            Command::Fingerprint { file } => terminal::print(FleetFile::read(&file)?.id()).map(done),
            Command::WriteManuals(options) => manuals::write::<Cli>(options).map(done),
        })
    })
}
