//! SHA-256 (FIPS 180-4) with AVX-512: sixteen messages side by side, one in each lane of the vectors.

#![allow(unsafe_code, reason = "SIMD")]

use alloc::vec::Vec;
use core::arch::x86_64::*;

use crate::steps::{Block, INITIAL, ROUND_CONSTANTS, Step, with_steps};
use crate::{GROUP, Messages, Sha256Digest};

cpufeatures::new!(cpu, "avx512f", "avx512bw");

const LANES: usize = 16;
/// Fewer messages are hashed sooner one by one.
pub(crate) const FEWEST: usize = 5;
/// Records lie one after the other, so the next group's are about this far on.
const AHEAD_BYTES: usize = 16 << 10;
/// Truth tables of three inputs.
const XOR: i32 = 0x96;
const CHOICE: i32 = 0xca;
const MAJORITY: i32 = 0xe8;

/// Each vector has one word of every lane.
type Words = [__m512i; 16];
type State = [__m512i; 8];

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
        // SAFETY: `self` shows that the CPU has these features.
        with_steps(count, messages, digests, |steps, bounds, digests| unsafe { run(steps, bounds, digests) });
    }

    pub(crate) fn hash_pairs<D: Sha256Digest>(self, pairs: &[[D; 2]], digests: &mut Vec<D>) {
        // SAFETY: as above.
        unsafe { run_pairs(pairs, digests) }
    }
}

