use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use custos_host::{manuals, terminal};

use crate::{fetch, init, verify};

/// Rebuilds a host's log from its peers, and verifies it offline.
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
    /// Get a node's log from whoever holds it, verifying every block
    Fetch(fetch::Options),
    /// Check a bundle with the fleet's public file alone, and say what it proves
    Verify(verify::Options),
    #[command(hide = true)]
    WriteManuals(manuals::Options),
}

pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let command = Cli::parse_from(arguments).command;
    terminal::run("custos-reconstruct", || match command {
        Command::Init(options) => init::run(options).map(|()| terminal::Outcome::AllIsWell),
        Command::Fetch(options) => fetch::run(options),
        Command::Verify(options) => verify::run(options),
        Command::WriteManuals(options) => manuals::write::<Cli>(options).map(|()| terminal::Outcome::AllIsWell),
    })
}
