//! Cuts a byte stream into records.

use std::io::{self, Read};

use custos_evidence::body::{MAX_RECORD_BYTES, push_length};

/// A record ends with its newline, or at the size limit. Joined, the records are the stream.
#[derive(Default)]
pub struct Lines {
    /// Whole records, then the beginning of the next.
    bytes: Vec<u8>,
    whole: usize,
    lengths: Vec<u8>,
}

impl Lines {
    pub fn push(&mut self, input: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(input);
        self.cut_from(start);
    }

    /// Reads up to `size` bytes straight in, and gives how many there were. After an error, what came before it is kept.
    pub fn read_from(&mut self, input: &mut impl Read, size: usize) -> io::Result<usize> {
        let start = self.bytes.len();
        self.bytes.reserve(size);
        let read = input.take(size as u64).read_to_end(&mut self.bytes);
        self.cut_from(start);
        read
    }

    /// At the end of the stream or in a pause, what lacks a newline is a record too.
    pub fn finish(&mut self) {
        if self.whole < self.bytes.len() {
            self.cut(self.bytes.len());
        }
    }

    /// The lengths and the bytes of the whole records, if there are any.
    pub fn records(&self) -> Option<(&[u8], &[u8])> {
        (self.whole > 0).then(|| (self.lengths.as_slice(), &self.bytes[..self.whole]))
    }

    /// Adds `bytes` as one record, newlines and all, or as several if it is over the limit.
    pub(crate) fn push_whole(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.cut_overlong(self.bytes.len());
        self.finish();
    }

    /// How many whole records there are.
    pub(crate) fn count(&self) -> u64 {
        self.lengths.iter().filter(|byte| **byte < 0x80).count() as u64
    }

    pub fn drop_records(&mut self) {
        self.bytes.drain(..std::mem::take(&mut self.whole));
        self.lengths.clear();
    }

    fn cut_from(&mut self, start: usize) {
        let bytes = std::mem::take(&mut self.bytes);
        for newline in memchr::memchr_iter(b'\n', &bytes[start..]) {
            self.cut_overlong(start + newline);
            self.cut(start + newline + 1);
        }
        self.cut_overlong(bytes.len());
        self.bytes = bytes;
    }

    fn cut_overlong(&mut self, up_to: usize) {
        while up_to - self.whole >= MAX_RECORD_BYTES {
            self.cut(self.whole + MAX_RECORD_BYTES);
        }
    }

    fn cut(&mut self, end: usize) {
        push_length(&mut self.lengths, end - self.whole);
        self.whole = end;
    }
}

#[cfg(test)]
mod tests {
    use custos_evidence::body::Run;
    use custos_testkit::{TIME, name, seeded};
    use proptest::prelude::*;

    use super::*;

    fn records_of(stream: &[u8], piece: usize) -> Vec<Vec<u8>> {
        let (mut lines, mut records) = (Lines::default(), Vec::new());
        for piece in stream.chunks(piece).map(Some).chain([None]) {
            match piece {
                Some(piece) => lines.push(piece),
                None => lines.finish(),
            }
            if let Some((lengths, data)) = lines.records() {
                let run = Run { source: name("a"), first_number: 1, time: TIME, lengths, data };
                records.extend(run.records().map(<[u8]>::to_vec));
            }
            lines.drop_records();
        }
        records
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn records_are_the_lines_however_the_stream_arrives(stream in prop::collection::vec(9..14u8, 0..200), piece in 1..50usize) {
            prop_assert_eq!(records_of(&stream, piece), stream.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_long_line_is_cut_at_the_limit() {
        const MAX: usize = MAX_RECORD_BYTES;
        for (letters, expected) in [(MAX - 1, vec![MAX]), (MAX, vec![MAX, 1]), (2 * MAX + 5, vec![MAX, MAX, 6])] {
            let line = [vec![b'x'; letters], vec![b'\n']].concat();
            for piece in [1000, 1 << 16, usize::MAX] {
                assert_eq!(records_of(&line, piece).iter().map(Vec::len).collect::<Vec<_>>(), expected);
            }
        }
    }
}
