//! Cuts a syslog stream into messages (RFC 6587). Each becomes a record that ends with a newline.

use custos_evidence::body::MAX_RECORD_BYTES;

use crate::Lines;

const MAX_COUNT_DIGITS: usize = 9;

#[derive(Default)]
pub(crate) struct Framer {
    state: State,
    /// The part of the message that is not handed over yet.
    held: Vec<u8>,
    has_counted: bool,
    /// Whether a part of this message has been handed over.
    is_continued: bool,
}

#[derive(Default, Clone, Copy)]
enum State {
    /// What is held may still turn out to be a count.
    #[default]
    Beginning,
    /// Up to a newline or a NUL.
    Terminated,
    Counted(usize),
}

impl Framer {
    pub(crate) fn held_bytes(&self) -> usize {
        self.held.capacity()
    }

    /// A message that outgrows `limit` is handed over in parts.
    pub(crate) fn push(&mut self, mut bytes: &[u8], limit: usize, records: &mut Lines) {
        while let Some(&first) = bytes.first() {
            let (size, terminator, is_complete) = match self.state {
                State::Beginning => (self.begin(first), 0, false),
                State::Terminated => {
                    memchr::memchr2(b'\n', 0, bytes).map_or((bytes.len(), 0, false), |at| (at, 1, true))
                }
                State::Counted(left) => {
                    self.state = State::Counted(left.saturating_sub(bytes.len()));
                    (left.min(bytes.len()), 0, left <= bytes.len())
                }
            };
            self.held.extend_from_slice(&bytes[..size]);
            bytes = &bytes[size + terminator..];
            if is_complete {
                self.finish(records);
            } else if self.held.len() >= limit.min(MAX_RECORD_BYTES) {
                self.hand_over_part(records);
            }
        }
    }

    pub(crate) fn hand_over_part(&mut self, records: &mut Lines) {
        if matches!(self.state, State::Beginning) && !self.held.is_empty() {
            self.state = State::Terminated;
        }
        self.is_continued |= !self.held.is_empty();
        records.push_whole(&std::mem::take(&mut self.held));
    }

    /// Ends the message here. A terminator with nothing before it, which some senders add, makes no record.
    pub(crate) fn finish(&mut self, records: &mut Lines) {
        if std::mem::take(&mut self.is_continued) || !self.held.is_empty() {
            push_message(std::mem::take(&mut self.held), records);
        }
        self.state = State::Beginning;
    }

    /// Says whether `next` is to be held as a part of a possible count.
    ///
    /// A plain line may begin with a number and a space too. So a count must be followed by a priority's `<`, unless
    /// the sender is known to count. If that guess is wrong, no byte is lost.
    fn begin(&mut self, next: u8) -> usize {
        match (self.held.as_slice(), next) {
            ([], b'1'..=b'9') => return 1,
            ([digits @ .., b' '], _) if next == b'<' || self.has_counted => {
                let count = digits.iter().fold(0, |count, digit| count * 10 + usize::from(digit - b'0'));
                (self.state, self.has_counted) = (State::Counted(count), true);
                self.held.clear();
                return 0;
            }
            ([.., b'0'..=b'9'], b'0'..=b'9') if self.held.len() < MAX_COUNT_DIGITS => return 1,
            ([.., b'0'..=b'9'], b' ') => return 1,
            _ => {}
        }
        self.state = State::Terminated;
        0
    }
}

/// A final NUL gives way to the newline.
pub(crate) fn push_message(mut message: Vec<u8>, records: &mut Lines) {
    message.pop_if(|last| *last == 0);
    if message.last() != Some(&b'\n') {
        message.push(b'\n');
    }
    records.push_whole(&message);
}

#[cfg(test)]
mod tests {
    use custos_evidence::body::Run;
    use custos_testkit::{TIME, name, seeded};
    use proptest::prelude::*;

    use super::*;

    fn records_of(stream: &[u8], piece: usize, limit: usize) -> Vec<Vec<u8>> {
        let (mut framer, mut lines) = (Framer::default(), Lines::default());
        stream.chunks(piece).for_each(|bytes| framer.push(bytes, limit, &mut lines));
        framer.finish(&mut lines);
        let (lengths, data) = lines.records().unwrap_or_default();
        Run { source: name("a"), first_number: 1, time: TIME, lengths, data }.records().map(<[u8]>::to_vec).collect()
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn both_framings_mix_however_the_stream_is_cut(
            messages in prop::collection::vec((0..4, "<[0-9 <a\n]{0,30}z"), 0..9),
            piece in 1..40usize,
        ) {
            let (mut stream, mut expected) = (String::new(), Vec::new());
            for (framing, text) in messages {
                let text = if framing < 2 { text.replace('\n', "") } else { text };
                stream += &match framing {
                    0 => format!("{text}\n"),
                    1 => format!("{text}\0"),
                    2 => format!("{} {text}", text.len()),
                    _ => format!("{} {text}\n", text.len()),
                };
                expected.push(format!("{text}\n").into_bytes());
            }
            prop_assert_eq!(records_of(stream.as_bytes(), piece, usize::MAX), expected);
        }
    }

    #[test]
    fn a_line_that_begins_with_a_number_keeps_it() {
        let lines = ["404 not found\n", "2026-12-25 <up>\n", "7\n", "12345678901 <big>\n", "0 <zero>\n", "3  <\r\n"];
        assert_eq!(records_of(lines.concat().as_bytes(), 1, usize::MAX), lines.map(str::as_bytes));
    }

    #[test]
    fn a_long_or_unfinished_message_loses_no_byte() {
        assert_eq!(records_of(b"12 <0123456789>999 <cut", 1, 12), [&b"<0123456789>\n"[..], b"<cut\n"]);
        assert_eq!(records_of(b"<0123456789>\n", 1, 6), [&b"<01234"[..], b"56789>", b"\n"]);
    }
}
