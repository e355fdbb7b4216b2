//! Verdicts as JSON. The fields are in `docs/commands.md`, and are never renamed or removed.

use anyhow::Result;
use base64::Engine;
use custos_evidence::Digest;
use custos_evidence::bundle::{Account, End, LogAccount, Seal, Verdict};
use custos_evidence::proof::{Inclusion, Proof, Provenance};
use custos_host::cli::when::precise;
use serde::Serialize;
use serde_json::{Value, json};

use crate::bundle_file::Failed;

/// A record, exactly: as text if it is UTF-8.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Bytes<'a> {
    Text(&'a str),
    Base64(String),
}

impl<'a> Bytes<'a> {
    pub(crate) fn of(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes)
            .map_or_else(|_| Self::Base64(base64::engine::general_purpose::STANDARD.encode(bytes)), Self::Text)
    }
}

pub(crate) fn of_bundle(account: &Account, fleet: &Digest, seal: Option<&Seal>) -> Result<String> {
    let inquiry = account.inquiry.unwrap_or_default();
    Ok(serde_json::to_string(&json!({
        "version": 1,
        "verdict": account.verdict(),
        "fleet": fleet,
        "reader": seal.map(|seal| &seal.reader),
        "fetched": seal.map(|seal| precise(seal.time)),
        "since": inquiry.window.map(|window| precise(window.since)),
        "until": inquiry.window.map(|window| precise(window.until)),
        "compromised_at": inquiry.compromised_at.map(precise),
        "logs": Vec::from_iter(account.logs.iter().map(|log| of_log(log, account.end_of(log)))),
    }))?)
}

pub(crate) fn of_proof(proof: &Proof, provenance: Provenance, fleet: &Digest) -> Result<String> {
    let Inclusion { header, source, number, time, record, .. } = &proof.inclusion;
    let (header, receipts) = (header.unchecked(), proof.receipts.iter().map(|receipt| receipt.unchecked()));
    Ok(serde_json::to_string(&json!({
        "version": 1,
        "verdict": if proof.has_caveats() { Verdict::VerifiedWithCaveats } else { Verdict::Verified },
        "fleet": fleet,
        "node": header.node.name,
        "generation": header.node.generation,
        "backend": provenance.backend,
        "by_delegate": provenance.is_by_delegate,
        "block": header.number,
        "source": source,
        "number": number,
        "time": precise(*time),
        "record": Bytes::of(record),
        "witnesses": Vec::from_iter(receipts.map(|it| json!({"name": it.auditor.name, "time": precise(it.time)}))),
    }))?)
}

pub(crate) fn of_failure(failed: &Failed) -> String {
    json!({"version": 1, "verdict": "failed", "at_byte": failed.at_byte, "reason": failed.error.to_string()})
        .to_string()
}

fn of_log(log: &LogAccount, end: End) -> Value {
    let gaps = log.gaps.iter().map(|gap| {
        let records = gap.records.iter().map(|(source, it)| json!({"source": source, "first": it.first(), "last": it.last()}));
        json!({"cause": gap.cause, "blocks": gap.blocks, "records": Vec::from_iter(records), "after": gap.after.map(precise), "before": gap.before.map(precise)})
    });
    let drops = log.drops.iter().map(|drop| {
        let event = drop.event.as_ref();
        json!({"cause": "dropped", "block": drop.block, "before": precise(drop.time), "source": event.map(|it| &it.source),
            "count": event.map(|it| it.records), "detail": event.map(|it| &it.detail)})
    });
    let unplaced = log.unplaced.iter().map(
        |(source, it, blocks)| json!({"source": source, "first": it.first(), "last": it.last(), "blocks": blocks}),
    );
    let open_end = log.has_open_end.then(|| json!({"cause": "unknown", "after": log.known_until().map(precise)}));
    let sources = log.sources.iter().filter(|(source, _)| !source.is_own_source()).map(|(source, it)| {
        json!({"source": source, "records": it.records, "first": it.numbers.first(), "last": it.numbers.last(),
            "last_before_compromise": log.before_compromise.get(source)})
    });
    let findings = log
        .findings
        .values()
        .map(|it| json!({"kind": it.kind, "blocks": it.blocks, "time": precise(it.time), "detail": it.detail}));
    let witnesses = log
        .witnesses
        .iter()
        .map(|(name, it)| json!({"name": name, "block": it.block, "block_before_compromise": it.before_compromise}));
    json!({
        "node": log.node.name,
        "generation": log.node.generation,
        "backend": log.backend,
        "attested": log.attested.is_some(),
        "by_delegate": log.is_by_delegate,
        "recovered": log.recovered,
        "unplaced": Vec::from_iter(unplaced),
        "known_until": log.known_until().map(precise),
        "blocks": log.span(),
        "earliest": log.times.map(|(earliest, _)| precise(earliest)),
        "latest": log.times.map(|(_, latest)| precise(latest)),
        "end": end,
        "head": log.head.map(|head| precise(head.time)),
        "sources": Vec::from_iter(sources),
        "witnesses": Vec::from_iter(witnesses),
        "gaps": Vec::from_iter(gaps.chain(drops).chain(open_end)),
        "findings": Vec::from_iter(findings),
    })
}
