//! Cuts a syslog stream into messages (RFC 6587). Each becomes a record that ends with a newline.

use std::time::Duration;

use custos_evidence::body::MAX_RECORD_BYTES;

use super::count::{Framing, Habits, Unframed};
use crate::Lines;

/// A longer message is handed over before its count can be checked, and so with its count.
const MAX_UNCONFIRMED_BYTES: usize = 4 << 20;
/// An unfinished message waits no longer than this for its end, since a crash would lose it.
const MESSAGE_PATIENCE: Duration = Duration::from_secs(10);
/// A pause of this length, just where a count says that its message ends, confirms the count.
const CONFIRMING_PAUSE: Duration = Duration::from_secs(1);
/// The same for a sender that has only ever counted, whose last message should not wait long.
const SHORT_CONFIRMING_PAUSE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct Framer {
    state: State,
    habits: Habits,
    buffer: Vec<u8>,
    /// Where in the buffer that begins which is not handed over yet.
    start: usize,
    /// So many bytes from there on are known to hold no terminator.
    searched: usize,
    /// Whether a part of this message has been handed over.
    is_continued: bool,
}

#[derive(Default, Clone, Copy)]
enum State {
    /// The framing of this message is not known yet.
    #[default]
    Beginning,
    /// It may be a counted message that ends at this offset.
    Unconfirmed { end: usize },
    /// Up to a newline or a NUL.
    Line,
    /// A message that was handed over in part, with its count. So many bytes are left, if that count is true.
    Remainder { left: usize },
}

impl Framer {
    pub(crate) fn held_bytes(&self) -> usize {
        self.buffer.capacity()
    }

    /// How long a pause may last before [`Framer::pause`] is called. `None` if nothing is held.
    pub(crate) fn patience(&self) -> Option<Duration> {
        match self.state {
            _ if self.held().is_empty() => None,
            State::Unconfirmed { end } if end <= self.held().len() => {
                let is_usual = self.habits.only_counts() && end == self.held().len();
                Some(if is_usual { SHORT_CONFIRMING_PAUSE } else { CONFIRMING_PAUSE })
            }
            _ => Some(MESSAGE_PATIENCE),
        }
    }

    /// Whether whole lines wait behind a count that may be false.
    pub(crate) fn holds_lines(&self) -> bool {
        matches!(self.state, State::Unconfirmed { end } if self.held().len() < end) && self.searched < self.held().len()
    }

    /// A message that outgrows `limit` is handed over in parts.
    pub(crate) fn push(&mut self, bytes: &[u8], limit: usize, records: &mut Lines) {
        self.buffer.extend_from_slice(bytes);
        loop {
            while self.take_message(false, records) {}
            let most = match self.state {
                State::Beginning => usize::MAX,
                State::Unconfirmed { .. } => limit.min(MAX_UNCONFIRMED_BYTES),
                State::Line | State::Remainder { .. } => limit.min(MAX_RECORD_BYTES),
            };
            if self.held().len() < most.max(1) {
                return self.release_memory();
            }
            if !self.take_message(true, records) {
                self.hand_over_part(records);
            }
        }
    }

    /// The sender has paused, so all that is held is handed over.
    pub(crate) fn pause(&mut self, records: &mut Lines) {
        let was_waiting_for_an_end = self.patience() == Some(MESSAGE_PATIENCE);
        if was_waiting_for_an_end {
            while self.take_message(true, records) {}
            self.hand_over_part(records);
        } else {
            // What follows the message that this confirms has not had its time yet.
            self.take_message(true, records);
            while self.take_message(false, records) {}
        }
        self.release_memory();
    }

    /// The stream has ended.
    pub(crate) fn finish(&mut self, records: &mut Lines) {
        while self.take_message(true, records) {}
        self.hand_over(0..self.held().len(), 0, records);
        self.release_memory();
    }

