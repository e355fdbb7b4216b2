//! A holder of a thousand logs, and what one commit writes.

use std::fs;
use std::time::Duration;

use custos_evidence::encoding::{decode, encode};
use custos_evidence::note::Note;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{NodeId, Window};
use custos_store::Store;

use super::{APART, SECONDS_PER_DAY, allocated_bytes, assert_flat, disk_bytes, single};
use crate::benchmarks::growth::{commit_one_block, timed};
use crate::benchmarks::meter::{Spread, memory_mib};
use crate::support::harness::{Mesh, NODES, audit_log, wait_until};
use crate::support::intruder::id;
use crate::support::past::{Past, forged};

const ORIGINS: u64 = 1000;
/// At r = 3 a holder gets three blocks a second, in lots of 7.5.
const LOTS_PER_SECOND: f64 = 0.4;
const BLOCKS_PER_LOT: u64 = 8;
/// A store that has not opened its index takes so many lots before it does, which would make this ten times slower.
const LOTS_PER_OPENING: u64 = 1700;
const NOTES_PER_SYNC: usize = 200;

struct Figures {
    lots: u64,
    migration: f64,
    memory_in_migration: f64,
    start: f64,
    memory: f64,
    lookup: f64,
    index: f64,
}

pub(super) fn measure() {
    let runs = [disk_bytes() / APART, disk_bytes()].map(run);
    let each = |figure: fn(&Figures) -> f64| runs.each_ref().map(figure);
    let days = each(|it| it.lots as f64 / LOTS_PER_SECOND / SECONDS_PER_DAY);
    println!("A holder of {ORIGINS} logs, with {:.1} and {:.0} days of history:", days[0], days[1]);
    assert_flat("Holder's peak memory", each(|it| it.memory), "MiB", 4.0, Some([64.0, 40.0]));
    assert_flat("Holder's start, until it audits", each(|it| it.start), "s", 0.2, Some([1.0, 1.0]));
    // A search looks at every range file, and there are up to three more for each fourfold growth.
    let lookups = each(|it| it.lookup * 1000.0);
    assert_flat("Finding an hour of a log, and reading a block of it", lookups, "ms", 2.0 + lookups[0] * 2.0, None);
    assert_flat("Peak memory while the index is rebuilt", each(|it| it.memory_in_migration), "MiB", 8.0, None);
    println!("  Rebuilding it, as after an upgrade, took {:.1?} s.", each(|it| it.migration));
    single("Holder's index, over the blocks' own bytes", runs[1].index * 100.0, "%", [2.0, 0.5]);
}

fn run(bytes: u64) -> Figures {
    let mut mesh = Mesh::enrolled("--replicas 1", &["n1", "n2", "n3 --role logger"]);
    let (lots, block_bytes) = fill(&mesh, bytes);
    let migration = timed(|| {
        mesh.spawn("n1", None);
        mesh.wait_for_answer("n1");
        while mesh.status("n1")["opening_index"] == true {
            std::thread::sleep(Duration::from_millis(200));
        }
    });
    let memory_in_migration = memory_mib(mesh.process("n1"), "VmHWM");
    // The collector only brings the roster. It would refuse the synthetic notes.
    mesh.start_all(&NODES[..2]);
    mesh.kill("admin");
    let mut starts = Spread::default();
    for _ in 0..5 {
        mesh.stop("n1");
        starts.0.push(timed(|| mesh.start("n1")));
    }
    (0..20).for_each(|_| mesh.feed("n2", "audit", b"a line\n", "--wait replicated"));
    let memory = memory_mib(mesh.process("n1"), "VmHWM");
    mesh.stop("n1");
    let index = allocated_bytes(&mesh.path("n1/index")) / block_bytes as f64;
    Figures {
        lots,
        migration,
        memory_in_migration,
        start: starts.median(),
        memory,
        lookup: look_up(&mesh, lots),
        index,
    }
}

fn origin(lot: u64) -> NodeId {
    id(&format!("host-{:04}", lot % ORIGINS))
}

fn first_block(lot: u64) -> u64 {
    lot / ORIGINS * 2500 + 1
}

fn time_of(lot: u64) -> custos_evidence::Timestamp {
    custos_testkit::TIME.plus(Duration::from_secs_f64(lot as f64 / LOTS_PER_SECOND))
}

