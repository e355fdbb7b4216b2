//! Which logs a source's patterns name.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use super::naming::{self, Age};
use super::seen::Seen;
use crate::settings::FileSettings;

pub(super) const MAX_LOGS: usize = 4096;
/// Rotated copies match too, so there may be many more matches than logs.
const MAX_MATCHES: usize = 100_000;
/// As in a shell.
const OPTIONS: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

#[derive(Default)]
pub(super) struct Matches {
    pub(super) logs: BTreeMap<PathBuf, Seen>,
    /// Dated logs that exist only packed, by their plain names.
    pub(super) packed: BTreeMap<PathBuf, Seen>,
    /// Matches that are rotated copies, or packed.
    pub(super) copies: usize,
    /// Folders in which a match may turn up.
    pub(super) folders: BTreeSet<PathBuf>,
    pub(super) unmatched: Vec<String>,
    pub(super) faults: Vec<String>,
    pub(super) is_cut_short: bool,
}

/// `is_known` says which logs are followed already. Their copies are no logs, even while their own name is vacant.
pub(super) fn find(settings: &FileSettings, is_known: impl Fn(&Path) -> bool) -> Matches {
    let (mut found, mut all) = (Matches::default(), BTreeMap::new());
    for pattern in &settings.paths {
        let mut has_match = false;
        for path in expand(pattern, &mut found).into_iter().filter(|path| !is_excluded(settings, path)) {
            match Seen::at(&path) {
                Ok(Some(seen)) => (has_match, _) = (true, all.insert(path, seen)),
                Ok(None) if is_literal(pattern) && path.exists() => {
                    found.faults.push(format!("{} is not a regular file; for a folder, add /*", path.display()));
                }
                Ok(None) => {}
                Err(error) => found.faults.push(format!("cannot read {}: {error}", path.display())),
            }
        }
        found.unmatched.extend((!has_match).then(|| pattern.clone()));
    }
    let has_its_log = |path: &Path| {
        let rotation =
            naming::rotation_of(path.file_name().unwrap_or_default().as_bytes()).filter(|it| !it.is_doubtful);
        let log = rotation.map(|it| path.with_file_name(OsStr::from_bytes(&it.log)));
        log.is_some_and(|log| all.contains_key(&log) || is_known(&log))
    };
    let is_copy = |seen: &Seen| {
        let is_named = settings.paths.iter().any(|pattern| Path::new(pattern) == seen.path);
        seen.has_packed_ending() || (!is_named && !is_known(&seen.path) && has_its_log(&seen.path))
    };
    found.packed.retain(|plain, _| !has_its_log(plain) && names(settings, plain));
    // Of two names for one file, the one that is followed already wins.
    let mut logs: Vec<&Seen> = all.values().filter(|seen| !is_copy(seen)).collect();
    found.copies = all.len() - logs.len();
    logs.sort_by_key(|seen| !is_known(&seen.path));
    let mut files = BTreeSet::new();
    let distinct = logs.into_iter().filter(|seen| files.insert((seen.identity, seen.device)));
    found.logs = distinct.map(|seen| (seen.path.clone(), seen.clone())).collect();
    found
}

/// Whether one of the patterns would name `path`, if it existed.
pub(super) fn names(settings: &FileSettings, path: &Path) -> bool {
    settings.paths.iter().any(|pattern| matches(pattern, path)) && !is_excluded(settings, path)
}

fn is_excluded(settings: &FileSettings, path: &Path) -> bool {
    let name = Path::new(path.file_name().unwrap_or_default());
    settings.exclude.iter().any(|pattern| matches(pattern, path) || matches(pattern, name))
}

fn matches(pattern: &str, path: &Path) -> bool {
    Pattern::new(pattern).is_ok_and(|pattern| pattern.matches_with(&path.to_string_lossy(), OPTIONS))
}

/// The crate's own walk leaves out names that are not UTF-8, and folders that it may not enter, without a word.
fn expand(pattern: &str, found: &mut Matches) -> Vec<PathBuf> {
    let mut paths = vec![PathBuf::from("/")];
    for part in pattern.split('/').filter(|part| !part.is_empty()) {
        let folders = std::mem::take(&mut paths);
        let Some(part) = Pattern::new(part).ok().filter(|_| !is_literal(part)) else {
            paths = folders.into_iter().map(|folder| folder.join(part)).collect();
            continue;
        };
        for folder in
            folders.into_iter().filter(|folder| folder.metadata().map_or_else(|it| is_denied(&it), |it| it.is_dir()))
        {
            match folder.read_dir() {
                Ok(entries) => {
                    let names = entries.map_while(Result::ok).map(|entry| entry.file_name());
                    for name in names {
                        let matches = |name: &[u8]| part.matches_with(&String::from_utf8_lossy(name), OPTIONS);
                        let (plain, is_packed) =
                            (naming::without_packing(name.as_bytes()), naming::has_packed_ending(name.as_bytes()));
                        let is_dated = || naming::rotation_of(plain).is_some_and(|it| matches!(it.age, Age::Date(_)));
                        if is_packed && matches(plain) && is_dated() && found.packed.len() < MAX_MATCHES {
                            let seen = Seen::at(&folder.join(&name)).ok().flatten();
                            found.packed.extend(seen.map(|seen| (folder.join(OsStr::from_bytes(plain)), seen)));
                        }
                        paths.extend(
                            (matches(name.as_bytes()) && paths.len() < MAX_MATCHES).then(|| folder.join(&name)),
                        );
                    }
                    found.is_cut_short |= paths.len() == MAX_MATCHES;
                }
                Err(error) => found.faults.push(format!("cannot read {}: {error}", folder.display())),
            }
            found.folders.insert(folder);
        }
    }
    found.folders.extend(paths.iter().filter_map(|path| Some(path.parent()?.to_owned())));
    paths
}

fn is_denied(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::PermissionDenied
}

fn is_literal(pattern: &str) -> bool {
    !pattern.contains(['*', '?', '['])
}
