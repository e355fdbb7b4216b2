pub(crate) mod audit_plugin;
pub(crate) mod check;
pub(crate) mod feed;
pub(crate) mod init;
pub(crate) mod join;
pub(crate) mod leave;
pub(crate) mod measure;
pub(crate) mod move_key;
pub(crate) mod recover;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use custos_host::cli::manuals;
use custos_host::cli::terminal::{self, Outcome};

use crate::backend::machine_id;
use crate::config::folder::{DEFAULT_DIR, Folder};
use crate::driver::daemon;
use crate::ingest::sources;
use crate::{adaptive, doctor, status};

/// Seals this host's logs, audits its peers and keeps copies of theirs.
#[derive(Parser)]
#[command(name = "custos-node", version = crate::backend::VERSION.as_str(), after_help = terminal::EXIT_STATUS_HELP)]
struct Cli {
    /// The node's folder
    #[arg(long, global = true, default_value = DEFAULT_DIR)]
    dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make the node's keys, and enrol.json for the administrator
    Init(init::Options),
    /// Run the daemon until SIGTERM or Ctrl-C. SIGHUP makes it read config.toml again
    Run,
    /// Say whether config.toml is valid, and whether its sources can be read
    Check {
        /// Check this file, and not the folder's config.toml
        file: Option<PathBuf>,
    },
    /// Look for whatever keeps this node from sealing its logs or from its fleet, and give each cure
    Doctor {
        /// Print one JSON object for each remark, a line each
        #[arg(long)]
        json: bool,
    },
    /// Make the running daemon read config.toml again, and say if it refuses
    Reload,
    /// Seal a file or standard input, a record for each line
    Feed(feed::Options),
    /// Show what the running daemon has sealed and replicated
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Hand this node's blocks and replicas to the others, close its log for good, and stop
    Leave,
    /// Make new keys under the same name, after the state was lost, restored from a backup or stolen
    Recover {
        /// The generation that `custos-admin enrol` asks for [default: the next that this folder knows of]
        #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
        generation: Option<u32>,
    },
    /// Let the node sign again after its folder was moved to this machine. Never use it on a copy
    Adopt,
    /// Bind the sealing key to this host's TPM. It restarts the node, and removes the key's file if all went well
    MoveKey(move_key::Options),
    /// Spool the audit records on standard input for the daemon. auditd starts this itself
    AuditPlugin,
    /// Load the full audit rules when the daemon sees a vital sign. custos-adaptive.service runs this
    Adapt(adaptive::Options),
    #[command(hide = true)]
    AuditWatch,
    #[command(hide = true)]
    Measure(measure::Options),
    #[command(hide = true)]
    WriteManuals(manuals::Options),
}

pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let Cli { dir, command } = Cli::parse_from(arguments);
    let folder = Folder(dir);
    terminal::run("custos-node", || {
        match command {
            Command::Init(options) => init::run(&folder, options),
            Command::Run => daemon::run(&folder),
            Command::Check { file } => return check::run(&folder, file.as_deref()),
            Command::Doctor { json } => return doctor::run(&folder, json),
            Command::AuditWatch => audit_plugin::watch(&folder),
            Command::Reload => sources::ask_to_reload(&folder),
            Command::Leave => leave::ask(&folder),
            Command::Recover { generation } => recover::run(&folder, generation),
            Command::Adopt => machine_id::adopt(&folder),
            Command::MoveKey(options) => move_key::run(&folder, &options),
            Command::AuditPlugin => audit_plugin::run(&folder),
            Command::Adapt(options) => adaptive::run(&folder, &options),
            Command::Measure(options) => measure::run(&options),
            Command::WriteManuals(options) => manuals::write::<Cli>(options),
            Command::Feed(options) => feed::send(&folder, options),
            Command::Status { json } => status::show(&folder, json),
        }
        .map(|()| Outcome::AllIsWell)
    })
}
