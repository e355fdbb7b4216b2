//! A reader with a sink in memory, which commits and crashes on command.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use custos_evidence::body::Run;
use custos_sources::{
    Batch, Closed, Inherited, Input, Loss, Pace, Positions, Reader, Replacement, Settings, Sink, Surroundings,
};
use custos_testkit::{TIME, name};
use tempfile::TempDir;

#[derive(Default, Clone)]
pub(crate) struct Sealed {
    pub(crate) records: Vec<Vec<u8>>,
    pub(crate) origins: Vec<String>,
    pub(crate) losses: Vec<Loss>,
    pub(crate) replacements: Vec<Replacement>,
    pub(crate) positions: Positions,
    batches: u64,
    pub(crate) committed: u64,
}

impl Sink for Sealed {
    fn seal(&mut self, batch: Batch<'_>) -> Result<u64, Closed> {
        if let Some((lengths, data)) = batch.records {
            let run = Run { source: name("a"), first_number: 1, time: TIME, lengths, data };
            run.numbers().unwrap();
            self.records.extend(run.records().map(<[u8]>::to_vec));
            self.origins.extend(run.records().map(|_| batch.origin.unwrap_or_default().to_owned()));
        }
        self.losses.extend(batch.loss);
        self.replacements.extend(batch.replacement);
        for (key, position) in batch.positions {
            match position {
                Some(position) => self.positions.insert(key, position),
                None => self.positions.remove(&key),
            };
        }
        self.batches += 1;
        Ok(self.batches)
    }

    fn is_committed(&self, ticket: u64) -> bool {
        ticket <= self.committed
    }
}

pub(crate) struct Rig {
    pub(crate) dir: TempDir,
    pub(crate) sealed: Sealed,
    pub(crate) reader: Option<Box<dyn Reader>>,
    input: Input,
    committed: Sealed,
}

impl Rig {
    /// `table` is a source's keys, with `DIR` for a new folder. Nothing runs yet.
    pub(crate) fn new(table: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let text = format!("[it]\n{}", table.replace("DIR", dir.path().to_str().unwrap()));
        let input = toml::from_str::<Settings>(&text).unwrap().sources.pop_first().unwrap().1.remove(0);
        Self { dir, sealed: Sealed::default(), reader: None, input, committed: Sealed::default() }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn start(&mut self) {
        let private = vec![self.dir.path().canonicalize().unwrap().join("private")];
        let around = Surroundings { spool: self.path("spool"), private, inherited: Inherited::default() };
        self.reader = Some(self.input.open(&self.sealed.positions.clone(), &around, &mut self.sealed).unwrap());
    }

    pub(crate) fn commit(&mut self) {
        self.sealed.committed = self.sealed.batches;
        self.committed = self.sealed.clone();
    }

    pub(crate) fn stop(&mut self) {
        self.reader.take().unwrap().finish(&mut self.sealed).unwrap();
        self.commit();
    }

    pub(crate) fn crash(&mut self) {
        (self.reader, self.sealed) = (None, self.committed.clone());
    }

    pub(crate) fn step(&mut self) -> Pace {
        self.reader.as_mut().unwrap().step(&mut self.sealed).unwrap()
    }

    /// Until the reader has nothing to do for now. It is started if need be.
    pub(crate) fn read(&mut self) {
        if self.reader.is_none() {
            self.start();
        }
        // An alarm that is ringing makes `wait` take note of changes and return.
        let (alarm, _) = UnixStream::pair().unwrap();
        self.reader.as_mut().unwrap().wait(alarm.as_fd());
        for _ in 0..100_000 {
            if self.step() == Pace::Idle {
                return;
            }
        }
        panic!("the reader spins");
    }

    #[track_caller]
    pub(crate) fn read_until(&mut self, holds: impl Fn(&Self) -> bool) {
        let began = Instant::now();
        self.read();
        while !holds(self) {
            let (records, losses) = (self.sealed.records.len(), &self.sealed.losses);
            assert!(began.elapsed().as_secs() < 60, "gave up with {records} records, {losses:?}, {:?}", self.trouble());
            std::thread::sleep(Duration::from_millis(5));
            self.read();
        }
    }

    pub(crate) fn trouble(&self) -> Option<String> {
        self.reader.as_ref()?.trouble()
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8(self.sealed.records.concat()).unwrap()
    }

    pub(crate) fn losses(&self) -> Vec<(&'static str, Option<u64>)> {
        self.sealed.losses.iter().map(|loss| (loss.cause, loss.records)).collect()
    }

    pub(crate) fn append(&self, name: &str, text: impl AsRef<[u8]>) {
        File::options().create(true).append(true).open(self.path(name)).unwrap().write_all(text.as_ref()).unwrap();
    }

    pub(crate) fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }
}
