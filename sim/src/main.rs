//! `custos-sim`: the real `protocol`, `report` and enclave core, with the network, the disks and the time simulated.

mod audits;
mod collector;
mod expiry;
mod host;
mod keys;
mod liar;
mod promises;
mod scenario;
mod seeds;
mod world;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use custos_host::terminal;

/// Runs the Custos protocol in virtual time.
#[derive(Parser)]
#[command(name = "custos-sim", version, after_help = terminal::EXIT_STATUS_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Put small fleets through random trouble and attacks, and check the six promises after each
    Promises(seeds::Options),
}

fn main() -> ExitCode {
    let Command::Promises(options) = Cli::parse().command;
    terminal::run("custos-sim", || seeds::run(&options))
}
