//! A place in a log's text that can be found again after the file was renamed, copied or packed.

use std::io;
use std::time::Duration;

use custos_evidence::Digest;
use custos_evidence::body::MAX_RECORD_BYTES;
use serde::{Deserialize, Serialize};

use super::content::{Content, FINGERPRINT_BYTES};
use super::sealed_text::SealedText;
use super::seen::Identity;
use crate::BATCH_BYTES;

const OPENING_BYTES: usize = 48;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Mark {
    /// The file that it was last found in.
    pub(super) identity: Identity,
    pub(super) offset: u64,
    opening: Opening,
    head: [u8; 12],
    tail: [u8; 12],
    #[serde(skip)]
    pub(super) notes: MarkNotes,
}

/// The part of a mark that release 0.1 does not have.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct MarkNotes {
    /// `None` until the text has been read from its beginning.
    pub(super) sealed: Option<SealedText>,
    /// The file's time of change when all that text was last found in it.
    pub(super) checked_at: Option<Duration>,
    /// The file's time of modification when it was last read. Packers give that to the packed file.
    pub(super) modified: Option<Duration>,
    /// The next generation is a form of this one, so only the very file can hold this one.
    pub(super) is_superseded: bool,
}

/// Tells whether a short text begins like the one that was read. Marks are stored in plain, so this is a hash of the
/// first line. Release 0.1 kept up to [`OPENING_BYTES`] of the text itself, and so many zeros tell this form from that.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Opening(Vec<u8>);

impl Opening {
    fn of(text: &[u8]) -> Self {
        let first_line = text[..text.len().min(OPENING_BYTES)].split_inclusive(|byte| *byte == b'\n').next();
        Self([&[0; OPENING_BYTES][..], &hash(first_line.unwrap_or_default())].concat())
    }

    fn begins(&self, text: &[u8]) -> bool {
        if self.0.len() > OPENING_BYTES {
            *self == Self::of(text)
        } else {
            text.iter().zip(&self.0).all(|(one, other)| one == other)
        }
    }
}

/// A hash of a text's first bytes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Beginning([u8; 12]);

