//! What a test closes can live on: a process that another test is starting holds every descriptor until its `exec`.

use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use super::harness::wait_until;

/// Dropping it waits until the port is free. Put it behind the listener, so that it is dropped second.
pub(crate) struct BorrowedPort(pub(crate) SocketAddr);

impl Drop for BorrowedPort {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            wait_until("the port is free again", || custos_host::os::listen::reserve(self.0).is_ok());
        }
    }
}

/// Another process writes it, since a file cannot run while anyone has it open for writing.
pub(crate) fn write_program(path: &Path, script: &str) {
    let mut writer = Command::new("sh");
    writer.args(["-c", r#"cat >"$0" && chmod 755 "$0""#]).arg(path).stdin(Stdio::piped());
    let mut writer = writer.spawn().unwrap();
    writer.stdin.take().unwrap().write_all(script.as_bytes()).unwrap();
    assert!(writer.wait().unwrap().success());
}
