//! `verify` of a whole case.

use std::path::Path;

use anyhow::Result;
use custos_evidence::Digest;
use custos_host::cli::terminal::{Outcome, count, list, table, time};
use custos_host::cli::when::precise;
use serde_json::{Value, json};

use super::Case;
use crate::{summary, verdict};

pub(crate) fn verify(dir: &Path, fleet_id: Digest, as_json: bool) -> Result<(String, Outcome)> {
    let (case, mut rows, mut objects, mut with_findings) = (Case::open(dir, fleet_id)?, Vec::new(), Vec::new(), 0);
    for (node, listed) in case.bundles() {
        let (account, seal) = case.read(node, |_| Ok(()))?;
        with_findings += u64::from(account.verdict().is_finding());
        rows.push([node.to_string(), verdict::headline(&account)]);
        if as_json {
            let mut object: Value = serde_json::from_str(&summary::of_bundle(&account, &fleet_id, Some(&seal))?)?;
            object["node"] = json!(node);
            object["sha256"] = json!(listed.sha256);
            objects.push(object);
        }
    }
    let manifest = &case.manifest;
    let is_whole = with_findings == 0 && manifest.lacking.is_empty() && !rows.is_empty();
    let outcome = Outcome::finding_if(!is_whole);
    if as_json {
        let (verdict, signed) = (if is_whole { "verified" } else { "incomplete" }, precise(manifest.time));
        let (reader, lacking) = (&manifest.reader, &manifest.lacking);
        let object = json!({"version": 1, "verdict": verdict, "fleet": fleet_id, "reader": reader, "signed": signed, "lacking": lacking, "bundles": objects});
        return Ok((object.to_string(), outcome));
    }
    let bundles = count(rows.len() as u64, "bundle");
    let mut text = match is_whole {
        true => format!("VERIFIED: the case has {bundles}, and every block in them is genuine."),
        false => format!("INCOMPLETE: the case has {bundles}, {with_findings} of them with gaps or findings."),
    };
    if !manifest.lacking.is_empty() {
        text += &format!(" It still lacks {}.", list(&manifest.lacking, 20));
    }
    let signer = format!("The reader {} signed its manifest at {}.", manifest.reader, time(manifest.time));
    Ok((
        format!("{text}\n\n{}\n\n{signer} `verify` of one bundle has its details.", table(["NODE", "VERDICT"], rows)),
        outcome,
    ))
}
