//! A real daemon's writes and syncs are recorded. The power then fails after each of them, in each way that it can,
//! and a real daemon starts on what is left.

mod disk;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use custos_evidence::body::Run;
use custos_evidence::encoding::decode;
use custos_evidence::header::SignedHeader;
use custos_evidence::note::Note;
use custos_store::Store;
use disk::{FATES, Fate, Files, Step, after_power_loss};

use crate::support::harness::{Mesh, NODES, QUICK, files_under, wait_until};
use crate::support::intruder::{AsReader, id};

const RECORDS: [&str; 3] = ["first\n", "second\n", "after a restart\n"];

struct Recording {
    before: Files,
    steps: Vec<Step>,
    reader: AsReader,
}

#[test]
fn no_power_loss_costs_an_acknowledged_record_or_a_receipted_block_or_looks_like_tampering() {
    let mut mesh = Mesh::enrolled(&format!("{QUICK} --encryption off"), &NODES[..3]);
    let recording = record(&mut mesh);
    let (own, replicas) = (recording.outcomes(false), recording.outcomes(true));
    println!("{} steps leave {} own folders and {} of replicas", recording.steps.len(), own.len(), replicas.len());
    assert!(own.len() > 100 && replicas.len() > 50);
    for (files, (cut, fate)) in own {
        lay_out(&mesh, &files, cut);
        mesh.start("n9");
        wait_until("the start block is durable", || mesh.status("n9")["pending_records"] == 0);
        let status = mesh.status("n9");
        mesh.kill("n9");
        let [head, unreplicated] = ["blocks", "unreplicated_blocks"].map(|field| status[field].as_u64().unwrap());
        recording
            .check_log(&mesh.path("n9"), cut, head, head - unreplicated)
            .unwrap_or_else(|fault| panic!("{fate:?} after step {cut}: {fault}"));
    }
    for (files, (cut, fate)) in replicas {
        lay_out(&mesh, &files, cut);
        recording
            .check_replicas(&mesh.path("n9"), cut)
            .unwrap_or_else(|fault| panic!("{fate:?} after step {cut}: {fault}"));
    }
}

/// `n1` logs, begins to encrypt, holds replicas, restarts, and lets all expire but the log of `n3`, which it has to move.
fn record(mesh: &mut Mesh) -> Recording {
    let dir = mesh.path("n1");
    let before = read_files(&dir, &["state"]);
    let start = |mesh: &mut Mesh| {
        mesh.spawn("n1", Some(include_str!("recorder.c")));
        mesh.wait_for_daemon("n1");
        mesh.start_all(&NODES[..3]);
    };
    start(mesh);
    mesh.feed("n1", "audit", RECORDS[0].as_bytes(), "");
    mesh.ok("custos-admin set --dir admin --encryption on");
    wait_until("all encrypt", || NODES[..3].iter().all(|node| mesh.status(node)["epoch"] == 1));
    mesh.feed("n1", "audit", RECORDS[1].as_bytes(), "");
    ["n2", "n3"].iter().for_each(|node| mesh.feed(node, "audit", b"a peer's\n", "--wait replicated"));
    mesh.stop("n1");
    start(mesh);
    mesh.feed("n1", "audit", RECORDS[2].as_bytes(), "--wait replicated");
    let segments = [files_under(&dir.join("log")), files_under(&dir.join("replicas"))].concat();
    mesh.ok("custos-admin retention --dir admin --keep 4s --delete-sooner --hold n3");
    wait_until("the first segments are gone", || segments.iter().all(|segment| !segment.exists()));
    ["n1", "n2", "n3", "admin"].iter().for_each(|name| mesh.kill(name));

    let steps = disk::parse(&fs::read(mesh.path("journal")).unwrap());
    assert_eq!(steps.iter().filter(|step| **step == Step::Acknowledge).count(), RECORDS.len());
    // The kill may have come between a call and its line in the journal, which leaves one file different.
    let (modelled, real) =
        (after_power_loss(&before, &steps, Fate::Kept), read_files(&dir, &["state", "log", "replicas"]));
    let differing = real.iter().filter(|(path, bytes)| modelled.get(*path) != Some(bytes)).count();
    assert!(differing <= 1, "the daemon wrote in a way that the recorder does not see");
    Recording { before, steps, reader: AsReader::of(&mesh.path("admin")) }
}

impl Recording {
    /// Each different thing that can be left of the replicas or of the rest, with the latest step that leaves it.
    fn outcomes(&self, of_replicas: bool) -> BTreeMap<Files, (usize, Fate)> {
        let cases = (0..=self.steps.len()).flat_map(|cut| FATES.map(|fate| (cut, fate)));
        let left = |(cut, fate)| {
            let mut files = after_power_loss(&self.before, &self.steps[..cut], fate);
            files.retain(|path, _| path.starts_with("replicas") == of_replicas);
            (files, (cut, fate))
        };
        cases.map(left).collect()
    }

