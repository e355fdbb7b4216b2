//! Removes the segments whose records came directly, on a thread of its own, so that the reader meets no disk.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::{fs, thread};

use super::spool::{self, SegmentId};
use crate::Sink;

pub(super) struct Sweeper {
    /// For each ticket that is not committed yet, the run and the number after its last record.
    marks: VecDeque<(u64, SegmentId)>,
    committed: Option<SegmentId>,
    orders: SyncSender<SegmentId>,
}

impl Sweeper {
    pub(super) fn start(dir: PathBuf) -> std::io::Result<Self> {
        let (orders, marks) = mpsc::sync_channel::<SegmentId>(1);
        thread::Builder::new().name("sweeper".into()).spawn(move || {
            for mark in marks {
                let segments = spool::list(&dir).unwrap_or_default();
                let spent = segments.array_windows().filter(|[one, next]| one.run == mark.run && *next <= mark);
                spent.for_each(|[segment, _]| _ = fs::remove_file(segment.path(&dir)));
            }
        })?;
        Ok(Self { marks: VecDeque::new(), committed: None, orders })
    }

    pub(super) fn mark(&mut self, ticket: u64, reached: SegmentId) {
        self.marks.pop_back_if(|(last, _)| *last == ticket);
        self.marks.push_back((ticket, reached));
    }

    /// `anyway` is for segments that the plugin has written late.
    pub(super) fn sweep(&mut self, sink: &dyn Sink, mut anyway: bool) {
        while let Some((_, reached)) = self.marks.pop_front_if(|(ticket, _)| sink.is_committed(*ticket)) {
            (self.committed, anyway) = (Some(reached), true);
        }
        let _ = self.committed.filter(|_| anyway).map(|mark| self.orders.try_send(mark));
    }
}
