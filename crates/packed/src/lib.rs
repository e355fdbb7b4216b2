//! Reads log files that a rotation has compressed.
//!
//! A file's first bytes tell how it is packed. Its name does not: logrotate calls it `.gz` whatever packed it, and
//! svlogd gives it no ending at all.

use std::io::{self, BufRead, ErrorKind, Read};

/// [`Packing::of`] needs no more of a file than this.
pub const MAGIC_BYTES: usize = 10;
/// A file says itself how much of its text a decoder must remember. 128 MiB is enough for `xz -9` and `zstd --long`.
const MAX_WINDOW_LOG: u32 = 27;
/// The window, and a mebibyte for the decoder's tables.
const MAX_XZ_KIB: u32 = (1 << (MAX_WINDOW_LOG - 10)) + 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Packing {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
    /// A format that cannot be read here, by its name.
    Other(&'static str),
}

impl Packing {
    /// `None` if a file that begins so is not packed.
    pub fn of(start: &[u8]) -> Option<Self> {
        Some(match start {
            [0x1f, 0x8b, ..] => Self::Gzip,
            // pzstd begins with a frame that decoders skip.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            // A line of text can begin with "BZh1" too. A block follows, or the end of an empty stream.
            [b'B', b'Z', b'h', b'1'..=b'9', rest @ ..]
                if rest.starts_with(b"1AY&SY") || rest.starts_with(b"\x17rE8P\x90") =>
            {
                Self::Bzip2
            }
            [b'P', b'K', 3, 4, ..] => Self::Other("zip"),
            [0x04, 0x22, 0x4d, 0x18, ..] => Self::Other("lz4"),
            [0x1f, 0x9d, ..] => Self::Other("compress"),
            [b'L', b'Z', b'I', b'P', 1, ..] => Self::Other("lzip"),
            [0x89, b'L', b'Z', b'O', ..] => Self::Other("lzop"),
            [b'7', b'z', 0xbc, 0xaf, ..] => Self::Other("7-Zip"),
            _ => return None,
        })
    }

    /// The text of all streams in `packed`, one after another. Reading fails where a stream is damaged or cut short.
    pub fn unpack<'a>(self, packed: impl BufRead + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(packed)?;
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                Box::new(decoder)
            }
            Self::Xz => Box::new(lzma_rust2::XzReader::new_mem_limit(packed, true, MAX_XZ_KIB)),
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(packed)),
            Self::Other(format) => {
                let reason = format!("it is packed with {format}, and only gzip, zstd, xz and bzip2 can be read");
                return Err(io::Error::new(ErrorKind::Unsupported, reason));
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each tool makes of "one\ntwo\n".
    const SAMPLES: [(Packing, &[u8]); 4] = [
        (Packing::Gzip, include_bytes!("../samples/lines.gz")),
        (Packing::Zstd, include_bytes!("../samples/lines.zst")),
        (Packing::Xz, include_bytes!("../samples/lines.xz")),
        (Packing::Bzip2, include_bytes!("../samples/lines.bz2")),
    ];

    fn text_of(packed: &[u8]) -> io::Result<String> {
        io::read_to_string(Packing::of(&packed[..MAGIC_BYTES]).unwrap().unpack(packed)?)
    }

    #[test]
    fn each_format_is_known_by_its_beginning_and_joined_streams_are_all_read() {
        for (packing, packed) in SAMPLES {
            assert_eq!(Packing::of(packed), Some(packing));
            assert_eq!(text_of(&packed.repeat(2)).unwrap(), "one\ntwo\n".repeat(2), "{packing:?}");
        }
        assert_eq!([&b""[..], b"BZh91 is a line\n", b"PK\n"].map(Packing::of), [None; 3]);
    }

    #[test]
    fn a_file_that_is_cut_short_is_an_error() {
        for (packing, packed) in SAMPLES {
            assert!((MAGIC_BYTES..packed.len()).all(|length| text_of(&packed[..length]).is_err()), "{packing:?}");
        }
    }

    #[test]
    fn a_file_that_asks_for_more_memory_than_the_limit_is_refused() {
        for packed in [&include_bytes!("../samples/window-256m.xz")[..], include_bytes!("../samples/window-256m.zst")] {
            let error = text_of(packed).unwrap_err().to_string();
            assert!(error.contains("memory"), "{error}");
        }
    }
}
