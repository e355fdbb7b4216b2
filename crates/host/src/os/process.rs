//! Settings of the whole process. Call these before it has any thread or open file.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::unistd::{Gid, Uid, User, initgroups, setgid, setgroups, setuid};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};

const MMAP_THRESHOLD: &str = "MALLOC_MMAP_THRESHOLD_";
const FOR_COMMANDS: [(&str, &str); 1] = [(MMAP_THRESHOLD, "262144")];
const FOR_DAEMONS: [(&str, &str); 3] = [
    // This takes in sled's write buffers, which come in bursts. On the heap each burst would leave its mark for good.
    (MMAP_THRESHOLD, "131072"),
    // With a heap and a cache for each thread, each would keep its own highest use, and a daemon would creep up for hours.
    ("MALLOC_ARENA_MAX", "1"),
    ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"),
];

/// Keeps a daemon's files and memory to its owner.
pub fn prepare_daemon() {
    restart_with_allocator_settings(&FOR_DAEMONS);
    allow_many_files();
    umask(Mode::from_raw_mode(0o077));
    forbid_core_dumps();
}

/// A core file would keep keys that are meant to be erased.
pub fn forbid_core_dumps() {
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    // The kernel ignores that limit when it pipes cores to a program. With this filter they hold no memory.
    if let Err(error) = std::fs::write("/proc/self/coredump_filter", "0") {
        tracing::debug!("cannot keep memory out of piped core dumps: {error}");
    }
}

/// Allows a connection to every peer, and has freed blocks go back to the kernel.
pub fn prepare_for_transfers() {
    restart_with_allocator_settings(&FOR_COMMANDS);
    allow_many_files();
}

/// Left alone, glibc learns to keep buffers of a block's size, once for each thread, which nearly doubles a busy
/// node's memory. Short of unsafe code, only the environment tells it otherwise, so the process executes itself anew.
/// What the operator has set stays.
fn restart_with_allocator_settings(settings: &[(&str, &str)]) {
    if std::env::var_os(MMAP_THRESHOLD).is_none() {
        let unset = settings.iter().copied().filter(|(name, _)| std::env::var_os(name).is_none());
        let error = this_command().envs(unset).exec();
        tracing::debug!("going on with the default allocator settings: {error}");
    }
}

/// Raises the soft limit on open files to the hard one.
pub fn allow_many_files() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

/// Replaces this process with a new run of the same command. It returns only if that fails, and may be called at any time.
pub fn execute_anew() -> std::io::Error {
    this_command().exec()
}

fn this_command() -> Command {
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    // After an upgrade the path is gone, and only the kernel's link still leads to this program.
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
    let mut command = Command::new(program);
    command.arg0(name).args(arguments);
    command
}

/// If root runs a command on another user's folder, the process becomes that user for good, with that user's groups.
///
/// So `sudo` leaves no file that the daemon cannot open, and the daemon's user cannot lead root astray with a link.
/// Files that only root may read have to be read before. It may be called at any time.
pub fn become_owner_of(dir: &Path) -> Result<()> {
    let Some(folder) = dir.metadata().ok().filter(|folder| Uid::effective().is_root() && folder.uid() != 0) else {
        return Ok(());
    };
    let switch = || {
        let user = User::from_uid(Uid::from_raw(folder.uid()))?;
        let group = user.as_ref().map_or(Gid::from_raw(folder.gid()), |user| user.gid);
        match user {
            Some(user) => initgroups(&CString::new(user.name)?, group)?,
            None => setgroups(&[group])?,
        }
        anyhow::Ok(setgid(group).and_then(|()| setuid(Uid::from_raw(folder.uid())))?)
    };
    switch().with_context(|| format!("cannot become user {}, who owns {}", folder.uid(), dir.display()))
}
