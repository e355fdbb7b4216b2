//! The order in which a block becomes durable, and what a start does with a commit that a crash cut short.

use anyhow::Result;
use custos_enclave::{Gate, Keying, Started};
use custos_evidence::block;
use custos_evidence::body::{self, MAX_BODY_BYTES, Run};
use custos_evidence::envelope::{BodyKey, EncryptedBody, hash_ciphertext};
use custos_evidence::header::{Flags, Header};
use custos_evidence::stored::StoredBlock;
use serde_json::json;

use crate::host::Shelf;

/// Nobody hears of a header before the last step is done, so no crash can put two headers with one number into the
/// world. A step that fails is tried again until it succeeds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CommitStep {
    /// [`Shelf::begin_block`].
    SyncBody,
    /// The sealed state, with the signed header and the sources' positions, replaces the old one. This is the commit
    /// point.
    ReplaceState,
    /// [`Shelf::finish_block`].
    AddHeader,
}

impl CommitStep {
    pub const IN_ORDER: [Self; 3] = [Self::SyncBody, Self::ReplaceState, Self::AddHeader];
}

pub struct Recovery {
    /// How many unsigned records were taken into the start block.
    pub records: u64,
    /// To be recorded next, with these flags.
    pub start_event: serde_json::Value,
    pub flags: Flags,
}

/// Gives the body as it is to be stored. `header` is the one that the enclave has just signed for it.
pub fn pack_body(enclave: &mut dyn Gate, header: &Header, body: &[u8]) -> Result<Vec<u8>> {
    let compressed = block::compress(body)?;
    if !header.is_encrypted() {
        return Ok(compressed);
    }
    let Keying { key, nonce } = enclave.body_key()?;
    let ciphertext = key.encrypt(compressed, nonce)?;
    let envelope = enclave.sign_envelope(hash_ciphertext(&ciphertext))?;
    Ok(EncryptedBody::encode_in_place(&envelope, ciphertext))
}

/// The header that would say whether it is encrypted was never stored. The key opens it only if it is.
fn unpack_unsigned_body(stored: &[u8], key: &BodyKey) -> Option<Vec<u8>> {
    let decrypted = EncryptedBody::decode(stored).ok().and_then(|body| key.decrypt(body.ciphertext));
    // Half a mebibyte stays free for the start record. No body that a node wrote comes near this.
    block::decompress(decrypted.as_deref().unwrap_or(stored), MAX_BODY_BYTES - (512 << 10)).ok()
}

/// Completes a block that had passed its commit point, and offers `take` the runs of one that had not.
///
/// `key` is the started enclave's. `take` adds the run to the open block and says so, unless the run's source will read it again.
pub fn recover(
    log: &dyn Shelf,
    started: &Started,
    key: &BodyKey,
    mut take: impl FnMut(&Run<'_>) -> bool,
) -> Result<Recovery> {
    let head = started.last_header.as_ref().map_or(0, |header| header.unchecked().number);
    let unsigned = log.unsigned_bodies(head)?;
    if let Some((header, body)) = started.last_header.clone().zip(unsigned.get(&head)) {
        log.finish_block(&StoredBlock { header, body })?;
    }
    let tail = unsigned.get(&(head + 1)).and_then(|body| unpack_unsigned_body(body, key));
    let runs = tail.iter().flat_map(|body| body::parse(body)).flat_map(|(_, runs)| runs.map_while(Result::ok));
    // The node's own events are left out, because what they say never came about.
    let taken = runs.filter(|run| !run.source.is_own_source() && take(run));
    let records = taken.map(|run| run.records().count() as u64).sum();
    let start_event = json!({"event": "start", "boot": started.boot, "unclean": started.unclean, "recovered": records});
    Ok(Recovery { records, start_event, flags: Flags::NONE.with(Flags::RECOVERED, records > 0) })
}
