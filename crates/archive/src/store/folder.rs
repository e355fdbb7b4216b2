//! An archive in a folder. Each object is a file.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use custos_host::os::files::{self, Lock, Replacement};

use super::{Listed, Objects, Written};
use crate::format::MAX_OBJECT_BYTES;

/// The folder above decides who can get at it.
const READ_ONLY: u32 = 0o444;

pub(super) struct Folder(pub(super) PathBuf);

impl Objects for Folder {
    fn put(&self, key: &str, contents: &[u8], may_cover: bool) -> Result<Option<Written>> {
        let path = self.0.join(key);
        let folders = Vec::from_iter(path.ancestors().skip(1).take(key.split('/').count()));
        folders.into_iter().rev().try_for_each(files::create_private_dir)?;
        let _only_writer = Lock::wait_for(&self.0.join("lock"))?;
        if path.try_exists()? {
            ensure!(
                !may_cover,
                "{} is damaged or not this archive's; put back a good copy, or move it away",
                path.display()
            );
            return Ok(None);
        }
        let file = Replacement::begin_again(&path, READ_ONLY)?;
        file.file().write_all(contents).with_context(|| format!("cannot write {}", path.display()))?;
        file.finish().map(|()| Some(Written { version: None }))
    }

    fn get(&self, key: &str, _: Option<&str>, part: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        let (path, part, mut contents) = (self.0.join(key), part.unwrap_or(0..MAX_OBJECT_BYTES), Vec::new());
        let read = File::open(&path).and_then(|mut file| {
            file.seek(SeekFrom::Start(part.start))?;
            file.take(part.end - part.start).read_to_end(&mut contents)
        });
        match read {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(|_| Some(contents)).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    fn list(&self, prefix: &str, visit: &mut dyn FnMut(Listed)) -> Result<()> {
        let (path, listed) = (self.0.join(prefix), |key| Listed { key, version: None, is_delete_marker: false });
        let context = || format!("cannot list {}", path.display());
        if !path.try_exists().with_context(context)? {
            return Ok(());
        }
        if !prefix.ends_with('/') {
            visit(listed(prefix.into()));
            return Ok(());
        }
        for entry in fs::read_dir(&path).with_context(context)? {
            visit(listed(format!("{prefix}{}", entry?.file_name().display())));
        }
        Ok(())
    }

    fn is_locked(&self, _: &str) -> Option<bool> {
        None
    }
}
