//! The paths, cgroups and users that rules name.

use std::fmt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use custos_host::os::users::user_id;
use serde::Deserialize;

use super::List;

/// As in `bpf/shared.h`. A rule ends with a `/` or a NUL.
pub(crate) const RULE_BYTES: usize = 256;
const MAX_ENTRIES: usize = 256;

/// A file or folder with all below it, or, with a `*` at its end, every name that begins so.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Pattern(String);

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Filter {
    pub(crate) paths: Vec<Pattern>,
    pub(crate) cgroups: Vec<Pattern>,
    pub(crate) users: Vec<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table with paths, cgroups or users")]
pub(super) struct FilterTable {
    paths: List,
    cgroups: List,
    users: List,
}

impl Pattern {
    pub(super) fn parse_all(key: &str, typed: &[String]) -> Result<Vec<Self>> {
        ensure!(typed.len() <= MAX_ENTRIES, "`{key}` may have {MAX_ENTRIES} entries; name their folders");
        typed.iter().map(|typed| Self::parse(typed).with_context(|| format!("{typed:?} in `{key}`"))).collect()
    }

    fn parse(typed: &str) -> Result<Self> {
        let path = Path::new(typed.trim());
        let is_plain = path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
        ensure!(is_plain, "it must be a full path, which begins with / and has no `..`");
        let text = PathBuf::from_iter(path.components()).to_string_lossy().into_owned();
        let stem = text.strip_suffix('*').unwrap_or(&text);
        ensure!(!stem.contains(['*', '?', '\0']), "the only wildcard is a `*` at the end; name the folder above it");
        ensure!(text.len() < RULE_BYTES, "it must be shorter than {RULE_BYTES} bytes; name a folder above it");
        Ok(Self(text))
    }

    /// A name falls under the pattern if, with a NUL at its end, it begins with one of these.
    pub(crate) fn prefixes(&self) -> Vec<String> {
        match self.0.strip_suffix('*') {
            Some(stem) => vec![stem.into()],
            None if self.0 == "/" => vec!["/".into()],
            None => vec![format!("{}\0", self.0), format!("{}/", self.0)],
        }
    }

    /// The kernel knows a file only by the name that has no link in it.
    pub(crate) fn through_link(&self) -> Option<PathBuf> {
        let existing = Path::new(&self.0).ancestors().find(|path| path.exists())?;
        let real = existing.canonicalize().ok().filter(|real| real != existing)?;
        Some(real.join(Path::new(&self.0).strip_prefix(existing).ok()?).components().collect())
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl FilterTable {
    pub(super) fn into_filter(self, table: &str) -> Result<Filter> {
        let in_hierarchy = |typed: &String| {
            let below = typed.trim().strip_prefix("/sys/fs/cgroup/");
            below.map_or(typed.clone(), |below| format!("/{below}"))
        };
        let cgroups = Vec::from_iter(self.cgroups.0.iter().map(in_hierarchy));
        ensure!(self.users.0.len() <= MAX_ENTRIES, "`{table}.users` may have {MAX_ENTRIES} entries");
        Ok(Filter {
            paths: Pattern::parse_all(&format!("{table}.paths"), &self.paths.0)?,
            cgroups: Pattern::parse_all(&format!("{table}.cgroups"), &cgroups)?,
            users: self.users.0.iter().map(|user| user_id(user)).collect::<Result<_>>()?,
        })
    }
}
