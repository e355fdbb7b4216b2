//! Files that only their owner reads, and that a crash never leaves half written.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

pub fn create_private_dir(dir: &Path) -> Result<()> {
    let create = || {
        if !dir.is_dir() {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            sync_dir(parent(dir))?;
        }
        io::Result::Ok(())
    };
    create().with_context(|| format!("cannot create the folder {}", dir.display()))
}

pub fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(PRIVATE).open(path)
}

pub fn sync_dir(dir: &Path) -> io::Result<()> {
    File::open(dir)?.sync_all()
}

/// A file that appears at its path, whole and durable, only when it is finished.
pub struct Replacement<'a> {
    path: &'a Path,
    file: NamedTempFile,
}

impl<'a> Replacement<'a> {
    pub fn begin(path: &'a Path, mode: u32) -> Result<Self> {
        Self::begin_as(path, mode, None)
    }

    /// For a caller that alone writes `path`. It takes the place of what a run that was killed left behind.
    pub fn begin_again(path: &'a Path, mode: u32) -> Result<Self> {
        let name = format!(".{}.partial", path.file_name().unwrap_or_default().display());
        let _ = fs::remove_file(parent(path).join(&name));
        Self::begin_as(path, mode, Some(&name))
    }

    fn begin_as(path: &'a Path, mode: u32, name: Option<&str>) -> Result<Self> {
        ensure!(!path.is_dir(), "{} is a folder; name a file", path.display());
        let mut builder = tempfile::Builder::new();
        builder.prefix(".custos-").suffix(".partial").permissions(Permissions::from_mode(mode));
        if let Some(name) = name {
            builder.prefix(name).rand_bytes(0).suffix("");
        }
        let file = fs::metadata(parent(path)).and_then(|_| builder.tempfile_in(parent(path)));
        Ok(Self { path, file: file.with_context(|| format!("cannot write {}", path.display()))? })
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    pub fn finish(self) -> Result<()> {
        let finish = || {
            self.file.as_file().sync_all()?;
            self.file.persist(self.path)?;
            sync_dir(parent(self.path))
        };
        finish().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

pub fn replace(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let replacement = Replacement::begin(path, mode)?;
    replacement.file().write_all(contents).with_context(|| format!("cannot write {}", path.display()))?;
    replacement.finish()
}

/// Reads a whole file, and refuses one over `limit` bytes without reading on.
pub fn read_limited(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= limit, "{} is over the limit of {limit} bytes; is it the right file?", path.display());
    Ok(bytes)
}

/// Held until dropped. The kernel frees it when the process dies, so it is never stale.
pub struct Lock(#[expect(dead_code, reason = "holding the file holds the lock")] File);

impl Lock {
    /// `None` if another process holds it.
    pub fn try_take(path: &Path) -> Result<Option<Self>> {
        let file = open_private(path).with_context(|| format!("cannot open {}", path.display()))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    pub fn wait_for(path: &Path) -> Result<Self> {
        let file = open_private(path).with_context(|| format!("cannot open {}", path.display()))?;
        file.lock().with_context(|| format!("cannot lock {}", path.display()))?;
        Ok(Self(file))
    }
}

/// Makes `dir` private for `init`. It must be new, empty, or hold only what an earlier `init` left: `ours`.
pub fn claim_dir(dir: &Path, ours: &[&str]) -> Result<()> {
    create_private_dir(dir)?;
    for entry in fs::read_dir(dir).with_context(|| format!("cannot read {}", dir.display()))? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let is_expected = ours.contains(&name.as_str()) || name.starts_with(".custos-") || name == "lost+found";
        ensure!(is_expected, "{} is already in use: it holds {name:?}; choose a new or empty folder", dir.display());
    }
    fs::set_permissions(dir, Permissions::from_mode(0o700))
        .with_context(|| format!("cannot make {} private; choose a folder that you own", dir.display()))
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
