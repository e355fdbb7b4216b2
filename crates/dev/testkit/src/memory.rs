//! Searching a process's memory, as root can.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use aho_corasick::AhoCorasick;

/// Half a key is found too, since registers are saved in halves, and freeing a buffer overwrites its beginning.
const PIECE_BYTES: usize = 16;
const PAGE_BYTES: usize = 4096;

/// A mapping that can be written, and so may hold a secret.
pub struct Mapping {
    pub addresses: Range<u64>,
    pub is_locked: bool,
    bytes: Vec<u8>,
}

impl Mapping {
    /// So that a file can be searched too.
    pub fn of(bytes: Vec<u8>) -> Self {
        Self { addresses: 0..bytes.len() as u64, is_locked: false, bytes }
    }
}

pub struct Found<'a> {
    pub name: &'a str,
    pub address: u64,
    pub is_locked: bool,
}

/// The process has to be stopped, and this one's child.
pub fn read_all(process: u32) -> Vec<Mapping> {
    let (mut mappings, mut addresses) = (Vec::new(), 0..0);
    for line in fs::read_to_string(format!("/proc/{process}/smaps")).unwrap().lines() {
        let first_word = line.split(' ').next().unwrap();
        if let Some((start, end)) = first_word.split_once('-') {
            addresses = u64::from_str_radix(start, 16).unwrap()..u64::from_str_radix(end, 16).unwrap();
        } else if first_word == "VmFlags:" && line.contains(" wr ") {
            mappings.push(Mapping { is_locked: line.contains(" lo "), ..read(process, addresses.clone()) });
        }
    }
    mappings
}

pub fn read(process: u32, addresses: Range<u64>) -> Mapping {
    let mut bytes = vec![0; (addresses.end - addresses.start) as usize];
    File::open(format!("/proc/{process}/mem")).unwrap().read_exact_at(&mut bytes, addresses.start).unwrap();
    Mapping { addresses, is_locked: false, bytes }
}

/// Looks for each piece of each secret as it is, and as SHA-256 has it while hashing, in words of four bytes.
pub fn search<'a, S: AsRef<[u8]>>(mappings: &[Mapping], secrets: &'a [(String, S)]) -> Vec<Found<'a>> {
    let (mut names, mut pieces) = (Vec::new(), Vec::<Vec<u8>>::new());
    for (name, secret) in secrets {
        for piece in secret.as_ref().chunks_exact(PIECE_BYTES) {
            names.extend([name.as_str(); 2]);
            pieces.extend([piece.to_vec(), piece.chunks(4).flat_map(|word| word.iter().rev().copied()).collect()]);
        }
    }
    let (searcher, mut found) = (AhoCorasick::new(pieces).unwrap(), Vec::new());
    for Mapping { addresses, is_locked, bytes } in mappings {
        let used = bytes.chunks(PAGE_BYTES).enumerate().filter(|(_, page)| *page != [0; PAGE_BYTES]);
        for start in used.map(|(index, _)| index * PAGE_BYTES) {
            let page = &bytes[start..bytes.len().min(start + PAGE_BYTES + PIECE_BYTES - 1)];
            found.extend(searcher.find_iter(page).map(|piece| Found {
                name: names[piece.pattern().as_usize()],
                address: addresses.start + (start + piece.start()) as u64,
                is_locked: *is_locked,
            }));
        }
    }
    found
}

#[track_caller]
pub fn assert_absent<S: AsRef<[u8]>>(mappings: &[Mapping], secrets: &[(String, S)]) {
    let found = search(mappings, secrets);
    let shown = Vec::from_iter(found.iter().take(20).map(|it| format!("{} at {:#x}", it.name, it.address)));
    assert!(found.is_empty(), "{} pieces are in memory, such as {shown:#?}", found.len());
}
