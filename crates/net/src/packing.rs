//! Short frames are packed with zstd against the one before, since signatures' certificates repeat from one to the next.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use zstd::zstd_safe::{CCtx, DCtx};

/// Shorter frames gain nothing, and longer ones are mostly a block's body, which is packed already.
pub(crate) const PACKED_SIZES: RangeInclusive<usize> = 256..=u16::MAX as usize;
/// It covers the header with which a block or a response begins.
const REMEMBERED_BYTES: usize = 1024;
const LEVEL: i32 = 1;

thread_local! {
    static PACKER: RefCell<CCtx<'static>> = RefCell::default();
    static UNPACKER: RefCell<DCtx<'static>> = RefCell::default();
}

/// The beginning of the last frame in one direction.
#[derive(Default)]
pub(crate) struct Memory(Vec<u8>);

impl Memory {
    /// `None` if the frame is to go as it is.
    pub(crate) fn pack(&self, frame: &[u8]) -> Option<Vec<u8>> {
        let mut packed = PACKED_SIZES.contains(&frame.len()).then(|| Vec::with_capacity(frame.len()))?;
        PACKER.with_borrow_mut(|packer| packer.compress_using_dict(&mut packed, frame, &self.0, LEVEL)).ok()?;
        // Its own length takes two bytes.
        Some(packed).filter(|packed| packed.len() + 2 < frame.len())
    }

    /// `None` unless it gives exactly `size` bytes.
    pub(crate) fn unpack(&self, packed: &[u8], size: usize) -> Option<Vec<u8>> {
        let mut frame = vec![0; size];
        let unpacked = UNPACKER.with_borrow_mut(|it| it.decompress_using_dict(&mut frame[..], packed, &self.0));
        (unpacked == Ok(size)).then_some(frame)
    }

    /// The zero in front keeps zstd from reading it as a trained dictionary.
    pub(crate) fn remember(&mut self, frame: &[u8]) {
        self.0 = [&[0], &frame[..frame.len().min(REMEMBERED_BYTES)]].concat();
    }
}

#[cfg(test)]
mod tests {
    use custos_evidence::Digest;

    use super::*;

    fn noise(seed: u8, bytes: usize) -> Vec<u8> {
        (0..bytes as u32 / 32).flat_map(|index| Digest::of(&[&[seed], &index.to_be_bytes()]).0).collect()
    }

    #[test]
    fn what_the_last_frame_began_with_is_not_sent_again() {
        let (dictionary_magic, shared) = ([0x37, 0xa4, 0x30, 0xec], noise(1, 640));
        let [first, second] = [2, 3].map(|seed| [&dictionary_magic[..], &shared, &noise(seed, 960)].concat());
        let mut memory = Memory::default();
        assert_eq!(memory.pack(&first), None);
        memory.remember(&first);
        let packed = memory.pack(&second).unwrap();
        assert!(packed.len() < 1000, "{}", packed.len());
        assert_eq!(memory.unpack(&packed, second.len()), Some(second));
    }

    #[test]
    fn a_frame_must_have_the_size_that_it_claims() {
        let memory = Memory::default();
        let packed = memory.pack(&[7; 5000]).unwrap();
        assert_eq!([4999, 5000, 5001].map(|size| memory.unpack(&packed, size).is_some()), [false, true, false]);
        assert_eq!(memory.unpack(&packed[..packed.len() - 1], 5000), None);
        assert_eq!([255, 65_535, 65_536].map(|size| memory.pack(&vec![7; size]).is_some()), [false, true, false]);
    }
}