/// Copies of one real lot of audit records, under other names, numbers and dates. Gives their count and their blocks' bytes.
fn fill(mesh: &Mesh, bytes: u64) -> (u64, u64) {
    let (mut past, capture) = (Past::of(mesh, "n3"), audit_log());
    let lines = Vec::from_iter(capture.split_inclusive(|byte| *byte == b'\n').skip(9000));
    let seconds = Vec::from_iter(lines.chunks(32).take(BLOCKS_PER_LOT as usize).map(<[_]>::concat));
    let holder = past.add_lot(&Vec::from_iter(seconds.iter().map(Vec::as_slice)), custos_host::now()).remove(0);
    past.finish();
    let store = Store::open(&mesh.path(holder.as_str())).unwrap();
    let blocks =
        Vec::from_iter((1..=BLOCKS_PER_LOT).map(|number| store.replicas.read(&id("n3"), number).unwrap().unwrap()));
    let notes = store.replicas.notes_after(Default::default(), usize::MAX).unwrap().0;
    let (lots, block_bytes) = (bytes / store.replicas.bytes().unwrap(), blocks.concat().len() as u64);
    store.close_index().unwrap();
    fs::remove_dir_all(mesh.path("n1/index")).unwrap();

    let blocks = Vec::from_iter(blocks.iter().map(|block| StoredBlock::decode(block).unwrap()));
    for first in (0..lots).step_by(LOTS_PER_OPENING as usize) {
        let (replicas, mut waiting) = (Store::open_for_writing(&mesh.path("n1")).unwrap().replicas, Vec::new());
        for lot in first..lots.min(first + LOTS_PER_OPENING) {
            for (block, number) in blocks.iter().zip(first_block(lot)..) {
                let header = forged(&block.header, |header| {
                    (header.node, header.number) = (origin(lot), number);
                    (header.body.earliest, header.body.latest) = (time_of(lot), time_of(lot));
                });
                replicas.put(&StoredBlock { header, body: block.body }).unwrap();
            }
            waiting.extend(notes.iter().map(|note| renamed(note, lot)));
            if waiting.len() == NOTES_PER_SYNC {
                replicas.put_notes(&std::mem::take(&mut waiting)).unwrap();
            }
        }
    }
    (lots, lots * block_bytes)
}

/// Only the fields that the index goes by are changed, and the signatures are not.
fn renamed(note: &Note, lot: u64) -> Note {
    fn swap<T: serde::Serialize + Clone>(encoded: &mut Vec<u8>, old: &T, change: impl FnOnce(&mut T)) {
        let (before, mut new) = (encode(old), old.clone());
        change(&mut new);
        let place = encoded.windows(before.len()).position(|window| window == before).unwrap();
        encoded.splice(place..place + before.len(), encode(&new));
    }
    let (mut encoded, last) = (encode(note), first_block(lot) + BLOCKS_PER_LOT - 1);
    match note {
        Note::Receipt { receipt, .. } => swap(&mut encoded, receipt.unchecked(), |receipt| {
            (receipt.origin, receipt.time) = (origin(lot), time_of(lot));
            receipt.blocks = custos_evidence::Span::new(first_block(lot), last).unwrap();
        }),
        Note::Lot(model) => {
            swap(&mut encoded, model.opening.unchecked(), |opening| {
                (opening.node, opening.first) = (origin(lot), first_block(lot))
            });
            swap(&mut encoded, model.closing.unchecked(), |closing| closing.last.number = last);
        }
        _ => panic!("a lot has no other notes"),
    }
    decode(&encoded).unwrap()
}

/// What the daemon does for a reader. Gives the median's seconds.
fn look_up(mesh: &Mesh, lots: u64) -> f64 {
    let (replicas, mut random) = (Store::open(&mesh.path("n1")).unwrap().replicas, fastrand::Rng::with_seed(1));
    let one = |_| {
        let lot = random.u64(..lots - NOTES_PER_SYNC as u64);
        timed(|| {
            let window = Window { since: time_of(lot), until: time_of(lot).plus(Duration::from_secs(3600)) };
            assert_eq!(replicas.blocks_dated(&origin(lot), window).unwrap().unwrap().first(), first_block(lot));
            assert_eq!(
                replicas.signed_for_by(&origin(lot), window.since).unwrap(),
                Some(first_block(lot) + BLOCKS_PER_LOT - 1)
            );
            assert!(replicas.read(&origin(lot), first_block(lot) + 5).unwrap().is_ok());
        })
    };
    Spread((0..500).map(one).collect()).median()
}

pub(super) fn commit() {
    const COMMITS: usize = 640;
    let mesh = Mesh::running("--replicas 1", &NODES[..2]);
    wait_until("n1 is replicated", || mesh.status("n1")["unreplicated_blocks"] == 0);
    let written = || {
        let counters = fs::read_to_string(format!("/proc/{}/io", mesh.process("n1"))).unwrap();
        ["wchar: ", "write_bytes: "]
            .map(|name| counters.lines().find_map(|it| it.strip_prefix(name)).unwrap().parse::<f64>().unwrap())
    };
    let before = written();
    (0..COMMITS).for_each(|_| commit_one_block(&mesh, b"type=LOGIN msg=audit(1700000000.000:1): pid=1 uid=0\n"));
    let [by_calls, in_pages] =
        std::array::from_fn(|index| (written()[index] - before[index]) / COMMITS as f64 / 1000.0);
    single("Written to commit one line", by_calls, "KB", [12.0, 4.0]);
    println!("  The kernel writes whole pages, which makes {in_pages:.1} KB.");
}
