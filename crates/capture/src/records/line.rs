//! Writing one record, as the kernel's audit subsystem would.

use std::time::Duration;

/// What all records of an event share.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    /// Since 1970.
    pub(crate) time: Duration,
    pub(crate) serial: u32,
}

/// Each label has the space before it and the `=` after it. The record ends when this is dropped.
pub(super) struct Line<'a>(&'a mut Vec<u8>);

impl<'a> Line<'a> {
    pub(super) fn begin(out: &'a mut Vec<u8>, kind: &str, stamp: Stamp) -> Self {
        let mut line = Self(out);
        line.plain("type=").plain(kind).number(" msg=audit(", stamp.time.as_secs()).plain(".");
        // With a fourth digit in front, for the zeros.
        line.plain(&itoa::Buffer::new().format(1000 + stamp.time.subsec_millis())[1..]);
        line.number(":", stamp.serial).plain("):");
        line
    }

    #[inline]
    pub(super) fn plain(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    #[inline]
    pub(super) fn number(&mut self, label: &str, number: impl itoa::Integer) -> &mut Self {
        self.plain(label).plain(itoa::Buffer::new().format(number))
    }

    #[inline]
    pub(super) fn register(&mut self, label: &str, value: u64) -> &mut Self {
        let digits = (value.max(1).ilog2() / 4 + 1) as usize;
        self.plain(label);
        self.0.extend((0..digits).rev().map(|digit| b"0123456789abcdef"[(value >> (4 * digit) & 15) as usize]));
        self
    }

    /// In quotes, or in hex if it could otherwise pass for more fields or records.
    #[inline]
    pub(super) fn text(&mut self, label: &str, text: &[u8]) -> &mut Self {
        if !is_harmless(text) {
            return self.hex(label, text);
        }
        self.plain(label).plain("\"").0.extend_from_slice(text);
        self.plain("\"")
    }

    pub(super) fn hex(&mut self, label: &str, bytes: &[u8]) -> &mut Self {
        let digit = |half: u8| b"0123456789ABCDEF"[usize::from(half)];
        self.plain(label).0.extend(bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]));
        self
    }

    /// Fields that a privileged program has written. It is kept from beginning another record.
    pub(super) fn fields(&mut self, text: &[u8]) -> &mut Self {
        self.0.extend(text.iter().map(|byte| if byte.is_ascii_control() { b' ' } else { *byte }));
        self
    }

    pub(super) fn written(&self) -> usize {
        self.0.len()
    }
}

impl Drop for Line<'_> {
    fn drop(&mut self) {
        self.0.push(b'\n');
    }
}

/// The kernel lets `'` pass, but that would end a `msg='…'`.
fn is_harmless(text: &[u8]) -> bool {
    text.iter().all(|byte| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\''))
}
