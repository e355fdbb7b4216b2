//! Buffers of a block's size that have served, and wait for the next block.
//!
//! A daemon's allocator gives such a buffer back to the kernel at once. Getting its pages again costs more than hashing them.

extern crate std;

use alloc::vec::Vec;
use core::ops::{Deref, RangeInclusive};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The allocator keeps smaller ones by itself. A full block of audit records packs to about 200 KB.
const KEPT_SIZES: RangeInclusive<usize> = 128 << 10..=512 << 10;
const MAX_KEPT: usize = 12;

static KEPT: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// Its buffer becomes a spare one when it is dropped.
#[derive(Debug)]
pub struct Recycled(pub Vec<u8>);

/// As [`Vec::with_capacity`].
pub fn with_capacity(capacity: usize) -> Vec<u8> {
    let mut buffer = take(capacity).unwrap_or_default();
    buffer.reserve_exact(capacity);
    buffer
}

/// As `vec![0; size]`.
pub fn zeroed(size: usize) -> Vec<u8> {
    match KEPT_SIZES.contains(&size).then(|| take(size)).flatten() {
        Some(mut buffer) => {
            buffer.resize(size, 0);
            buffer
        }
        None => alloc::vec![0; size],
    }
}

pub(crate) fn release() {
    drop(core::mem::take(&mut *kept()));
}

fn take(capacity: usize) -> Option<Vec<u8>> {
    (capacity >= *KEPT_SIZES.start()).then(|| kept().pop())?
}

fn kept() -> MutexGuard<'static, Vec<Vec<u8>>> {
    KEPT.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Deref for Recycled {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Recycled {
    fn drop(&mut self) {
        if KEPT_SIZES.contains(&self.0.len()) {
            self.0.clear();
            let mut kept = kept();
            if kept.len() < MAX_KEPT {
                kept.push(core::mem::take(&mut self.0));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_few_buffers_of_a_blocks_size_are_kept_and_they_come_back_blank() {
        const SIZE: usize = 200_000;
        [1000, 1 << 20].into_iter().for_each(|size| drop(Recycled(alloc::vec![7; size])));
        assert_eq!(kept().len(), 0);
        (0..MAX_KEPT + 1).for_each(|_| drop(Recycled(alloc::vec![7; SIZE])));
        assert_eq!(kept().len(), MAX_KEPT);
        assert_eq!(zeroed(SIZE - 1), [0; SIZE - 1]);
        assert!(with_capacity(SIZE * 20).is_empty());
        assert_eq!(kept().len(), MAX_KEPT - 2);
        crate::release_scratch();
        assert_eq!(kept().len(), 0);
    }
}
