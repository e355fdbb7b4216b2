//! `custos-admin new-epoch`.

use anyhow::{Context, Result};

use crate::commands::keys::keyring;
use crate::commands::signing::{KeyOption, change_roster_and_terms};
use crate::folder::Folder;

pub(crate) fn run(folder: &Folder, key: KeyOption) -> Result<()> {
    let signed = change_roster_and_terms(folder, key.to("new-epoch"), |roster, terms| {
        let terms = terms.as_mut().filter(|terms| terms.encryption.is_on);
        let terms = terms.context("the fleet does not encrypt; `custos-admin set --encryption on` begins that")?;
        keyring::begin_epoch(terms, roster)?;
        keyring::ensure_room(terms)
    })?;
    signed.iter().for_each(|signed| keyring::tell_of_epoch(&signed.fleet));
    Ok(())
}
