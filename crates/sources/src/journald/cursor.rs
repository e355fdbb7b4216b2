//! journalctl's name for an entry: `s=…;i=…;b=…;m=…;t=…;x=…`.

use custos_evidence::Digest;

/// systemd's 128-bit id, of a file or of a sequence.
pub(crate) type Id = [u8; 16];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cursor {
    /// A file has one sequence, and its entries' numbers rise whatever the clock does.
    pub(crate) sequence: Id,
    pub(crate) number: u64,
    /// Microseconds since the boot, and since 1970.
    pub(crate) monotonic: u64,
    pub(crate) realtime: u64,
    /// Of the boot, the times and the content. A copy in another file has another number, but the same fingerprint.
    pub(crate) fingerprint: u64,
}

impl Cursor {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let part = |key: &str| text.split(';').find_map(|part| part.strip_prefix(key)?.strip_prefix('='));
        let number = |key: &str| u64::from_str_radix(part(key)?, 16).ok();
        let identity = [part("b")?, part("m")?, part("t")?, part("x")?].join(";");
        let digest = Digest::tagged("custos/journal-entry", identity.as_bytes());
        Some(Self {
            sequence: u128::from_str_radix(part("s")?, 16).ok()?.to_be_bytes(),
            number: number("i")?,
            monotonic: number("m")?,
            realtime: number("t")?,
            fingerprint: u64::from_be_bytes(*digest.0.first_chunk()?),
        })
    }
}

/// A cursor for the first entry of a file that has this number or a higher one.
pub(super) fn at_number(sequence: &Id, number: u64) -> String {
    format!("s={};i={number:x}", hex::encode(sequence))
}

/// A cursor for the first entry of a file that is from this time or later.
pub(super) fn at_time(realtime: u64) -> String {
    format!("t={realtime:x}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_survives_a_move_to_another_file_and_no_other_change() {
        let fingerprint = |text| Cursor::parse(text).unwrap().fingerprint;
        assert_eq!(fingerprint("s=a;i=1;b=2;m=3;t=4;x=5"), fingerprint("s=b;i=9;b=2;m=3;t=4;x=5"));
        assert_ne!(fingerprint("s=a;i=1;b=2;m=3;t=4;x=5"), fingerprint("s=a;i=1;b=2;m=3;t=4;x=6"));
        assert_eq!(Cursor::parse("s=a;i=1"), None);
    }
}
