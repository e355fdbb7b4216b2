//! Where objects lie: a folder, or a bucket.

mod folder;
mod s3;

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, ensure};
pub use s3::S3Settings;

/// Of one object. Whoever overwrites it again and again only adds newer ones.
const OLDEST_VERSIONS_TRIED: usize = 16;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Address {
    Folder(PathBuf),
    S3 { bucket: String, prefix: String },
}

pub struct Store {
    pub(crate) objects: Box<dyn Objects>,
    pub address: Address,
}

pub(crate) trait Objects: Send + Sync {
    /// It is durable when this returns. `None` if there is such an object already, and `may_cover` is not set.
    fn put(&self, key: &str, contents: &[u8], may_cover: bool) -> Result<Option<Written>>;
    /// `None` if there is no such object or version.
    fn get(&self, key: &str, version: Option<&str>, part: Option<Range<u64>>) -> Result<Option<Vec<u8>>>;
    /// Every version of every object whose key begins so. Of one object, the newest comes first.
    fn list(&self, prefix: &str, visit: &mut dyn FnMut(Listed)) -> Result<()>;
    /// Whether the store would refuse to delete it. `None` if it cannot be asked.
    fn is_locked(&self, key: &str) -> Option<bool>;
}

pub(crate) struct Written {
    pub(crate) version: Option<String>,
}

pub(crate) struct Listed {
    pub(crate) key: String,
    pub(crate) version: Option<String>,
    pub(crate) is_delete_marker: bool,
}

/// What has been done to one key.
#[derive(Default)]
pub(crate) struct History {
    /// The oldest first.
    pub(crate) versions: VecDeque<Option<String>>,
    pub(crate) is_behind_delete_marker: bool,
}

impl Store {
    /// `s3` is asked only for a bucket.
    pub fn open(address: Address, s3: impl FnOnce() -> Result<S3Settings>) -> Result<Self> {
        let objects: Box<dyn Objects> = match &address {
            Address::Folder(dir) => Box::new(folder::Folder(dir.clone())),
            Address::S3 { bucket, prefix } => Box::new(s3::Bucket::new(bucket, prefix, s3()?)?),
        };
        Ok(Self { objects, address })
    }

    pub(crate) fn history(&self, key: &str) -> Result<History> {
        let (mut history, mut is_newest) = (History::default(), true);
        self.objects.list(key, &mut |listed| {
            if listed.key != key {
                return;
            }
            history.is_behind_delete_marker |= std::mem::take(&mut is_newest) && listed.is_delete_marker;
            if !listed.is_delete_marker {
                history.versions.push_front(listed.version);
                history.versions.truncate(OLDEST_VERSIONS_TRIED);
            }
        })?;
        Ok(history)
    }

    /// What `accept` makes of the oldest version that it takes.
    pub(crate) fn oldest<T>(
        &self,
        key: &str,
        mut accept: impl FnMut(Vec<u8>, &Option<String>) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        for version in self.history(key)?.versions {
            let contents = self.objects.get(key, version.as_deref(), None)?;
            if let Some(accepted) = contents.map(|contents| accept(contents, &version)).transpose()?.flatten() {
                return Ok(Some(accepted));
            }
        }
        Ok(None)
    }

    /// A copy of a bucket has other version ids.
    pub(crate) fn get_pinned(
        &self,
        key: &str,
        version: Option<&str>,
        part: Option<Range<u64>>,
    ) -> Result<Option<Vec<u8>>> {
        match self.objects.get(key, version, part.clone())? {
            None if version.is_some() => self.objects.get(key, None, part),
            found => Ok(found),
        }
    }

    /// Writes it unless the same is there, as after a try whose answer was lost. `None` if something else is there.
    pub(crate) fn add(&self, key: &str, contents: &[u8]) -> Result<Option<Written>> {
        match self.objects.put(key, contents, false)? {
            None => {
                self.oldest(key, |found, version| Ok((found == contents).then(|| Written { version: version.clone() })))
            }
            written => Ok(written),
        }
    }
}

impl FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((scheme, rest)) = text.trim().split_once("://") else {
            let is_a_slip = text.trim().is_empty() || text.trim().to_ascii_lowercase().starts_with("s3:");
            ensure!(!is_a_slip, "name a folder, or s3://BUCKET/PREFIX");
            return Ok(Self::Folder(text.into()));
        };
        ensure!(
            scheme.eq_ignore_ascii_case("s3"),
            "name a folder, or s3://BUCKET/PREFIX; the server goes in --endpoint"
        );
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |part: &str| {
            part.starts_with(|it: char| it.is_ascii_alphanumeric())
                && part.chars().all(|it| it.is_ascii_alphanumeric() || "._-=".contains(it))
        };
        let parts = Vec::from_iter(prefix.split('/').filter(|part| !part.is_empty()));
        ensure!(
            is_plain(bucket) && parts.iter().copied().all(is_plain),
            "write s3://BUCKET/PREFIX, with letters, digits and . _ - = in each part, and a letter or digit first"
        );
        Ok(Self::S3 { bucket: bucket.into(), prefix: parts.iter().map(|part| format!("{part}/")).collect() })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(dir) => write!(formatter, "{}", dir.display()),
            Self::S3 { bucket, prefix } => write!(formatter, "s3://{bucket}/{prefix}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_the_same_however_it_is_typed() {
        for typed in ["s3://logs/a/b", " S3://logs/a//b/ "] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), "s3://logs/a/b/");
        }
        for typed in ["", "s3://", "s3:/logs", "s3://logs/../b", "s3://logs/a?b", "https://host/logs"] {
            assert!(typed.parse::<Address>().is_err(), "{typed}");
        }
    }
}
