//! `report/history/`: a folder for each log, a file for each stretch of it, and `written`, which ties them to the ledger.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use custos_evidence::NodeId;
use custos_evidence::encoding::{Version, decode, encode};
use custos_host::os::files;
use custos_report::{Archive, Write, Writes, intact_length, shortened};
use rustix::io::Errno;

use super::saved::set_aside;

/// Far more than every block of a stretch could need.
const MAX_FILE_BYTES: usize = 256 << 20;
/// Only a holder that sends its receipts again and again makes a file so long.
const WASTEFUL_FILE_BYTES: usize = 8 << 20;
/// No name of a log's folder is without an @.
const WRITTEN: &str = "written";

#[derive(Clone)]
pub(crate) struct HistoryFiles(PathBuf);

impl HistoryFiles {
    pub(crate) fn new(admin_dir: &Path) -> Self {
        Self(admin_dir.join("report").join("history"))
    }

    pub(super) fn dir(&self) -> &Path {
        &self.0
    }

    /// The number of the last writes. It is 0 if there were none, or if it cannot be read.
    pub(crate) fn written(&self) -> u64 {
        let bytes = files::read_limited(&self.0.join(WRITTEN), 64).unwrap_or_default();
        decode::<(Version<1>, u64)>(&bytes).map_or(0, |(_, number)| number)
    }

    /// After a crash the same writes may be made again.
    pub(crate) fn write(&self, writes: &Writes) -> Result<()> {
        for (log, stretch, write) in &writes.files {
            let path = self.path(log, *stretch);
            write_file(&path, write).with_context(|| format!("cannot write {}", path.display()))?;
        }
        files::replace(&self.0.join(WRITTEN), &encode(&(Version::<1>, writes.number)), files::PRIVATE)
    }

    /// For a ledger that begins anew. Removing a year of files takes minutes, so that goes on in the background.
    pub(crate) fn discard(&self) -> Result<()> {
        let discarded = self.0.with_extension("discarded");
        if self.0.exists() {
            files::create_private_dir(&discarded)?;
            let place = discarded.join(format!("{:016x}", u64::from_le_bytes(custos_host::random()?)));
            fs::rename(&self.0, place).with_context(|| format!("cannot move {} aside", self.0.display()))?;
        }
        self.finish_discarding();
        Ok(())
    }

    pub(crate) fn finish_discarding(&self) {
        let discarded = self.0.with_extension("discarded");
        if discarded.exists() {
            std::thread::spawn(move || fs::remove_dir_all(discarded));
        }
    }

    fn path(&self, log: &NodeId, stretch: u64) -> PathBuf {
        self.0.join(format!("{}@{}", log.name, log.generation)).join(stretch.to_string())
    }
}

impl Archive for HistoryFiles {
    fn read(&self, log: &NodeId, stretch: u64) -> Result<Vec<u8>> {
        read_if_there(&self.path(log, stretch))
    }
}

/// A file that the disk cannot give back is set aside, and counts as lost.
pub(super) fn read_if_there(path: &Path) -> Result<Vec<u8>> {
    files::read_limited(path, MAX_FILE_BYTES).or_else(|error| {
        match error.downcast_ref().and_then(Errno::from_io_error) {
            Some(Errno::NOENT) => {}
            Some(Errno::IO | Errno::BADMSG | Errno::UCLEAN | Errno::ISDIR) => set_aside(path, &format!("{error:#}")),
            _ => return Err(error),
        }
        Ok(Vec::new())
    })
}

fn write_file(path: &Path, Write { replaces, frames }: &Write) -> Result<()> {
    let dir = path.parent().context("it has no folder")?;
    files::create_private_dir(dir)?;
    if *replaces && frames.is_empty() {
        return if path.exists() { Ok(fs::remove_file(path)?) } else { Ok(()) };
    }
    if *replaces {
        return files::replace(path, frames, files::PRIVATE);
    }
    let old = read_if_there(path)?;
    let intact = &old[..intact_length(&old)];
    if intact.len() > WASTEFUL_FILE_BYTES {
        return files::replace(path, &shortened(&[intact, frames].concat()), files::PRIVATE);
    }
    let file = files::open_private(path)?;
    if !intact.ends_with(frames) {
        file.set_len(intact.len() as u64)?;
        file.write_all_at(frames, intact.len() as u64)?;
    }
    file.sync_data()?;
    if old.is_empty() {
        files::sync_dir(dir)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A frame with one entry, which adds holder 7 to blocks 1 to 4.
    const FRAME: [u8; 11] = [1, 5, 2, 3, 0, 1, 7, 41, 40, 175, 113];

    #[test]
    fn a_receipt_that_comes_again_and_again_does_not_grow_its_file_without_end() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("1");
        fs::write(&path, FRAME.repeat(WASTEFUL_FILE_BYTES / FRAME.len() + 1)).unwrap();
        write_file(&path, &Write { replaces: false, frames: FRAME.into() }).unwrap();
        assert_eq!(fs::read(&path).unwrap(), FRAME);
    }

    #[test]
    fn a_file_that_cannot_be_read_is_set_aside_and_stops_no_write() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("1");
        fs::create_dir(&path).unwrap();
        write_file(&path, &Write { replaces: false, frames: FRAME.into() }).unwrap();
        assert!(fs::read(&path).unwrap() == FRAME && dir.path().join("1.damaged").exists());
    }
}
