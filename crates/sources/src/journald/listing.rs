//! Finds the journal files that `journalctl --merge` would read, and tells from their names what they are.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::cursor::Id;
use super::header::{self, Header};

pub(super) const MAX_FILES: usize = 8192;
const HOST_FOLDERS: [&str; 3] = ["/run/log/journal", "/var/log/journal", "/var/log/journal/remote"];

#[derive(Default)]
pub(super) struct Listing {
    /// Of the files of one series or one sequence, the earlier comes first.
    pub(super) files: Vec<Listed>,
    pub(super) folders: Vec<PathBuf>,
    /// About the first thing that could not be read.
    pub(super) complaint: Option<String>,
    pub(super) is_cut_short: bool,
}

#[derive(Clone)]
pub(super) struct Listed {
    pub(super) path: PathBuf,
    pub(super) header: Header,
    pub(super) series: Series,
    /// It has been rotated away, and gets no more entries.
    pub(super) is_closed: bool,
}

/// The files that follow each other under one name, such as `system.journal` and each `system@….journal` beside it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Series {
    /// Checksums of the folder's path, and of the name.
    pub(super) folder: u32,
    pub(super) name: u32,
    pub(super) kind: Kind,
}

/// journald numbers the entries of a folder's system and user files with one counter, so each of those has gaps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Kind {
    System,
    User,
    #[default]
    Other,
}

impl Listing {
    pub(super) fn of(directory: Option<&Path>) -> Result<Self> {
        let mut listing = Self::default();
        let roots = directory.map_or(HOST_FOLDERS.map(Path::new).into(), |directory| vec![directory]);
        for root in &roots {
            for machine in listing.add_folder(root)? {
                listing.add_folder(&machine)?;
            }
        }
        if listing.files.is_empty() {
            let roots = custos_host::cli::terminal::list(roots.iter().map(|root| root.display()), HOST_FOLDERS.len());
            listing.complaint.get_or_insert(format!("no journal file was found in {roots}"));
        }
        listing.sort();
        Ok(listing)
    }

    /// Gives the folders in it that are named after a machine.
    fn add_folder(&mut self, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut machines = Vec::new();
        let Some(entries) = self.tolerate(folder, fs::read_dir(folder))? else { return Ok(machines) };
        self.folders.push(folder.into());
        for entry in entries {
            let Some(entry) = self.tolerate(folder, entry)? else { break };
            let name = entry.file_name();
            let is_journal = name.as_bytes().ends_with(b".journal") || name.as_bytes().ends_with(b".journal~");
            if !is_journal && !is_machine_id(&name) {
                continue;
            }
            if self.files.len().max(machines.len()) >= MAX_FILES {
                self.is_cut_short = true;
                self.complaint = Some(format!("there are more than {MAX_FILES} journal files; remove old ones"));
                break;
            }
            if is_journal { self.add_file(folder, &name)? } else { machines.push(entry.path()) }
        }
        Ok(machines)
    }

    fn add_file(&mut self, folder: &Path, name: &OsStr) -> Result<()> {
        let path = folder.join(name);
        let header = header::open(&path).and_then(|file| Header::read(&file));
        let Some(Some(header)) = self.tolerate(&path, header)? else { return Ok(()) };
        let (stem, is_closed) = split_name(name.as_bytes());
        let kind = match stem {
            b"system" => Kind::System,
            _ if stem.starts_with(b"user-") => Kind::User,
            _ => Kind::Other,
        };
        let series =
            Series { folder: crc32fast::hash(folder.as_os_str().as_bytes()), name: crc32fast::hash(stem), kind };
        self.files.push(Listed { path, header, series, is_closed });
        Ok(())
    }

    /// A lack of descriptors or memory fails the whole listing, since it would make every file seem gone.
    fn tolerate<T>(&mut self, path: &Path, result: io::Result<T>) -> Result<Option<T>> {
        let error = match result {
            Ok(value) => return Ok(Some(value)),
            Err(error) => error,
        };
        if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM)) {
            return Err(error).with_context(|| format!("cannot read {}", path.display()));
        }
        let cure = match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => return Ok(None),
            ErrorKind::PermissionDenied => "; add the node's user to the group that owns it",
            _ => "",
        };
        self.complaint.get_or_insert_with(|| format!("cannot read {}: {error}{cure}", path.display()));
        Ok(None)
    }

    /// Numbers order the files of one sequence. Only between sequences does the clock have a say, and not for the file
    /// that is being written.
    fn sort(&mut self) {
        let mut beginnings = BTreeMap::<Id, u64>::new();
        for header in self.files.iter().map(|file| &file.header) {
            let beginning = beginnings.entry(header.sequence).or_insert(u64::MAX);
            if header.first_realtime > 0 {
                *beginning = header.first_realtime.min(*beginning);
            }
        }
        self.files.sort_by_cached_key(|Listed { header, is_closed, .. }| {
            (!is_closed, beginnings.get(&header.sequence).copied(), header.sequence, header.last_number)
        });
    }
}

fn is_machine_id(name: &OsStr) -> bool {
    let digits = || name.as_bytes().iter().filter(|byte| **byte != b'-');
    digits().count() == 32 && digits().all(u8::is_ascii_hexdigit)
}

/// The name of the series, and whether rotation has added to it: `@`, and numbers with dashes between them.
fn split_name(name: &[u8]) -> (&[u8], bool) {
    let tidy = name.strip_suffix(b".journal");
    let stem = tidy.or(name.strip_suffix(b".journal~")).unwrap_or(name);
    let is_suffix = |text: &[u8]| text.contains(&b'-') && text.iter().all(|it| it.is_ascii_hexdigit() || *it == b'-');
    match memchr::memrchr(b'@', stem).filter(|at| is_suffix(&stem[at + 1..])) {
        Some(at) => (&stem[..at], true),
        None => (stem, tidy.is_none()),
    }
}
