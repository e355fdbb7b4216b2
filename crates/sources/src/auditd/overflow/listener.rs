//! Hears auditd's notices on a thread of its own, so that the reader meets no disk and starts no program.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use super::journal::Search;
use super::report::Note;
use super::{Notice, this_boot};
use crate::waiting;

const NOTE_INTERVAL: Duration = Duration::from_secs(1);
/// A host may have no journal at all, so the pause before `journalctl` is tried again doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
const MAX_WAITING_NEWS: usize = 64;

pub(super) enum News {
    /// What follows is from this boot.
    Boot(String),
    Overflow(Notice),
}

pub(super) struct Listener {
    news: Receiver<News>,
    /// Closing it ends the thread.
    _alive: UnixStream,
}

struct Listening {
    spool: PathBuf,
    news: SyncSender<News>,
    stop: UnixStream,
}

impl Listener {
    /// Every notice of this boot is given, after every notice of `earlier_boot`.
    pub(super) fn start(spool: PathBuf, earlier_boot: Option<String>) -> std::io::Result<Self> {
        let (sender, news) = mpsc::sync_channel(MAX_WAITING_NEWS);
        let (alive, stop) = UnixStream::pair()?;
        let listening = Listening { spool, news: sender, stop };
        thread::Builder::new().name("audit-queue".into()).spawn(move || listening.run(earlier_boot))?;
        Ok(Self { news, _alive: alive })
    }

    pub(super) fn take(&self) -> Option<News> {
        self.news.try_recv().ok()
    }
}

/// Each method gives `None` when nobody is listening any more.
impl Listening {
    fn run(&self, earlier_boot: Option<String>) -> Option<()> {
        // The journal keeps its lines, so they can wait until the node has started.
        self.hear(&mut None)?;
        let boot = this_boot()?;
        if let Some(earlier) = earlier_boot.filter(|earlier| *earlier != boot) {
            self.look_back(&earlier)?;
        }
        self.news.send(News::Boot(boot.clone())).ok()?;
        self.follow(&boot)
    }

    fn look_back(&self, boot: &str) -> Option<()> {
        let mut search = Search::start(boot, false).ok();
        while search.is_some() {
            self.hear(&mut search)?;
        }
        self.pass_on_note(boot)
    }

    fn follow(&self, boot: &str) -> Option<()> {
        let mut search = None;
        let mut start_at = Instant::now();
        let mut pause = NOTE_INTERVAL;
        let mut noted_at = None;
        loop {
            if search.is_none() && start_at <= Instant::now() {
                search = Search::start(boot, true).ok();
                pause = LONGEST_PAUSE.min(pause * 2);
                start_at = Instant::now() + pause;
            }
            self.hear(&mut search)?;
            if std::mem::replace(&mut noted_at, Note::written_at(&self.spool)) != noted_at {
                self.pass_on_note(boot)?;
            }
        }
    }

    /// Waits a moment for the journal. A search that has ended is taken away.
    fn hear(&self, search: &mut Option<Search>) -> Option<()> {
        let awaited = [self.stop.as_fd()].into_iter().chain(search.as_ref().map(Search::awaited));
        if waiting::readable(awaited, NOTE_INTERVAL).first() == Some(&true) {
            return None;
        }
        for notice in search.iter_mut().flat_map(Search::read) {
            self.news.send(News::Overflow(notice)).ok()?;
        }
        search.take_if(|search| search.has_ended());
        Some(())
    }

    fn pass_on_note(&self, boot: &str) -> Option<()> {
        match Note::read(&self.spool).filter(|note| note.boot == boot) {
            Some(note) => self.news.send(News::Overflow(note.notice)).ok(),
            None => Some(()),
        }
    }
}
