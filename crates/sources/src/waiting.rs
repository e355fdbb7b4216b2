//! Sleeping until there may be something to read.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// How often to look when the kernel will not tell of changes.
const BLIND_INTERVAL: Duration = Duration::from_millis(200);

/// Says which of `fds` can be read without blocking, once one can or after `patience`.
pub(crate) fn readable<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>, patience: Duration) -> Vec<bool> {
    let mut fds: Vec<_> = fds.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    // A signal only makes this return early.
    let _ = poll(&mut fds, Timespec::try_from(patience).ok().as_ref());
    fds.iter().map(|fd| !fd.revents().is_empty()).collect()
}

/// Wakes its owner when files in some folders change. It is a hint only, so owners also look on a timer.
pub(crate) struct FolderWatch {
    inotify: Option<OwnedFd>,
    watches: BTreeMap<PathBuf, i32>,
    is_blind: bool,
}

/// A name has come or gone.
pub(crate) struct NameEvent<'a> {
    /// As [`FolderWatch::number_of`] gives it.
    pub(crate) folder: i32,
    pub(crate) name: &'a [u8],
    pub(crate) flags: ReadFlags,
}

impl FolderWatch {
    pub(crate) fn new() -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Self { is_blind: inotify.is_none(), inotify, watches: BTreeMap::new() }
    }

    /// Watches these and no others. A folder may have been replaced, so each is named to the kernel again.
    pub(crate) fn watch(&mut self, folders: impl IntoIterator<Item = PathBuf>) {
        let Some(inotify) = &self.inotify else { return };
        let changes = WatchFlags::MODIFY | WatchFlags::CREATE | WatchFlags::MOVE | WatchFlags::DELETE;
        let old = std::mem::take(&mut self.watches);
        self.is_blind = false;
        for folder in folders {
            match inotify::add_watch(inotify, &folder, changes) {
                Ok(watch) => drop(self.watches.insert(folder, watch)),
                Err(error) => self.is_blind |= error == rustix::io::Errno::NOSPC,
            }
        }
        for (_, watch) in old.iter().filter(|(folder, _)| !self.watches.contains_key(*folder)) {
            let _ = inotify::remove_watch(inotify, *watch);
        }
    }

    pub(crate) fn number_of(&self, folder: &Path) -> Option<i32> {
        self.watches.get(folder).copied()
    }

    /// Also returns when one of `others` is readable. Says whether a name may have come or gone.
    pub(crate) fn wait<'a>(&'a self, others: impl IntoIterator<Item = BorrowedFd<'a>>, patience: Duration) -> bool {
        self.wait_and_tell(others, patience, |_| {})
    }

    /// Like [`FolderWatch::wait`], and tells which names those are.
    pub(crate) fn wait_and_tell<'a>(
        &'a self,
        others: impl IntoIterator<Item = BorrowedFd<'a>>,
        patience: Duration,
        mut tell: impl FnMut(NameEvent<'_>),
    ) -> bool {
        let patience = if self.is_blind { patience.min(BLIND_INTERVAL) } else { patience };
        readable(self.inotify.iter().map(AsFd::as_fd).chain(others), patience);
        let Some(inotify) = &self.inotify else { return true };
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let (mut events, mut names_changed) = (inotify::Reader::new(inotify, &mut buffer), self.is_blind);
        // One buffer's worth, or a busy folder would keep this from returning.
        while let Ok(event) = events.next() {
            if event.events() != ReadFlags::MODIFY {
                names_changed = true;
                let name = event.file_name().map_or(&[][..], |name| name.to_bytes());
                tell(NameEvent { folder: event.wd(), name, flags: event.events() });
            }
            if events.is_buffer_empty() {
                break;
            }
        }
        names_changed
    }
}
