//! SHA-256 of many messages at once, in the fastest way that this CPU has.
//!
//! All the unsafe code of the evidence is here, so that `custos-evidence` can forbid it.

#![no_std]

extern crate alloc;

#[cfg(all(feature = "vector", target_arch = "x86_64"))]
mod avx512;
#[cfg(all(feature = "vector", target_arch = "x86_64"))]
mod sha_ni;
#[cfg(all(feature = "vector", target_arch = "x86_64"))]
mod steps;

use alloc::vec::Vec;

/// So many messages at a time keep all that is staged for them in the first-level cache.
pub const GROUP: usize = 64;
/// A prefix is never longer.
pub const MAX_PREFIX_BYTES: usize = 128;

/// The caller's type for a digest.
pub trait Sha256Digest: Copy + Default {
    /// The digest of the parts, one after another, made in the portable way.
    fn of(parts: &[&[u8]]) -> Self;
    fn from_bytes(bytes: [u8; 32]) -> Self;
    fn bytes(&self) -> &[u8; 32];
}

#[derive(Debug, Clone, Copy)]
pub enum Hasher {
    /// One at a time. An SGX enclave has only this, because it may not ask what the CPU can do.
    Portable,
    #[cfg(all(feature = "vector", target_arch = "x86_64"))]
    ShaNi(sha_ni::Detected),
    #[cfg(all(feature = "vector", target_arch = "x86_64"))]
    Avx512(avx512::Detected),
}

/// Each message is a short prefix, and then bytes that are read where they lie.
pub trait Messages<'a> {
    /// Writes the next prefix, and gives its length and the rest.
    fn next(&mut self, prefix: &mut [u8; MAX_PREFIX_BYTES]) -> Option<(usize, &'a [u8])>;
}

impl<'a, F: FnMut(&mut [u8; MAX_PREFIX_BYTES]) -> Option<(usize, &'a [u8])>> Messages<'a> for F {
    fn next(&mut self, prefix: &mut [u8; MAX_PREFIX_BYTES]) -> Option<(usize, &'a [u8])> {
        self(prefix)
    }
}

impl Default for Hasher {
    fn default() -> Self {
        Self::all().next().unwrap_or(Self::Portable)
    }
}

impl Hasher {
    /// Those that this CPU has, the preferred one first.
    pub fn all() -> impl Iterator<Item = Self> {
        let ways = [
            #[cfg(all(feature = "vector", target_arch = "x86_64"))]
            avx512::Detected::ask_the_cpu().map(Self::Avx512),
            #[cfg(all(feature = "vector", target_arch = "x86_64"))]
            sha_ni::Detected::ask_the_cpu().map(Self::ShaNi),
            Some(Self::Portable),
        ];
        ways.into_iter().flatten()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            #[cfg(all(feature = "vector", target_arch = "x86_64"))]
            Self::ShaNi(_) => "SHA-NI",
            #[cfg(all(feature = "vector", target_arch = "x86_64"))]
            Self::Avx512(_) => "AVX-512",
        }
    }

    /// Appends the digests of the next `count` messages, at most a [`GROUP`].
    pub fn hash<'a, D: Sha256Digest>(self, count: usize, messages: &mut impl Messages<'a>, digests: &mut Vec<D>) {
        match self {
            Self::Portable => {
                let mut prefix = [0; MAX_PREFIX_BYTES];
                let mut hash_next = || messages.next(&mut prefix).map(|(size, rest)| D::of(&[&prefix[..size], rest]));
                digests.extend((0..count).map_while(|_| hash_next()));
            }
            #[cfg(all(feature = "vector", target_arch = "x86_64"))]
            Self::ShaNi(detected) => detected.hash(count, messages, digests),
            #[cfg(all(feature = "vector", target_arch = "x86_64"))]
            Self::Avx512(_) if count < avx512::FEWEST => Self::for_few(count).hash(count, messages, digests),
            #[cfg(all(feature = "vector", target_arch = "x86_64"))]
            Self::Avx512(detected) => detected.hash(count, messages, digests),
        }
    }

    /// Appends the digest of the byte 1 and each pair.
    pub fn hash_pairs<D: Sha256Digest>(self, pairs: &[[D; 2]], digests: &mut Vec<D>) {
        match self {
            Self::Portable => {
                digests.extend(pairs.iter().map(|[left, right]| D::of(&[&[1], left.bytes(), right.bytes()])))
            }
            #[cfg(all(feature = "vector", target_arch = "x86_64"))]
            Self::ShaNi(detected) => detected.hash_pairs(pairs, digests),
            #[cfg(all(feature = "vector", target_arch = "x86_64"))]
            Self::Avx512(_) if pairs.len() < avx512::FEWEST => Self::Portable.hash_pairs(pairs, digests),
            #[cfg(all(feature = "vector", target_arch = "x86_64"))]
            Self::Avx512(detected) => detected.hash_pairs(pairs, digests),
        }
    }

    #[cfg(all(feature = "vector", target_arch = "x86_64"))]
    fn for_few(count: usize) -> Self {
        sha_ni::Detected::ask_the_cpu().filter(|_| count > 1).map_or(Self::Portable, Self::ShaNi)
    }
}
