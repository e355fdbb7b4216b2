//! Real journal files, which `systemd-journal-remote` writes from export text.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// A machine in one of its boots.
pub(crate) struct Boot {
    pub(crate) id: u128,
    /// In microseconds: what its clock showed as it booted, and how long ago that was.
    pub(crate) began: u64,
    pub(crate) uptime: u64,
}

impl Boot {
    /// Its clock is so many seconds off a time in 2023.
    pub(crate) fn new(id: u128, seconds_off: i64) -> Self {
        Self { id, began: 1_700_000_000u64.saturating_add_signed(seconds_off) * 1_000_000, uptime: 1_000_000 }
    }

    /// An entry with these fields, a millisecond after the last.
    pub(crate) fn entry(&mut self, fields: &str) -> String {
        self.uptime += 1000;
        let Self { id, began, uptime } = *self;
        format!(
            "__REALTIME_TIMESTAMP={}\n__MONOTONIC_TIMESTAMP={uptime}\n_BOOT_ID={id:032x}\n{fields}\n\n",
            began + uptime
        )
    }

    /// An entry for each word.
    pub(crate) fn says(&mut self, words: &str) -> String {
        words.split(' ').map(|word| self.entry(&format!("MESSAGE={word}"))).collect()
    }
}

/// Makes the file, or adds to it.
pub(crate) fn write(path: &Path, export: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let search_path = format!("{}:/usr/lib/systemd:/lib/systemd", std::env::var("PATH").unwrap());
    let mut command = Command::new("systemd-journal-remote");
    command.env("PATH", search_path).env("SYSTEMD_LOG_LEVEL", "err").arg("--output").arg(path).arg("-");
    let mut writer = command.stdin(Stdio::piped()).spawn().expect("this test needs systemd-journal-remote");
    writer.stdin.take().unwrap().write_all(export.as_bytes()).unwrap();
    assert!(writer.wait().unwrap().success());
}

/// As journald does it: the file is renamed, and an empty one takes over its sequence and its last number.
pub(crate) fn rotate(path: &Path) -> PathBuf {
    let mut header = [0; 168];
    File::open(path).unwrap().read_exact_at(&mut header, 0).unwrap();
    let draft = tempfile::tempdir().unwrap();
    let successor = draft.path().join("new.journal");
    write(&successor, "");
    let file = File::options().write(true).open(&successor).unwrap();
    for field in [72..88, 160..168] {
        file.write_all_at(&header[field.clone()], field.start as u64).unwrap();
    }
    let archived = archive(path);
    fs::rename(successor, path).unwrap();
    archived
}

/// As journald does with a file that it cannot go on in. The next has a new sequence.
pub(crate) fn archive(path: &Path) -> PathBuf {
    let stem = path.file_stem().unwrap().to_str().unwrap();
    let archived =
        path.with_file_name(format!("{stem}@{:032x}-{:016x}.journal", fastrand::u128(..), fastrand::u64(..)));
    fs::rename(path, &archived).unwrap();
    archived
}

/// The messages in an export, with spaces between them.
pub(crate) fn messages(export: &str) -> String {
    export.lines().filter_map(|line| line.strip_prefix("MESSAGE=")).collect::<Vec<_>>().join(" ")
}
