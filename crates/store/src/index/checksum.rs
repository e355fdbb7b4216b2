//! `index/checksum`: what the index's files held when they were closed. After a crash there is none.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use custos_host::os::files;

const FILE: &str = "checksum";
const PREFIX: &str = "custos-index-1";
const MAX_FILE_BYTES: usize = 64;

pub(super) fn write(dir: &Path) -> Result<()> {
    files::replace(&dir.join(FILE), compute(dir)?.as_bytes(), files::PRIVATE)
}

pub(super) fn verify(dir: &Path) -> Result<()> {
    if dir.join(FILE).exists() {
        let written = files::read_limited(&dir.join(FILE), MAX_FILE_BYTES)?;
        ensure!(!written.is_empty(), "the last try to open it did not end");
        ensure!(written == compute(dir)?.as_bytes(), "its files have changed since they were closed");
    }
    Ok(())
}

/// Leaves a checksum that no files match. A disk that is too full even for that is no reason not to go on.
pub(super) fn spoil(dir: &Path) {
    let _ = files::open_private(&dir.join(FILE)).and_then(|file| file.set_len(0));
}

pub(super) fn remove(dir: &Path) -> Result<()> {
    match fs::remove_file(dir.join(FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.context("cannot remove its checksum"),
    }
}

fn compute(dir: &Path) -> Result<String> {
    let mut hasher = crc32fast::Hasher::new();
    add_folder(dir, &mut hasher).context("cannot read its files")?;
    Ok(format!("{PREFIX} {:08x}\n", hasher.finalize()))
}

fn add_folder(dir: &Path, hasher: &mut crc32fast::Hasher) -> io::Result<()> {
    let mut entries = fs::read_dir(dir)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| entry.file_name() != FILE && entry.file_name() != super::RANGES_DIR);
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        hasher.update(entry.file_name().as_bytes());
        match entry.file_type()? {
            kind if kind.is_dir() => add_folder(&entry.path(), hasher)?,
            kind if kind.is_file() => add_file(&entry.path(), hasher)?,
            _ => {}
        }
    }
    Ok(())
}

fn add_file(path: &Path, hasher: &mut crc32fast::Hasher) -> io::Result<()> {
    let mut file = BufReader::with_capacity(64 << 10, File::open(path)?);
    while let piece @ [_, ..] = file.fill_buf()? {
        hasher.update(piece);
        let size = piece.len();
        file.consume(size);
    }
    Ok(())
}
