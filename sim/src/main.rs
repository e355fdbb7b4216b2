//! `custos-sim`: the odds of an attack, the choice of parameters, and the real protocol in virtual time.

mod attack;
mod cost;
mod mesh;
mod odds;
mod output;
mod paper;
mod placement;
mod plan;
mod plot;
mod promises;
mod row;
#[cfg(test)]
mod scenarios;
mod setting;
mod statistics;
mod sweep;
mod world;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use custos_host::cli::terminal::{self, Outcome};
use custos_host::cli::{logging, manuals};

/// Works out the odds of an attack on a Custos fleet, and runs the protocol in virtual time.
#[derive(Parser)]
#[command(name = "custos-sim", version, after_help = terminal::EXIT_STATUS_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// The exact odds that colluders take every copy of a block
    Odds(odds::Options),
    /// Play an attack many times: is the block lost, is that noticed, and how soon
    Attack(attack::Options),
    /// Run the real protocol in virtual time, with latency, loss and reboots
    Mesh(mesh::Options),
    /// Compute the Custos paper's figures, and set them beside the published ones
    Paper(paper::Options),
    /// Find the cheapest T, w, µ and r that meet your targets
    Plan(plan::Options),
    /// Put small fleets through random trouble and attacks, and check promises 1 to 6 and 8 after each
    Promises(promises::Options),
    #[command(hide = true)]
    WriteManuals(manuals::Options),
}

fn main() -> ExitCode {
    let (command, done) = (Cli::parse().command, |()| Outcome::AllIsWell);
    logging::show_only_if_asked();
    terminal::run("custos-sim", || match command {
        Command::Odds(options) => odds::run(&options).map(done),
        Command::Attack(options) => attack::run(&options).map(done),
        Command::Mesh(options) => mesh::run(&options).map(done),
        Command::Paper(options) => paper::run(&options).map(done),
        Command::Plan(options) => plan::run(&options),
        Command::Promises(options) => promises::run(&options),
        Command::WriteManuals(options) => manuals::write::<Cli>(options).map(done),
    })
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}
