//! Closed segments leave sled, and every question gets the answer that it got there.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use custos_evidence::audit::Loss;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::{Timestamp, Window};
use custos_store::{Shelf, Store};
use custos_testkit::{TIME, TestFleet, span};
use tempfile::{TempDir, tempdir};

const BLOCKS: u64 = 300;

fn at(second: u64) -> Timestamp {
    TIME.plus(Duration::from_secs(second))
}

/// Two logs with a block a second, whose clock steps back at block 200.
fn fleet() -> TestFleet {
    let mut mesh = TestFleet::of_peers(3, 1);
    for (origin, number) in (2..=BLOCKS).flat_map(|number| [(0, number), (1, number)]) {
        mesh.nodes[origin].time = at(if number < 200 { number } else { number - 70 });
        mesh.nodes[origin].log(&[b"a record\n"]);
    }
    mesh
}

/// Runs that overlap and come in any order, with their receipts, in about a hundred segments. Both stores get the same.
fn settled_and_unsettled(mesh: &mut TestFleet) -> [(TempDir, Store); 2] {
    let stores = [(); 2].map(|()| tempdir().unwrap()).map(|dir| (Store::open(dir.path()).unwrap(), dir));
    let mut random = fastrand::Rng::with_seed(1);
    for turn in 0..200 {
        let (origin, first) = (random.usize(..2), random.u64(1..BLOCKS - 20));
        let blocks = span(first, first + random.u64(..if turn % 9 == 0 { 20 } else { 3 }));
        mesh.nodes[2].time = at(turn);
        let note =
            Note::Receipt { receipt: mesh.receipt(2, origin, blocks), last: mesh.nodes[origin].header(blocks.last()) };
        for (store, _) in &stores {
            blocks.numbers().for_each(|number| store.replicas.put(&mesh.nodes[origin].stored(number)).unwrap());
            store.replicas.put_note(&note).unwrap();
            if turn % 2 == 1 {
                store.replicas.close_segment_if_older(Duration::ZERO).unwrap();
            }
        }
        stores[0].0.replicas.settle_index().unwrap();
    }
    stores.map(|(store, dir)| (dir, store))
}

fn answers(shelf: &Shelf, mesh: &TestFleet) -> Vec<String> {
    let mut answers = vec![format!("{:?}", notes_forwards(shelf))];
    for origin in mesh.nodes.iter().map(|node| &node.id) {
        answers.push(format!("{:?} {:?}", shelf.usage(&origin.name), shelf.highest_header(origin)));
        for number in 0..BLOCKS + 2 {
            let window = Window { since: at(number), until: at(number + 3) };
            let listed = [shelf.next_listed(origin, number), shelf.listed_below(origin, number)];
            let dated = (shelf.blocks_dated(origin, window), shelf.first_block_dated(origin, window));
            let signed = (shelf.signed_for_by(origin, at(number)), shelf.receipts(origin, number, 3));
            answers
                .push(format!("{origin} {number}: {listed:?} {dated:?} {signed:?} {:?}", shelf.read(origin, number)));
        }
    }
    answers
}

fn notes_forwards(shelf: &Shelf) -> Vec<Note> {
    let (mut notes, mut cursor) = (Vec::new(), Cursor::default());
    loop {
        let (batch, next) = shelf.notes_after(cursor, 3000).unwrap();
        if batch.is_empty() {
            return notes;
        }
        notes.extend(batch);
        cursor = next;
    }
}

#[track_caller]
fn assert_same(one: &Shelf, other: &Shelf, mesh: &TestFleet) {
    answers(one, mesh).into_iter().zip(answers(other, mesh)).for_each(|(one, other)| assert_eq!(one, other));
}

fn files_in(dir: &Path, folder: &str) -> Vec<PathBuf> {
    let mut files = Vec::from_iter(fs::read_dir(dir.join(folder)).unwrap().map(|entry| entry.unwrap().path()));
    files.sort();
    files
}

fn range_files(dir: &TempDir) -> Vec<PathBuf> {
    files_in(dir.path(), "index/ranges/replicas")
}

fn reopen(store: Store, dir: &TempDir) -> Store {
    store.close_index().unwrap();
    // sled's threads may hold its lock a little longer, and the range files must not depend on sled anyway.
    fs::remove_file(dir.path().join("index/db")).unwrap();
    Store::open(dir.path()).unwrap()
}

