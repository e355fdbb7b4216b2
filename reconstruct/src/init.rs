//! `custos-reconstruct init`.

use std::path::PathBuf;

use anyhow::Result;
use custos_evidence::Name;
use custos_evidence::enrolment::PartyKind;
use custos_host::READER_KEY_FILE;
use custos_host::fleet::fleet_file::FleetFile;
use custos_host::fleet::joining;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A new folder for the key. Give it to `fetch` as --dir
    #[arg(long)]
    dir: PathBuf,
    /// The reader's name, which every bundle that it fetches will bear
    #[arg(long)]
    name: Name,
    /// The fleet's public file
    #[arg(long, value_name = "FILE")]
    fleet: PathBuf,
}

pub(crate) fn run(Options { dir, name, fleet }: Options) -> Result<()> {
    joining::prepare(&dir, READER_KEY_FILE, &FleetFile::read(&fleet)?, PartyKind::Reader, name, None)
}
