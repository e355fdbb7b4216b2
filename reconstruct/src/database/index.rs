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

use super::load::load;
use super::{Columns, Depth, INDEXES, SCHEMA};
use crate::case::Case;

const INDEX_FILE: &str = "index.sqlite";

/// Gives the file too, unless the database cannot be kept. Only then does `depth` count.
pub(super) fn open(case: &Case, depth: Depth) -> Result<(Connection, Option<PathBuf>)> {
    let path = case.dir.join(INDEX_FILE);
    let place = || Some((note_path(&path)?, Lock::wait_for(&case.dir.join(".indexing")).ok()?));
    let Some((note_path, _only_builder)) = place() else {
        note("The index cannot be kept, since the case's folder or this user's cache cannot be written.");
        return Ok((build(case, Path::new(""), depth)?, None));
    };
    if fs::read(&note_path).ok().is_none_or(|noted| fingerprint(case, &path) != Some(noted)) {
        note(format_args!("Building {}, which later commands use again.", path.display()));
        let _ = fs::remove_file(&path);
        files::open_private(&path)?;
        drop(build(case, &path, Depth::Meanings)?);
        fs::File::open(&path)?.sync_all()?;
        files::replace(&note_path, &fingerprint(case, &path).unwrap_or_default(), files::PRIVATE)?;
    }
    let database = connect(&path)?;
    database.execute_batch("PRAGMA cache_size = -65536")?;
    Ok((database, Some(path)))
}

pub(super) fn connect(path: &Path) -> Result<Connection> {
    // As immutable, SQLite takes no notice of a journal that somebody has laid beside it.
    let escaped = path.canonicalize()?.to_string_lossy().replace('%', "%25").replace('?', "%3f").replace('#', "%23");
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    super::equip(Connection::open_with_flags(format!("file:{escaped}?immutable=1"), flags)?)
}

fn build(case: &Case, path: &Path, depth: Depth) -> Result<Connection> {
    load(path, Columns::All, depth, |loader| {
        case.bundles().try_for_each(|(node, _)| {
            let (account, _) = case.read(node, |bundle| loader.add_bundle(bundle))?;
            loader.add_verdict(&format!("{node}: "), &account)
        })
    })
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
    Some(
        Digest::of(&[&encode(&(env!("CARGO_PKG_VERSION"), SCHEMA, INDEXES, case.manifest.fleet, bundles, state))])
            .0
            .into(),
    )
}
