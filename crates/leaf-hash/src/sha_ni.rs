//! SHA-256 (FIPS 180-4) with the SHA extensions of x86-64, two messages side by side.
//!
//! One message leaves the CPU waiting for each round's result. A second fills those gaps, and a third would not fit in
//! the registers.

#![allow(unsafe_code, reason = "SIMD")]

use alloc::vec::Vec;
use core::arch::x86_64::*;

use crate::steps::{Block, INITIAL, ROUND_CONSTANTS, Step, with_steps};
use crate::{Messages, Sha256Digest};

cpufeatures::new!(cpu, "sha", "sse2", "ssse3", "sse4.1");

type Words = [__m128i; 4];
/// The words A, B, E, F and C, D, G, H, as the instructions want them.
type State = [__m128i; 2];

/// Exists only if the CPU has the instructions.
#[derive(Debug, Clone, Copy)]
pub struct Detected(());

impl Detected {
    pub(crate) fn ask_the_cpu() -> Option<Self> {
        cpu::get().then_some(Self(()))
    }

    pub(crate) fn hash<'a, D: Sha256Digest>(
        self,
        count: usize,
        messages: &mut impl Messages<'a>,
        digests: &mut Vec<D>,
    ) {
        with_steps(count, messages, digests, |steps, bounds, digests| {
            let half = bounds[..digests.len()].partition_point(|bound| bound * 2 < steps.len());
            let ((one, other), (of_one, of_other)) = (steps.split_at(bounds[half]), digests.split_at_mut(half));
            // SAFETY: `self` shows that the CPU has these features.
            unsafe { run([one, other], [of_one, of_other]) }
        });
    }

    pub(crate) fn hash_pairs<D: Sha256Digest>(self, pairs: &[[D; 2]], digests: &mut Vec<D>) {
        // SAFETY: as above.
        unsafe { run_pairs(pairs, digests) }
    }
}

