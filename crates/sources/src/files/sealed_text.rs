//! Hashes of all that was sealed of one generation. They tell later whether a file still has that text, or parts of it.

use custos_evidence::Digest;
use serde::{Deserialize, Serialize};

use super::content::FINGERPRINT_BYTES;

/// No longer than a mark's fingerprint, so that the unfinished piece is always read along with new text.
const PIECE_BYTES: usize = FINGERPRINT_BYTES;
/// So many of the first lines are always samples.
pub(super) const FIRST_SAMPLES: u64 = 4;
/// And so many of the newest.
pub(super) const LAST_SAMPLES: u64 = 3;
/// At most so many more are spread evenly over the rest.
const SPREAD_SAMPLES: u64 = 16;
/// A time of day that begins within so many bytes has only its date before it.
const STAMP_BYTES: usize = 16;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SealedText {
    /// Where it begins in the file. What lies before was there when a source began `from = "now"`.
    pub(super) start: u64,
    pub(super) length: u64,
    pub(super) lines: u64,
    /// Over all whole pieces, each hashed with the hash of those before it.
    pieces: Digest,
    /// Over those and the unfinished piece.
    whole: Digest,
    /// In order. The newest line is always the last of them.
    pub(super) samples: Vec<Sample>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Sample {
    /// From 0.
    pub(super) number: u64,
    length: usize,
    pub(super) hash: [u8; 8],
    pub(super) kind: LineKind,
}

/// What it means to meet a line again in another file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum LineKind {
    /// It is blank or a comment, which every generation may have.
    Heading,
    /// It begins with its time, so no later generation has it.
    Stamped,
    /// It has a time further on, which is most likely its own.
    Timed,
    Plain,
}

impl SealedText {
    pub(super) fn beginning_at(start: u64) -> Self {
        Self { start, ..Self::default() }
    }

    pub(super) fn end(&self) -> u64 {
        self.start + self.length
    }

    /// How many of the last bytes [`SealedText::add`] needs again.
    pub(super) fn unfinished_bytes(&self) -> usize {
        (self.length % PIECE_BYTES as u64) as usize
    }

    /// `bytes` are the unfinished ones, and then the new text.
    pub(super) fn add(&mut self, bytes: &[u8]) {
        let text = bytes.get(self.unfinished_bytes()..).unwrap_or_default();
        let (pieces, rest) = bytes.as_chunks::<PIECE_BYTES>();
        self.pieces = pieces.iter().fold(self.pieces, |before, piece| Digest::of(&[&before.0, piece]));
        self.whole = Digest::of(&[&self.pieces.0, rest]);
        self.length += text.len() as u64;
        self.take_samples(text);
    }

    pub(super) fn is_same_text(&self, other: &Self) -> bool {
        self.length == other.length && (self.length == 0 || self.whole == other.whole)
    }

    /// Whether no other generation can begin with all of this text.
    pub(super) fn has_a_time(&self) -> bool {
        self.samples.iter().any(|sample| matches!(sample.kind, LineKind::Stamped | LineKind::Timed))
    }

    fn take_samples(&mut self, text: &[u8]) {
        let lines = self.lines + memchr::memchr_iter(b'\n', text).count() as u64;
        let stride = lines.div_ceil(SPREAD_SAMPLES).next_power_of_two();
        let is_sampled =
            |number: u64| number < FIRST_SAMPLES || number & (stride - 1) == 0 || number + LAST_SAMPLES >= lines;
        self.samples.retain(|sample| is_sampled(sample.number));
        let mut start = 0;
        for (number, newline) in (self.lines..).zip(memchr::memchr_iter(b'\n', text)) {
            if is_sampled(number) {
                self.samples.push(Sample::of(number, &text[start..newline]));
            }
            start = newline + 1;
        }
        self.lines = lines;
    }
}

impl Sample {
    fn of(number: u64, line: &[u8]) -> Self {
        let line = line.trim_ascii_end();
        Self { number, length: line.len(), hash: hash(line), kind: LineKind::of(line) }
    }

    /// Which of `samples` are this line. Its ending does not count, since an editor may change them all.
    pub(super) fn find<'a>(samples: &'a [Self], line: &[u8]) -> impl Iterator<Item = &'a Self> + use<'a> {
        let line = line.trim_ascii_end();
        let hash = samples.iter().any(|sample| sample.length == line.len()).then(|| hash(line));
        samples.iter().filter(move |sample| Some(sample.hash) == hash)
    }
}

impl LineKind {
    fn of(line: &[u8]) -> Self {
        let has_shape = |shape: &[u8], within: usize| {
            let fits =
                |(byte, wanted): (&u8, &u8)| if *wanted == b'0' { byte.is_ascii_digit() } else { byte == wanted };
            line.windows(shape.len()).take(within).any(|window| window.iter().zip(shape).all(fits))
        };
        match line.first() {
            None | Some(b'#') => Self::Heading,
            // A time of day, or seconds since 1970 with a fraction.
            _ if has_shape(b"00:00:00", STAMP_BYTES) || has_shape(b"0000000000.0", 256) => Self::Stamped,
            _ if has_shape(b"00:00:00", 256) => Self::Timed,
            _ => Self::Plain,
        }
    }
}

fn hash(line: &[u8]) -> [u8; 8] {
    Digest::tagged("custos/line", line).0.first_chunk().copied().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sealed_in_batches(text: &str, lines: usize) -> SealedText {
        let mut sealed = SealedText::default();
        for batch in text.split_inclusive('\n').collect::<Vec<_>>().chunks(lines) {
            let (start, end) = (sealed.length as usize, sealed.length as usize + batch.concat().len());
            sealed.add(&text.as_bytes()[start - sealed.unfinished_bytes()..end]);
        }
        sealed
    }

    #[test]
    fn the_hashes_do_not_depend_on_the_batches_and_stay_small() {
        let text: String = (0..5000).map(|number| format!("line {number}\n")).collect();
        let sealed = sealed_in_batches(&text, 5000);
        assert!([1, 7, 1000].iter().all(|lines| sealed_in_batches(&text, *lines) == sealed));
        assert!(!sealed.is_same_text(&sealed_in_batches(&text.replace("line 2501", "line 2510"), 7)));
        assert!(custos_evidence::encoding::encode(&sealed).len() < 450);
    }
}