    fn held(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Says whether a message has ended. `is_all` says that no more bytes are to be waited for.
    fn take_message(&mut self, is_all: bool, records: &mut Lines) -> bool {
        let size = self.held().len();
        if size == 0 {
            return false;
        }
        let first_terminator = memchr::memchr2(b'\n', 0, &self.held()[self.searched..]).map(|at| self.searched + at);
        self.searched = first_terminator.unwrap_or(size);
        if matches!(self.state, State::Beginning | State::Unconfirmed { .. }) {
            self.state = match (Unframed { bytes: self.held(), first_terminator, is_all }).framing(self.habits) {
                Framing::Counted { start, end } => {
                    self.habits.has_counted = true;
                    self.hand_over(start..end, 0, records);
                    return true;
                }
                Framing::Unconfirmed { .. } if is_all && first_terminator.is_some() => State::Line,
                Framing::Unconfirmed { end } => State::Unconfirmed { end },
                Framing::Line => State::Line,
                Framing::Unknown => State::Beginning,
            };
        }
        match (self.state, first_terminator) {
            (State::Line, Some(at)) => {
                self.habits.has_sent_lines |= !matches!(&self.held()[..at], b"" | b"\r");
                self.hand_over(0..at, 1, records);
            }
            (State::Remainder { left }, Some(at)) if at < left && !self.habits.only_counts() => {
                self.hand_over(0..at, 1, records);
            }
            (State::Remainder { left }, _) if left <= size => self.hand_over(0..left, 0, records),
            _ => return false,
        }
        true
    }

    /// Ends the message. A terminator with nothing before it, which some senders add, makes no record.
    fn hand_over(&mut self, message: std::ops::Range<usize>, terminator_size: usize, records: &mut Lines) {
        let end = message.end + terminator_size;
        if std::mem::take(&mut self.is_continued) || !message.is_empty() {
            push_message(self.held()[message].to_vec(), records);
        }
        self.advance(end, State::Beginning);
    }

    fn hand_over_part(&mut self, records: &mut Lines) {
        let size = self.held().len();
        if size > 0 {
            records.push_whole(self.held());
            self.is_continued = true;
            let state = match self.state {
                State::Beginning | State::Line => State::Line,
                State::Unconfirmed { end: left } | State::Remainder { left } => {
                    State::Remainder { left: left.saturating_sub(size) }
                }
            };
            self.advance(size, state);
        }
    }

    fn advance(&mut self, size: usize, state: State) {
        self.start += size;
        self.searched = 0;
        self.state = state;
    }

    /// What is held is moved only when that is less than what was handed over, which keeps the work linear.
    fn release_memory(&mut self) {
        if self.start >= self.held().len() {
            self.buffer = self.held().to_vec();
            self.start = 0;
        }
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

    fn texts(lines: &Lines) -> Vec<String> {
        let (lengths, data) = lines.records().unwrap_or_default();
        let run = Run { source: name("a"), first_number: 1, time: TIME, lengths, data };
        run.records().map(|record| String::from_utf8(record.to_vec()).unwrap()).collect()
    }

    fn records_of(stream: &str, piece: usize, limit: usize) -> Vec<String> {
        let (mut framer, mut lines) = (Framer::default(), Lines::default());
        stream.as_bytes().chunks(piece).for_each(|bytes| framer.push(bytes, limit, &mut lines));
        framer.finish(&mut lines);
        texts(&lines)
    }

    #[track_caller]
    fn assert_records(stream: &str, expected: &[&str]) {
        for piece in 1..=stream.len() {
            assert_eq!(records_of(stream, piece, usize::MAX), expected, "in pieces of {piece}");
        }
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn both_framings_mix_however_the_stream_is_cut(
            messages in prop::collection::vec((0..6, "<1[0-9]>[0-9 <a\n]{0,30}z", 1..300), 0..9),
            piece in 1..40usize,
        ) {
            let (mut stream, mut expected) = (String::new(), String::new());
            let mut count = 0;
            for (framing, text, number) in messages {
                let line = text.replace('\n', "");
                let (sent, text) = match framing {
                    0 => (format!("{line}\n"), line),
                    1 => (format!("{line}\0"), line),
                    2 => (format!("{} {text}", text.len()), text),
                    3 => (format!("{} {text}\n", text.len()), text),
                    4 => (format!("{} {text}\n", text.len() + 1), text),
                    _ => (format!("{number} not found\n"), format!("{number} not found")),
                };
                stream += &sent;
                expected += &format!("{text}\n");
                count += 1;
            }
            let records = records_of(&stream, piece, usize::MAX);
            prop_assert_eq!((records.concat(), records.len()), (expected, count));
        }

        #[test]
        fn whatever_is_sent_only_terminators_and_counts_that_fit_are_left_out(
            stream in "([1-9] |1[0-9] |<1>|<|[0-9]|a| |\n){0,40}",
            piece in 1..9usize,
        ) {
            let records = records_of(&stream, piece, usize::MAX);
            prop_assert_eq!(&records, &records_of(&stream, usize::MAX, usize::MAX));
            let mut rest = stream.as_str();
            for record in &records {
                let text = record.strip_suffix('\n').unwrap();
                let forms = [
                    format!("{} {record}", record.len()),
                    format!("{} {text}", text.len()),
                    text.to_owned(),
                ];
                let after = forms.iter().find_map(|form| rest.trim_start_matches('\n').strip_prefix(form));
                prop_assert!(after.is_some(), "{record:?} is not next in {rest:?}");
                rest = after.unwrap();
            }
            prop_assert_eq!(rest.trim_start_matches('\n'), "");
        }
    }

    #[test]
    fn a_line_that_begins_with_a_number_keeps_it() {
        let lines =
            ["404 not found\n", "2026-12-25 <up>\n", "7\n", "12345678901 <1>\n", "0 <1>\n", "3  <\r\n", "3 abc\n"];
        for line in lines.into_iter().chain(["54 <1 minute left\n", "4 <1>a line\n", "999 <14>short\n", "2 <1>\n"]) {
            assert_records(&format!("{line}<1>next\n"), &[line, "<1>next\n"]);
            assert_records(&format!("7 <1>one\n{line}6 <1>two"), &["<1>one\n", line, "<1>two\n"]);
        }
        assert_records("6 <1>one404 not found\n", &["<1>one\n", "404 not found\n"]);
    }

    #[test]
    fn no_false_count_before_a_priority_costs_a_byte() {
        let message = "<14>Dec 29 04:00:00 web app: 12 of 30 <left>";
        // A count of just that length, with or without the newline, is a true one.
        for count in (1..200).filter(|count| !(message.len()..=message.len() + 1).contains(count)) {
            let (plain, odd) = (format!("{message}\n"), format!("{count} {message}\n"));
            for lines in [[&plain, &odd, &plain, &plain], [&odd, &plain, &plain, &plain]] {
                let lines = lines.map(String::as_str);
                assert_eq!(records_of(&lines.concat(), 7, usize::MAX), lines);
            }
        }
    }

    #[test]
    fn a_sender_that_only_counts_may_leave_out_the_priority_and_cannot_be_given_a_second_message() {
        assert_records("6 <1>one3 two5 three", &["<1>one\n", "two\n", "three\n"]);
        assert_records("9 <1>a\n<1>b9 <1>c\n<1>d", &["<1>a\n<1>b\n", "<1>c\n<1>d\n"]);
    }

    #[test]
    fn a_long_or_unfinished_message_loses_no_byte() {
        assert_records("6 <1>one999 <1>cut", &["<1>one\n", "999 <1>cut\n"]);
        assert_eq!(records_of("<0123456789>\n", 1, 6), ["<01234", "56789>", "\n"]);
        assert_eq!(records_of("12 <1>3456789ab4 <1>c", 1, 10), ["12 <1>3456", "789ab\n", "<1>c\n"]);
        for (size, count) in [(3 << 20, ""), (5 << 20, "5242880 ")] {
            let message = format!("<1>{}", "x".repeat(size - 3));
            let records = records_of(&format!("{size} {message}4 <1>c"), 1 << 16, usize::MAX);
            assert!(records.concat() == format!("{count}{message}\n<1>c\n"));
        }
    }

    #[test]
    fn a_pause_confirms_a_count_that_fits_and_frees_the_lines_behind_one_that_does_not() {
        let (mut framer, mut lines) = (Framer::default(), Lines::default());
        for (sent, patience) in [
            ("6 <1>one", CONFIRMING_PAUSE),
            ("6 <1>two", SHORT_CONFIRMING_PAUSE),
            ("8 <1>th", MESSAGE_PATIENCE),
            ("ree99 <1>four\nfive\n", MESSAGE_PATIENCE),
        ] {
            framer.push(sent.as_bytes(), usize::MAX, &mut lines);
            assert_eq!((framer.patience(), framer.holds_lines()), (Some(patience), sent.contains('\n')));
            framer.pause(&mut lines);
            assert_eq!((framer.patience(), framer.held_bytes()), (None, 0));
        }
        assert_eq!(texts(&lines), ["<1>one\n", "<1>two\n", "8 <1>th", "ree\n", "99 <1>four\n", "five\n"]);
    }
}
