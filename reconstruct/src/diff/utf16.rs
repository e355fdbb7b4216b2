//! Sealed records of a UTF-16 log, as UTF-8.
//!
//! The node cuts records after the byte 0x0a, which is only half of a UTF-16 newline. And one source can hold several
//! files, each with an encoding of its own. So neither a record nor the whole source can be decoded in one call.

use encoding_rs::{Decoder, Encoding, UTF_8, UTF_16LE};

pub(super) struct Utf16Records {
    decoder: Option<Decoder>,
    /// For text whose byte order mark is not in the bundle.
    assumed: Option<&'static Encoding>,
}

/// The kind of UTF-16 that a text begins with.
pub(super) fn marked_in(start: &[u8]) -> Option<&'static Encoding> {
    Encoding::for_bom(start).map(|(encoding, _)| encoding).filter(|encoding| *encoding != UTF_8)
}

impl Utf16Records {
    pub(super) fn new(assumed: Option<&'static Encoding>) -> Self {
        Self { decoder: None, assumed }
    }

    /// Records that are not UTF-16 are appended as they are. `has_zeros` says whether any that were sealed with this
    /// one has a zero byte, since a piece of a line need not.
    pub(super) fn append(&mut self, mut record: &[u8], has_zeros: bool, text: &mut Vec<u8>) {
        if let Some(encoding) = marked_in(record) {
            self.decoder = Some(encoding.new_decoder_with_bom_removal());
        } else if (self.decoder.is_some() || has_zeros) && is_a_line_of_utf8(record) {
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
fn is_a_line_of_utf8(record: &[u8]) -> bool {
    record.len() > 8 && record.contains(&b' ') && !record.contains(&0) && str::from_utf8(record).is_ok()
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
            assert_eq!(decoded(&mut records, b"a plain line\n", 0), "a plain line\n");
            assert_eq!(decoded(&mut Utf16Records::new(marked_in(&bytes)), &bytes, 1), TEXT[5..]);
        }
    }
}
