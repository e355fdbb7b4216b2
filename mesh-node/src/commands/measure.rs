//! `custos-node measure`, for `cargo xtask bench`: what has to be timed inside the release binary, on its own back end.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use custos_enclave::{Batch, Gate, Identity};
use custos_evidence::body::{FULL_BODY_BYTES, Run, Summarizer, Summary};
use custos_evidence::header::Flags;
use custos_evidence::roster::Role;
use custos_evidence::{Digest, Name, NodeId, PublicKey};
use custos_host::cli::terminal;
use custos_host::os::files;
use custos_sources::Lines;
use serde_json::{Value, json};

use crate::backend::{Kind, Maker, Vault};

const MAX_INPUT_BYTES: usize = 64 << 20;
const PIECE_BYTES: usize = 128 << 10;
/// As in the paper's Table V.
const RUNS: usize = 500;
const TREE_RUNS: usize = 101;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, value_enum, default_value = "software")]
    backend: Kind,
    /// Records, a line each
    file: PathBuf,
}

pub(crate) fn run(Options { backend, file }: &Options) -> Result<()> {
    let (text, mut lines) = (files::read_limited(file, MAX_INPUT_BYTES)?, Lines::default());
    let cut = |piece: &[u8]| {
        lines.drop_records();
        lines.push(piece);
        lines.records().map(|(lengths, data)| (lengths.to_vec(), data.to_vec()))
    };
    let pieces = Vec::from_iter(text.chunks(PIECE_BYTES).take(FULL_BODY_BYTES / PIECE_BYTES).filter_map(cut));
    let (source, time): (Name, _) = ("audit".parse()?, custos_host::now());
    let runs =
        pieces.iter().map(|(lengths, data)| Run { source: source.clone(), first_number: 1, time, lengths, data });
    let runs = Vec::from_iter(runs);
    let first = runs.first().context("the file has no line")?;
    terminal::print_json(&json!({"tree": time_trees(&runs)?, "phases": time_phases(*backend, first)?}))
}

/// Records a second, for each way and each run.
fn time_trees(runs: &[Run<'_>]) -> Result<Value> {
    let build = |mut summarizer: Summarizer| -> Result<(f64, Summary)> {
        let began = Instant::now();
        runs.iter().try_for_each(|run| summarizer.add(run).map(drop))?;
        let summary = summarizer.summary();
        Ok((summary.records as f64 / began.elapsed().as_secs_f64(), summary))
    };
    let mut ways = Vec::from_iter(Summarizer::each_way(&[0; 32]).into_iter().map(|(name, _)| (name, Vec::new())));
    for _ in 0..TREE_RUNS {
        let mut first = None;
        for ((name, rates), (_, summarizer)) in ways.iter_mut().zip(Summarizer::each_way(&custos_host::random()?)) {
            let (rate, summary) = build(summarizer)?;
            ensure!(*first.get_or_insert(summary) == summary, "the {name} way of hashing gives another root");
            rates.push(rate);
        }
    }
    Ok(json!(ways))
}

/// Median microseconds. Loading the enclave and the disk are not in them.
fn time_phases(backend: Kind, run: &Run<'_>) -> Result<Value> {
    let sealing_key = custos_host::random()?;

    let load = || match backend.prepare()? {
        Maker::Software(_) => anyhow::Ok(Box::new(Vault::new(&sealing_key)?) as Box<dyn Gate + Send>),
        Maker::Sgx(enclave) => Ok(enclave),
    };
    let (node, records) = (NodeId { name: run.source.clone(), generation: 1 }, run.numbers()?.count());
    let identity = Identity {
        fleet: Digest::default(),
        node,
        role: Role::Peer,
        addresses: Vec::new(),
        transport_key: PublicKey([0; 32]),
        epoch: None,
    };
    let batch = |lengths, data| Batch { source: run.source.clone(), time: run.time, lengths, data };
    let (mut length, mut times) = (Vec::new(), [(); 6].map(|()| Vec::new()));
    let record = run.records().find(|record| record.len() >= run.data.len() / records as usize).unwrap_or_default();
    custos_evidence::body::push_length(&mut length, record.len());
    let mut name = "";
    for _ in 0..RUNS {
        let mut gate = load()?;
        let sealed = timed(&mut times[0], || gate.create(identity.clone(), None))?.sealed;
        timed(&mut times[1], || gate.start(serde_bytes::Bytes::new(&sealed)))?;
        timed(&mut times[3], || gate.append(batch(run.lengths, run.data)))?;
        timed(&mut times[2], || gate.append(batch(&length, record)))?;
        timed(&mut times[4], || gate.commit(Flags::NONE).and_then(|_| gate.confirm()))?;
        gate.append(batch(&length, record))?;
        timed(&mut times[5], || gate.commit(Flags::STOP).and_then(|_| gate.confirm()).and_then(|()| gate.reseal()))?;
        name = gate.backend()?.name();
    }
    let [initialization, startup, alone, together, commitment, shutdown] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[RUNS / 2]
    });
    Ok(json!({
        "backend": name, "initialization": initialization, "startup": startup, "logging": alone,
        "logging, for each record of a batch": together / records as f64, "commitment": commitment, "shutdown": shutdown,
    }))
}

fn timed<T>(times: &mut Vec<f64>, work: impl FnOnce() -> T) -> T {
    let (began, result) = (Instant::now(), work());
    times.push(began.elapsed().as_secs_f64() * 1e6);
    result
}
