//! Whether the kernel is auditing at all. No record says so once it has stopped.
//!
//! Neither the daemon nor the plugin may ask. So the plugin starts a helper that keeps that one capability, reads nothing
//! from anyone but the kernel, and leaves the answer in the spool's folder.

mod netlink;
mod probe;

use std::fs::{File, TryLockError};
use std::io::Read;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::encoding::{Version, decode, encode};
use custos_host::os::files;
use serde::{Deserialize, Serialize};

pub use self::probe::Probe;
use crate::waiting;

const KERNEL_FILE: &str = "kernel";
const MAX_FILE_BYTES: u64 = 256;
const BETWEEN_LOOKS: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelAudit {
    pub is_enabled: bool,
    pub has_auditd: bool,
    /// Those that record something.
    pub rules: u32,
    pub backlog_limit: u32,
    /// Records, since the boot.
    pub lost: u32,
}

/// What the helper leaves for the daemon.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Findings {
    kernel: KernelAudit,
    is_starved: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum KernelWatch {
    /// There has been no helper, as with a plugin that auditd did not start.
    Unknown,
    Ended,
    /// auditd has not passed the [`Probe`] on.
    Starved,
    Says(KernelAudit),
}

pub fn read_kernel_watch(spool: &Path) -> KernelWatch {
    let Ok(file) = File::open(spool.join(KERNEL_FILE)) else { return KernelWatch::Unknown };
    if !matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)) {
        return KernelWatch::Ended;
    }
    let mut bytes = Vec::new();
    let _ = file.take(MAX_FILE_BYTES).read_to_end(&mut bytes);
    match decode::<(Version<2>, Findings)>(&bytes) {
        Ok((_, Findings { is_starved: true, .. })) => KernelWatch::Starved,
        Ok((_, Findings { kernel, .. })) => KernelWatch::Says(kernel),
        Err(_) => KernelWatch::Unknown,
    }
}

/// For a helper that cannot do its job. An unlocked file reads as [`KernelWatch::Ended`], and so raises the alert.
pub fn leave_kernel_unwatched(spool: &Path) {
    let _ = files::create_private_dir(spool).map(|()| files::open_private(&spool.join(KERNEL_FILE)));
}

/// Runs until `plugin` becomes readable, which it does when the plugin ends. It fails if the kernel never answers.
pub fn watch_kernel(spool: &Path, plugin: BorrowedFd<'_>, probe: Option<Probe>) -> Result<()> {
    let path = spool.join(KERNEL_FILE);
    let mut kernel = Some(netlink::ask()?);
    let mut published = None::<(File, Findings)>;
    loop {
        let is_starved = probe.as_ref().is_some_and(|probe| probe.is_lost(spool));
        let findings = kernel.map(|kernel| Findings { kernel, is_starved });
        let is_in_place = |file: &File| file.metadata().is_ok_and(|open| open.nlink() > 0);
        published = match (published.filter(|(file, _)| is_in_place(file)), findings) {
            (Some((file, told)), Some(findings)) if told == findings => Some((file, told)),
            // The folder may not be there yet, or the last helper still be ending.
            (earlier, Some(findings)) => {
                publish(&path, earlier.map(|(file, _)| file), findings).ok().map(|file| (file, findings))
            }
            // Without the lock, the daemon no longer takes the file's word.
            (_, None) => None,
        };
        if waiting::readable([plugin], BETWEEN_LOOKS).contains(&true) {
            return Ok(());
        }
        kernel = netlink::ask().ok();
    }
}

fn publish(path: &Path, locked: Option<File>, findings: Findings) -> Result<File> {
    let file = match locked {
        Some(file) => file,
        None => files::open_private(path)?,
    };
    file.try_lock()?;
    let bytes = encode(&(Version::<2>, findings));
    file.write_all_at(&bytes, 0)?;
    Ok(file.set_len(bytes.len() as u64).map(|()| file)?)
}