/// Where a message ends is not a branch, which the CPU would guess wrong.
#[target_feature(enable = "sha,sse2,ssse3,sse4.1")]
fn run<D: Sha256Digest>([one, other]: [&[Step<'_>]; 2], digests: [&mut [D]; 2]) {
    let (mut states, mut places) = ([initial(); 2], [0; 2]);
    let mut after = |lane: usize, step: &Step<'_>, state: State| {
        digests[lane][places[lane]] = digest(state);
        places[lane] += usize::from(step.ends_message);
        let is_over = _mm_set1_epi32(-i32::from(step.ends_message));
        [_mm_blendv_epi8(state[0], initial()[0], is_over), _mm_blendv_epi8(state[1], initial()[1], is_over)]
    };
    for (a, b) in one.iter().zip(other) {
        let reached = compress(states, [words(a.block), words(b.block)]);
        states = [after(0, a, reached[0]), after(1, b, reached[1])];
    }
    let (lane, left) = if one.len() > other.len() { (0, &one[other.len()..]) } else { (1, &other[one.len()..]) };
    let mut state = states[lane];
    for step in left {
        state = after(lane, step, compress([state], [words(step.block)])[0]);
    }
}

#[target_feature(enable = "sha,sse2,ssse3,sse4.1")]
fn run_pairs<D: Sha256Digest>(pairs: &[[D; 2]], digests: &mut Vec<D>) {
    let (twins, odd) = pairs.as_chunks::<2>();
    for [one, other] in twins {
        let (one, other) = (pair_blocks(one), pair_blocks(other));
        let states = compress(compress([initial(); 2], [one[0], other[0]]), [one[1], other[1]]);
        digests.extend([digest::<D>(states[0]), digest::<D>(states[1])]);
    }
    for pair in odd {
        let [first, second] = pair_blocks(pair);
        digests.push(digest(compress(compress([initial()], [first]), [second])[0]));
    }
}

/// The byte 1, both digests and the padding.
#[inline]
#[target_feature(enable = "sha,sse2,ssse3,sse4.1")]
fn pair_blocks<D: Sha256Digest>([left, right]: &[D; 2]) -> [Words; 2] {
    let (left, right, zero) =
        (left.bytes().as_chunks::<16>().0, right.bytes().as_chunks::<16>().0, _mm_setzero_si128());
    let [a, b, c, d] = [load(&left[0]), load(&left[1]), load(&right[0]), load(&right[1])];
    let shifted = |later, earlier| big_endian(_mm_alignr_epi8::<15>(later, earlier));
    [
        [shifted(a, _mm_set1_epi8(1)), shifted(b, a), shifted(c, b), shifted(d, c)],
        [shifted(_mm_cvtsi32_si128(0x80), d), zero, zero, _mm_set_epi32(65 * 8, 0, 0, 0)],
    ]
}

#[inline]
#[target_feature(enable = "sha,sse2,ssse3,sse4.1")]
fn compress<const LANES: usize>(before: [State; LANES], mut schedule: [Words; LANES]) -> [State; LANES] {
    let mut states = before;
    macro_rules! four_rounds_each {
        ($($quad:literal)*) => {$(
            let constant = |index: usize| ROUND_CONSTANTS[4 * $quad + index] as i32;
            let constants = _mm_set_epi32(constant(3), constant(2), constant(1), constant(0));
            for lane in 0..LANES {
                let (words, [abef, cdgh]) = (&mut schedule[lane], &mut states[lane]);
                let [oldest, older, old, last] = [$quad % 4, ($quad + 1) % 4, ($quad + 2) % 4, ($quad + 3) % 4];
                if $quad >= 4 {
                    let partial = _mm_sha256msg1_epu32(words[oldest], words[older]);
                    let partial = _mm_add_epi32(partial, _mm_alignr_epi8::<4>(words[last], words[old]));
                    words[oldest] = _mm_sha256msg2_epu32(partial, words[last]);
                }
                let input = _mm_add_epi32(words[oldest], constants);
                *cdgh = _mm_sha256rnds2_epu32(*cdgh, *abef, input);
                *abef = _mm_sha256rnds2_epu32(*abef, *cdgh, _mm_shuffle_epi32::<0x0e>(input));
                // SAFETY: it is empty. Without it the compiler puts one lane after the other again, to save registers.
                unsafe { core::arch::asm!("/* {} */", inout(xmm_reg) *abef, options(nomem, nostack, preserves_flags)) };
            }
        )*};
    }
    four_rounds_each!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    for (state, before) in states.iter_mut().zip(before) {
        *state = [_mm_add_epi32(state[0], before[0]), _mm_add_epi32(state[1], before[1])];
    }
    states
}

#[inline]
#[target_feature(enable = "sha,sse2,ssse3,sse4.1")]
fn initial() -> State {
    let word = |index: usize| INITIAL[index] as i32;
    [_mm_set_epi32(word(0), word(1), word(4), word(5)), _mm_set_epi32(word(2), word(3), word(6), word(7))]
}

#[inline]
#[target_feature(enable = "sha,sse2,ssse3,sse4.1")]
fn digest<D: Sha256Digest>([abef, cdgh]: State) -> D {
    let reversed = |words| _mm_shuffle_epi8(words, _mm_set_epi64x(0x0001_0203_0405_0607, 0x0809_0a0b_0c0d_0e0f));
    let halves = [reversed(_mm_unpackhi_epi64(cdgh, abef)), reversed(_mm_unpacklo_epi64(cdgh, abef))];
    // SAFETY: both are 32 bytes, in which every pattern is valid.
    D::from_bytes(unsafe { core::mem::transmute::<[__m128i; 2], [u8; 32]>(halves) })
}

#[inline]
#[target_feature(enable = "sha,sse2,ssse3,sse4.1")]
fn words(block: &Block) -> Words {
    let quarter = |index: usize| big_endian(load(&block.as_chunks().0[index]));
    [quarter(0), quarter(1), quarter(2), quarter(3)]
}

#[inline]
#[target_feature(enable = "sha,sse2,ssse3,sse4.1")]
fn big_endian(bytes: __m128i) -> __m128i {
    _mm_shuffle_epi8(bytes, _mm_set_epi64x(0x0c0d_0e0f_0809_0a0b, 0x0405_0607_0001_0203))
}

#[inline(always)]
fn load(bytes: &[u8; 16]) -> __m128i {
    // SAFETY: both are 16 bytes, in which every pattern is valid.
    unsafe { core::mem::transmute(*bytes) }
}