    /// What was written to a folder before `cut` and decodes as a `T`.
    fn written<T: serde::Serialize + serde::de::DeserializeOwned>(&self, folder: &str, cut: usize) -> Vec<T> {
        let decoded = self.steps[..cut].iter().filter_map(|step| match step {
            Step::Write(path, _, bytes) if path.starts_with(folder) => decode(bytes).ok(),
            _ => None,
        });
        decoded.collect()
    }

    fn check_log(&self, dir: &Path, cut: usize, head: u64, watermark: u64) -> Result<(), String> {
        let (log, steps) = (Store::open(dir).unwrap().log, &self.steps[..cut]);
        let is_trimmed = steps.iter().any(|step| matches!(step, Step::Remove(path) if path.starts_with("log")));
        // A header goes into the log just before it may leave the host.
        let (mut known, mut text) = (self.written::<SignedHeader>("log", cut), Vec::new());
        if known.last().is_some_and(|last| last.unchecked().number >= head) {
            return Err("the log has gone back, which is a fork".into());
        }
        for number in 1..=head {
            let copies = log.rivals(&id("n1"), number, 2).unwrap();
            let block = match copies.as_slice() {
                [] if is_trimmed && number <= watermark && text.is_empty() => continue,
                [only] => self.reader.read(only, &id("n1"), number),
                _ => return Err(format!("there are {} blocks numbered {number}", copies.len())),
            };
            let block = block.map_err(|error| format!("block {number} is tampered: {error}"))?;
            if known.iter().any(|other| other.unchecked().conflicts_with(block.header())) {
                return Err(format!("block {number} is a fork"));
            }
            known.push(block.signed_header().clone());
            let mut take = |run: Run<'_>| text.extend(run.data.iter().filter(|_| !run.source.is_own_source()));
            block.for_each_run(|run| Ok::<_, custos_evidence::Error>(run).map(&mut take)).unwrap();
        }
        let acknowledged = RECORDS[..steps.iter().filter(|step| **step == Step::Acknowledge).count()].concat();
        let is_whole = text.starts_with(acknowledged.as_bytes()) && RECORDS.concat().as_bytes().starts_with(&text);
        if is_whole || is_trimmed {
            Ok(())
        } else {
            Err(format!("the records are {:?}", String::from_utf8_lossy(&text)))
        }
    }

    fn check_replicas(&self, dir: &Path, cut: usize) -> Result<(), String> {
        let replicas = Store::open(dir).unwrap().replicas;
        let is_sync = |step: &Step| matches!(step, Step::Sync(path) if path.starts_with("replicas/"));
        let synced = self.written::<Note>("replicas", self.steps[..cut].iter().rposition(is_sync).unwrap_or(0));
        for note in self.written::<Note>("replicas", cut) {
            let Note::Receipt { receipt, .. } = &note else { continue };
            let (origin, blocks) = (&receipt.unchecked().origin, receipt.unchecked().blocks);
            let expired = replicas.expiry(origin).unwrap().map_or(0, |expiry| expiry.last_block());
            assert!(expired == 0 || *origin != id("n3"), "a log under a hold has expired");
            for number in blocks.numbers().filter(|number| *number > expired) {
                let bytes = replicas
                    .read(origin, number)
                    .unwrap()
                    .map_err(|loss| format!("block {number} of {origin} is {loss:?}"))?;
                self.reader.read(&bytes, origin, number)?;
            }
            if synced.contains(&note)
                && blocks.last() > expired
                && !replicas.receipts(origin, 1, 1000).unwrap().0.contains(receipt)
            {
                return Err(format!("the receipt for block {blocks} of {origin} is gone"));
            }
        }
        Ok(())
    }
}

/// Makes `n9` a folder with these files. Half the time it has no index, and half the time one that is far ahead.
fn lay_out(mesh: &Mesh, files: &Files, cut: usize) {
    let (dir, _) = (mesh.path("n9"), fs::remove_dir_all(mesh.path("n9")));
    let index = read_files(&mesh.path("n1"), if cut.is_multiple_of(2) { &["index"] } else { &[] });
    for (path, bytes) in files.iter().chain(&index) {
        fs::create_dir_all(dir.join(path).parent().unwrap()).unwrap();
        fs::write(dir.join(path), bytes).unwrap();
    }
    fs::create_dir_all(&dir).unwrap();
    for file in ["config.toml", "fleet.toml"] {
        fs::copy(mesh.path("n1").join(file), dir.join(file)).unwrap();
    }
}

fn read_files(dir: &Path, folders: &[&str]) -> Files {
    let paths = folders.iter().flat_map(|folder| files_under(&dir.join(folder)));
    paths.map(|path| (path.strip_prefix(dir).unwrap().to_str().unwrap().into(), fs::read(&path).unwrap())).collect()
}
