//! Reading a bundle, entry by entry, with each verified as it comes.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::bundle::{Account, Checked, MAGIC, MAX_ENTRY_BYTES, PREAMBLE_BYTES, Prechecked, Seal, Verifier};
use custos_evidence::{Digest, Error};
use custos_host::cli::terminal::{self, Outcome};
use custos_host::fleet::fleet_file::{FLEET_FILE, FleetFile};
use indicatif::ProgressBarIter;

use crate::case::manifest;
use crate::prechecks::{PARCEL_BYTES, Prechecks};
use crate::{output, verdict};

/// Which fleet a file has to be from.
#[derive(clap::Args)]
pub(crate) struct Trust {
    /// The fleet's public file. Get it from the administrator, not with the bundle
    #[arg(long, value_name = "FILE", default_value_os_t = Path::new(custos_host::DEFAULT_ADMIN_DIR).join(FLEET_FILE))]
    fleet: PathBuf,
    /// The fleet's fingerprint, in the place of that file
    #[arg(long, value_name = "HEX", conflicts_with = "fleet", value_parser = parse_fingerprint)]
    fingerprint: Option<Digest>,
}

/// A file that proves nothing. It is a finding, and not a failure of the command.
#[derive(Debug)]
pub(crate) struct Failed {
    pub(crate) path: PathBuf,
    pub(crate) at_byte: Option<u64>,
    pub(crate) error: Error,
}

/// Nothing that it gives may be shown before [`BundleFile::finish`] has succeeded, in this reading or an earlier one.
pub(crate) struct BundleFile {
    pub(crate) verifier: Verifier,
    path: PathBuf,
    file: BufReader<ProgressBarIter<File>>,
    prechecks: Prechecks,
    /// What ended the reading ahead. It counts only when all before it has been verified.
    end: Option<Result<Option<Error>>>,
    at_byte: u64,
}

impl Trust {
    pub(crate) fn in_fleet(fleet_id: Digest) -> Self {
        Self { fleet: PathBuf::new(), fingerprint: Some(fleet_id) }
    }

    pub(crate) fn fleet_id(&self) -> Result<Digest> {
        let from_file =
            || Ok(FleetFile::read(&self.fleet).context("give the fleet's file with --fleet, or --fingerprint")?.id());
        self.fingerprint.map_or_else(from_file, Ok)
    }
}

impl BundleFile {
    pub(crate) fn open(path: &Path, fleet_id: Option<Digest>) -> Result<Self> {
        Self::read(path, open(path)?, &[], fleet_id)
    }

    /// `taken` has been read from the file already, and is no more than a preamble.
    pub(crate) fn read(path: &Path, file: File, taken: &[u8], fleet_id: Option<Digest>) -> Result<Self> {
        let progress = output::progress_bar(file.metadata()?.len(), "{bar:40} {bytes}/{total_bytes}, {eta} left");
        let (mut file, mut bytes) = (BufReader::new(progress.wrap_read(file)), taken.to_vec());
        let rest = (PREAMBLE_BYTES - taken.len()) as u64;
        file.by_ref().take(rest).read_to_end(&mut bytes).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(
            !bytes.starts_with(custos_evidence::proof::MAGIC),
            "{} is a proof of some records; give a bundle",
            path.display()
        );
        ensure!(!bytes.starts_with(manifest::MAGIC), "{} is the manifest of a case; name its folder", path.display());
        let at_byte = if bytes.starts_with(MAGIC) { MAGIC.len() as u64 } else { 0 };
        let verifier = Verifier::begin(&bytes, fleet_id).map_err(|error| failure(path, Some(at_byte), error))?;
        Ok(Self {
            verifier,
            path: path.into(),
            file,
            prechecks: Prechecks::default(),
            end: None,
            at_byte: PREAMBLE_BYTES as u64,
        })
    }

