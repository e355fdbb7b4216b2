//! `cargo xtask system-test`: the packages in a Debian guest, beside real systemd and auditd.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::{package, tools};

pub(crate) fn run() -> Result<()> {
    let (scripts, work) = (tools::root().join("system-test"), tools::target().join("system-test"));
    let job = work.join("job");
    let _ = fs::remove_dir_all(&job);
    fs::create_dir_all(&work)?;
    tools::run(Command::new("cp").arg("-r").arg(scripts.join("job")).arg(&job))?;
    // The second is the same build under a later version, to upgrade to.
    package::build("1", &job.join("old"))?;
    package::build("2", &job.join("new"))?;

    // A guest is used again for as long as its recipe stays the same.
    let recipe = hex::encode(&Sha256::digest(fs::read(scripts.join("build-guest.sh"))?)[..8]);
    let guest = work.join("guest");
    if fs::read_to_string(guest.join("recipe")).ok().as_ref() != Some(&recipe) {
        ensure!(tools::is_root()?, "building the guest takes root");
        let _ = fs::remove_dir_all(&guest);
        eprintln!("Building the guest");
        tools::output(Command::new(scripts.join("build-guest.sh")).arg(&guest))?;
        fs::write(guest.join("recipe"), recipe)?;
    }
    let out = work.join("out");
    tools::run(Command::new(scripts.join("run-guest.sh")).arg(guest).arg(job).arg(&out))
        .with_context(|| format!("the system test failed; the guest's console and journal are in {}", out.display()))
}
