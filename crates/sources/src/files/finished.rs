//! Which of a log's rotated copies have been read. It goes by what a file is and holds, since clocks get set back.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Context;
use super::content::{Content, unless_unreadable};
use super::mark::Beginning;
use super::seen::{Identity, Seen};

/// Older copies than so many are known by their time alone.
const MAX_REMEMBERED: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Finished {
    /// Oldest first.
    copies: Vec<Remembered>,
    /// Any other copy up to this time is finished too, or is older than the source.
    horizon: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Remembered {
    identity: Identity,
    modified: Duration,
    beginning: Option<Beginning>,
}

impl Finished {
    pub(super) fn up_to(horizon: Duration) -> Self {
        Self { copies: Vec::new(), horizon }
    }

    pub(super) fn include_up_to(&mut self, horizon: Duration) {
        self.horizon = self.horizon.max(horizon);
    }

    /// Takes the finished ones out of `copies`, notes what they are now, and gives them. It forgets those that are gone.
    pub(super) fn sort_out(&mut self, copies: &mut Vec<Seen>, context: &Context) -> io::Result<Vec<Seen>> {
        let (mut finished, mut absent) = (Vec::new(), Vec::new());
        let mut known = Self::up_to(Duration::ZERO);
        for remembered in &self.copies {
            match copies.iter().position(|copy| remembered.is(copy)) {
                Some(index) if remembered.is_used_again(&copies[index], context)? => {}
                Some(index) => {
                    finished.push(copies.remove(index));
                    known.copies.push(remembered.clone());
                }
                None => absent.push(remembered),
            }
        }
        for is_timed in [true, false] {
            for remembered in std::mem::take(&mut absent) {
                let mut became = None;
                for (index, copy) in copies.iter().enumerate() {
                    if remembered.has_become(copy, is_timed, context)? {
                        became = Some(index);
                        break;
                    }
                }
                match became.map(|index| copies.remove(index)) {
                    Some(copy) => {
                        known.copies.push(Remembered { identity: copy.identity, ..remembered.clone() });
                        finished.push(copy);
                    }
                    None => absent.push(remembered),
                }
            }
        }
        // What only the horizon vouches for is remembered too while there is room, so that the horizon can sink.
        let mut old: Vec<_> = copies.extract_if(.., |copy| copy.modified <= self.horizon).collect();
        old.sort_by_key(|copy| copy.modified);
        let forgotten = old.len().saturating_sub(MAX_REMEMBERED.saturating_sub(known.copies.len()));
        known.horizon = old[..forgotten].last().map_or(Duration::ZERO, |copy| copy.modified);
        old[forgotten..].iter().try_for_each(|copy| known.add(copy, context))?;
        *self = known;
        finished.extend(old);
        Ok(finished)
    }

    pub(super) fn add(&mut self, copy: &Seen, context: &Context) -> io::Result<()> {
        let beginning = beginning_of(copy, context)?;
        self.copies.push(Remembered { identity: copy.identity, modified: copy.modified, beginning });
        self.copies.sort_by_key(|copy| copy.modified);
        if self.copies.len() > MAX_REMEMBERED {
            self.horizon = self.horizon.max(self.copies.remove(0).modified);
        }
        Ok(())
    }
}

impl Remembered {
    /// Without a time of birth, an inode alone may be a new file's.
    fn is(&self, copy: &Seen) -> bool {
        self.identity == copy.identity && (!self.identity.born.is_zero() || self.modified == copy.modified)
    }

    /// A logger with a ring of files empties the oldest, and writes a new generation into it.
    fn is_used_again(&self, copy: &Seen, context: &Context) -> io::Result<bool> {
        if self.modified == copy.modified {
            return Ok(false);
        }
        let beginning = beginning_of(copy, context)?;
        Ok(self.beginning.as_ref().zip(beginning).is_some_and(|(known, beginning)| *known != beginning))
    }

    /// Whether `copy` is this one, packed or moved from another file system.
    fn has_become(&self, copy: &Seen, is_timed: bool, context: &Context) -> io::Result<bool> {
        let is_packed = copy.is_packed();
        // Some packers keep a file's time only to the second, and some not at all.
        let is_likely = if is_timed { self.modified.as_secs() == copy.modified.as_secs() } else { is_packed };
        if !is_likely {
            return Ok(false);
        }
        let beginning = beginning_of(copy, context)?;
        Ok(match (&self.beginning, beginning) {
            (Some(known), Some(beginning)) => *known == beginning,
            _ => is_timed && is_packed,
        })
    }
}

fn beginning_of(copy: &Seen, context: &Context) -> io::Result<Option<Beginning>> {
    unless_unreadable(Content::open(copy, &context.private).and_then(|mut content| Beginning::of(&mut content)))
}
