//! `custos-reconstruct verify`.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use custos_evidence::Digest;
use custos_evidence::excerpt::{self, Excerpt, MAX_EXCERPT_BYTES};
use custos_evidence::proof::{self, MAX_PROOF_BYTES, Proof};
use custos_host::cli::terminal::{self, Outcome};

use crate::bundle_file::{self, BundleFile, Failed, Trust};
use crate::prove::describe;
use crate::{summary, verdict};

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    trust: Trust,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// A file that `fetch --bundle`, `evidence` or `prove` wrote, or the folder of a case
    file: PathBuf,
}

pub(crate) fn run(Options { trust, json, file }: &Options) -> Result<Outcome> {
    let (text, outcome) = match check(file, trust.fleet_id()?, *json) {
        Ok(checked) => checked,
        Err(error) => {
            let failed = error.downcast::<Failed>()?;
            (if *json { summary::of_failure(&failed) } else { failed.to_string() }, Outcome::Finding)
        }
    };
    terminal::print(text).map(|()| outcome)
}

pub(crate) fn check(path: &Path, fleet_id: Digest, as_json: bool) -> Result<(String, Outcome)> {
    if path.is_dir() {
        return crate::case::verification::verify(path, fleet_id, as_json);
    }
    let (file, mut bytes) = (bundle_file::open(path)?, Vec::new());
    let read = |size: usize, bytes: &mut Vec<u8>| {
        (&file).take(size as u64).read_to_end(bytes).with_context(|| format!("cannot read {}", path.display()))
    };
    read(proof::MAGIC.len(), &mut bytes)?;
    if bytes == proof::MAGIC {
        read(1, &mut bytes)?;
        // The excerpt's decoder names the newest version that this release knows.
        if bytes.last().is_some_and(|version| bytes.len() > proof::MAGIC.len() && *version >= excerpt::VERSION) {
            read(MAX_EXCERPT_BYTES, &mut bytes)?;
            let (excerpt, sequences) =
                Excerpt::open(&bytes, &fleet_id).map_err(|error| bundle_file::failure(path, None, error))?;
            let describe = if as_json { describe::as_json } else { describe::in_full };
            return Ok((describe(&excerpt, &sequences, &fleet_id), Outcome::AllIsWell));
        }
        read(MAX_PROOF_BYTES, &mut bytes)?;
        let (proof, provenance) =
            Proof::open(&bytes, &fleet_id).map_err(|error| bundle_file::failure(path, None, error))?;
        let text = if as_json {
            summary::of_proof(&proof, provenance, &fleet_id)?
        } else {
            verdict::describe_proof(&proof, provenance, &fleet_id, None)
        };
        return Ok((text, Outcome::AllIsWell));
    }
    let (account, seal) = BundleFile::read(path, file, &bytes, Some(fleet_id))?.finish()?;
    let text = match as_json {
        true => summary::of_bundle(&account, &fleet_id, Some(&seal))?,
        false => format!("{}\n{}", verdict::describe(&account), verdict::describe_seal(&seal, &fleet_id)),
    };
    Ok((text, Outcome::finding_if(account.verdict().is_finding())))
}
