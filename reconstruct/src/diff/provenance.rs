//! What is kept of each sealed line beside its hash, to tell where a file was sealed a second time.

use super::lines::Line;

/// A line's time is looked for in so many of its bytes.
const TIME_REACH: usize = 64;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Provenance {
    /// The number of the file that it came from, or 0.
    pub(super) origin: u32,
    pub(super) begins_a_batch: bool,
    /// It is blank or a comment, which every generation of a log may have.
    pub(super) is_heading: bool,
    /// The digits of its first `HH:MM:SS`.
    pub(super) time: Option<u32>,
}

impl Provenance {
    pub(super) fn of(line: &Line) -> Self {
        if line.origin == 0 {
            return Self::default();
        }
        let time = |window: &[u8]| match *window {
            [a, b, b':', c, d, b':', e, f] => [a, b, c, d, e, f]
                .into_iter()
                .try_fold(0, |time, digit| Some(time * 10 + char::from(digit).to_digit(10)?)),
            _ => None,
        };
        Self {
            origin: line.origin,
            begins_a_batch: line.begins_a_batch,
            is_heading: line.text.first().is_none_or(|first| *first == b'#'),
            time: line.text.windows(8).take(TIME_REACH).find_map(time),
        }
    }

    /// In the size of a hash, to be stored as those are.
    pub(super) fn to_bits(self) -> u64 {
        let time = self.time.map_or(0, |time| time + 1);
        u64::from(self.origin) << 32
            | u64::from(time) << 2
            | u64::from(self.is_heading) << 1
            | u64::from(self.begins_a_batch)
    }

    pub(super) fn from_bits(bits: u64) -> Self {
        Self {
            origin: (bits >> 32) as u32,
            begins_a_batch: bits & 1 != 0,
            is_heading: bits & 2 != 0,
            time: (bits as u32 >> 2).checked_sub(1),
        }
    }
}
