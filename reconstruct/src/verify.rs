//! `custos-reconstruct verify`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use custos_evidence::bundle::{Account, MAGIC, MAX_ENTRY_BYTES, PREAMBLE_BYTES, Seal, Verifier};
use custos_evidence::{Digest, Error};
use custos_host::fleet_file::{FLEET_FILE, FleetFile};
use custos_host::terminal::{self, Outcome};

use crate::{output, verdict};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The fleet's public file. Get it from the administrator, not with the bundle
    #[arg(long, value_name = "FILE", default_value_os_t = Path::new(custos_host::DEFAULT_ADMIN_DIR).join(FLEET_FILE))]
    fleet: PathBuf,
    /// A file that `fetch --bundle` wrote
    bundle: PathBuf,
}

struct Fault {
    at_byte: u64,
    error: Error,
}

pub(crate) fn run(Options { fleet, bundle }: Options) -> Result<Outcome> {
    let fleet_id = FleetFile::read(&fleet)?.id();
    let checked = File::open(&bundle).and_then(|file| check(file, fleet_id));
    match checked.with_context(|| format!("cannot read {}", bundle.display()))? {
        Ok((account, seal)) => {
            terminal::print(verdict::describe(&account))?;
            terminal::print(format_args!(
                "Fetched by {} at {}, from fleet {fleet_id}.",
                seal.reader,
                terminal::time(seal.time)
            ))?;
            Ok(verdict::outcome(&account))
        }
        Err(Fault { error: error @ Error::NewerFormat(_), .. }) => bail!("cannot check {}: {error}", bundle.display()),
        Err(Fault { at_byte, error }) => {
            let cure = if error == Error::OtherFleet { "; is --fleet the right file?" } else { "." };
            terminal::print(format_args!(
                "FAILED: {} proves nothing. At byte {at_byte}, {error}{cure}",
                bundle.display()
            ))?;
            Ok(Outcome::Finding)
        }
    }
}

fn check(file: File, fleet_id: Digest) -> std::io::Result<Result<(Account, Seal), Fault>> {
    let progress = output::progress_bar(file.metadata()?.len(), "{bar:40} {bytes}/{total_bytes}, {eta} left");
    let (mut file, mut bytes) = (BufReader::new(progress.wrap_read(file)), Vec::new());
    let read = |file: &mut BufReader<_>, size: usize, bytes: &mut Vec<u8>| {
        bytes.clear();
        file.take(size as u64).read_to_end(bytes).map(|read| read == size)
    };
    read(&mut file, PREAMBLE_BYTES, &mut bytes)?;
    let mut verifier = match Verifier::begin(&bytes, fleet_id) {
        Ok(verifier) => verifier,
        Err(error) => {
            return Ok(Err(Fault { at_byte: if bytes.starts_with(MAGIC) { MAGIC.len() as u64 } else { 0 }, error }));
        }
    };
    let mut at_byte = PREAMBLE_BYTES as u64;
    while !file.fill_buf()?.is_empty() {
        read(&mut file, 4, &mut bytes)?;
        let checked = match bytes.first_chunk().map(|size| u32::from_be_bytes(*size) as usize) {
            Some(size) if size > MAX_ENTRY_BYTES => Err(Error::TooLarge(MAX_ENTRY_BYTES)),
            Some(size) if read(&mut file, size, &mut bytes)? => verifier.entry(&bytes),
            _ => Err(Error::Invalid("it ends in the middle of an entry".into())),
        };
        if let Err(error) = checked {
            return Ok(Err(Fault { at_byte, error }));
        }
        at_byte += 4 + bytes.len() as u64;
    }
    Ok(verifier.finish().map_err(|error| Fault { at_byte, error }))
}
