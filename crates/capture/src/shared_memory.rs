//! Memory that the kernel or a VM's host writes too. It is only ever touched a word at a time, atomically.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;

use rustix::mm::{MapFlags, ProtFlags, mmap};

/// It stays mapped for as long as the process lives. Storing into words that are not `writable` ends the process.
pub(crate) fn map(file: impl AsFd, offset: usize, bytes: usize, writable: bool) -> io::Result<&'static [AtomicU64]> {
    let rights = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
    // SAFETY: the kernel chooses the address, so no other memory is replaced.
    let start = unsafe { mmap(std::ptr::null_mut(), bytes, rights, MapFlags::SHARED, file, offset as u64) }?;
    // SAFETY: the mapping begins at a page, has this length, and is never removed. Any bytes are a valid AtomicU64,
    // and others may change one at any time.
    Ok(unsafe { std::slice::from_raw_parts(start.cast(), bytes / size_of::<u64>()) })
}
