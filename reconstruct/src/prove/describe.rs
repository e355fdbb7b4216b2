//! What a proof of several records proves, in words and as JSON.

use std::collections::BTreeMap;

use custos_evidence::bundle::Verdict;
use custos_evidence::excerpt::{Excerpt, Sequence, Shown};
use custos_evidence::{Digest, Timestamp};
use custos_host::cli::terminal::{count, one_line, time};
use custos_host::cli::when::precise;
use serde_json::{Value, json};

use crate::summary::Bytes;
use crate::verdict::{BY_DELEGATE, describe_backend};

/// `verify --json` has them all.
const MAX_SEQUENCES: usize = 50;

pub(crate) fn in_full(excerpt: &Excerpt, sequences: &[Sequence], fleet: &Digest) -> String {
    let records = excerpt.links().flat_map(|link| {
        link.records().iter().map(|Shown { source, number, time, record, .. }| {
            let text = one_line(String::from_utf8_lossy(record).trim_end_matches('\n'));
            format!("\n{} {source} {number}  {}  {text}", link.header().node.name, precise(*time))
        })
    });
    format!("{}\n{}", summary(sequences, fleet, None), String::from_iter(records))
}

pub(super) fn summary(sequences: &[Sequence], fleet: &Digest, compromised_at: Option<Timestamp>) -> String {
    let word = if sequences.iter().any(Sequence::has_caveats) { "VERIFIED WITH CAVEATS" } else { "VERIFIED" };
    let records = count(sequences.iter().map(|it| it.numbers.count()).sum(), "record");
    let mut lines = vec![format!("{word}: the proof has {records}, each as its node sealed it.")];
    lines.extend(sequences.iter().take(MAX_SEQUENCES).map(|it| format!("  {}", of_sequence(it, compromised_at))));
    if sequences.len() > MAX_SEQUENCES {
        lines.push(format!(
            "  and {}; `verify --json` lists all.",
            count((sequences.len() - MAX_SEQUENCES) as u64, "more range")
        ));
    }
    for (node, provenance) in BTreeMap::from_iter(sequences.iter().map(|it| (&it.node, it.provenance))) {
        let enrolled = if provenance.is_by_delegate { format!(". Enrolled {BY_DELEGATE}") } else { String::new() };
        lines.push(format!("Back end of {node}: {}{enrolled}.", describe_backend(provenance.backend, None)));
    }
    lines.push(format!("Fleet: {fleet}"));
    lines.join("\n")
}

fn of_sequence(sequence: &Sequence, compromised_at: Option<Timestamp>) -> String {
    let Sequence { node, source, numbers, times: [first, last], witness, .. } = sequence;
    let mut sentences = vec![match numbers.count() {
        1 => format!("{node}, {source} record {numbers}, sealed at {}.", precise(*first)),
        _ => format!(
            "{node}, {source} record {numbers}: all that it sealed between the first at {} and the last at {}.",
            precise(*first),
            precise(*last)
        ),
    }];
    sentences.push(match witness {
        Some((name, at)) => {
            let side = |taken| if *at < taken { ", before the compromise" } else { ", after the compromise" };
            format!("{name} had a copy by {}{}.", time(*at), compromised_at.map_or("", side))
        }
        None => "No witness is here for the last, so only the node's own key vouches for it.".into(),
    });
    sentences.extend(sequence.is_recovered.then(|| "Some were found unsigned after a crash.".into()));
    sentences.extend(
        sequence
            .has_drops
            .then(|| "The node says that a source lost records meanwhile, before it could seal them.".into()),
    );
    sentences.extend(
        sequence
            .has_crash
            .then(|| "The node crashed or was killed meanwhile, and sealed nothing while it was down.".into()),
    );
    sentences.join(" ")
}

pub(crate) fn as_json(excerpt: &Excerpt, sequences: &[Sequence], fleet: &Digest) -> String {
    let of_sequence = |it: &Sequence| {
        json!({
            "node": it.node.name, "generation": it.node.generation, "backend": it.provenance.backend,
            "by_delegate": it.provenance.is_by_delegate, "source": it.source, "first": it.numbers.first(),
            "last": it.numbers.last(), "first_time": precise(it.times[0]), "last_time": precise(it.times[1]),
            "witness": it.witness.as_ref().map(|(name, time)| json!({"name": name, "time": precise(*time)})),
            "recovered": it.is_recovered, "dropped": it.has_drops, "crashed": it.has_crash,
        })
    };
    let records = excerpt.links().flat_map(|link| {
        let header = link.header();
        link.records().iter().map(move |it| {
            json!({"node": header.node.name, "generation": header.node.generation, "block": header.number,
                "source": it.source, "number": it.number, "time": precise(it.time), "record": Bytes::of(&it.record)})
        })
    });
    let verdict =
        if sequences.iter().any(Sequence::has_caveats) { Verdict::VerifiedWithCaveats } else { Verdict::Verified };
    let ranges = Value::from_iter(sequences.iter().map(of_sequence));
    json!({"version": 1, "verdict": verdict, "fleet": fleet, "ranges": ranges, "records": Value::from_iter(records)})
        .to_string()
}
