//! The commands of the latest release, which checks and benchmarks run beside this checkout's.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::tools;

/// Whatever it offers, sends and stores must keep working.
const RELEASED_COMMIT: &str = "b6ee3126d2f76e9c1d691cbbad45fc74afcdec87";
const COMMANDS: [&str; 3] = ["custos-node", "custos-admin", "custos-reconstruct"];

/// Gives their folder.
pub(crate) fn for_tests() -> Result<PathBuf> {
    build_once(RELEASED_COMMIT, build_for_tests)
}

pub(crate) fn optimized() -> Result<PathBuf> {
    build_once(&format!("{RELEASED_COMMIT}-release"), build_optimized)
}

fn build_once(name: &str, build: fn(&Path) -> Result<PathBuf>) -> Result<PathBuf> {
    let dir = tools::target().join("released").join(name);
    if COMMANDS.iter().all(|command| dir.join(command).exists()) {
        return Ok(dir);
    }
    eprintln!("Building the released commit {RELEASED_COMMIT}");
    let source = tempfile::tempdir()?;
    export(RELEASED_COMMIT, source.path())?;
    let built = build(source.path())?;
    fs::create_dir_all(&dir)?;
    for command in COMMANDS {
        // A run that is cut short must not leave half a program under its name.
        let partial = dir.join("partial");
        fs::copy(built.join(command), &partial).with_context(|| format!("cannot copy the released {command}"))?;
        fs::rename(partial, dir.join(command))?;
    }
    Ok(dir)
}

fn export(commit: &str, to: &Path) -> Result<()> {
    let archive = to.join("source.tar");
    let mut git = Command::new("git");
    git.args(["archive", "--output"]).arg(&archive).arg(commit).current_dir(tools::root());
    tools::output(&mut git).with_context(|| {
        format!(
            "cannot get the released commit {commit}, for which this must be a clone with its history; in a shallow \
             one, run `git fetch --unshallow`"
        )
    })?;
    tools::output(Command::new("tar").arg("--extract").arg("--file").arg(archive).current_dir(to)).map(drop)
}

/// Uses the dependencies that this checkout has built already, and gives the folder of the programs.
fn build_for_tests(source: &Path) -> Result<PathBuf> {
    let target = source.join("target");
    let mut cargo = tools::cargo();
    cargo.current_dir(source).env("CARGO_TARGET_DIR", &target).env("CARGO_BUILD_BUILD_DIR", tools::target());
    // With a test among the targets, the dependencies have the features that `cargo test` gave them.
    cargo.args(["build", "--locked", "--workspace", "--test", "store"]);
    cargo.args(COMMANDS.iter().flat_map(|command| ["--bin", command]));
    // Cargo would take the crates of the two checkouts for the same ones, and use one's build for the other. A setting
    // that the dependencies override keeps them apart.
    cargo.args(["--config", "profile.dev.codegen-units=15"]).env("CARGO_INCREMENTAL", "0");
    tools::run(&mut cargo)?;
    Ok(target.join("debug"))
}

fn build_optimized(source: &Path) -> Result<PathBuf> {
    let target = source.join("target");
    let mut cargo = tools::cargo();
    cargo.current_dir(source).env("CARGO_TARGET_DIR", &target).args(["build", "--locked", "--release"]);
    tools::run(cargo.args(COMMANDS.iter().flat_map(|command| ["--bin", command]))).map(|()| target.join("release"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_names_the_released_commit() {
        assert!(include_str!("../../../../docs/development.md").contains(&RELEASED_COMMIT[..7]));
    }

    #[test]
    fn a_commit_that_the_clone_lacks_is_explained() {
        let error = export(&"1".repeat(40), tempfile::tempdir().unwrap().path()).unwrap_err();
        assert!(error.to_string().contains("git fetch --unshallow"), "{error}");
    }
}
