//! A disk that keeps only what was synced for certain.

use std::collections::{BTreeMap, BTreeSet};

pub(super) type Files = BTreeMap<String, Vec<u8>>;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Step {
    Write(String, usize, Vec<u8>),
    /// Of a file's contents, or of a folder's names.
    Sync(String),
    Remove(String),
    Acknowledge,
}

/// What becomes of the writes to a file since its last sync.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Kept,
    Dropped,
    CutShort,
    Zeros,
    /// The disk wrote them out of order.
    FirstIsZeros,
}

pub(super) const FATES: [Fate; 5] = [Fate::Kept, Fate::Dropped, Fate::CutShort, Fate::Zeros, Fate::FirstIsZeros];

pub(super) fn parse(mut journal: &[u8]) -> Vec<Step> {
    let mut steps = Vec::new();
    while let Some(end) = journal.iter().position(|byte| *byte == b'\n') {
        let head: Vec<_> = str::from_utf8(&journal[..end]).unwrap().split(' ').collect();
        let Some((bytes, rest)) = journal[end + 1..].split_at_checked(head[3].parse().unwrap()) else { break };
        steps.push(match head[0] {
            "W" => Step::Write(head[1].into(), head[2].parse().unwrap(), bytes.into()),
            "S" => Step::Sync(head[1].into()),
            "U" => Step::Remove(head[1].into()),
            _ => Step::Acknowledge,
        });
        journal = rest;
    }
    steps
}

/// The files that are there if the power fails after `steps`.
pub(super) fn after_power_loss(before: &Files, steps: &[Step], fate: Fate) -> Files {
    let (mut files, mut unsynced) = (before.clone(), BTreeMap::<&str, Vec<(usize, &[u8])>>::new());
    let (mut unlisted, mut removed) = (BTreeSet::<&str>::new(), BTreeSet::<&str>::new());
    for step in steps {
        match step {
            Step::Write(path, offset, bytes) => {
                unlisted.extend((!files.contains_key(path)).then_some(path.as_str()));
                files.entry(path.clone()).or_default();
                unsynced.entry(path).or_default().push((*offset, bytes));
            }
            Step::Sync(path) => {
                unsynced
                    .remove(path.as_str())
                    .into_iter()
                    .flatten()
                    .for_each(|(offset, bytes)| write(&mut files, path, offset, bytes));
                let is_inside = |file: &&str| file.rsplit_once('/').is_some_and(|(folder, _)| folder == path);
                unlisted.retain(|file| !is_inside(file));
                removed.extract_if(.., is_inside).for_each(|file| drop(files.remove(file)));
            }
            Step::Remove(path) => drop(removed.insert(path)),
            Step::Acknowledge => {}
        }
    }
    for (path, writes) in unsynced {
        for (index, (offset, bytes)) in writes.iter().enumerate() {
            match fate {
                Fate::Dropped => {}
                Fate::CutShort if index + 1 == writes.len() => {
                    write(&mut files, path, *offset, &bytes[..bytes.len() / 2])
                }
                Fate::Zeros => write(&mut files, path, *offset, &vec![0; bytes.len()]),
                Fate::FirstIsZeros if index == 0 => write(&mut files, path, *offset, &vec![0; bytes.len()]),
                _ => write(&mut files, path, *offset, bytes),
            }
        }
    }
    // The worst case for a removal is that it counts at once, and for a new file that its name does not.
    files.retain(|path, _| {
        !removed.contains(path.as_str()) && (fate != Fate::Dropped || !unlisted.contains(path.as_str()))
    });
    files
}

fn write(files: &mut Files, path: &str, offset: usize, bytes: &[u8]) {
    let Some(file) = files.get_mut(path) else { return };
    file.resize(file.len().max(offset + bytes.len()), 0);
    file[offset..offset + bytes.len()].copy_from_slice(bytes);
}
