//! Development tasks: `cargo xtask <task>`.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

const USAGE: &str = "\
Usage: cargo xtask <task>

Tasks:
  demo [FILE]  Build custos-admin and run its demo";

fn main() -> ExitCode {
    let mut arguments = std::env::args_os().skip(1);
    match arguments.next().as_ref().and_then(|task| task.to_str()) {
        Some("demo") => {
            let cargo = std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
            let error = Command::new(cargo)
                .args(["run", "--locked", "--bin", "custos-admin", "--", "demo"])
                .args(arguments)
                .exec();
            eprintln!("cannot run cargo: {error}");
        }
        Some("help" | "--help" | "-h") => {
            println!("{USAGE}");
            return ExitCode::SUCCESS;
        }
        _ => eprintln!("{USAGE}"),
    }
    ExitCode::from(2)
}
