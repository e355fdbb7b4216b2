//! What the ways of hashing side by side share: SHA-256's constants, and messages as padded blocks (FIPS 180-4).

use alloc::vec::Vec;

use crate::{GROUP, MAX_PREFIX_BYTES, Messages, Sha256Digest};

/// The first 32 bits of the fractions of the cube roots, and of the square roots, of the first primes.
pub(crate) const ROUND_CONSTANTS: [u32; 64] = root_fractions(3);
pub(crate) const INITIAL: [u32; 8] = root_fractions(2);
/// A prefix filled up to a block, and a message's end with its padding.
const STAGED_PER_MESSAGE: usize = MAX_PREFIX_BYTES / 64 + 2;

pub(crate) type Block = [u8; 64];

#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub(crate) block: &'a Block,
    pub(crate) ends_message: bool,
}

/// Gives `hash` the steps of the next `count` messages, the bounds between messages from 0 to the end, and the places
/// for their digests.
#[inline(always)]
pub(crate) fn with_steps<'a, D: Sha256Digest>(
    count: usize,
    messages: &mut impl Messages<'a>,
    digests: &mut Vec<D>,
    hash: impl FnOnce(&[Step<'_>], &[usize], &mut [D]),
) {
    let (mut staged, mut prefix) = ([[0; 64]; GROUP * STAGED_PER_MESSAGE], [0; MAX_PREFIX_BYTES]);
    let (mut free, mut steps, mut bounds) = (&mut staged[..], Vec::with_capacity(count * 8), [0; GROUP + 1]);
    let mut taken = 0;
    while let Some((size, rest)) = (taken < count.min(GROUP)).then(|| messages.next(&mut prefix)).flatten() {
        plan(&prefix, size, rest, &mut free, &mut steps);
        taken += 1;
        bounds[taken] = steps.len();
    }
    let first = digests.len();
    digests.resize(first + taken, D::default());
    hash(&steps, &bounds[..=taken], &mut digests[first..]);
}

/// Only the blocks at either end of a message are copied. `free` is all zeros.
#[inline(always)]
fn plan<'a>(
    prefix: &[u8; MAX_PREFIX_BYTES],
    size: usize,
    rest: &'a [u8],
    free: &mut &'a mut [Block],
    steps: &mut Vec<Step<'a>>,
) {
    let (start, after) = rest.split_at((size.next_multiple_of(64) - size).min(rest.len()));
    let (middle, end) = after.as_chunks::<64>();
    let (head_bytes, bits) = (size + start.len(), (size + rest.len()) as u64 * 8);
    let own;
    (own, *free) = core::mem::take(free).split_at_mut((head_bytes + end.len() + 9).div_ceil(64));
    let bytes = own.as_flattened_mut();
    bytes[..size].copy_from_slice(&prefix[..size]);
    bytes[size..head_bytes].copy_from_slice(start);
    bytes[head_bytes..][..end.len()].copy_from_slice(end);
    bytes[head_bytes + end.len()] = 0x80;
    bytes.last_chunk_mut().into_iter().for_each(|last| *last = bits.to_be_bytes());
    let (head, tail) = own.split_at(head_bytes / 64);
    for part in [head, middle, tail] {
        steps.extend(part.iter().map(|block| Step { block, ends_message: false }));
    }
    steps.last_mut().into_iter().for_each(|last| last.ends_message = true);
}

const fn root_fractions<const N: usize>(degree: u32) -> [u32; N] {
    let (mut fractions, mut found, mut candidate) = ([0; N], 0, 2u128);
    while found < N {
        let mut divisor = 2;
        while candidate % divisor != 0 {
            divisor += 1;
        }
        if divisor == candidate {
            let (mut root, mut bit) = (0u128, 1 << 36);
            while bit > 0 {
                root += if (root + bit).pow(degree) <= candidate << (32 * degree) { bit } else { 0 };
                bit >>= 1;
            }
            fractions[found] = root as u32;
            found += 1;
        }
        candidate += 1;
    }
    fractions
}
