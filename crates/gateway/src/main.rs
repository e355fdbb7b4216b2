//! `custos-gateway`: a reverse proxy that ends TLS, and seals what the service behind it tells its clients.
//!
//! A module turns each request and its response into rows. The node commits them before the exchange goes on, and
//! invariants over them find a service that has lost or rolled back its data.

mod config;
mod demo;
mod modules;
mod monitoring;
mod proxy;
mod rebuild;
mod sealing;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use custos_host::cli::manuals;
use custos_host::cli::terminal::{self, Outcome};

use crate::config::Config;

/// Ends TLS in front of a service, and seals what the service tells its clients.
#[derive(Parser)]
#[command(name = "custos-gateway", version, after_help = terminal::EXIT_STATUS_HELP)]
struct Cli {
    /// The settings
    #[arg(long, global = true, default_value = "/etc/custos/gateway.toml", value_name = "FILE")]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve until SIGTERM or Ctrl-C
    Run,
    /// Say whether the settings, the certificates and the module are valid
    Check,
    /// Make the working database anew from the sealed log, while the gateway is stopped
    Rebuild {
        /// What `custos-reconstruct fetch --source SOURCE --format json` has written, or - for standard input
        records: PathBuf,
    },
    /// Catch a file server that rolls a file back, and prove it. It needs custos-admin, custos-node and custos-reconstruct
    Demo,
    #[command(hide = true)]
    WriteManuals(manuals::Options),
}

fn main() -> ExitCode {
    let Cli { config, command } = Cli::parse();
    terminal::run("custos-gateway", || {
        match command {
            Command::Run => proxy::run(Config::read(&config)?),
            Command::Check => check(&Config::read(&config)?),
            Command::Rebuild { records } => rebuild::run(&Config::read(&config)?, &records),
            Command::Demo => demo::run(),
            Command::WriteManuals(options) => manuals::write::<Cli>(options),
        }
        .map(|()| Outcome::AllIsWell)
    })
}

fn check(config: &Config) -> Result<()> {
    config.tls.load()?;
    terminal::print(format_args!(
        "The settings are valid: https://{} leads to http://{}.",
        config.listen, config.upstream
    ))?;
    let socket = config.sealing.socket.display();
    terminal::print(match &config.module {
        None => "Warning: the module is \"none\", so nothing is sealed.".into(),
        Some(_) if config.sealing.socket.exists() => format!("The node's socket {socket} is there."),
        Some(_) => format!("Warning: there is no {socket}; start the node, with a source of kind \"gateway\"."),
    })
}