    pub(crate) fn next(&mut self) -> Result<Option<Checked>> {
        if !self.prechecks.is_running() {
            self.prechecks = Prechecks::start(|| self.verifier.prechecker());
        }
        while self.prechecks.wants_more() && self.end.is_none() {
            let mut size = 0;
            let parcel = std::iter::from_fn(|| {
                (size < PARCEL_BYTES).then(|| self.read_entry())?.inspect(|it| size += 4 + it.len())
            });
            let parcel = parcel.collect();
            self.prechecks.send(parcel);
        }
        let Some(entry) = self.prechecks.next()?.or_else(|| self.read_entry().map(Prechecked::from)) else {
            let flaw = self.end.replace(Ok(None)).transpose()?.flatten();
            return flaw.map_or(Ok(None), |error| Err(failure(&self.path, Some(self.at_byte), error)));
        };
        let size = 4 + entry.size() as u64;
        let checked =
            self.verifier.prechecked_entry(entry).map_err(|error| failure(&self.path, Some(self.at_byte), error))?;
        self.at_byte += size;
        Ok(Some(checked))
    }

    /// Verifies the rest.
    pub(crate) fn finish(mut self) -> Result<(Account, Seal)> {
        while self.next()?.is_some() {}
        self.verifier.finish().map_err(|error| failure(&self.path, Some(self.at_byte), error))
    }

    fn read_entry(&mut self) -> Option<Vec<u8>> {
        if self.end.is_some() {
            return None;
        }
        match read_entry(&mut self.file).with_context(|| format!("cannot read {}", self.path.display())) {
            Ok(Ok(Some(entry))) => return Some(entry),
            end => self.end = Some(end.map(Result::err)),
        }
        None
    }
}

/// `None` at the end of the file.
fn read_entry(file: &mut impl Read) -> io::Result<Result<Option<Vec<u8>>, Error>> {
    let mut read = |size: usize| {
        let mut bytes = Vec::with_capacity(size);
        file.by_ref().take(size as u64).read_to_end(&mut bytes).map(|_| bytes)
    };
    let (opening, cut_short) = (read(4)?, || Error::Invalid("it ends in the middle of an entry".into()));
    Ok(match opening.first_chunk().map(|size| u32::from_be_bytes(*size) as usize) {
        None if opening.is_empty() => Ok(None),
        None => Err(cut_short()),
        Some(size) if size > MAX_ENTRY_BYTES => Err(Error::TooLarge(MAX_ENTRY_BYTES)),
        Some(size) => Some(read(size)?).filter(|entry| entry.len() == size).map(Some).ok_or_else(cut_short),
    })
}

pub(crate) fn open(path: &Path) -> Result<File> {
    if path.is_dir() {
        bail!("{} is a folder; name a file, such as one of a case's bundles", path.display());
    }
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

/// A newer format is no finding.
pub(crate) fn failure(path: &Path, at_byte: Option<u64>, error: Error) -> anyhow::Error {
    match error {
        Error::NewerFormat(_) => anyhow::anyhow!("cannot check {}: {error}", path.display()),
        error => Failed { path: path.into(), at_byte, error }.into(),
    }
}

/// Turns a file that has failed into exit status 1.
pub(crate) fn as_finding(result: Result<Outcome>) -> Result<Outcome> {
    result.or_else(|error| {
        terminal::note(error.downcast::<Failed>()?);
        Ok(Outcome::Finding)
    })
}

/// For commands that work on a bundle's records, whose user must not take those for all that there were.
pub(crate) fn warn_if_lacking(account: &Account) {
    warning(account).iter().for_each(terminal::note);
}

pub(crate) fn warning(account: &Account) -> Option<String> {
    let gaps = if account.has_gaps() { " Records are absent, so this result may be incomplete." } else { "" };
    (account.verdict().is_finding() || account.has_unknown_end())
        .then(|| format!("{}{gaps} `verify` has the details.", verdict::headline(account)))
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.at_byte.map_or("Reason:".into(), |byte| format!("At byte {byte},"));
        let cure = if self.error == Error::OtherFleet { "; is --fleet or --fingerprint the right one?" } else { "." };
        write!(f, "FAILED: {} proves nothing. {place} {}{cure}", self.path.display(), self.error)
    }
}

impl std::error::Error for Failed {}

/// It may be written in groups.
fn parse_fingerprint(text: &str) -> Result<Digest, Error> {
    text.replace(|it: char| it.is_whitespace() || it == ':' || it == '-', "").parse()
}
