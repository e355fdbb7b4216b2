//! Buffers for unpacking bodies, kept between blocks. Fresh pages would cost a third as much as all the checking.

extern crate std;

use alloc::vec::Vec;
use std::sync::{Mutex, MutexGuard, PoisonError};

use zstd::zstd_safe::DCtx;

use crate::Error;
use crate::body::MAX_BODY_BYTES;

/// No more than were once in use at the same time.
static IDLE: Mutex<Vec<(DCtx<'static>, Vec<u8>)>> = Mutex::new(Vec::new());

/// Gives back the memory that verifying blocks has left in use. A daemon calls it now and then.
pub fn release_scratch() {
    drop(core::mem::take(&mut *idle()));
}

/// Stops at `limit` bytes, whatever size the input claims.
pub(crate) fn with_decompressed<T>(
    compressed: &[u8],
    limit: usize,
    work: impl FnOnce(&[u8]) -> Result<T, Error>,
) -> Result<T, Error> {
    let kept = idle().pop();
    let (mut context, mut buffer) = kept.unwrap_or_default();
    let limit = limit.min(MAX_BODY_BYTES);
    if buffer.len() < limit {
        drop(buffer);
        // Pages count only once they are written, so a little more costs nothing and fits the next block too.
        buffer = alloc::vec![0; limit + limit / 8];
    }
    let size = context.decompress(&mut buffer[..limit], compressed).map_err(|_| Error::BodyMismatch);
    let result = size.and_then(|size| work(&buffer[..size]));
    idle().push((context, buffer));
    result
}

fn idle() -> MutexGuard<'static, Vec<(DCtx<'static>, Vec<u8>)>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}
