//! A case's database, which is kept in its folder.
//!
//! It counts only if this user has built it from these very bundles, and nothing has touched it since. So one that
//! comes with a case is built anew. The note of that lies in the user's own cache, and has the file's change time,
//! which no copy or edit can keep.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use custos_evidence::Digest;
use custos_evidence::encoding::encode;
use custos_host::cli::terminal::note;
use custos_host::os::files::{self, Lock};
use rusqlite::{Connection, OpenFlags};

use super::Needs;
use super::load::{self, Columns, SCHEMA};
use crate::case::Case;

const INDEX_FILE: &str = "index.sqlite";

/// `needs` counts only if the database cannot be kept.
pub(super) fn open(case: &Case, needs: Needs) -> Result<Connection> {
    let path = case.dir.join(INDEX_FILE);
    let place = || Some((note_path(&path)?, Lock::wait_for(&case.dir.join(".indexing")).ok()?));
    let Some((note_path, _only_builder)) = place() else {
        note("The index cannot be kept, since the case's folder or this user's cache cannot be written.");
        return build(case, Path::new(""), needs);
    };
    if fs::read(&note_path).ok().is_none_or(|noted| fingerprint(case, &path) != Some(noted)) {
        note(format_args!("Building {}, which later commands use again.", path.display()));
        let _ = fs::remove_file(&path);
        files::open_private(&path)?;
        drop(build(case, &path, Needs { audit: true, paths: true })?);
        fs::File::open(&path)?.sync_all()?;
        files::replace(&note_path, &fingerprint(case, &path).unwrap_or_default(), files::PRIVATE)?;
    }
    // As immutable, SQLite takes no notice of a journal that somebody has laid beside it.
    let escaped = path.canonicalize()?.to_string_lossy().replace('%', "%25").replace('?', "%3f").replace('#', "%23");
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    load::equip(Connection::open_with_flags(format!("file:{escaped}?immutable=1"), flags)?)
}

fn build(case: &Case, path: &Path, needs: Needs) -> Result<Connection> {
    let database = load::create(path, Columns::All)?;
    for (node, _) in case.bundles() {
        let (account, _) = case.read(node, |bundle| load::add_bundle(&database, bundle, needs))?;
        load::add_verdict(&database, &format!("{node}: "), &account)?;
    }
    load::finish(&database, needs).map(|()| database)
}

fn note_path(index: &Path) -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let dir = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))?.join("custos");
    files::create_private_dir(&dir).ok()?;
    let case = index.parent()?.canonicalize().ok()?;
    Some(dir.join(format!("index-{}", Digest::of(&[case.as_os_str().as_encoded_bytes()]))))
}

fn fingerprint(case: &Case, index: &Path) -> Option<Vec<u8>> {
    let file = index.symlink_metadata().ok().filter(|file| file.is_file())?;
    let bundles = Vec::from_iter(case.bundles().map(|(node, listed)| (node, listed.sha256)));
    let state = (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    Some(Digest::of(&[&encode(&(env!("CARGO_PKG_VERSION"), SCHEMA, case.manifest.fleet, bundles, state))]).0.into())
}
