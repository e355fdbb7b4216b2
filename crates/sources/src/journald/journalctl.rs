//! The host's `journalctl` as a child process. It needs no C library, and reads whatever the host's journald writes.

use std::ffi::OsString;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStderr, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};

pub(super) const NOT_INSTALLED: &str = "cannot run journalctl; is systemd installed?";
const MAX_COMPLAINT_BYTES: usize = 400;
const PIPE_BYTES: usize = 64 << 10;
/// Earlier versions show only the first of entries that follow each other with the same content and times.
const FIRST_VERSION_TO_SHOW_REPEATS: u32 = 246;

/// No call on it waits for output. Dropping it ends the process.
pub(crate) struct Journalctl {
    child: Child,
    output: ChildStdout,
    errors: ChildStderr,
    complaint: Vec<u8>,
    has_ended: bool,
}

pub(crate) struct Failure {
    pub(crate) reason: String,
    /// journalctl ran and gave up, as opposed to being killed or not getting to run.
    pub(crate) is_refusal: bool,
}

impl Journalctl {
    pub(crate) fn export(arguments: impl IntoIterator<Item = OsString>) -> Result<Self> {
        let mut command = command();
        command.args(["--output=export", "--all", "--quiet"]).args(arguments);
        // In a group of its own, Ctrl-C does not end it before the node has had its last entries.
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = command.spawn().context(NOT_INSTALLED)?;
        let (output, errors) = child.stdout.take().zip(child.stderr.take()).context("journalctl has no output")?;
        let process = Self { child, output, errors, complaint: Vec::new(), has_ended: false };
        rustix::io::ioctl_fionbio(&process.output, true)?;
        rustix::io::ioctl_fionbio(&process.errors, true)?;
        Ok(process)
    }

    /// Appends what has come, up to a pipe's worth. Says whether there was any.
    pub(crate) fn read(&mut self, bytes: &mut Vec<u8>) -> bool {
        bytes.reserve(PIPE_BYTES);
        let read = rustix::io::read(&self.output, rustix::buffer::spare_capacity(bytes));
        match read.map_err(|error| error.kind()) {
            Ok(1..) => return true,
            Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Ok(0) | Err(_) => self.has_ended = true,
        }
        self.hear_complaints();
        false
    }

    /// Whether its output has ended.
    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// What becomes readable when `read` has something new.
    pub(crate) fn awaited(&self) -> BorrowedFd<'_> {
        self.output.as_fd()
    }

    /// Call it once the output has ended.
    pub(crate) fn outcome(&mut self) -> Result<(), Failure> {
        let status = self.child.wait().map_err(|error| Failure { reason: error.to_string(), is_refusal: false })?;
        self.hear_complaints();
        if status.success() {
            return Ok(());
        }
        let reason = if self.complaint.is_empty() { status.to_string() } else { one_line(&self.complaint) };
        Err(Failure { reason, is_refusal: status.code() == Some(1) })
    }

    fn hear_complaints(&mut self) {
        let mut text = [0; 4096];
        if let Ok(size) = self.errors.read(&mut text) {
            self.complaint.extend(text[..size].iter().take(MAX_COMPLAINT_BYTES - self.complaint.len()));
        }
    }
}

impl Drop for Journalctl {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(super) fn command() -> Command {
    let search_path = std::env::var_os("PATH");
    // Given only a name and another environment, the standard library would fork the whole node for each run.
    let mut candidates = search_path.iter().flat_map(std::env::split_paths).map(|folder| folder.join("journalctl"));
    let mut command = Command::new(candidates.find(|path| path.is_file()).unwrap_or("journalctl".into()));
    command.env_clear().envs(search_path.iter().map(|path| ("PATH", path))).stdin(Stdio::null());
    command.arg("--no-pager");
    command
}

/// journalctl takes the path as a pattern, and a sender chooses the name of its own remote journal.
pub(super) fn file_argument(path: &Path) -> OsString {
    let mut argument = b"--file=".to_vec();
    for byte in path.as_os_str().as_bytes() {
        argument.extend(br"\*?[]{}".contains(byte).then_some(b'\\'));
        argument.push(*byte);
    }
    OsString::from_vec(argument)
}

pub(super) fn hides_repeats() -> bool {
    let banner = command().arg("--version").output().map(|output| one_line(&output.stdout)).unwrap_or_default();
    let version = banner.split(' ').nth(1).and_then(|word| word.parse::<u32>().ok());
    version.is_some_and(|version| version < FIRST_VERSION_TO_SHOW_REPEATS)
}

pub(super) fn one_line(text: &[u8]) -> String {
    String::from_utf8_lossy(text).split_whitespace().collect::<Vec<_>>().join(" ")
}
