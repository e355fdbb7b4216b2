//! Giving space back: a whole segment goes, once what is still wanted of it is durable in a newer one.

use std::fs;
use std::sync::atomic::Ordering;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use custos_evidence::note::Note;
use custos_host::os::files;
use custos_protocol::host::{Item, Segment};

use crate::Shelf;
use crate::segments::{self, SegmentId};

impl From<&Segment> for SegmentId {
    fn from(segment: &Segment) -> Self {
        Self { number: segment.number, salt: segment.salt }
    }
}

impl Shelf {
    /// Oldest first.
    pub fn closed_segments(&self) -> Result<Vec<Segment>> {
        let appender = self.appender.lock();
        let (mut ids, open) = (segments::list(&self.dir)?, appender.end().map(|end| end.segment));
        drop(appender);
        ids.retain(|id| Some(*id) != open);
        let describe = |id: SegmentId| {
            let (bytes, modified) = self.stamp(id)?;
            let last_written = modified.duration_since(UNIX_EPOCH).unwrap_or_default().into();
            Some(Segment { number: id.number, salt: id.salt, bytes, last_written })
        };
        Ok(ids.into_iter().filter_map(describe).collect())
    }

    /// Lets the next write begin a new segment, so that the old contents of a quiet one can go too.
    pub fn close_segment_if_older(&self, age: Duration) -> Result<()> {
        let mut appender = self.appender.lock();
        // A body that awaits its header must stay in the newest segment, where a start looks for it.
        if self.awaiting_header.lock().is_some() { Ok(()) } else { appender.close_if_older(age) }
    }

    /// Fails if a note is one that this release could not keep.
    pub fn visit(&self, segment: &Segment, mut visit: impl FnMut(Item<'_>)) -> Result<()> {
        let is_understood = self.scan(SegmentId::from(segment), |item, _| visit(item))?;
        ensure!(
            is_understood,
            "{} holds notes of a newer release; upgrade Custos",
            SegmentId::from(segment).path(&self.dir).display()
        );
        Ok(())
    }

    /// The notes at the beginning of what follows `segment`. A receipt comes just after its blocks.
    pub fn notes_just_after(&self, segment: &Segment, bytes: usize) -> Result<Vec<Note>> {
        let end = custos_evidence::note::Cursor([segment.number, segment.salt, u64::MAX]);
        Ok(self.notes_after(end, bytes)?.0)
    }

    /// Call [`Shelf::visit`] first. A crash in between leaves the wanted items in two places, which does no harm.
    pub fn discard(&self, segment: &Segment, mut is_wanted: impl FnMut(&Item<'_>) -> bool) -> Result<()> {
        let (path, ticket, mut copied) = (SegmentId::from(segment).path(&self.dir), self.ticket(), Ok(()));
        self.scan(SegmentId::from(segment), |item, _| {
            if copied.is_ok() && is_wanted(&item) {
                copied = match &item {
                    Item::Block(block) => self.put(block),
                    Item::Note(note) => self.copy_note(note),
                };
            }
        })?;

        copied.and_then(|()| self.sync(&ticket))?;
        self.discards.fetch_add(1, Ordering::SeqCst);
        // The file goes first, because on a full disk the index cannot be written. Keys that stay go at its next opening.
        let removed = fs::remove_file(&path).and_then(|()| files::sync_dir(&self.dir));
        removed.with_context(|| format!("cannot remove {}", path.display()))?;
        let _ = self.forget_segment(SegmentId::from(segment));
        Ok(())
    }
}
