//! `custos-capture`: hooks in the kernel record what processes do, and this helper hands that to a node.
//!
//! The programs in `bpf/` put events in a buffer. They and the buffer are pinned, so they outlive the helper, which
//! turns each event into auditd's records and frees it once it is safe with the node.

mod check;
mod config;
mod kernel;
mod outlets;
mod records;
mod run;
mod shared_memory;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use custos_host::cli::manuals;
use custos_host::cli::terminal::{self, Outcome};

use crate::config::Config;
use crate::kernel::{Kernel, Pins};

/// Records system calls, writes to logs and connections in the kernel, for a Custos node to seal.
#[derive(Parser)]
#[command(name = "custos-capture", version, after_help = terminal::EXIT_STATUS_HELP)]
struct Cli {
    /// The settings [default: /etc/custos/capture.toml, if it is there]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the hooks and the buffer are kept, on a BPF file system
    #[arg(long, global = true, default_value = "/sys/fs/bpf/custos", value_name = "DIR")]
    pin_dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say whether the settings are valid, and what this kernel lacks. It changes nothing
    Check,
    /// Begin to record into the kernel's buffer, and exit
    Attach,
    /// Attach, and hand the records over until SIGTERM or Ctrl-C. The hooks stay after that
    Run,
    /// Remove the hooks, and the buffer with whatever is left in it
    Detach,
    #[command(hide = true)]
    WriteManuals(manuals::Options),
}

/// `programs` is `bpf/capture.c`, compiled.
pub fn main(programs: &[u8]) -> ExitCode {
    let Cli { config, pin_dir, command } = Cli::parse();
    let config = || Config::read(config.as_deref());
    terminal::run("custos-capture", || {
        match command {
            Command::Check => return check::run(&config()?),
            Command::Attach => config().and_then(|config| Kernel::attach(&pin_dir, programs, &config)).map(drop),
            Command::Run => config().and_then(|config| run::run(Kernel::attach(&pin_dir, programs, &config)?, config)),
            Command::Detach => Pins::remove_all(&pin_dir),
            Command::WriteManuals(options) => manuals::write::<Cli>(options),
        }
        .map(|()| Outcome::AllIsWell)
    })
}
