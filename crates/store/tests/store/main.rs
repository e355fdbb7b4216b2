#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod index;
mod ranges;

use std::fs;
use std::path::{Path, PathBuf};

use custos_evidence::audit::Loss;
use custos_evidence::note::{Cursor, Note};
use custos_store::{Item, StateFile, Store};
use custos_testkit::{TestFleet, TestNode, span};
use tempfile::{TempDir, tempdir};

fn mesh_with_blocks(count: usize) -> TestFleet {
    let mut mesh = TestFleet::of_peers(2, 1);
    (1..count).for_each(|_| drop(mesh.nodes[0].log(&[b"a record\n"])));
    mesh
}

fn commit(store: &Store, node: &TestNode, number: u64) {
    let block = node.stored(number);
    store.log.begin_block(number, block.body).unwrap();
    store.log.finish_block(&block).unwrap();
}

fn stored(node: &TestNode) -> (TempDir, Store) {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path()).unwrap();
    (1..=node.blocks.len() as u64).for_each(|number| commit(&store, node, number));
    (dir, store)
}

/// For each block, `Ok` if it reads back exactly.
fn survivors(store: &Store, node: &TestNode) -> Vec<Result<(), Loss>> {
    let read = |number| store.log.read(&node.id, number).unwrap().map(|bytes| assert_eq!(bytes, node.block(number)));
    (1..=node.blocks.len() as u64).map(read).collect()
}

