//! How far a log has been read, and how that is saved.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use custos_evidence::encoding::encode;
use serde::{Deserialize, Serialize};

use super::finished::Finished;
use super::links::Link;
use super::mark::{Mark, MarkNotes};
use crate::{Batch, Positions, boot_id, decode_position, saved_position};

pub(super) const PLACE_KEY: &[u8] = b"file:";
/// What release 0.1 does not know has a key of its own, so that each release can open the other's positions.
const NOTES_KEY: &[u8] = b"file-notes:";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Place {
    /// In the oldest generation that is not finished.
    pub(super) current: Mark,
    /// At the end of the one before. A writer that has not reopened the log yet still adds to that.
    pub(super) previous: Option<Mark>,
    /// All generations before those.
    pub(super) finished: Finished,
    #[serde(skip)]
    pub(super) trail: Trail,
    #[serde(skip)]
    pub(super) predecessor: Option<Predecessor>,
    /// The boot in which the sealed text was last seen whole, if that was not this one.
    #[serde(skip)]
    pub(super) earlier_boot: Option<String>,
}

/// Where else a log's generations are than under the usual names.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Trail {
    pub(super) link: Option<Link>,
    /// The name under which a generation last turned up, if it was none of the usual ones.
    pub(super) example: Option<Vec<u8>>,
}

/// A generation that ended in no way that looks like a rotation. The next text is still to be compared with it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Predecessor {
    mark: Mark,
    notes: MarkNotes,
    /// It has been sealed that an empty file took its place.
    pub(super) is_announced: bool,
}

#[derive(Serialize, Deserialize)]
struct Notes {
    /// Of the place that they were saved with. A release that does not know them moves that alone.
    checksum: u32,
    current: MarkNotes,
    previous: Option<MarkNotes>,
    trail: Trail,
    predecessor: Option<Predecessor>,
    boot: String,
}

impl Place {
    pub(super) fn load(log: &Path, saved: &[u8], positions: &Positions) -> Result<Self> {
        let mut place: Self = decode_position(saved)?;
        let notes = saved_position::<Notes>(positions, &key(NOTES_KEY, log))?;
        if let Some(notes) = notes.filter(|notes| notes.checksum == place.checksum()) {
            place.current.notes = notes.current;
            if let Some((mark, notes)) = place.previous.as_mut().zip(notes.previous) {
                mark.notes = notes;
            }
            place.trail = notes.trail;
            place.predecessor = notes.predecessor;
            place.earlier_boot = Some(notes.boot).filter(|boot| boot != boot_id());
        } else {
            // Release 0.1 knew fewer names, and did not look beside a link's target. So it does not remember all copies.
            place.finished.include_up_to(place.current.identity.born);
        }
        Ok(place)
    }

    pub(super) fn save<'a>(&self, log: &Path, batch: Batch<'a>) -> Batch<'a> {
        let notes = Notes {
            checksum: self.checksum(),
            current: self.current.notes.clone(),
            previous: self.previous.as_ref().map(|mark| mark.notes.clone()),
            trail: self.trail.clone(),
            predecessor: self.predecessor.clone(),
            boot: self.earlier_boot.as_deref().unwrap_or(boot_id()).into(),
        };
        batch.at(&key(PLACE_KEY, log), self).at(&key(NOTES_KEY, log), &notes)
    }

    pub(super) fn forget(log: &Path, batch: &mut Batch<'_>) {
        batch.positions.extend([PLACE_KEY, NOTES_KEY].map(|kind| (key(kind, log), None)));
    }

    fn checksum(&self) -> u32 {
        crc32fast::hash(&encode(self))
    }
}

impl Predecessor {
    /// `None` if nothing was read of the generation.
    pub(super) fn of(mark: &Mark) -> Option<Self> {
        (mark.offset > 0).then(|| Self { mark: mark.clone(), notes: mark.notes.clone(), is_announced: false })
    }

    pub(super) fn mark(&self) -> Mark {
        let mut mark = self.mark.clone();
        mark.notes = self.notes.clone();
        mark
    }
}

fn key(kind: &[u8], log: &Path) -> Vec<u8> {
    [kind, log.as_os_str().as_bytes()].concat()
}
