//! `custos-admin`: the fleet key, the roster, the collector and its alerts.

mod collector;
mod commands;
mod config;
mod demo;
mod folder;
mod grant;
mod history;
mod notify;
mod page;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use commands::keys::{new_epoch, rotate_key};
use commands::members::{delegate, enrol, revoke, sgx_policy, token};
use commands::signing::KeyOption;
use commands::terms::{retention, set};
use commands::watching::{alerts, report, silence};
use commands::{configuration, init, restore};
use custos_evidence::Name;
use custos_host::cli::manuals;
use custos_host::cli::terminal::{self, Outcome};
use folder::Folder;

/// Runs a Custos fleet: its roster, its collector and its alerts.
#[derive(Parser)]
#[command(name = "custos-admin", version, after_help = terminal::EXIT_STATUS_HELP)]
struct Cli {
    /// The administrator's folder
    #[arg(long, global = true, default_value = custos_host::DEFAULT_ADMIN_DIR)]
    dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make a fleet: its key, its first roster and fleet.toml
    Init(init::Options),
    /// Rebuild this folder from the keys in a backup and any running node
    Restore(restore::Options),
    /// Add nodes, readers and collectors to the roster
    Enrol(enrol::Options),
    /// Let a collector enrol hosts that bring a join token, while the fleet key stays offline
    Delegate(delegate::Options),
    /// Make a join token for `custos-node init --token`. It needs the delegate's folder, and no fleet key
    Token(token::Options),
    /// Show or change how long blocks are kept, and legal holds
    Retention(retention::Options),
    /// Shut nodes, readers or collectors out of the fleet
    Revoke(revoke::Options),
    /// Change T, w, µ, r or the shutdown grace, for the fleet or one node; the placement or encryption; a node's address, site or role; required sources
    Set(set::Options),
    /// Have new blocks encrypted to a new key. Every reader gets it
    NewEpoch(KeyOption),
    /// Replace the key that signs the roster
    RotateKey(rotate_key::Options),
    /// Show which SGX enclaves may enrol, or replace that list
    SgxPolicy(sgx_policy::Options),
    /// Show who has signed each version of the roster, what changed, and why
    History {
        /// Print one JSON object for each version, a line each
        #[arg(long)]
        json: bool,
    },
    /// Run the collector until SIGTERM or Ctrl-C. SIGHUP makes it read config.toml again
    Run,
    /// Say whether config.toml is valid
    Check {
        /// Check this file, and not the folder's config.toml
        file: Option<PathBuf>,
    },
    /// Make the running collector read config.toml again, and say if it refuses
    Reload,
    /// Try the destinations of alerts
    Notify(configuration::NotifyOptions),
    /// Show who holds which blocks of each node
    Report {
        /// Show this node only, in more detail
        #[arg(long)]
        node: Option<Name>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Show the open alerts
    Alerts {
        /// Also those that are resolved or acknowledged
        #[arg(long)]
        all: bool,
        /// Print one JSON object for each alert, a line each
        #[arg(long)]
        json: bool,
    },
    /// Close alerts that have been dealt with
    Ack(alerts::AckOptions),
    /// Send no notice of some alerts for a while. They are still raised and shown
    Silence(silence::Options),
    /// Watch a small fleet on this machine catch an intruder
    Demo {
        /// A log to protect [default: a captured audit log]
        file: Option<PathBuf>,
    },
    #[command(hide = true)]
    WriteManuals(manuals::Options),
}

fn main() -> ExitCode {
    demo::run_as_child().unwrap_or_else(|| admin_main(std::env::args_os()))
}

fn admin_main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let Cli { dir, command } = Cli::parse_from(arguments);
    let (folder, done) = (Folder(dir), |()| Outcome::AllIsWell);
    terminal::run("custos-admin", || match command {
        Command::Init(options) => init::run(&folder, options).map(done),
        Command::Restore(options) => restore::run(&folder, options).map(done),
        Command::Enrol(options) => enrol::run(&folder, options).map(done),
        Command::Delegate(options) => delegate::run(&folder, options).map(done),
        Command::Token(options) => token::run(&folder, options).map(done),
        Command::Retention(options) => retention::run(&folder, options).map(done),
        Command::Revoke(options) => revoke::run(&folder, options).map(done),
        Command::Set(options) => set::run(&folder, options).map(done),
        Command::NewEpoch(key) => new_epoch::run(&folder, key).map(done),
        Command::RotateKey(options) => rotate_key::run(&folder, options).map(done),
        Command::SgxPolicy(options) => sgx_policy::run(&folder, options).map(done),
        Command::Run => collector::run(&folder).map(done),
        Command::Report { node, json } => report::show(&folder, node, json),
        Command::Alerts { all, json } => alerts::show(&folder, all, json),
        Command::Ack(options) => alerts::acknowledge(&folder, options).map(done),
        Command::History { json } => commands::watching::history::show(&folder, json),
        Command::Check { file } => configuration::check(&folder, file.as_deref()).map(done),
        Command::Reload => configuration::reload(&folder).map(done),
        Command::Notify(options) => configuration::notify(&folder, options),
        Command::Silence(options) => silence::run(&folder, options).map(done),
        Command::WriteManuals(options) => manuals::write::<Cli>(options).map(done),
        Command::Demo { file } => demo::run(file.as_deref()).map(done),
    })
}
