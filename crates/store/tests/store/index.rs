//! Whatever happens to the index, every block and note is found again.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use custos_store::Store;
use custos_testkit::TestNode;
use tempfile::{TempDir, tempdir};

use crate::{commit, mesh_with_blocks, stored, survivors};

const PAGE_BYTES: u64 = 4096;

fn copy_of(dir: &Path) -> TempDir {
    let copy = tempdir().unwrap();
    assert!(Command::new("cp").arg("-rT").args([dir, copy.path()]).status().unwrap().success());
    copy
}

/// The copy is as a crash leaves it just after sled has written all: it has no checksum.
fn closed_and_crashed(node: &TestNode) -> [TempDir; 2] {
    let (first_run, store) = stored(node);
    store.close_index().unwrap();
    // From its second opening on, sled has a snapshot, and reads the pages behind that only when they are needed.
    let closed = copy_of(first_run.path());
    Store::open(closed.path()).unwrap().close_index().unwrap();
    let crashed = copy_of(closed.path());
    fs::remove_file(crashed.path().join("index/checksum")).unwrap();
    [closed, crashed]
}

fn open_database_file(dir: &Path) -> File {
    File::options().write(true).open(dir.join("index/db")).unwrap()
}

#[track_caller]
fn assert_whole(store: &Store, node: &TestNode) {
    assert_eq!(survivors(store, node), vec![Ok(()); node.blocks.len()]);
    assert_eq!(store.log.usage(&node.id.name).unwrap() + 16, store.log.bytes().unwrap());
}

#[test]
fn a_sound_index_is_kept() {
    let mesh = mesh_with_blocks(50);
    for dir in closed_and_crashed(&mesh.nodes[0]) {
        let dir = copy_of(dir.path());
        let file = open_database_file(dir.path());
        assert_whole(&Store::open(dir.path()).unwrap(), &mesh.nodes[0]);
        assert_eq!(file.metadata().unwrap().nlink(), 1, "it was rebuilt");
    }
}

#[test]
fn a_zeroed_page_costs_nothing_after_a_stop_or_a_crash() {
    let mesh = mesh_with_blocks(200);
    for dir in closed_and_crashed(&mesh.nodes[0]) {
        let bytes = fs::read(dir.path().join("index/db")).unwrap();
        let used_pages = bytes.iter().rposition(|byte| *byte != 0).unwrap() as u64 / PAGE_BYTES + 1;
        for page in (0..used_pages).step_by(used_pages.div_ceil(3) as usize) {
            let dir = copy_of(dir.path());
            open_database_file(dir.path()).write_all_at(&[0; PAGE_BYTES as usize], page * PAGE_BYTES).unwrap();
            assert_whole(&Store::open(dir.path()).unwrap(), &mesh.nodes[0]);
        }
    }
}

#[test]
fn damage_under_an_open_index_fails_no_read_and_no_commit() {
    // So many that sled's cache cannot hold them. Each copy of a block has a key of its own.
    const COPIES: usize = 30_000;
    let mesh = mesh_with_blocks(2);
    let (node, dir) = (&mesh.nodes[0], tempdir().unwrap());
    let store = Store::open(dir.path()).unwrap();
    let first = node.stored(1);
    (0..COPIES).for_each(|_| store.log.put(&first).unwrap());
    let file = open_database_file(dir.path());
    file.write_all_at(&vec![0; file.metadata().unwrap().len() as usize], 0).unwrap();

    commit(&store, node, 2);
    assert_eq!((store.log.headers(&node.id, 1).unwrap().len(), file.metadata().unwrap().nlink()), (COPIES, 0));
    assert_eq!(store.log.read(&node.id, 2).unwrap().unwrap(), node.block(2));
}

#[test]
fn an_entry_that_vanishes_or_changes_without_an_error_comes_back() {
    let mesh = mesh_with_blocks(5);
    let [_, crashed] = closed_and_crashed(&mesh.nodes[0]);
    for new_value in [None, Some(&[0u8; 24][..])] {
        let edited = copy_of(crashed.path());
        let database = sled::Config::new().path(edited.path().join("index")).segment_size(128 << 10).open().unwrap();
        let (key, value) = database.scan_prefix(b"L\x01").nth(2).unwrap().unwrap();
        database.compare_and_swap(key, Some(value), new_value).unwrap().unwrap();
        database.flush().unwrap();
        assert_whole(&Store::open(copy_of(edited.path()).path()).unwrap(), &mesh.nodes[0]);
    }
}

#[test]
fn anything_in_the_place_of_the_index_or_its_files_is_cleared_away() {
    let mesh = mesh_with_blocks(3);
    for dir in closed_and_crashed(&mesh.nodes[0]) {
        for damage in ["rm -r index; echo >index", "rm index/db; mkdir index/db", "truncate -s 100 index/db"] {
            let dir = copy_of(dir.path());
            assert!(Command::new("sh").args(["-ec", damage]).current_dir(&dir).status().unwrap().success());
            assert_whole(&Store::open(dir.path()).unwrap(), &mesh.nodes[0]);
        }
    }
}

#[test]
fn a_database_that_hangs_holds_up_no_commit_and_is_gone_at_the_next_start() {
    let mesh = mesh_with_blocks(2);
    let (node, dir) = (&mesh.nodes[0], tempdir().unwrap());
    fs::create_dir(dir.path().join("index")).unwrap();
    // sled waits for whoever opens the other end of this pipe.
    assert!(Command::new("mkfifo").arg(dir.path().join("index/conf")).status().unwrap().success());
    let store = &*Box::leak(Box::new(Store::open_for_writing(dir.path()).unwrap()));
    std::thread::spawn(|| store.open_index());
    commit(store, node, 1);
    let (tell, is_stuck) = mpsc::channel();
    store.watch_index(Duration::from_millis(300), move || tell.send(()).unwrap()).unwrap();
    is_stuck.recv_timeout(Duration::from_secs(180)).unwrap();

    store.log.put(&node.stored(2)).unwrap();
    assert!(store.log.read(&node.id, 1).unwrap_err().to_string().contains("rebuilt at the next start"));
    assert_whole(&Store::open(dir.path()).unwrap(), node);
}
