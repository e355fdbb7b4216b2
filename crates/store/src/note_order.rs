//! A shelf's notes in the order in which they were written, as the collectors read them.
//!
//! sled lists those of the newest segment, each once it is durable. Older segments are simply read.

use anyhow::Result;
use custos_evidence::encoding::decode;
use custos_evidence::note::{Cursor, Note};
use custos_protocol::host::EarlierNotes;

use crate::Shelf;
use crate::frame::Kind;
use crate::index::{self, Table};
use crate::segments::{self, Position, SegmentId};

const KEYS_AT_ONCE: usize = 256;
/// Frames can only be read forwards, so the way back is taken in steps of this size.
const STEP_BACK_BYTES: u64 = 1 << 20;

struct Placed {
    note: Note,
    bytes: usize,
    position: Position,
}

impl Shelf {
    /// The notes after `cursor`, up to the one that brings them to `bytes`, and the cursor after those. A cursor
    /// into segments that are gone starts over.
    pub fn notes_after(&self, cursor: Cursor, bytes: usize) -> Result<(Vec<Note>, Cursor)> {
        let last = position_of(cursor);
        let mut from = match self.has_segment(last.segment) {
            true => Position { offset: last.offset.saturating_add(1), ..last },
            false => position_of(Cursor::default()),
        };
        let (mut notes, mut size, mut reached) = (Vec::new(), 0, cursor);
        while let Some(segment) = self.indexed_segment_from(from.segment)? {
            from = from.max(Position { segment, offset: 0 });
            // If the segment is closed by now, it gets no note after this look. The newest one may.
            let next = self.indexed_segment_from(SegmentId { salt: 0, number: segment.number + 1 })?;
            for placed in self.notes_from(from, bytes - size)? {
                notes.push(placed.note);
                size += placed.bytes;
                reached = cursor_at(placed.position);
            }
            let Some(segment) = next.filter(|_| size < bytes) else { break };
            from = Position { segment, offset: 0 };
        }
        Ok((notes, reached))
    }

    /// About `bytes` of the notes just before the one at `cursor`, or of the newest. There are none at the beginning.
    pub fn notes_before(&self, cursor: Option<Cursor>, bytes: usize) -> Result<EarlierNotes> {
        let end = match cursor {
            Some(cursor) => position_of(cursor),
            None => self.end_of_notes()?,
        };
        let (mut newest_first, mut size) = (Vec::new(), 0);
        'segments: for segment in segments::list(&self.dir)?.into_iter().rev().filter(|it| *it <= end.segment) {
            let length = self.stamp(segment).map_or(0, |(bytes, _)| bytes);
            let mut until = if segment == end.segment { end.offset.min(length) } else { length };
            while until > 0 {
                let offset = until.saturating_sub(STEP_BACK_BYTES);
                for placed in self.scan_notes(Position { segment, offset }, until, usize::MAX)?.into_iter().rev() {
                    size += placed.bytes;
                    newest_first.push(placed);
                    if size >= bytes {
                        break 'segments;
                    }
                }
                until = offset;
            }
        }
        let ends = newest_first.last().zip(newest_first.first());
        let ends = ends.map(|(oldest, newest)| [oldest, newest].map(|placed| cursor_at(placed.position)));
        Ok(EarlierNotes { ends, notes: newest_first.into_iter().rev().map(|placed| placed.note).collect() })
    }

    /// Behind every note that is durable, and before any that is not.
    fn end_of_notes(&self) -> Result<Position> {
        let newest = self.with_database(|database| self.marks(database))?.pop();
        Ok(newest.map_or(position_of(Cursor::default()), |(segment, offset)| Position { segment, offset }))
    }

    fn indexed_segment_from(&self, segment: SegmentId) -> Result<Option<SegmentId>> {
        let marks = self.with_database(|database| self.marks(database))?;
        let in_sled = marks.into_iter().map(|(id, _)| id).find(|id| *id >= segment);
        Ok(in_sled.into_iter().chain(self.ranges.segment_from(segment)).min())
    }

    /// Of one segment, up to the note that brings them to `bytes`.
    fn notes_from(&self, from: Position, bytes: usize) -> Result<Vec<Placed>> {
        let is_settled = || self.ranges.size_of(from.segment).is_some();
        let listed = if is_settled() { Vec::new() } else { self.listed_notes(from, bytes)? };
        // If it has been settled meanwhile, some of its keys may have been gone.
        if is_settled() { self.scan_notes(from, u64::MAX, bytes) } else { Ok(listed) }
    }

    fn listed_notes(&self, mut from: Position, bytes: usize) -> Result<Vec<Placed>> {
        let key = |position| self.key(Table::Notes).at(position).0;
        let (mut notes, mut size) = (Vec::new(), 0);
        loop {
            let keys = key(from)..key(Position { offset: u64::MAX, ..from });
            let rows =
                self.with_database(|it| it.rows(keys.clone(), false).take(KEYS_AT_ONCE).collect::<Result<Vec<_>>>())?;
            for position in rows.iter().filter_map(|row| index::position_in(&row.key)) {
                from.offset = position.offset + 1;
                let Some((note, note_bytes)) = self.note_at(position)? else { continue };
                notes.push(Placed { note, bytes: note_bytes, position });
                size += note_bytes;
                if size >= bytes {
                    return Ok(notes);
                }
            }
            if rows.len() < KEYS_AT_ONCE {
                return Ok(notes);
            }
        }
    }

    /// Those that begin before `until`, up to the one that brings them to `bytes`.
    fn scan_notes(&self, from: Position, until: u64, bytes: usize) -> Result<Vec<Placed>> {
        let (mut notes, mut size) = (Vec::new(), 0);
        if self.stamp(from.segment).is_none_or(|(length, _)| from.offset >= length) {
            return Ok(notes);
        }
        from.segment.scan_while(&self.dir, from.offset, |frame| {
            if let Some(note) =
                (frame.kind == Kind::Note && frame.offset < until).then(|| decode(&frame.payload).ok()).flatten()
            {
                size += frame.payload.len();
                notes.push(Placed {
                    note,
                    bytes: frame.payload.len(),
                    position: Position { offset: frame.offset, ..from },
                });
            }
            frame.end() < until && size < bytes
        })?;
        Ok(notes)
    }
}

fn position_of(Cursor([number, salt, offset]): Cursor) -> Position {
    Position { segment: SegmentId { number, salt }, offset }
}

fn cursor_at(Position { segment, offset }: Position) -> Cursor {
    Cursor([segment.number, segment.salt, offset])
}
