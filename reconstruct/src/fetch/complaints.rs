//! Telling the collectors of blocks that do not decrypt, which only a reader can find.

use std::collections::BTreeSet;

use anyhow::Result;
use custos_client::reader::Reader;
use custos_client::unread;
use custos_evidence::Name;
use custos_evidence::reading::{Cause, Unread};
use custos_host::cli::terminal::{list, note};
use custos_protocol::wire::Complaint;

/// For each log. One is enough for the alert, and a taken host can spoil any number.
const MAX_COMPLAINTS: usize = 64;

#[derive(Default)]
pub(super) struct Complaints {
    made: usize,
    is_keyring_current: bool,
    has_named_the_cure: bool,
    has_named_replaced_terms: bool,
    untold: BTreeSet<Name>,
}

impl Complaints {
    /// Fails if this reader's keyring is out of date.
    pub(super) async fn make(&mut self, reader: &Reader, block: &Unread) -> Result<()> {
        let Some(complaint) = Complaint::about(block) else {
            if !std::mem::replace(&mut self.has_named_the_cure, true) {
                note(format_args!("The log has a gap, because {}.", unread::lack_of_key(reader, block)));
            }
            return Ok(());
        };
        if matches!(block.cause, Cause::UnknownEpoch) && !std::mem::replace(&mut self.is_keyring_current, true) {
            unread::ensure_keyring_is_current(reader, block).await?;
        }
        if matches!(complaint, Complaint::Unreadable { .. }) {
            unread::ensure_keyring_is_the_only_one(reader, block)?;
            let has_changed_keys = !reader.fleet().roster().successions.is_empty();
            if has_changed_keys && !std::mem::replace(&mut self.has_named_replaced_terms, true) {
                note(format_args!(
                    "The envelope of block {} gives no key. If any node's folder has a file terms.replaced-…, the node \
                     may be honest: copy that to this reader's folder, and fetch again.",
                    block.header.number
                ));
            }
        }
        if self.made == MAX_COMPLAINTS || self.untold.len() == reader.fleet().active_collectors().count() {
            return Ok(());
        }
        self.made += 1;
        let mut untold = unread::complain(reader, &complaint).await;
        untold.retain(|collector| self.untold.insert(collector.clone()));
        if !untold.is_empty() {
            note(format_args!(
                "Could not tell {} that block {} does not decrypt.",
                list(untold, 8),
                block.header.number
            ));
        }
        Ok(())
    }
}
