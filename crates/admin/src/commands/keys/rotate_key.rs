//! `custos-admin rotate-key`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use custos_host::cli::terminal::note;
use custos_host::fleet::key_file;

use crate::commands::keys::keyring;
use crate::commands::signing::{Joined, KeyOption, sign_next};
use crate::folder::Folder;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Where to put the new key. If the file exists, that key is used, so an interrupted change can be repeated
    #[arg(long, value_name = "FILE")]
    new_key: PathBuf,
    #[command(flatten)]
    key: KeyOption,
}

pub(crate) fn run(folder: &Folder, Options { new_key: path, key }: Options) -> Result<()> {
    folder.config()?;
    // It is on disk before any roster depends on it.
    let new_key = key_file::read_or_create_key(&path).context("cannot make the new key")?;
    let public = new_key.public();
    let changed = sign_next(folder, key.to("rotate-key"), Some(new_key), Joined::TakeOver, |roster, _, _| {
        let mut earlier = roster.fleet_keys();
        let was_replaced = public != roster.signing_key() && earlier.any(|key| key == public);
        ensure!(!was_replaced, "{} is a key that this fleet has replaced; name a new file", path.display());
        let mut members = roster
            .readers
            .iter()
            .chain(&roster.collectors)
            .map(|party| party.key)
            .chain(roster.nodes.iter().map(|node| node.transport_key));
        ensure!(!members.any(|key| key == public), "{} is a member's key; name a new file", path.display());
        Ok(())
    })?;
    match changed {
        None => note(format_args!("{} is the fleet's key already; nothing changed.", path.display())),
        Some(signed) => {
            note(format_args!(
                "From roster version {}, only {} can sign. Give it with --key, back it up, and destroy the old one. \
                 Copies of fleet.toml still verify its bundles.",
                signed.fleet.roster().version,
                path.display()
            ));
            keyring::tell_of_epoch(&signed.fleet);
        }
    }
    Ok(())
}
