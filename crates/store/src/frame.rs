//! The frames that a segment is made of. A scan finds every intact frame, whatever lies between them.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use custos_evidence::bundle::MAX_ENTRY_BYTES;
use custos_evidence::spare::{self, Recycled};

const MARKER: [u8; 4] = [0xC5, b'F', b'R', b'M'];
/// Marker, kind, length, the payload's checksum, and the checksum of those four.
pub(crate) const HEAD_BYTES: usize = 17;
const SCAN_WINDOW: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A block's number as eight bytes, then its body, compressed and perhaps encrypted.
    Body = 1,
    /// The signed header of the body just before it.
    Header = 2,
    Note = 3,
}

pub(crate) struct Frame {
    pub(crate) kind: Kind,
    pub(crate) offset: u64,
    pub(crate) payload: Recycled,
}

impl Frame {
    pub(crate) fn end(&self) -> u64 {
        self.offset + (HEAD_BYTES + self.payload.len()) as u64
    }
}

/// `salt` is the segment's secret, so that log text which imitates a frame is never taken for one.
pub(crate) fn head(kind: Kind, payload: &[&[u8]], salt: u64) -> Vec<u8> {
    let length = payload.iter().map(|part| part.len()).sum::<usize>() as u32;
    let mut head = [&MARKER[..], &[kind as u8], &length.to_be_bytes(), &checksum(salt, payload)].concat();
    head.extend(checksum(salt, &[&head]));
    head
}

/// `None` if no intact frame begins at `offset`. An error means that the disk did not answer.
pub(crate) fn read(file: &File, offset: u64, salt: u64) -> io::Result<Option<Frame>> {
    let Some((head, kind, length)) = read_head(file, offset, salt)? else { return Ok(None) };
    let mut payload = spare::zeroed(length);
    let intact =
        read_exactly(file, &mut payload, offset + HEAD_BYTES as u64)? && head[9..13] == checksum(salt, &[&payload]);
    Ok(intact.then_some(Frame { kind, offset, payload: Recycled(payload) }))
}

/// Where the frame at `offset` ends, by its head alone.
pub(crate) fn end_of(file: &File, offset: u64, salt: u64) -> io::Result<Option<u64>> {
    Ok(read_head(file, offset, salt)?.map(|(_, _, length)| offset + (HEAD_BYTES + length) as u64))
}

/// The first intact frame at or after `offset`.
pub(crate) fn find(file: &File, mut offset: u64, salt: u64) -> io::Result<Option<Frame>> {
    if let Some(frame) = read(file, offset, salt)? {
        return Ok(Some(frame));
    }
    let mut window = vec![0; SCAN_WINDOW];
    loop {
        let filled = file.read_at(&mut window, offset)?;
        if filled < HEAD_BYTES {
            return Ok(None);
        }
        for start in memchr::memmem::find_iter(&window[..filled], &MARKER) {
            if let Some(frame) = read(file, offset + start as u64, salt)? {
                return Ok(Some(frame));
            }
        }
        offset += (filled - MARKER.len()) as u64;
    }
}

/// With the frame's kind and length.
fn read_head(file: &File, offset: u64, salt: u64) -> io::Result<Option<([u8; HEAD_BYTES], Kind, usize)>> {
    let mut head = [0; HEAD_BYTES];
    if !read_exactly(file, &mut head, offset)? || head[13..] != checksum(salt, &[&head[..13]]) {
        return Ok(None);
    }
    let kind = [Kind::Body, Kind::Header, Kind::Note].into_iter().find(|kind| *kind as u8 == head[4]);
    let length = u32::from_be_bytes([head[5], head[6], head[7], head[8]]) as usize;
    Ok(kind.filter(|_| length <= MAX_ENTRY_BYTES).map(|kind| (head, kind, length)))
}

fn read_exactly(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<bool> {
    match file.read_exact_at(buffer, offset) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
        result => result.map(|()| true),
    }
}

fn checksum(salt: u64, parts: &[&[u8]]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&salt.to_be_bytes());
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize().to_be_bytes()
}