impl Beginning {
    pub(super) fn of(content: &mut Content) -> io::Result<Self> {
        Ok(Self(hash(&content.read_at(0, FINGERPRINT_BYTES)?)))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Relation {
    /// The text has all that was read, and perhaps more.
    Continues,
    /// The text begins alike, and ends before the place.
    EndsEarlier,
    Differs,
}

pub(super) enum Following {
    /// Whole lines, and the mark after them.
    Text(Vec<u8>, Box<Mark>),
    /// The text goes on, but the line has not ended.
    PartOfALine,
    Nothing,
    /// The file no longer has what was read from it.
    Rewritten,
}

impl Mark {
    pub(super) fn at_end(content: &mut Content) -> io::Result<Self> {
        let offset = content.measure()?;
        Self::at(content, offset)
    }

    fn at(content: &mut Content, offset: u64) -> io::Result<Self> {
        let size = offset.min(FINGERPRINT_BYTES as u64);
        let (head, tail) = (content.read_at(0, size as usize)?, content.read_at(offset - size, size as usize)?);
        Ok(Self::new(content.seen.identity, offset, &head, &tail))
    }

    /// After the last whole line.
    pub(super) fn at_last_line(content: &mut Content) -> io::Result<Self> {
        let start = content.measure()?.saturating_sub(MAX_RECORD_BYTES as u64);
        let end = content.read_at(start, MAX_RECORD_BYTES)?;
        let size = memchr::memrchr(b'\n', &end).map_or(if start == 0 { 0 } else { end.len() }, |at| at + 1);
        content.seen.length -= ((end.len() - size) as u64).min(content.seen.length);
        let mut mark = Self::at_end(content)?;
        mark.notes.sealed = Some(SealedText::beginning_at(mark.offset));
        Ok(mark)
    }

    /// The same place in a file that has all of the sealed text, from `start` on.
    pub(super) fn moved_to(&self, content: &mut Content, start: u64) -> io::Result<Self> {
        let mut sealed = self.notes.sealed.clone();
        sealed.iter_mut().for_each(|sealed| sealed.start = start);
        let mut mark = Self::at(content, sealed.as_ref().map_or(self.offset, SealedText::end))?;
        mark.notes.sealed = sealed;
        Ok(mark)
    }

    /// Whether no other generation can begin with all that was read.
    pub(super) fn has_a_time(&self) -> bool {
        self.notes.sealed.as_ref().is_some_and(SealedText::has_a_time)
    }

    /// Longer than banners are.
    pub(super) fn shares_a_long_beginning(&self, content: &mut Content) -> io::Result<bool> {
        Ok(self.offset >= FINGERPRINT_BYTES as u64 && hash(&content.read_at(0, FINGERPRINT_BYTES)?) == self.head)
    }

    pub(super) fn relation(&self, content: &mut Content) -> io::Result<Relation> {
        let size = self.fingerprint_size();
        let head = content.read_at(0, size)?;
        if head.len() < size {
            let is_alike = !head.is_empty() && self.opening.begins(&head);
            return Ok(if is_alike { Relation::EndsEarlier } else { Relation::Differs });
        }
        if self.offset > 0 && hash(&head) != self.head {
            return Ok(Relation::Differs);
        }
        let tail = content.read_at(self.offset - size as u64, size)?;
        Ok(match tail.len() == size {
            true if self.offset == 0 || hash(&tail) == self.tail => Relation::Continues,
            true => Relation::Differs,
            false => Relation::EndsEarlier,
        })
    }

    /// With `is_ended`, what lacks a newline counts as a line.
    pub(super) fn following(&self, content: &mut Content, is_ended: bool) -> io::Result<Following> {
        // The old text is read along with the new, so that no truncation can come between the check and the read.
        let known = self.fingerprint_size();
        let start = self.offset - known as u64;
        let mut bytes = content.read_at(start, known + BATCH_BYTES)?;
        if bytes.len() == known + BATCH_BYTES && !bytes[known..].contains(&b'\n') {
            bytes = content.read_at(start, known + MAX_RECORD_BYTES)?;
        }
        let head = if start == 0 {
            bytes[..bytes.len().min(FINGERPRINT_BYTES)].to_vec()
        } else {
            content.read_at(0, known)?
        };
        let matches = |text: &[u8], expected| text.get(..known).is_some_and(|text| hash(text) == expected);
        if known > 0 && !(matches(&bytes, self.tail) && matches(&head, self.head)) {
            return Ok(Following::Rewritten);
        }
        let end = match memchr::memrchr(b'\n', &bytes[known..]) {
            Some(newline) => known + newline + 1,
            None if bytes.len() == known => return Ok(Following::Nothing),
            None if is_ended || bytes.len() == known + MAX_RECORD_BYTES => bytes.len(),
            None => return Ok(Following::PartOfALine),
        };
        let size = end.min(FINGERPRINT_BYTES);
        let mut next = Self::new(
            content.seen.identity,
            start + end as u64,
            &head[..size.min(head.len())],
            &bytes[end - size..end],
        );
        bytes.truncate(end);
        next.notes = MarkNotes { modified: Some(content.seen.modified), ..self.notes.clone() };
        if self.offset == 0 {
            next.notes.sealed = Some(SealedText::default());
        }
        if let Some(sealed) = &mut next.notes.sealed {
            sealed.add(&bytes[known.saturating_sub(sealed.unfinished_bytes())..]);
        }
        bytes.drain(..known);
        Ok(Following::Text(bytes, Box::new(next)))
    }

    fn new(identity: Identity, offset: u64, head: &[u8], tail: &[u8]) -> Self {
        Self {
            identity,
            offset,
            opening: Opening::of(head),
            head: hash(head),
            tail: hash(tail),
            notes: MarkNotes::default(),
        }
    }

    fn fingerprint_size(&self) -> usize {
        self.offset.min(FINGERPRINT_BYTES as u64) as usize
    }
}

fn hash(bytes: &[u8]) -> [u8; 12] {
    Digest::tagged("custos/file", bytes).0.first_chunk().copied().unwrap_or_default()
}