fn only_segment(dir: &Path) -> PathBuf {
    let [path] = fs::read_dir(dir.join("log"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect::<Vec<_>>()
        .try_into()
        .unwrap();
    path
}

/// A store on a copy of the segments, as after a power loss that took the index.
fn reopened(segment: &Path, bytes: &[u8]) -> (TempDir, Store) {
    let dir = tempdir().unwrap();
    fs::create_dir(dir.path().join("log")).unwrap();
    fs::write(dir.path().join("log").join(segment.file_name().unwrap()), bytes).unwrap();
    let store = Store::open(dir.path()).unwrap();
    (dir, store)
}

#[test]
fn a_damaged_index_is_rebuilt_from_the_segments() {
    let mesh = mesh_with_blocks(3);
    let (dir, _store) = stored(&mesh.nodes[0]);
    let (copy, segment) = (tempdir().unwrap(), only_segment(dir.path()));
    for folder in ["log", "index"] {
        fs::create_dir(copy.path().join(folder)).unwrap();
    }
    fs::copy(&segment, copy.path().join("log").join(segment.file_name().unwrap())).unwrap();
    for file in ["conf", "db"] {
        fs::write(copy.path().join("index").join(file), [0x5a; 5000]).unwrap();
    }
    assert_eq!(survivors(&Store::open(copy.path()).unwrap(), &mesh.nodes[0]), [Ok(()); 3]);
}

#[test]
fn an_edit_costs_only_the_block_that_it_touches() {
    let mesh = mesh_with_blocks(3);
    for edit in [|bytes: &mut Vec<u8>, at: usize| bytes[at] ^= 1, |bytes: &mut Vec<u8>, at| bytes.insert(at, 7)] {
        let (dir, store) = stored(&mesh.nodes[0]);
        let mut bytes = fs::read(only_segment(dir.path())).unwrap();
        let middle = bytes.len() / 2;
        edit(&mut bytes, middle);
        fs::write(only_segment(dir.path()), bytes).unwrap();
        assert_eq!(survivors(&store, &mesh.nodes[0]), [Ok(()), Err(Loss::Damaged), Ok(())]);
    }
}

#[test]
fn blocks_that_come_after_the_folder_is_removed_are_kept() {
    let mut mesh = mesh_with_blocks(2);
    let (dir, store) = stored(&mesh.nodes[0]);
    fs::remove_dir_all(dir.path().join("log")).unwrap();
    mesh.nodes[0].log(&[b"later\n"]);
    commit(&store, &mesh.nodes[0], 3);
    assert_eq!(survivors(&store, &mesh.nodes[0]), [Err(Loss::Gone), Err(Loss::Gone), Ok(())]);
}

#[test]
fn a_commit_cut_short_anywhere_leaves_earlier_blocks_and_can_be_made_again() {
    let mut mesh = mesh_with_blocks(1);
    let (dir, store) = stored(&mesh.nodes[0]);
    let (segment, node) = (only_segment(dir.path()), &mut mesh.nodes[0]);
    let before = fs::read(&segment).unwrap().len();
    node.log(&[b"second\n"]);
    let block = node.stored(2);
    store.log.begin_block(2, block.body).unwrap();
    let body_end = fs::read(&segment).unwrap().len();
    store.log.finish_block(&block).unwrap();
    let whole = fs::read(&segment).unwrap();

    for cut in [before + 1, before + 17, body_end - 1, body_end, body_end + 20, whole.len() - 1] {
        let (_dir, store) = reopened(&segment, &whole[..cut]);
        assert_eq!(survivors(&store, node), [Ok(()), Err(Loss::Gone)]);
        let tail = store.log.unsigned_bodies(1).unwrap();
        assert_eq!(tail.get(&2).map(Vec::as_slice), (cut >= body_end).then_some(block.body));
        store.log.finish_block(&block).unwrap();
        assert_eq!(survivors(&store, node), [Ok(()); 2]);
        assert!(store.log.unsigned_bodies(1).unwrap().is_empty());
    }
}

#[test]
fn frames_inside_log_text_are_not_taken_for_frames() {
    let mesh = mesh_with_blocks(2);
    let (other, _store) = stored(&mesh.nodes[0]);
    let (dir, store) = stored(&mesh_with_blocks(1).nodes[0]);
    store.log.begin_block(2, &fs::read(only_segment(other.path())).unwrap()).unwrap();
    let bytes = fs::read(only_segment(dir.path())).unwrap();
    let mut torn = bytes.clone();
    torn[bytes.windows(4).enumerate().filter(|(_, window)| window == b"\xC5FRM").nth(2).unwrap().0] = 0;
    assert_eq!(survivors(&reopened(&only_segment(dir.path()), &torn).1, &mesh.nodes[0]), [Ok(()), Err(Loss::Gone)]);
}

#[test]
fn a_sync_fails_if_the_writes_went_to_a_removed_file() {
    let (mesh, dir) = (mesh_with_blocks(1), tempdir().unwrap());
    let store = Store::open(dir.path()).unwrap();
    let ticket = store.replicas.ticket();
    store.replicas.put(&mesh.nodes[0].stored(1)).unwrap();
    fs::remove_dir_all(dir.path().join("replicas")).unwrap();
    assert!(store.replicas.sync(&ticket).is_err());
}

#[test]
fn notes_and_receipts_come_in_pages_with_none_left_out() {
    let (mut mesh, dir) = (mesh_with_blocks(5), tempdir().unwrap());
    let store = Store::open(dir.path()).unwrap();
    let notes = [span(1, 1), span(3, 3), span(2, 3), span(4, 5)]
        .map(|blocks| Note::Receipt { receipt: mesh.receipt(1, 0, blocks), last: mesh.nodes[0].header(blocks.last()) });
    notes.iter().for_each(|note| store.replicas.put_note(note).unwrap());

    let (first, cursor) = store.replicas.notes_after(Cursor::default(), 1).unwrap();
    let (rest, cursor) = store.replicas.notes_after(cursor, usize::MAX).unwrap();
    assert_eq!((first.as_slice(), rest.as_slice()), notes.split_at(1));
    assert_eq!(store.replicas.notes_after(cursor, usize::MAX).unwrap(), (vec![], cursor));
    assert_eq!(store.replicas.notes_after(Cursor([9, 9, 9]), usize::MAX).unwrap().0, notes);

    let (mut from, mut listed) = (Some(1), Vec::new());
    while let Some(next) = from {
        let page;
        (page, from) = store.replicas.receipts(&mesh.nodes[0].id, next, 2).unwrap();
        listed.extend(page.iter().map(|receipt| receipt.unchecked().blocks));
    }
    assert_eq!(listed, [span(1, 1), span(3, 3), span(2, 3), span(4, 5)]);
}

#[test]
fn replacing_the_state_erases_the_one_before() {
    let dir = tempdir().unwrap();
    let mut state = StateFile::create(dir.path(), b"old key, and a long one").unwrap();
    state.replace(b"new key").unwrap();
    state.replace(b"newest").unwrap();
    let on_disk = ["sealed.0", "sealed.1"].map(|slot| fs::read(dir.path().join(slot)).unwrap()).concat();
    assert!(!on_disk.windows(3).any(|window| window == b"key" || window == b"one"));
    assert_eq!(*StateFile::open(dir.path()).unwrap().unwrap().1, b"newest");
}

#[test]
fn a_state_cut_short_anywhere_gives_the_old_state_or_the_new() {
    let dir = tempdir().unwrap();
    let slot = |number: u8| dir.path().join(format!("sealed.{number}"));
    let mut state = StateFile::create(dir.path(), b"old").unwrap();
    let old = fs::read(slot(1)).unwrap();
    state.replace(b"new").unwrap();
    let new = fs::read(slot(0)).unwrap();
    fs::write(slot(1), &old).unwrap();
    for cut in 0..=new.len() {
        fs::write(slot(0), &new[..cut]).unwrap();
        assert_eq!(*StateFile::open(dir.path()).unwrap().unwrap().1, if cut == new.len() { b"new" } else { b"old" });
    }
}

#[test]
fn certificates_are_written_when_they_change_and_those_of_the_last_state_outlast_that() {
    let (mut node, dir) = (mesh_with_blocks(1).nodes.remove(0), tempdir().unwrap());
    let read = |name: &str| fs::read(dir.path().join(name)).unwrap();
    let mut state = StateFile::create(dir.path(), &node.sealed).unwrap();
    let mut changes = 0;
    for _ in 0..130 {
        let before = ["sealed.0", "sealed.1", "certificates.0", "certificates.1"].map(|name| (name, read(name)));
        let old = node.sealed.clone();
        node.log(&[b"a record\n"]);
        state.replace(&node.sealed).unwrap();
        assert!(*StateFile::open(dir.path()).unwrap().unwrap().1 == node.sealed && read("sealed.0").len() < 4096);
        changes += before[2..].iter().filter(|(name, bytes)| read(name) != *bytes).count();

        let crashed = tempdir().unwrap();
        before[..2].iter().for_each(|(name, bytes)| fs::write(crashed.path().join(name), bytes).unwrap());
        before[2..].iter().for_each(|(name, _)| fs::write(crashed.path().join(name), read(name)).unwrap());
        assert!(*StateFile::open(crashed.path()).unwrap().unwrap().1 == old);
    }
    assert_eq!(changes, 2);
}

#[test]
fn a_long_state_of_an_earlier_release_is_erased_whole() {
    let dir = tempdir().unwrap();
    StateFile::create(dir.path(), &[b'k'; 30_000]).unwrap();
    StateFile::open(dir.path()).unwrap().unwrap().0.replace(b"new").unwrap();
    let on_disk = ["sealed.0", "sealed.1"].map(|slot| fs::read(dir.path().join(slot)).unwrap()).concat();
    assert!(!on_disk.windows(4).any(|window| window == b"kkkk"));
}

#[test]
fn a_state_of_version_1_opens_and_gains_positions() {
    let dir = tempfile::tempdir().unwrap();
    let mut slot = [&b"custos-state\n\x01"[..], &1u64.to_be_bytes(), &3u32.to_be_bytes(), b"old"].concat();
    slot.extend(crc32fast::hash(&slot).to_be_bytes());
    fs::write(dir.path().join("sealed.1"), slot).unwrap();
    let (mut state, sealed) = StateFile::open(dir.path()).unwrap().unwrap();
    assert_eq!((sealed.to_vec(), state.positions.len()), (b"old".to_vec(), 0));
    state.positions = b"here".to_vec();
    state.replace(b"new").unwrap();
    let (state, sealed) = StateFile::open(dir.path()).unwrap().unwrap();
    assert_eq!((sealed.to_vec(), state.positions), (b"new".to_vec(), b"here".to_vec()));
}

#[test]
fn a_discarded_segment_leaves_what_is_wanted_and_stops_counting() {
    let mesh = mesh_with_blocks(3);
    let (node, (dir, store)) = (&mesh.nodes[0], stored(&mesh.nodes[0]));
    let usage = |store: &Store| store.log.usage(&node.id.name).unwrap() + 16;
    assert_eq!(usage(&store), store.log.bytes().unwrap());
    store.log.close_segment_if_older(std::time::Duration::ZERO).unwrap();
    let [segment] = store.log.closed_segments().unwrap().try_into().unwrap();
    store
        .log
        .discard(&segment, |item| matches!(item, Item::Block(block) if block.header.unchecked().number == 2))
        .unwrap();
    assert_eq!(survivors(&store, node), [Err(Loss::Gone), Ok(()), Err(Loss::Gone)]);
    assert!(usage(&store) == store.log.bytes().unwrap() && usage(&store) < segment.bytes / 2);
    let path = only_segment(dir.path());
    assert_eq!(usage(&reopened(&path, &fs::read(&path).unwrap()).1), usage(&store));
}

#[test]
fn a_newer_segment_or_state_is_refused_by_name() {
    let dir = tempdir().unwrap();
    fs::create_dir(dir.path().join("log")).unwrap();
    fs::write(dir.path().join("log/0000000001-0000000000000001.seg"), b"custos-segment\n\x02").unwrap();
    fs::write(dir.path().join("sealed.0"), b"custos-state\n\x04").unwrap();
    let errors =
        [Store::open(dir.path()).err(), StateFile::open(dir.path()).err()].map(|error| error.unwrap().to_string());
    assert!(
        errors[0].contains(".seg: it is in format version 2")
            && errors[1].contains("sealed.0: it is in format version 4")
    );
}

#[test]
fn blocks_written_before_the_index_is_open_are_found_with_those_that_it_had_lost() {
    let mesh = mesh_with_blocks(3);
    let (node, dir) = (&mesh.nodes[0], tempfile::tempdir().unwrap());
    for number in 1..=3 {
        let store = Store::open_for_writing(dir.path()).unwrap();
        store.log.put(&node.stored(number)).unwrap();
        assert!(!dir.path().join("index").exists());
        if number == 3 {
            assert_eq!(survivors(&store, node), [Ok(()); 3]);
        }
    }
}

#[test]
fn an_unsigned_body_is_found_however_long_it_is() {
    let mesh = mesh_with_blocks(3);
    for size in [1, 70_000, 3 << 20] {
        let (_dir, store) = stored(&mesh.nodes[0]);
        [4, 5].into_iter().for_each(|number| store.log.begin_block(number, &vec![7; size]).unwrap());
        let sizes =
            |first| Vec::from_iter(store.log.unsigned_bodies(first).unwrap().iter().map(|(n, it)| (*n, it.len())));
        assert_eq!([sizes(4), sizes(5)], [vec![(4, size), (5, size)], vec![(5, size)]]);
    }
}