#[test]
fn range_files_answer_as_sled_does_and_are_few() {
    let mut mesh = fleet();
    let [(dir, settled), (_dir, unsettled)] = settled_and_unsettled(&mut mesh);
    assert_same(&settled.replicas, &unsettled.replicas, &mesh);
    let files = range_files(&dir);
    assert_eq!((files.len(), notes_forwards(&settled.replicas).len()), (6, 200), "99 is 64 + 2 × 16 + 3");
    let settled = reopen(settled, &dir);
    assert_same(&settled.replicas, &unsettled.replicas, &mesh);
    assert_eq!(range_files(&dir), files);
}

#[test]
fn discarded_segments_leave_the_range_files() {
    let mut mesh = fleet();
    let [(dir, settled), (_dir, unsettled)] = settled_and_unsettled(&mut mesh);
    let size = || range_files(&dir).iter().map(|file| file.metadata().unwrap().len()).sum::<u64>();
    let before = size();
    for goes in [|index: usize| index.is_multiple_of(7) && index < 80, |index| index < 60] {
        for shelf in [&settled.replicas, &unsettled.replicas] {
            let segments = shelf.closed_segments().unwrap().into_iter().enumerate().filter(|(index, _)| goes(*index));
            segments.for_each(|(_, segment)| shelf.discard(&segment, |_| false).unwrap());
        }
        settled.replicas.settle_index().unwrap();
        assert_same(&settled.replicas, &unsettled.replicas, &mesh);
    }
    assert!(size() < before / 2, "{} of {before}", size());
}

#[test]
fn range_files_that_are_damaged_lost_or_left_over_from_a_merge_cost_nothing() {
    let mut mesh = fleet();
    let [(dir, mut settled), (_dir, unsettled)] = settled_and_unsettled(&mut mesh);
    for file in range_files(&dir) {
        fs::File::options().write(true).open(file).unwrap().write_all_at(b"rot", 9).unwrap();
    }
    assert_same(&settled.replicas, &unsettled.replicas, &mesh);

    let files = range_files(&dir);
    fs::copy(&files[0], files[0].with_file_name("twice.ranges")).unwrap();
    fs::write(&files[1], b"short").unwrap();
    fs::remove_file(&files[2]).unwrap();
    settled = reopen(settled, &dir);
    assert_same(&settled.replicas, &unsettled.replicas, &mesh);
}

#[test]
fn notes_come_newest_first_with_none_left_out() {
    let mut mesh = fleet();
    let [(_dir, store), _] = settled_and_unsettled(&mut mesh);
    let newest = store.replicas.notes_before(None, 5000).unwrap();
    assert_eq!(store.replicas.notes_after(newest.ends.unwrap()[1], 1).unwrap().0, []);
    let (mut notes, mut ends) = (newest.notes, newest.ends);
    while let Some([first, _]) = ends {
        let earlier = store.replicas.notes_before(Some(first), 5000).unwrap();
        notes.splice(..0, earlier.notes);
        ends = earlier.ends;
    }
    assert_eq!(notes, notes_forwards(&store.replicas));
}

#[test]
fn an_edit_in_a_settled_range_costs_only_the_block_that_it_touches() {
    let mesh = fleet();
    let node = &mesh.nodes[0];
    for edit in [|bytes: &mut Vec<u8>, at: usize| bytes[at] ^= 1, |bytes: &mut Vec<u8>, at| bytes.insert(at, 7)] {
        let dir = tempdir().unwrap();
        let log = Store::open(dir.path()).unwrap().log;
        (1..=5).for_each(|number| log.put(&node.stored(number)).unwrap());
        log.close_segment_if_older(Duration::ZERO).unwrap();
        log.put(&node.stored(6)).unwrap();
        log.settle_index().unwrap();
        let (usage, segment) = (log.usage(&node.id.name).unwrap(), files_in(dir.path(), "log").remove(0));
        let mut bytes = fs::read(&segment).unwrap();
        let third_body = bytes.windows(4).enumerate().filter(|(_, it)| it == b"\xC5FRM").nth(4).unwrap().0;
        edit(&mut bytes, third_body + 6);
        fs::write(&segment, bytes).unwrap();
        for _ in 0..2 {
            let survivors = [1, 2, 3, 4, 5].map(|number| log.read(&node.id, number).unwrap().map(drop));
            assert_eq!(survivors, [Ok(()), Ok(()), Err(Loss::Damaged), Ok(()), Ok(())]);
            log.settle_index().unwrap();
        }
        assert_eq!(log.usage(&node.id.name).unwrap(), usage);
    }
}
