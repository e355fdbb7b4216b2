//! Buffers for packing and unpacking bodies, kept between blocks. Fresh pages would cost a third as much as all the checking.

extern crate std;

use alloc::vec::Vec;
use std::sync::{Mutex, MutexGuard, PoisonError};

use zstd::bulk::Compressor;
use zstd::zstd_safe::DCtx;

use crate::body::MAX_BODY_BYTES;
use crate::{Error, spare};

/// No more than were once in use at the same time.
static IDLE: Mutex<Vec<(DCtx<'static>, Vec<u8>)>> = Mutex::new(Vec::new());
static IDLE_COMPRESSOR: Mutex<Option<Compressor<'static>>> = Mutex::new(None);

/// Gives back the memory that packing and verifying blocks has left in use. A daemon calls it now and then.
pub fn release_scratch() {
    drop(core::mem::take(&mut *lock(&IDLE)));
    drop(lock(&IDLE_COMPRESSOR).take());
    spare::release();
}

pub(crate) fn compress(body: &[u8], level: i32) -> std::io::Result<Vec<u8>> {
    let kept = lock(&IDLE_COMPRESSOR).take();
    let mut compressor = kept.unwrap_or_default();
    compressor.set_compression_level(level)?;
    let mut compressed = spare::with_capacity(zstd::zstd_safe::compress_bound(body.len()));
    let size = compressor.compress_to_buffer(body, &mut compressed);
    *lock(&IDLE_COMPRESSOR) = Some(compressor);
    size.map(|_| compressed)
}

/// Stops at `limit` bytes, whatever size the input claims.
pub(crate) fn with_decompressed<T>(
    compressed: &[u8],
    limit: usize,
    work: impl FnOnce(&[u8]) -> Result<T, Error>,
) -> Result<T, Error> {
    let kept = lock(&IDLE).pop();
    let (mut context, mut buffer) = kept.unwrap_or_default();
    let limit = limit.min(MAX_BODY_BYTES);
    if buffer.len() < limit {
        drop(buffer);
        // Pages count only once they are written, so a little more costs nothing and fits the next block too.
        buffer = alloc::vec![0; limit + limit / 8];
    }
    let size = context.decompress(&mut buffer[..limit], compressed).map_err(|_| Error::BodyMismatch);
    let result = size.and_then(|size| work(&buffer[..size]));
    lock(&IDLE).push((context, buffer));
    result
}

fn lock<T>(kept: &Mutex<T>) -> MutexGuard<'_, T> {
    kept.lock().unwrap_or_else(PoisonError::into_inner)
}
