//! Logs whose name is a link.
//!
//! kubelet's link stays where it is, and its target is rotated. That of rotatelogs or cronolog moves along a *series*:
//! files whose paths differ only in their numbers.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use glob::Pattern;
use serde::{Deserialize, Serialize};

use super::mark::Mark;
use super::naming::{self, Age};
use super::seen::{self, Seen};

/// So many files of a series are looked at.
const MAX_SERIES: usize = 100_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Link {
    target: Target,
    /// Where it led before, as far back as there may be something to read.
    former: Option<Target>,
}

/// A file as it was when the link was first seen to lead to it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Target {
    path: Vec<u8>,
    born: Duration,
    modified: Duration,
}

/// The parts of the paths in a series. `None` stands for a number that changes.
struct Series<'a>(Vec<Option<&'a [u8]>>);

/// Brings `link` up to date with the file that the log's name leads to. Gives a reason if the link may have passed a
/// file that cannot be found.
pub(super) fn follow(link: &mut Option<Link>, live: &Seen, current: &Mark, was_down: bool) -> Option<String> {
    let Some(path) = other_name(live, link.as_ref()) else {
        *link = None;
        return None;
    };
    let target =
        Target { path: path.as_os_str().as_bytes().to_vec(), born: live.identity.born, modified: live.modified };
    let Some(link) = link else {
        *link = Some(Link { target, former: None });
        return None;
    };
    if link.target.path == target.path {
        return None;
    }
    let left = std::mem::replace(&mut link.target, target);
    let left_file = Seen::at(left.path()).ok().flatten();
    let has_skipped = match Series::through(&left, &link.target) {
        Some(series) => was_down && series.lacks_a_number(&left, &link.target),
        None => has_a_file_between(&left, left_file.as_ref().map_or(left.modified, |it| it.modified), &link.target),
    };
    let doubt = has_skipped.then(|| {
        let [log, from, to] = [&live.path, left.path(), &path].map(Path::display);
        format!("the link {log} moved from {from} to {to}, and may have led to another file between them")
    });
    let was_reading_it = current.offset > 0 && left_file.is_none_or(|it| it.identity == current.identity);
    if was_reading_it || link.former.is_none() {
        link.former = Some(left);
    }
    doubt
}

/// The file's real path, or the other name of a hard link in the same folder.
fn other_name(live: &Seen, link: Option<&Link>) -> Option<PathBuf> {
    let real = live.path.canonicalize().ok()?;
    if real != live.path {
        return Some(real);
    }
    let is_it = |path: &&Path| Seen::at(path).is_ok_and(|it| it.is_some_and(|it| it.identity == live.identity));
    let known = link.map(Link::target).filter(|known| *known != live.path).filter(is_it).map(Path::to_owned);
    let looked_up = || seen::names_for(live.path.parent()?, live.identity).find(|it| it.path != live.path);
    known.or_else(|| (live.links > 1).then(looked_up)?.map(|seen| seen.path))
}

/// Whether a file that is named much like both was written after the one, and before the other was made.
fn has_a_file_between(from: &Target, left_at: Duration, to: &Target) -> bool {
    let name = |path: &Path| path.file_name().unwrap_or_default().as_bytes().to_vec();
    let (one, other) = (name(from.path()), name(to.path()));
    let prefix = &one[..one.iter().zip(&other).take_while(|(a, b)| a == b).count()];
    let suffix = &one[one.len() - one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).count()..];
    let entries = to.path().parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten();
    let paths = entries.map_while(Result::ok).take(MAX_SERIES).map(|entry| entry.path());
    let mut alike = paths.filter(|path| {
        let name = name(path);
        let plain = naming::without_packing(&name);
        plain != one && plain != other && plain.starts_with(prefix) && plain.ends_with(suffix) && !path.is_symlink()
    });
    let times = left_at..=if to.born.is_zero() { to.modified } else { to.born };
    alike.any(|path| Seen::at(&path).ok().flatten().is_some_and(|it| it.links == 1 && times.contains(&it.modified)))
}

impl Link {
    pub(super) fn target(&self) -> &Path {
        self.target.path()
    }

