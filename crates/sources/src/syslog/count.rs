//! Tells the count before a message (RFC 6587) from a number that a plain line begins with.
//!
//! A count is framing and is not sealed, so a wrong guess would lose bytes. It is believed only when the whole message
//! has come and ends where a message can end. In doubt the bytes are a line, which keeps all of them.

const MAX_COUNT_DIGITS: usize = 9;
const MAX_PRIORITY_DIGITS: usize = 3;

/// How a sender has framed its messages so far.
#[derive(Default, Clone, Copy)]
pub(super) struct Habits {
    pub(super) has_counted: bool,
    pub(super) has_sent_lines: bool,
}

/// What has come of a stream since its last message.
pub(super) struct Unframed<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) first_terminator: Option<usize>,
    /// Whether the sender has ended or paused here.
    pub(super) is_all: bool,
}

pub(super) enum Framing {
    Line,
    /// The message lies between these offsets.
    Counted {
        start: usize,
        end: usize,
    },
    /// It may be a counted message that ends at this offset. More has to come.
    Unconfirmed {
        end: usize,
    },
    /// Too little has come to tell even that.
    Unknown,
}

/// Whether some bytes begin with a pattern.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Match {
    /// With so many bytes.
    Yes(usize),
    No,
    TooShort,
}

/// What follows the place where a count says that its message ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sequel {
    Nothing,
    CountAndPriority,
    Number,
    /// A priority, or a terminator.
    LineBoundary,
    Text,
}

impl Habits {
    pub(super) fn only_counts(self) -> bool {
        self.has_counted && !self.has_sent_lines
    }
}

impl Unframed<'_> {
    pub(super) fn framing(&self, habits: Habits) -> Framing {
        let start = match self.settle(count(self.bytes)) {
            Match::Yes(size) => size,
            Match::No => return Framing::Line,
            Match::TooShort => return Framing::Unknown,
        };
        let digits = &self.bytes[..start - 1];
        let end = start + digits.iter().fold(0, |count, digit| count * 10 + usize::from(digit - b'0'));
        let has_priority = match self.settle(priority(&self.bytes[start..])) {
            Match::Yes(size) => start + size <= end,
            Match::No => false,
            Match::TooShort => return Framing::Unknown,
        };
        let terminator = self.first_terminator.filter(|at| *at < end);
        if !has_priority && (!habits.only_counts() || terminator.is_some()) {
            return Framing::Line;
        }
        let second_line = terminator.map(|at| &self.bytes[at + 1..end.min(self.bytes.len())]);
        let spans_messages = second_line.is_some_and(|line| matches!(priority(line), Match::Yes(_)));
        if spans_messages && habits.has_sent_lines {
            return Framing::Line;
        }
        let Some(&last) = self.bytes.get(end - 1) else { return Framing::Unconfirmed { end } };
        if is_terminator(last) && !spans_messages {
            return Framing::Counted { start, end };
        }
        let is_true = match self.sequel(&self.bytes[end..]) {
            None => return Framing::Unconfirmed { end },
            Some(Sequel::CountAndPriority) => true,
            Some(Sequel::Nothing) => habits.has_counted || !is_terminator(last),
            Some(_) if spans_messages => false,
            Some(Sequel::LineBoundary) => has_priority,
            // In the middle of a line, a number follows a space, a sign or more digits, as in a date.
            Some(Sequel::Number) => habits.only_counts() || last.is_ascii_alphabetic(),
            Some(Sequel::Text) => false,
        };
        if is_true { Framing::Counted { start, end } } else { Framing::Line }
    }

    /// `None` if too little has come to tell.
    fn sequel(&self, rest: &[u8]) -> Option<Sequel> {
        match rest {
            [] => return self.is_all.then_some(Sequel::Nothing),
            [b'\r'] if !self.is_all => return None,
            [b'\n' | 0, ..] | [b'\r', b'\n', ..] => return Some(Sequel::LineBoundary),
            _ => {}
        }
        match (self.settle(priority(rest)), self.settle(count(rest))) {
            (Match::TooShort, _) | (_, Match::TooShort) => None,
            (Match::Yes(_), _) => Some(Sequel::LineBoundary),
            (Match::No, Match::No) => Some(Sequel::Text),
            (Match::No, Match::Yes(size)) => match self.settle(priority(&rest[size..])) {
                Match::Yes(_) => Some(Sequel::CountAndPriority),
                Match::No => Some(Sequel::Number),
                Match::TooShort => None,
            },
        }
    }

    fn settle(&self, found: Match) -> Match {
        if self.is_all && found == Match::TooShort { Match::No } else { found }
    }
}

fn is_terminator(byte: u8) -> bool {
    matches!(byte, b'\n' | 0)
}

/// Such as `54` and a space.
fn count(bytes: &[u8]) -> Match {
    if bytes.starts_with(b"0") { Match::No } else { digits_and(b' ', MAX_COUNT_DIGITS, bytes) }
}

/// Such as `<14>`.
fn priority(bytes: &[u8]) -> Match {
    match bytes {
        [] => Match::TooShort,
        [b'<', rest @ ..] => match digits_and(b'>', MAX_PRIORITY_DIGITS, rest) {
            Match::Yes(size) => Match::Yes(1 + size),
            other => other,
        },
        _ => Match::No,
    }
}

fn digits_and(closing: u8, most: usize, bytes: &[u8]) -> Match {
    let digits = bytes.iter().take(most).take_while(|byte| byte.is_ascii_digit()).count();
    match bytes.get(digits) {
        None => Match::TooShort,
        Some(byte) if *byte == closing && digits > 0 => Match::Yes(digits + 1),
        Some(_) => Match::No,
    }
}
