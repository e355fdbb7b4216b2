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
    let mut arguments = std::env::args_os();
    if let (None, Ok(program), Some(name)) =
        (std::env::var_os(MMAP_THRESHOLD), std::env::current_exe(), arguments.next())
    {
        let error = Command::new(program).arg0(name).args(arguments).env(MMAP_THRESHOLD, "262144").exec();
        log::debug!("going on with the default allocator settings: {error}");
    }
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}
