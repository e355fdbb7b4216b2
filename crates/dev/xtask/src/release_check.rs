//! `cargo xtask release-check`: the checks that take too long for every change, and must pass before a release.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};

use crate::tools;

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
    Part { name: "guides", run: crate::guides_test::run },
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
    let released = crate::released::for_tests()?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_part_is_refused_before_any_runs() {
        let error = run(&["upgrade".into(), "upgarde".into()]).unwrap_err();
        assert!(error.to_string().contains("no part upgarde; its parts are: upgrade"), "{error}");
    }
}
