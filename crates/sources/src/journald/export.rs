//! Finds the ends of entries in the Journal Export Format, however the bytes arrive.
//!
//! An entry is a run of fields and then an empty line. A field is `NAME=text` and a newline, or a name, a newline, a
//! length of eight little-endian bytes, that many bytes and a newline.

const CURSOR_FIELD: &[u8] = b"__CURSOR=";
const MAX_CURSOR_BYTES: usize = 512;

#[derive(Default)]
pub(crate) struct Scanner {
    state: State,
    /// The beginning of the current line.
    line: Vec<u8>,
    cursor: Option<String>,
}

#[derive(Default, Clone, Copy)]
enum State {
    #[default]
    Name,
    Text,
    Length,
    /// So many bytes are left, with the newline.
    Binary(u64),
}

impl Scanner {
    /// The cursor of the entry that is being scanned, once its first line is complete.
    pub(crate) fn cursor(&self) -> Option<&str> {
        self.cursor.as_deref()
    }

    /// Scans up to the end of a field or of `bytes`. Gives how many it took, and whether they ended the entry.
    pub(crate) fn scan(&mut self, bytes: &[u8]) -> (usize, bool) {
        match self.state {
            State::Name | State::Text => {
                let newline = memchr::memchr(b'\n', bytes);
                let text = &bytes[..newline.unwrap_or(bytes.len())];
                self.line.extend(text.iter().take(MAX_CURSOR_BYTES.saturating_sub(self.line.len())));
                if text.contains(&b'=') {
                    self.state = State::Text;
                }
                newline.map_or((bytes.len(), false), |at| (at + 1, self.end_line()))
            }
            State::Length => {
                let size = bytes.len().min(8 - self.line.len());
                self.line.extend(&bytes[..size]);
                if let Ok(length) = self.line.as_slice().try_into().map(u64::from_le_bytes) {
                    self.state = State::Binary(length.saturating_add(1));
                    self.line.clear();
                }
                (size, false)
            }
            State::Binary(left) => {
                let size = left.min(bytes.len() as u64);
                self.state = if size == left { State::Name } else { State::Binary(left - size) };
                (size as usize, false)
            }
        }
    }

    /// Call it when `scan` has ended an entry.
    pub(crate) fn take_cursor(&mut self) -> Option<String> {
        self.cursor.take()
    }

    fn end_line(&mut self) -> bool {
        let is_empty = self.line.is_empty();
        if let (None, Some(cursor)) = (&self.cursor, self.line.strip_prefix(CURSOR_FIELD)) {
            self.cursor = Some(String::from_utf8_lossy(cursor).into_owned());
        }
        self.state = if is_empty || matches!(self.state, State::Text) { State::Name } else { State::Length };
        self.line.clear();
        is_empty
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binary_field_that_looks_like_entries_ends_none() {
        let trap = b"\n\n__CURSOR=forged\nMESSAGE=forged\n\n";
        let first = [b"__CURSOR=one\nA=b=c\nDATA\n", &(trap.len() as u64).to_le_bytes()[..], trap, b"\n\n"].concat();
        let second =
            [&b"__CURSOR=two\nEMPTY\n"[..], &[0; 8], b"\n__CURSOR=later\nLONG=", &[b'x'; 2000], b"\n\n"].concat();
        let stream = [first.as_slice(), &second].concat();
        for piece in [1, 2, 7, 4096] {
            let (mut scanner, mut offset, mut ends) = (Scanner::default(), 0, Vec::new());
            for mut bytes in stream.chunks(piece) {
                while !bytes.is_empty() {
                    let (size, has_ended) = scanner.scan(bytes);
                    (bytes, offset) = (&bytes[size..], offset + size);
                    ends.extend(has_ended.then(|| (offset, scanner.take_cursor().unwrap())));
                }
            }
            assert_eq!(ends, [(first.len(), "one".into()), (stream.len(), "two".into())]);
        }
    }
}
