//! Reads a file's sealed text again from time to time. A mark's fingerprint shows no edit between the text's two ends.

use std::io;
use std::time::{Duration, Instant};

use super::content::Content;
use super::folders;
use super::mark::{Mark, Relation};
use super::sealed_text::SealedText;

const STEP_BYTES: u64 = 2 * crate::BATCH_BYTES as u64;
const SHORTEST_REST: Duration = Duration::from_secs(1);
/// Reading files again that have only grown takes at most one part in this many of a source's time.
const ROUTINE_SHARE: u32 = 50;
/// The same for one file that has changed without growing.
const SUSPECT_SHARE: u32 = 10;

#[derive(Default)]
pub(super) struct Recheck {
    /// The file has changed in a way that appending does not explain.
    pub(super) is_suspect: bool,
    pass: Option<Pass>,
    last: Option<Ended>,
}

struct Pass {
    text: SealedText,
    /// The file's time of change when the pass began, if any later change will move it.
    began_at: Option<Duration>,
    cost: Duration,
}

struct Ended {
    at: Instant,
    cost: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    NothingToDo,
    UnderWay,
    Intact,
    Edited,
}

impl Recheck {
    /// Reads a bounded amount. At the end of a pass, `mark` stands for the text as it is now. `logs` share the time.
    pub(super) fn step(&mut self, content: &mut Content, mark: &mut Mark, logs: u32) -> io::Result<Outcome> {
        let (started, changed) = (Instant::now(), content.seen.changed);
        let is_unchecked = mark.offset > 0 && !content.is_packed() && mark.notes.checked_at != Some(changed);
        let mut pass = match self.pass.take() {
            Some(pass) => pass,
            None if is_unchecked && self.is_due(logs) => {
                self.is_suspect = false;
                let text = SealedText::beginning_at(mark.notes.sealed.as_ref().map_or(0, |sealed| sealed.start));
                Pass { text, began_at: folders::is_settled(changed).then_some(changed), cost: Duration::ZERO }
            }
            None => return Ok(Outcome::NothingToDo),
        };
        let is_whole = read_on(&mut pass.text, content, mark.offset)?;
        pass.cost += started.elapsed();
        if is_whole && pass.text.end() < mark.offset {
            self.pass = Some(pass);
            return Ok(Outcome::UnderWay);
        }
        self.last = Some(Ended { at: Instant::now(), cost: pass.cost });
        // A file that was cut meanwhile may have been rotated. The search finds that out.
        if !is_whole || mark.relation(content)? != Relation::Continues {
            return Ok(Outcome::NothingToDo);
        }
        let is_edited = mark.notes.sealed.as_ref().is_some_and(|sealed| !sealed.is_same_text(&pass.text));
        mark.notes.sealed = Some(pass.text);
        mark.notes.checked_at = pass.began_at;
        Ok(if is_edited { Outcome::Edited } else { Outcome::Intact })
    }

    fn is_due(&self, logs: u32) -> bool {
        let share = if self.is_suspect { SUSPECT_SHARE } else { ROUTINE_SHARE * logs };
        self.last.as_ref().is_none_or(|last| last.at.elapsed() >= SHORTEST_REST.max(last.cost * share))
    }
}

/// Adds some more of `content` to `text`, but nothing past `end`. Gives `false` if the file is shorter than that.
pub(super) fn read_on(text: &mut SealedText, content: &mut Content, end: u64) -> io::Result<bool> {
    let (known, left) = (text.unfinished_bytes(), end.saturating_sub(text.end()));
    let size = known + left.min(STEP_BYTES) as usize;
    let mut bytes = content.read_at(text.end() - known as u64, size)?;
    if bytes.len() < size {
        return Ok(false);
    }
    // Only whole lines can be samples.
    if let Some(newline) = memchr::memrchr(b'\n', &bytes[known..]).filter(|_| left > STEP_BYTES) {
        bytes.truncate(known + newline + 1);
    }
    text.add(&bytes);
    Ok(true)
}
