//! `cargo xtask release-check`: the checks that take too long for every change, and must pass before a release.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::tools;

/// The latest release. Whatever it offers, sends and stores must keep working.
const RELEASED_COMMIT: &str = "b6ee3126d2f76e9c1d691cbbad45fc74afcdec87";
const COMMANDS: [&str; 3] = ["custos-node", "custos-admin", "custos-reconstruct"];

struct Part {
    name: &'static str,
    run: fn() -> Result<()>,
}

const PARTS: &[Part] = &[
    Part { name: "upgrade", run: upgrade },
    Part { name: "index", run: index },
    Part { name: "erasure", run: erasure },
    Part { name: "long", run: long },
    Part { name: "servers", run: crate::servers::run },
    Part { name: "intrusion", run: crate::intrusion::run },
    Part { name: "capture", run: crate::capture_test::run },
    Part { name: "gateway", run: crate::gateway_test::run },
    Part { name: "install", run: crate::install_test::run },
    Part { name: "system", run: crate::system_test::run },
];

/// Runs the parts that are named, or else all.
pub(crate) fn run(names: &[OsString]) -> Result<()> {
    let named = names.iter().map(find_part).collect::<Result<Vec<_>>>()?;
    let parts = if named.is_empty() { PARTS.iter().collect() } else { named };
    for part in parts {
        eprintln!("== {}", part.name);
        (part.run)().with_context(|| format!("the part {} failed", part.name))?;
    }
    eprintln!("== Passed");
    Ok(())
}

fn find_part(name: &OsString) -> Result<&'static Part> {
    PARTS.iter().find(|part| name == part.name).with_context(|| {
        let known = Vec::from_iter(PARTS.iter().map(|part| part.name)).join(", ");
        format!("release-check has no part {}; its parts are: {known}", name.display())
    })
}

fn upgrade() -> Result<()> {
    let released = released_commands()?;
    tools::run(ignored_tests("upgrade::")?.env("CUSTOS_RELEASED_BIN_DIR", released))
}

fn index() -> Result<()> {
    tools::run(&mut ignored_tests("damage::index::")?)
}

/// The compiler decides where copies of a key end up, so the ordinary tests' search says little of a release build.
fn erasure() -> Result<()> {
    tools::run(
        tools::cargo().args(["build", "--locked", "--release", "--workspace", "--bins"]).current_dir(tools::root()),
    )?;
    let mut test = tools::cargo();
    test.args(["test", "--locked", "--workspace", "--test", "mesh", "--", "erasure::"]).current_dir(tools::root());
    tools::run(test.env("CUSTOS_BIN_DIR", std::path::absolute(tools::target().join("release"))?))
}

fn long() -> Result<()> {
    let arguments = ["test", "--locked", "--workspace", "--", "--ignored", "long_run_"];
    tools::run(tools::cargo().args(arguments).current_dir(tools::root()))
}

/// Builds the commands, and gives what runs those ignored tests of `crates/dev/e2e` whose names have `filter` in them.
fn ignored_tests(filter: &str) -> Result<Command> {
    let mesh_tests = ["--locked", "--workspace", "--test", "mesh"];
    tools::run(tools::cargo().args(["build", "--bins"]).args(mesh_tests).current_dir(tools::root()))?;
    let current = std::env::var_os("CUSTOS_BIN_DIR").map_or(tools::target().join("debug"), Into::into);
    let mut test = tools::cargo();
    test.arg("test").args(mesh_tests).args(["--", "--ignored", filter]).current_dir(tools::root());
    test.env("CUSTOS_BIN_DIR", std::path::absolute(current)?);
    Ok(test)
}

/// The folder with the released build's commands. They are built once, and kept.
fn released_commands() -> Result<PathBuf> {
    let dir = tools::target().join("released").join(RELEASED_COMMIT);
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
fn build(source: &Path) -> Result<PathBuf> {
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

    #[test]
    fn an_unknown_part_is_refused_before_any_runs() {
        let error = run(&["upgrade".into(), "upgarde".into()]).unwrap_err();
        assert!(error.to_string().contains("no part upgarde; its parts are: upgrade"), "{error}");
    }
}