/// A lane that ends a message takes the next one. When none is left, what it hashes is thrown away.
#[target_feature(enable = "avx512f,avx512bw")]
fn run<D: Sha256Digest>(steps: &[Step<'_>], bounds: &[usize], digests: &mut [D]) {
    let (mut state, mut messages, mut places) = (initial(), [0; LANES], [0; LANES]);
    let (mut waiting, mut busy, mut ended) = (long_ones_first(bounds), 0u16, u16::MAX);
    loop {
        busy &= !ended;
        for (lane, message) in bits_in(ended.into()).zip(&mut waiting) {
            (messages[lane], places[lane], busy) = (message, bounds[message], busy | 1 << lane);
        }
        if busy == 0 {
            return;
        }
        for (word, fresh) in state.iter_mut().zip(initial()) {
            *word = _mm512_mask_mov_epi32(*word, ended, fresh);
        }
        let mut rows = [_mm512_setzero_si512(); LANES];
        ended = 0;
        for (lane, (row, place)) in rows.iter_mut().zip(&mut places).enumerate() {
            let step = steps[(*place).min(steps.len() - 1)];
            _mm_prefetch::<_MM_HINT_T1>(step.block.as_ptr().wrapping_add(AHEAD_BYTES).cast());
            (*row, *place, ended) = (load(step.block), *place + 1, ended | u16::from(step.ends_message) << lane);
        }
        (state, ended) = (compress(state, transposed(rows)), ended & busy);
        bits_in(ended.into()).for_each(|lane| digests[messages[lane]] = digest(&state, lane));
    }
}

/// With short messages last, the lanes run out of work at nearly the same time.
#[inline(always)]
fn long_ones_first(bounds: &[usize]) -> impl Iterator<Item = usize> {
    let (count, total) = (bounds.len() - 1, bounds[bounds.len() - 1]);
    let (mut long, mut short) = (0u64, 0u64);
    for (message, ends) in bounds.windows(2).enumerate() {
        let is_long = (ends[1] - ends[0]) * count > total;
        (long, short) = (long | u64::from(is_long) << message, short | u64::from(!is_long) << message);
    }
    bits_in(long).chain(bits_in(short))
}

/// Each message is the byte 1 and both digests, so its words are theirs, moved on by a byte.
#[target_feature(enable = "avx512f,avx512bw")]
fn run_pairs<D: Sha256Digest>(pairs: &[[D; 2]], digests: &mut Vec<D>) {
    let (zero, joined) =
        (_mm512_setzero_si512(), |a, b| _mm512_or_si512(_mm512_slli_epi32::<24>(a), _mm512_srli_epi32::<8>(b)));
    for pairs in pairs.chunks(LANES) {
        let (mut rows, mut both) = ([zero; LANES], [0; 64]);
        for (row, [left, right]) in rows.iter_mut().zip(pairs) {
            both[..32].copy_from_slice(left.bytes());
            both[32..].copy_from_slice(right.bytes());
            *row = load(&both);
        }
        let (mut first, mut second, mut earlier) = (transposed(rows), [zero; 16], splat(1));
        for word in &mut first {
            (*word, earlier) = (joined(earlier, *word), *word);
        }
        (second[0], second[15]) = (joined(earlier, splat(0x80 << 24)), splat(65 * 8));
        let state = compress(compress(initial(), first), second);
        digests.extend((0..pairs.len()).map(|lane| digest::<D>(&state, lane)));
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn compress(before: State, mut words: Words) -> State {
    let (mut state, add) = (before, |a, b| _mm512_add_epi32(a, b));
    macro_rules! mixed {
        ($word:expr, $a:literal, $b:literal, $third:ident $c:literal) => {
            _mm512_ternarylogic_epi32::<XOR>(
                _mm512_ror_epi32::<$a>($word),
                _mm512_ror_epi32::<$b>($word),
                $third::<$c>($word),
            )
        };
    }
    macro_rules! round {
        ($round:literal, $constants:expr) => {
            let [a, b, c, d, e, f, g, h] = state;
            // What is known first is added first, so that a round waits for three instructions of the one before.
            let sum = pinned(add(add(words[$round], splat($constants[$round])), add(h, d)));
            let sum = pinned(add(sum, _mm512_ternarylogic_epi32::<CHOICE>(e, f, g)));
            let next_e = pinned(add(sum, mixed!(e, 6, 11, _mm512_ror_epi32 25)));
            let sum = pinned(add(pinned(_mm512_sub_epi32(next_e, d)), _mm512_ternarylogic_epi32::<MAJORITY>(a, b, c)));
            state = [add(sum, mixed!(a, 2, 13, _mm512_ror_epi32 22)), a, b, c, next_e, e, f, g];
        };
    }
    // Written out, so that every word stays in a register.
    macro_rules! all_rounds {
        ($($round:literal)*) => {
            for constants in ROUND_CONSTANTS[..48].as_chunks::<16>().0 {$(
                round!($round, constants);
                // The word for sixteen rounds later is made while this round waits.
                let early = mixed!(words[($round + 1) % 16], 7, 18, _mm512_srli_epi32 3);
                let late = mixed!(words[($round + 14) % 16], 17, 19, _mm512_srli_epi32 10);
                words[$round] = pinned(add(add(words[$round], early), add(words[($round + 9) % 16], late)));
            )*}
            $(round!($round, ROUND_CONSTANTS[48..]);)*
        };
    }
    all_rounds!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    state.iter_mut().zip(before).for_each(|(word, before)| *word = add(*word, before));
    state
}

/// The same value, which the compiler has to make here. With its own order of the additions, a round waits twice as long.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn pinned(mut word: __m512i) -> __m512i {
    // SAFETY: it is empty.
    unsafe { core::arch::asm!("/* {} */", inout(zmm_reg) word, options(nomem, nostack, preserves_flags)) };
    word
}

/// Four perfect shuffles of sixteen rows make them columns.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn transposed(mut rows: Words) -> Words {
    let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    let high = _mm512_add_epi32(low, splat(8));
    for _ in 0..4 {
        let before = rows;
        for row in 0..8 {
            rows[2 * row] = _mm512_permutex2var_epi32(before[row], low, before[row + 8]);
            rows[2 * row + 1] = _mm512_permutex2var_epi32(before[row], high, before[row + 8]);
        }
    }
    rows
}

#[inline(always)]
fn digest<D: Sha256Digest>(state: &State, lane: usize) -> D {
    // SAFETY: both are 512 bytes, in which every pattern is valid.
    let words = unsafe { core::mem::transmute::<&State, &[[u32; LANES]; 8]>(state) };
    let mut digest = [0; 32];
    digest.as_chunks_mut().0.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = word[lane].to_be_bytes());
    D::from_bytes(digest)
}

/// As big-endian words.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn load(block: &Block) -> __m512i {
    let order = _mm512_set4_epi32(0x0c0d_0e0f, 0x0809_0a0b, 0x0405_0607, 0x0001_0203);
    // SAFETY: both are 64 bytes, in which every pattern is valid.
    _mm512_shuffle_epi8(unsafe { core::mem::transmute::<Block, __m512i>(*block) }, order)
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn initial() -> State {
    let word = |index: usize| splat(INITIAL[index]);
    [word(0), word(1), word(2), word(3), word(4), word(5), word(6), word(7)]
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn splat(word: u32) -> __m512i {
    _mm512_set1_epi32(word as i32)
}

#[inline(always)]
fn bits_in(mut mask: u64) -> impl Iterator<Item = usize> {
    const { assert!(GROUP <= u64::BITS as usize) };
    core::iter::from_fn(move || {
        let bit = (mask != 0).then_some(mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        bit
    })
}
