//! What is counted in a large fleet.

use std::collections::BTreeMap;
use std::time::Duration;

use custos_evidence::Span;
use custos_evidence::encoding::decode;
use custos_protocol::wire::NoteBatch;

use crate::setting::Setting;
use crate::statistics::{Proportion, Times};

#[derive(Default)]
pub(crate) struct Meter {
    /// From a sampled record to its block's last receipt.
    pub(crate) replication: Vec<Duration>,
    /// The samples whose holders all collude.
    pub(crate) captured: Proportion,
    pub(crate) erasures: BTreeMap<usize, Erasure>,
    /// When each host got the challenges of its peers' rounds.
    pub(crate) challenges: Vec<Vec<Duration>>,
    pub(crate) bytes: u64,
    pub(crate) collector_bytes: u64,
    pub(crate) collector_statements: u64,
    setting: Setting,
    began: Duration,
    samples: Vec<Vec<Sample>>,
}

pub(crate) struct Erasure {
    pub(crate) at: Duration,
    /// By an honest auditor.
    pub(crate) found: Option<Duration>,
    pub(crate) alerted: Option<Duration>,
}

#[derive(Clone)]
struct Sample {
    block: u64,
    logged: Duration,
    holders: Vec<usize>,
}

impl Meter {
    pub(crate) fn new(setting: &Setting, began: Duration) -> Self {
        let hosts = setting.peers as usize + 1;
        Self {
            challenges: vec![Vec::new(); hosts],
            samples: vec![Vec::new(); hosts],
            setting: *setting,
            began,
            ..Self::default()
        }
    }

    pub(crate) fn follow(&mut self, host: usize, block: u64, logged: Duration) {
        self.samples[host].push(Sample { block, logged, holders: Vec::new() });
    }

    pub(crate) fn note_erasure(&mut self, host: usize, block: u64, at: Duration) {
        self.samples[host].retain(|sample| sample.block != block);
        self.erasures.insert(host, Erasure { at, found: None, alerted: None });
    }

    pub(super) fn note_receipt(&mut self, host: usize, holder: usize, blocks: Span, now: Duration) {
        let (Setting { replicas, colluders, .. }, samples) = (self.setting, &mut self.samples[host]);
        let covered = samples.iter_mut().filter(|it| blocks.contains(it.block) && !it.holders.contains(&holder));
        covered.for_each(|sample| sample.holders.push(holder));
        for sample in samples.extract_if(.., |it| it.holders.len() as u64 >= replicas) {
            self.replication.push(now - sample.logged);
            self.captured.add(sample.holders.iter().all(|holder| (*holder as u64) < colluders));
        }
    }

    pub(super) fn note_frame_to_collector(&mut self, frame: &[u8]) {
        if let Ok(batch) = decode::<NoteBatch>(frame) {
            self.collector_statements += (batch.notes.len() + batch.observations.len()) as u64;
        }
    }

    pub(super) fn note_loss_found(&mut self, host: usize, now: Duration) {
        self.erasures.entry(host).and_modify(|erasure| erasure.found = erasure.found.or(Some(now)));
    }

    /// The samples from before `age` into the run that still lack copies.
    pub(crate) fn overdue(&self, age: Duration) -> u64 {
        self.samples.iter().flatten().filter(|it| it.logged < self.began + age).count() as u64
    }

    pub(crate) fn audits(&self) -> u64 {
        self.challenges.iter().map(|times| times.len() as u64).sum()
    }

    pub(crate) fn gaps(&self) -> Times {
        self.each_gap().collect()
    }

    pub(crate) fn share_of_gaps_under(&self, limit: Duration) -> Option<f64> {
        let all = self.each_gap().count();
        (all > 0).then(|| self.each_gap().filter(|gap| *gap < limit).count() as f64 / all as f64)
    }

    pub(crate) fn each_gap(&self) -> impl Iterator<Item = Duration> {
        self.challenges.iter().flat_map(|times| times.windows(2)).map(|pair| pair[1] - pair[0])
    }
}
