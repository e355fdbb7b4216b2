//! Settings of the whole process. Call these before it has any thread or open file.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};

const MMAP_THRESHOLD: &str = "MALLOC_MMAP_THRESHOLD_";

/// Keeps a daemon's files and memory to its owner.
pub fn prepare_daemon() {
    prepare_for_transfers();
    umask(Mode::from_raw_mode(0o077));
    // A core file would keep keys that are meant to be erased.
    let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
}

/// Allows a connection to every peer, and has freed blocks go back to the kernel.
///
/// Left alone, glibc learns to keep buffers of a block's size, once for each thread, which nearly doubles a busy
/// node's memory. Short of unsafe code, only the environment tells it otherwise, so the process executes itself anew.
pub fn prepare_for_transfers() {
    if std::env::var_os(MMAP_THRESHOLD).is_none() {
        let error = execute_anew();
        log::debug!("going on with the default allocator settings: {error}");
    }
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

/// Replaces this process with a new run of the same command. It returns only if that fails, and may be called at any time.
pub fn execute_anew() -> std::io::Error {
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    // After an upgrade the path is gone, and only the kernel's link still leads to this program.
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
    Command::new(program).arg0(name).args(arguments).env(MMAP_THRESHOLD, "262144").exec()
}
