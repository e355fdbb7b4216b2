//! The demo's intruder, who knows the store's format and leaves no broken checksum behind.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use custos_evidence::NodeId;
use custos_evidence::block::compress;
use custos_evidence::envelope::{BodyKey, EncryptedBody};
use custos_evidence::stored::StoredBlock;
use custos_store::{LOG_DIR, REPLICAS_DIR, Store};

pub(super) const TRACE: &str = "type=EXECVE msg=audit(1700000000.000:9001): argc=2 a0=\"cat\" a1=\"/etc/shadow\"\n";
pub(super) const COVER: &str = "type=EXECVE msg=audit(1700000000.000:9001): argc=2 a0=\"cat\" a1=\"/etc/shells\"\n";

/// The holder's copy of one block, if it has one. Its daemon goes on running, so this works on a copy of the files.
pub(super) fn steal_replica(holder: &Path, origin: &NodeId, number: u64) -> Result<Option<Vec<u8>>> {
    let loot = holder.with_added_extension("loot");
    fs::create_dir_all(loot.join(REPLICAS_DIR))?;
    for segment in fs::read_dir(holder.join(REPLICAS_DIR))? {
        let segment = segment?;
        fs::copy(segment.path(), loot.join(REPLICAS_DIR).join(segment.file_name()))?;
    }
    let block = Store::open(&loot)?.replicas.read(origin, number)?.ok();
    Ok(block)
}

/// Writes the node's log anew with [`COVER`] in the place of its last block's body, and gives that block's number.
pub(super) fn edit_trace(dir: &Path, node: &NodeId) -> Result<u64> {
    let scratch = dir.join("forged");
    let (real, forged) = (Store::open(dir)?, Store::open(&scratch)?);
    let last = real.log.highest_header(node)?.context("the log is empty")?.unchecked().number;
    for number in 1..=last {
        let encoded = real.log.read(node, number)?.ok().context("the log has a hole")?;
        let block = StoredBlock::decode(&encoded)?;
        if number < last {
            forged.log.put(&block)?;
            continue;
        }
        let own_key = BodyKey(custos_host::random()?.into());
        let ciphertext = own_key.encrypt(compress(COVER.as_bytes())?, custos_host::random()?)?;
        let body = EncryptedBody { ciphertext: &ciphertext, ..EncryptedBody::decode(block.body)? }.encode();
        forged.log.put(&StoredBlock { header: block.header, body: &body })?;
    }
    drop((real, forged));
    fs::remove_dir_all(dir.join(LOG_DIR))?;
    fs::rename(scratch.join(LOG_DIR), dir.join(LOG_DIR))?;
    Ok(last)
}
