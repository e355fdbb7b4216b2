//! A way in for the fuzz targets. Each stream is parsed in pieces of the size given.

use std::fs;
use std::path::Path;
use std::time::Duration;

use custos_evidence::Timestamp;

use crate::auditd::serials::Serials;
use crate::auditd::spool::{self, Frame, SegmentId, Tally};
use crate::journald::cursor::Cursor;
use crate::journald::export::Scanner;
use crate::syslog::framing::Framer;
use crate::vm::{layout, ring};
use crate::{Batch, Closed, Lines, Pace, Positions, Reader, Sink};

/// Gives the records, joined.
pub fn syslog(stream: &[u8], piece: usize) -> Vec<u8> {
    let (mut framer, mut lines) = (Framer::default(), Lines::default());
    stream.chunks(piece).for_each(|bytes| framer.push(bytes, usize::MAX, &mut lines));
    framer.finish(&mut lines);
    lines.records().unwrap_or_default().1.into()
}

/// Gives where each entry ends, and its number.
pub fn journal(stream: &[u8], piece: usize) -> Vec<(usize, Option<u64>)> {
    let (mut scanner, mut offset, mut ends) = (Scanner::default(), 0, Vec::new());
    for mut bytes in stream.chunks(piece) {
        while !bytes.is_empty() {
            let (size, has_ended) = scanner.scan(bytes);
            (bytes, offset) = (&bytes[size..], offset + size);
            if has_ended {
                let cursor = scanner.take_cursor().as_deref().and_then(Cursor::parse);
                ends.push((offset, cursor.map(|cursor| cursor.number)));
            }
        }
    }
    ends
}

/// Gives the records, joined.
pub fn audit(stream: &[u8], piece: usize) -> Vec<u8> {
    let (mut lines, mut serials) = (Lines::default(), Serials::default());
    stream.chunks(piece).for_each(|bytes| lines.push(bytes));
    lines.finish();
    let records = lines.records().unwrap_or_default().1;
    records.split_inclusive(|byte| *byte == b'\n').for_each(|record| serials.observe(record, Timestamp(0)));
    assert!(serials.take_opened_by(u64::MAX).iter().all(|hole| hole.count > 0));
    records.into()
}

/// Reads a spool of these frames (first number, count, records) and then `tail`. With no frame, `tail` is its tally
/// too. Gives the number of batches.
pub fn spool(dir: &Path, frames: &[(u64, u64, &[u8])], tail: &[u8]) -> u64 {
    let tally = Tally { spool: 1, run: 1, accounted: frames.len() as u64, received: 0 };
    let write_tally =
        |path| if frames.is_empty() { fs::write(path, tail) } else { tally.write(&fs::File::create(path)?) };
    let frames =
        frames.iter().flat_map(|&(first, count, bytes)| Frame { first, count, time: Timestamp(count), bytes }.encode());
    let segment: Vec<_> = spool::preamble(&[0; 16]).into_iter().chain(frames).chain(tail.iter().copied()).collect();
    assert!(
        fs::write(SegmentId { run: 1, first: 0 }.path(dir), segment).is_ok()
            && write_tally(dir.join(spool::TALLY_FILE)).is_ok()
    );
    let mut batches = Counter(0);
    if let Ok(mut reader) = crate::auditd::SpoolReader::open(dir.into(), &Positions::new()) {
        while reader.step(&mut batches).is_ok_and(|pace| pace == Pace::Busy) {}
    }
    batches.0
}

/// Reads a ring in which a guest has put these entries (a gap before it, the message), and then `noise` over them.
/// Gives the records, joined.
pub fn ring(entries: &[(u8, &[u8])], noise: &[(u16, &[u8])]) -> Vec<u8> {
    const BYTES: usize = 64 << 10;
    let (mut memory, mut head) = (vec![0; BYTES], 0);
    let mut write = |at: usize, bytes: &[u8]| memory.iter_mut().skip(at).zip(bytes).for_each(|(old, new)| *old = *new);
    for (gap, message) in entries {
        head += 16 * u64::from(*gap);
        let sizes = [message.len() as u32, layout::fnv1a(message)].map(u32::to_le_bytes);
        write(
            (layout::HEADER_BYTES + head) as usize,
            &[&layout::stamp(head).to_le_bytes(), sizes.as_flattened(), message].concat(),
        );
        head += 16 + (message.len() as u64).next_multiple_of(16);
    }
    write(layout::HEAD_AT, &head.to_le_bytes());
    noise.iter().for_each(|(at, bytes)| write(usize::from(*at), bytes));
    let (mut reader, mut cursor, mut lines) =
        (ring::Ring::new(BYTES as u64), ring::Cursor::default(), Lines::default());
    let head = ring::Header::read(&memory).map_or(0, |header| header.head);
    for second in [0, 1, 10, 11] {
        if reader.is_plausible(&cursor, head) {
            assert!(reader.take(&memory, &mut cursor, head, Duration::from_secs(second), &mut lines).is_ok());
            assert!(cursor.done() <= cursor.next && cursor.next <= head);
        }
    }
    lines.records().unwrap_or_default().1.into()
}

impl ring::Memory for Vec<u8> {
    fn read(&self, bytes: &mut [u8], offset: u64) -> std::io::Result<()> {
        std::io::Read::read_exact(&mut self.get(offset as usize..).unwrap_or_default(), bytes)
    }
}

pub fn is_rotated_name(name: &[u8]) -> bool {
    crate::files::naming::rotation_of(name).is_some()
}

struct Counter(u64);

impl Sink for Counter {
    fn seal(&mut self, _: Batch<'_>) -> Result<u64, Closed> {
        self.0 += 1;
        Ok(self.0)
    }

    fn is_committed(&self, _: u64) -> bool {
        false
    }
}
