//! What a running daemon keeps of its erased keys.

use std::fs;

use custos_evidence::envelope::EncryptedBody;
use custos_evidence::stored::StoredBlock;
use custos_store::{StateFile, Store};
use custos_testkit::memory::{self, Mapping};
use custos_testkit::seeds::{OpenState, Seed};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::harness::{Mesh, NODES, QUICK, files_under, wait_for, wait_until};
use crate::support::intruder::{AsReader, StolenState, id};

/// Root on n1, who knows what to look for: it has had every state that was ever on the disk.
struct Thief {
    first: OpenState,
    /// Some of each state's ciphertext. With the sealing key, all of it would give that state's keys.
    states: Vec<(String, Vec<u8>)>,
    /// Of each lot that was open in one of those states.
    one_time_keys: Vec<(String, Seed)>,
}

impl Thief {
    fn new(mesh: &Mesh) -> Self {
        let mut thief = Self { first: open(mesh, &sealed(mesh)), states: Vec::new(), one_time_keys: Vec::new() };
        thief.copy_state(mesh);
        thief
    }

    fn copy_state(&mut self, mesh: &Mesh) -> OpenState {
        let sealed = sealed(mesh);
        let state = open(mesh, &sealed);
        let samples =
            custos_enclave::Sealed::split(&sealed).0.chunks_exact(512).flat_map(|part| &part[..16]).copied().collect();
        self.states.push((format!("the sealed state of period {}", state.period), samples));
        let lot = state.opening.as_ref().map(|opening| opening.unchecked().first);
        self.one_time_keys.extend(lot.map(|first| (format!("the key of the lot from {first}"), state.one_time_key)));
        state
    }

    fn commit(&mut self, mesh: &Mesh, count: usize) {
        for _ in 0..count {
            mesh.feed("n1", "audit", b"a line\n", "");
            self.copy_state(mesh);
        }
    }

    #[track_caller]
    fn search(&mut self, mesh: &Mesh) {
        let current = self.copy_state(mesh);
        let mut erased = self.first.erased_by(&current);
        erased.extend(self.one_time_keys.iter().filter(|(_, key)| *key != current.one_time_key).cloned());
        let body_keys = body_keys(mesh, current.period - 1);
        let in_the_state = StolenState::unseal(&mesh.path("n1"), &sealed(mesh));
        let files = files_under(&mesh.path("n1")).into_iter().filter_map(|path| fs::read(path).ok());
        memory::assert_absent(&Vec::from_iter(files.chain([in_the_state]).map(Mapping::of)), &body_keys);
        erased.extend(body_keys);
        let key = [("the current key".to_owned(), current.leaf), ("the next body key".to_owned(), current.body_key)];
        // An audit that is being answered has the current key on a stack for a moment.
        wait_until("the current key is in locked memory only", || {
            let mappings = read_memory_and_registers(mesh);
            memory::assert_absent(&mappings, &erased);
            memory::assert_absent(&mappings, &self.states);
            let copies = memory::search(&mappings, &key);
            assert!(key.iter().all(|(name, _)| copies.iter().any(|copy| copy.name == name)), "the search misses a key");
            copies.iter().all(|copy| copy.is_locked)
        });
    }
}

/// Of every block up to `last`, as a reader finds them.
fn body_keys(mesh: &Mesh, last: u64) -> Vec<(String, Seed)> {
    let AsReader { fleet, key, .. } = AsReader::of(&mesh.path("admin"));
    let epoch_key = fleet.keyring().unwrap().keys_of(&key).unwrap().remove(&1).unwrap();
    let copy = tempfile::tempdir().unwrap();
    fs::create_dir(copy.path().join("log")).unwrap();
    for segment in files_under(&mesh.path("n1/log")) {
        fs::copy(&segment, copy.path().join("log").join(segment.file_name().unwrap())).unwrap();
    }
    let log = Store::open(copy.path()).unwrap().log;
    // The last block's header may be on its way to the log.
    let blocks = (1..=last).filter_map(|number| Some((number, log.read(&id("n1"), number).unwrap().ok()?)));
    let keys = Vec::from_iter(blocks.map(|(number, block)| {
        let body = EncryptedBody::decode(StoredBlock::decode(&block).unwrap().body).unwrap();
        (format!("the body key of block {number}"), *body.envelope.unchecked().open(&epoch_key).unwrap().0)
    }));
    assert!(keys.len() as u64 + 1 >= last);
    keys
}

fn sealed(mesh: &Mesh) -> Vec<u8> {
    StateFile::open(&mesh.path("n1/state")).unwrap().unwrap().1.to_vec()
}

fn open(mesh: &Mesh, sealed: &[u8]) -> OpenState {
    OpenState::decode(&StolenState::unseal(&mesh.path("n1"), sealed))
}

fn threads(process: u32) -> Vec<i32> {
    let tasks = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    tasks.map(|task| task.unwrap().file_name().to_str().unwrap().parse().unwrap()).collect()
}

/// `None` once the thread has ended.
fn status_of(process: u32, thread: i32, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/task/{thread}/status")).ok()?;
    Some(status.lines().find_map(|line| line.strip_prefix(field))?.trim().into())
}

fn read_memory_and_registers(mesh: &Mesh) -> Vec<Mapping> {
    let process = mesh.process("n1");
    // To run a handler, the kernel saves the thread's registers on its stack. This signal only reloads the settings.
    for thread in threads(process) {
        if status_of(process, thread, "State:").is_some() {
            let _ = kill_process(Pid::from_raw(thread).unwrap(), Signal::HUP);
        }
        wait_until("the signal is taken", || {
            status_of(process, thread, "ShdPnd:").is_none_or(|pending| pending.trim_matches('0').is_empty())
        });
    }
    mesh.signal("n1", Signal::STOP);
    let is_stopped = |thread: &i32| status_of(process, *thread, "State:").is_none_or(|state| state.starts_with('T'));
    let mappings =
        wait_for("it is stopped", || threads(process).iter().all(is_stopped).then(|| memory::read_all(process)));
    mesh.signal("n1", Signal::CONT);
    mappings
}

#[test]
fn a_daemons_memory_has_the_current_key_and_no_earlier_key_or_state() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    let mut thief = Thief::new(&mesh);
    mesh.start_all(&NODES[..3]);
    thief.search(&mesh);

    // Each key signs heads for audits, on whichever thread answers, before it signs its block.
    for _ in 0..3 {
        thief.commit(&mesh, 10);
        mesh.wait_for_audits("n1", 1);
        mesh.fetch("n1", "audit", 0);
    }
    thief.commit(&mesh, 1);
    thief.search(&mesh);

    mesh.stop("n1");
    thief.copy_state(&mesh);
    mesh.start("n1");
    thief.commit(&mesh, 1);
    thief.search(&mesh);

    // Period 64 has another parent in the key's tree.
    thief.commit(&mesh, 32);
    mesh.kill("n1");
    mesh.start("n1");
    thief.commit(&mesh, 1);
    thief.search(&mesh);

    let of_the_process = |file: &str| fs::read_to_string(format!("/proc/{}/{file}", mesh.process("n1"))).unwrap();
    assert_eq!(of_the_process("coredump_filter"), "00000000\n");
    let limits = of_the_process("limits");
    let core_limit = limits.lines().find_map(|line| line.strip_prefix("Max core file size")).unwrap();
    assert_eq!(Vec::from_iter(core_limit.split_whitespace()), ["0", "0", "bytes"]);
}
