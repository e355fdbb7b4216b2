//! JSON lines, on standard output or at the end of a file.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use custos_host::os::files::PRIVATE;

use super::{Destination, Document, Fatal, Refused};
use crate::output::is_regular;

/// More than the longest line.
const LOOK_BACK_BYTES: u64 = 16 << 20;

pub(crate) struct Lines {
    file: File,
    /// Only of a regular file, which may be rotated.
    path: Option<PathBuf>,
}

impl Lines {
    pub(crate) fn open(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path.filter(|path| path.as_os_str() != "-") else {
            return Ok(Self { file: io::stdout().as_fd().try_clone_to_owned()?.into(), path: None });
        };
        let path_if_regular = is_regular(path).then(|| path.to_owned());
        let file = if path_if_regular.is_some() {
            open_for_appending(path)
        } else {
            OpenOptions::new().append(true).open(path).map_err(Into::into)
        };
        Ok(Self { file: file.with_context(|| format!("cannot write {}", path.display()))?, path: path_if_regular })
    }

    fn append(&mut self, path: &Path, lines: &[u8]) -> Result<()> {
        let open = self.file.metadata()?;
        if !path.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (open.dev(), open.ino())) {
            self.confirm()?;
            self.file = open_for_appending(path)?;
        }
        let length = self.file.metadata()?.len();
        Ok(self.file.write_all(lines).inspect_err(|_| drop(self.file.set_len(length)))?)
    }
}

impl Destination for Lines {
    fn send(&mut self, lines: &[u8], _: &mut Vec<Document<'_>>, _: &mut Vec<Refused>) -> Result<()> {
        match self.path.clone() {
            Some(path) => self.append(&path, lines).with_context(|| format!("cannot write {}", path.display())),
            // Half a line cannot be taken back.
            None => Ok(self.file.write_all(lines).context("cannot write the output").map_err(Fatal)?),
        }
    }

    fn confirm(&mut self) -> Result<()> {
        if self.file.metadata()?.is_file() {
            // A second sync would succeed, with the lines lost.
            self.file.sync_data().context("cannot sync the output").map_err(Fatal)?;
        }
        Ok(())
    }
}

/// It cuts off the half line that a kill may have left. That record comes again.
fn open_for_appending(path: &Path) -> Result<File> {
    let file = OpenOptions::new().read(true).append(true).create(true).mode(PRIVATE).open(path)?;
    let length = file.metadata()?.len();
    let start = length.saturating_sub(LOOK_BACK_BYTES);
    let mut end = vec![0; (length - start) as usize];
    file.read_exact_at(&mut end, start)?;
    let whole = memchr::memrchr(b'\n', &end).map_or(0, |at| at + 1);
    if whole < end.len() {
        // A file system may leave zeros after a loss of power.
        ensure!(matches!(end[whole], b'{' | 0), "it does not end in JSON lines; name another file");
        file.set_len(start + whole as u64)?;
    }
    Ok(file)
}
