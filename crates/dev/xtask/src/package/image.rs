//! An OCI image of the commands that make sense in a container, by `mmdebstrap` and `umoci`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::Version;
use super::contents::copy;
use super::programs::Programs;
use crate::tools;

const COMMANDS: [&str; 4] = ["custos-node", "custos-admin", "custos-reconstruct", "custos-sim"];
/// The C library with its licence. There is no shell.
const BASE: &str = "--include=libc6";

pub(super) fn build(programs: &Programs, version: &Version<'_>, out: &Path) -> Result<()> {
    ensure!(tools::is_root()?, "the packages are in {}, but building the image takes root", out.display());
    let (work, architecture) = (tempfile::tempdir()?, programs.architecture.debian_name());
    let (tree, layout) = (work.path().join("tree"), work.path().join("layout"));
    let mut unpack = Command::new("mmdebstrap");
    unpack.args(["--variant=extract", BASE, "--architectures", architecture, "bookworm"]);
    tools::output(unpack.arg(&tree))?;
    // A container's runtime brings the devices, and the rest tells of the machine that builds the image.
    for path in ["dev", "etc/apt", "var"] {
        fs::remove_dir_all(tree.join(path))?;
    }
    for path in ["etc/hostname", "etc/resolv.conf"] {
        fs::write(tree.join(path), "")?;
    }
    tools::output(Command::new("install").args(["--directory", "--mode=1777"]).arg(tree.join("tmp")))?;
    COMMANDS.iter().try_for_each(|name| programs.install(name, &tree.join("usr/bin").join(name)))?;
    copy(&tools::root().join("LICENSE"), &tree.join("usr/share/doc/custos/LICENSE"), 0o644)?;

    let image = format!("{}:{}", layout.display(), version.release);
    let umoci = |words: &[&str]| tools::output(Command::new("umoci").args(words).current_dir(work.path()));
    umoci(&["init", "--layout", "layout"])?;
    umoci(&["new", "--image", &image])?;
    umoci(&["insert", "--image", &image, "tree", "/"])?;
    let settings = ["--os=linux", "--config.env=PATH=/usr/bin", "--config.cmd=custos-node", "--config.cmd=run"];
    umoci(&[&["config", "--image", &image, "--architecture", architecture], &settings[..]].concat())?;
    umoci(&["gc", "--layout", "layout"])?;
    let archive = out.join(format!("custos-{version}-{architecture}.oci.tar"));
    tools::output(Command::new("tar").args(["--create", "--file"]).arg(archive).arg(".").current_dir(layout)).map(drop)
}