    /// The paths whose rotated copies are the log's.
    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        [&self.target].into_iter().chain(&self.former).map(Target::path)
    }

    /// The files that the link has left behind or passed.
    pub(super) fn passed(&self) -> Vec<Seen> {
        let Some(former) = &self.former else { return Vec::new() };
        let Some(series) = Series::through(former, &self.target) else {
            let seen = Seen::at(former.path()).ok().flatten();
            return Vec::from_iter(seen.map(|seen| Seen { age: Some(Age::Unknown), ..seen }));
        };
        let (from, to) = (naming::numbers(&former.path), naming::numbers(&self.target.path));
        let is_passed = |seen: &Seen| {
            let at = numbers_of(seen);
            // Hours, days of the month and rings of files begin again.
            let is_between = if from < to { from < at && at < to } else { from < at || at < to };
            let is_younger = seen.identity.born > former.born;
            let is_in_time = is_younger && seen.identity.born <= self.target.born && !seen.is_packed();
            at == from || (at != to && (is_in_time || is_between && (is_younger || seen.modified >= former.modified)))
        };
        let passed = series.files().into_iter().filter(is_passed);
        passed.map(|seen| Seen { age: Some(Age::Series(numbers_of(&seen))), ..seen }).collect()
    }

    /// A logger makes its next file first, and moves the link a moment later.
    pub(super) fn is_still_to_reach(&self, copy: &Seen, live: &Seen) -> bool {
        let path = copy.path.as_os_str().as_bytes();
        copy.identity.born > live.modified
            && naming::shape(path) == naming::shape(&self.target.path)
            && naming::numbers(path) > naming::numbers(&self.target.path)
    }
}

impl Target {
    fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.path))
    }
}

impl<'a> Series<'a> {
    /// What both paths share before their date stays, and so does what follows a word after it: `web1-0731-eth0.log`.
    fn through(from: &'a Target, to: &Target) -> Option<Self> {
        if naming::shape(&from.path) != naming::shape(&to.path) {
            return None;
        }
        let mut is_in_date = false;
        let parts = naming::parts(&from.path).zip(naming::parts(&to.path)).map(|(one, other)| {
            let is_word = one != b"T" && one.iter().any(u8::is_ascii_alphabetic);
            is_in_date = one != other || (is_in_date && !is_word);
            (!(is_in_date && naming::is_number(one))).then_some(one)
        });
        Some(Self(parts.collect()))
    }

    /// Packed or not.
    fn files(&self) -> Vec<Seen> {
        let part =
            |part: &Option<&[u8]>| part.map_or("[0-9]*".into(), |it| Pattern::escape(&String::from_utf8_lossy(it)));
        let pattern: String = self.0.iter().map(part).collect();
        let paths = glob::glob(&format!("{}*", pattern.trim_end_matches('*'))).into_iter().flatten();
        let paths = paths.take(MAX_SERIES).filter_map(Result::ok).filter(|path| self.has(path));
        paths.filter_map(|path| Seen::at(&path).ok()?).collect()
    }

    fn has(&self, path: &Path) -> bool {
        let parts: Vec<_> = naming::parts(naming::without_packing(path.as_os_str().as_bytes())).collect();
        let fits = |(part, wanted): (&&[u8], &Option<&[u8]>)| wanted.map_or(naming::is_number(part), |it| it == *part);
        parts.len() == self.0.len() && parts.iter().zip(&self.0).all(fits)
    }

    /// Only for a series that counts with one small number.
    fn lacks_a_number(&self, from: &Target, to: &Target) -> bool {
        let (mut wanted, to) = (naming::numbers(&from.path), naming::numbers(&to.path));
        let changed: Vec<_> = (0..to.len()).filter(|index| wanted[*index] != to[*index]).collect();
        let &[index] = changed.as_slice() else { return false };
        let present: Vec<_> = self.files().iter().map(numbers_of).collect();
        to[index] < u64::from(naming::MAX_COUNTER)
            && (wanted[index].saturating_add(1)..to[index]).any(|number| {
                wanted[index] = number;
                !present.contains(&wanted)
            })
    }
}

fn numbers_of(seen: &Seen) -> Vec<u64> {
    naming::numbers(naming::without_packing(seen.path.as_os_str().as_bytes()))
}
