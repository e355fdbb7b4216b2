//! Sealed records of a UTF-16 log, as UTF-8.
//!
//! The node cuts records after the byte 0x0a, which is only half of a UTF-16 newline. And one source can hold several
//! files, each with an encoding of its own. So neither a record nor the whole source can be decoded in one call.

use encoding_rs::{Decoder, Encoding, UTF_8, UTF_16LE};

pub(super) struct Utf16Records {
    decoder: Option<Decoder>,
    /// For text whose byte order mark is not in the bundle.
    assumed: Option<&'static Encoding>,
    has_begun: bool,
}

/// The kind of UTF-16 that a text begins with.
pub(super) fn marked_in(start: &[u8]) -> Option<&'static Encoding> {
    Encoding::for_bom(start).map(|(encoding, _)| encoding).filter(|encoding| *encoding != UTF_8)
}

impl Utf16Records {
    pub(super) fn new(assumed: Option<&'static Encoding>) -> Self {
        Self { decoder: None, assumed, has_begun: false }
    }

    /// Records that are not UTF-16 are appended as they are. `has_zeros` says whether any that were sealed with this
    /// one has a zero byte, since a piece of a line need not.
    pub(super) fn append(&mut self, mut record: &[u8], has_zeros: bool, text: &mut Vec<u8>) {
        // Whoever can write a line to a log can begin it like a byte order mark.
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let may_be_marked = self.assumed.is_some() || (has_zeros && (is_first || self.decoder.is_some()));
        if let Some(encoding) = marked_in(record).filter(|_| may_be_marked) {
            self.decoder = Some(encoding.new_decoder_with_bom_removal());
        } else if (self.decoder.is_some() || has_zeros) && is_a_line_of_utf8(record, has_zeros) {
            self.decoder = None;
        } else if let Some(encoding) = self.assumed.filter(|_| self.decoder.is_none() && has_zeros) {
            self.decoder = Some(encoding.new_decoder_without_bom_handling());
            record = record.strip_prefix(b"\0").filter(|_| encoding == UTF_16LE).unwrap_or(record);
        }
        let Some(decoder) = &mut self.decoder else { return text.extend_from_slice(record) };
        let mut decoded = String::with_capacity(decoder.max_utf8_buffer_length(record.len()).unwrap_or_default());
        // There is room for all of it.
        let _ = decoder.decode_to_string(record, &mut decoded, false);
        text.extend_from_slice(decoded.as_bytes());
    }
}

/// A space or a digit has a zero beside it in UTF-16. Short pieces come of letters that have 0x0a in them.
fn is_a_line_of_utf8(record: &[u8], is_among_zeros: bool) -> bool {
    let may_be_a_piece = is_among_zeros && (record.len() <= 8 || !record.contains(&b' ') || record.contains(&0));
    !may_be_a_piece && str::from_utf8(record).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "one\r\n上午 ਊ Ċ 😀\r\nthree\r\n";

    fn decoded(records: &mut Utf16Records, bytes: &[u8], skipped: usize) -> String {
        let mut text = Vec::new();
        for record in bytes.split_inclusive(|byte| *byte == b'\n').skip(skipped) {
            records.append(record, bytes.contains(&0), &mut text);
        }
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn records_that_were_cut_inside_letters_give_the_text_and_utf8_may_follow() {
        for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<_> = format!("\u{feff}{TEXT}").encode_utf16().flat_map(to_bytes).collect();
            let mut records = Utf16Records::new(None);
            assert_eq!(decoded(&mut records, &bytes, 0), TEXT);
            assert_eq!(decoded(&mut records, b"a plain line\n\0", 0), "a plain line\n\0");
            let mut records = Utf16Records::new(None);
            assert_eq!(
                decoded(&mut records, &bytes, 0) + &decoded(&mut records, b"short\n", 0),
                format!("{TEXT}short\n")
            );
            assert_eq!(decoded(&mut Utf16Records::new(marked_in(&bytes)), &bytes, 1), TEXT[5..]);
        }
    }

    #[test]
    fn a_line_that_only_begins_like_a_byte_order_mark_changes_no_line() {
        for log in [&b"one\n\xff\xfe bad\ntwo\n"[..], b"one\n\xfe\xff\0\ntwo\n", b"\xff\xfe bad\ntwo\n"] {
            let (mut records, mut text) = (Utf16Records::new(None), Vec::new());
            log.split_inclusive(|byte| *byte == b'\n').for_each(|it| records.append(it, log.contains(&0), &mut text));
            assert_eq!(text, log);
        }
    }
}
