use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use custos_host::terminal::{self, Outcome};

use crate::folder::Folder;
use crate::{daemon, feed, init, status};

/// Seals this host's logs, audits its peers and keeps copies of theirs.
#[derive(Parser)]
#[command(name = "custos-node", version = crate::backend::VERSION.as_str(), after_help = terminal::EXIT_STATUS_HELP)]
struct Cli {
    /// The node's folder
    #[arg(long, global = true, default_value = "/var/lib/custos")]
    dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make the node's keys, and enrol.json for the administrator
    Init(init::Options),
    /// Run the daemon until SIGTERM or Ctrl-C
    Run,
    /// Seal a file or standard input, a record for each line
    Feed(feed::Options),
    /// Show what the running daemon has sealed and replicated
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let Cli { dir, command } = Cli::parse_from(arguments);
    let folder = Folder(dir);
    terminal::run("custos-node", || {
        match command {
            Command::Init(options) => init::run(&folder, options),
            Command::Run => daemon::run(&folder),
            Command::Feed(options) => feed::send(&folder, options),
            Command::Status { json } => status::show(&folder, json),
        }
        .map(|()| Outcome::AllIsWell)
    })
}
