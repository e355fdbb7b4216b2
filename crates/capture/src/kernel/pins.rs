//! The folder on the BPF file system that keeps the maps and the hooks alive between runs.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use aya::maps::MapData;
use aya::programs::links::PinnedLink;
use custos_evidence::Digest;

/// Of `bpf/shared.h`. A release with the same layout goes on with the buffer.
const LAYOUT: &str = "maps-1";
const HOOKS_PREFIX: &str = "hooks-";
const UNFINISHED_HOOKS: &str = "hooks-unfinished";
const BPF_FILE_SYSTEM: u32 = 0xcafe_4a11;

pub(crate) struct Pins {
    dir: PathBuf,
    _lock: File,
}

impl Pins {
    pub(super) fn lock(dir: &Path) -> Result<Self> {
        let parent = dir.parent().unwrap_or(dir);
        let cannot = |error: io::Error| match error.kind() {
            ErrorKind::PermissionDenied => anyhow!("cannot use {}: {error}; run this as root", dir.display()),
            _ => anyhow!("cannot use {}: {error}", dir.display()),
        };
        let is_bpf = rustix::fs::statfs(parent).is_ok_and(|it| it.f_type as u32 == BPF_FILE_SYSTEM);
        ensure!(is_bpf, "{0} is no BPF file system; run `mount -t bpf bpf {0}`", parent.display());
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(cannot)?;
        let lock = File::open(dir).map_err(cannot)?;
        ensure!(lock.try_lock().is_ok(), "another custos-capture is running; stop it first");
        Ok(Self { dir: dir.into(), _lock: lock })
    }

    pub(crate) fn remove_all(dir: &Path) -> Result<()> {
        let pins = Self::lock(dir)?;
        pins.remove(|name| name.starts_with(HOOKS_PREFIX) || name.starts_with("maps-"))?;
        // Whatever else is in it is somebody else's.
        let _ = fs::remove_dir(dir);
        Ok(())
    }

    pub(super) fn map_path(&self, name: &str) -> PathBuf {
        self.dir.join(LAYOUT).join(name)
    }

    pub(super) fn open_map(&self, name: &str) -> Result<MapData> {
        MapData::from_pin(self.map_path(name)).with_context(|| format!("cannot open the map {name}"))
    }

    /// The hooks of these very programs. While they are open, removing their files detaches nothing.
    pub(super) fn open_hooks(&self, programs: &[u8]) -> Option<Vec<PinnedLink>> {
        let files = fs::read_dir(self.hooks_dir(programs)).ok()?;
        files.map(|file| PinnedLink::from_pin(file.ok()?.path()).ok()).collect()
    }

    pub(super) fn make_room_for_maps(&self) -> Result<()> {
        self.remove(|name| name.starts_with("maps-") && name != LAYOUT)?;
        Ok(fs::create_dir_all(self.dir.join(LAYOUT))?)
    }

    /// `attach` pins them in the folder that it is given. They count only if it succeeds.
    pub(super) fn replace_hooks(&self, programs: &[u8], attach: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let unfinished = self.dir.join(UNFINISHED_HOOKS);
        self.remove(|name| name.starts_with(HOOKS_PREFIX))?;
        fs::create_dir(&unfinished)?;
        attach(&unfinished).inspect_err(|_| drop(fs::remove_dir_all(&unfinished)))?;
        Ok(fs::rename(unfinished, self.hooks_dir(programs))?)
    }

    fn hooks_dir(&self, programs: &[u8]) -> PathBuf {
        self.dir.join(format!("{HOOKS_PREFIX}{}", Digest::of(&[programs])))
    }

    fn remove(&self, is_to_go: impl Fn(&str) -> bool) -> Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let path = entry?.path();
            if path.file_name().and_then(|name| name.to_str()).is_some_and(&is_to_go) {
                fs::remove_dir_all(&path).with_context(|| format!("cannot remove {}", path.display()))?;
            }
        }
        Ok(())
    }
}
