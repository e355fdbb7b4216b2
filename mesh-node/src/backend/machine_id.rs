//! Ties a node to the machine that made it. Two copies of one state would sign two histories, which is a `fork`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use custos_evidence::Digest;
use custos_host::cli::{terminal, text};
use custos_host::os::{control, files};

use crate::config::folder::Folder;

const MACHINE_ID: &str = "/etc/machine-id";
const PREFIX: &str = "custos-machine-1";

pub(crate) fn bind(folder: &Folder) -> Result<()> {
    files::replace(
        &path(folder),
        format!("{PREFIX} {}\n", this_machine().as_deref().unwrap_or("none")).as_bytes(),
        files::PRIVATE,
    )
}

/// A machine without an id, such as most containers, cannot be told from any other and passes.
pub(crate) fn check(folder: &Folder) -> Result<()> {
    let Some(this) = this_machine().filter(|_| path(folder).exists()) else { return Ok(()) };
    let dir = folder.0.display();
    ensure!(
        text::read(&path(folder))?.split_whitespace().eq([PREFIX, &this]),
        "the node in {dir} was made on a machine with another {MACHINE_ID}, so it will not sign here. If this host is \
         a clone, empty that folder but for spool/, and run `custos-node init` with a new name. If the node has moved \
         here and will never run at its old place again, run `custos-node adopt --dir {dir}`"
    );
    Ok(())
}

/// `custos-node adopt`.
pub(crate) fn adopt(folder: &Folder) -> Result<()> {
    custos_host::os::process::become_owner_of(&folder.0)?;
    folder.ensure_initialized()?;
    if check(folder).is_ok() {
        terminal::note("The node belongs to this machine already; nothing changed.");
        return Ok(());
    }
    let _lock = control::lock_folder(&folder.0)?;
    bind(folder)?;
    terminal::note("The node now belongs to this machine. If its old copy ever runs again, peers will report a fork.");
    Ok(())
}

fn path(folder: &Folder) -> PathBuf {
    folder.state().join("machine")
}

/// A hash, since the id itself is meant to stay on the machine.
fn this_machine() -> Option<String> {
    let id = std::fs::read_to_string(MACHINE_ID).ok()?.trim().to_lowercase();
    (id.len() == 32).then(|| Digest::tagged("custos/machine", id.as_bytes()).to_string())
}
