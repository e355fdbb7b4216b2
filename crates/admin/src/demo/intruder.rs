//! The demo's intruder, who knows the store's format and leaves no broken checksum behind.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use custos_evidence::NodeId;
use custos_evidence::block::{Block, compress, decompress};
use custos_evidence::body::MAX_BODY_BYTES;
use custos_evidence::encoding::decode;
use custos_store::{LOG_DIR, Store};

pub(super) const TRACE: &str = "type=EXECVE msg=audit(1700000000.000:9001): argc=2 a0=\"cat\" a1=\"/etc/shadow\"\n";
pub(super) const COVER: &str = "type=EXECVE msg=audit(1700000000.000:9001): argc=2 a0=\"cat\" a1=\"/etc/shells\"\n";

/// Writes the node's log anew with [`COVER`] for [`TRACE`] in its last block, and gives that block's number.
pub(super) fn edit_trace(dir: &Path, name: &str) -> Result<u64> {
    let (node, scratch) = (NodeId { name: name.parse()?, generation: 1 }, dir.join("forged"));
    let (real, forged) = (Store::open(dir)?, Store::open(&scratch)?);
    let last = real.log.highest_header(&node)?.context("the log is empty")?.unchecked().number;
    for number in 1..=last {
        let encoded = real.log.read(&node, number)?.ok().context("the log has a hole")?;
        let block: Block<'_> = decode(&encoded)?;
        if number < last {
            forged.log.put(&block)?;
            continue;
        }
        let mut body = decompress(block.compressed_body, MAX_BODY_BYTES)?;
        let place = body.len().checked_sub(TRACE.len()).filter(|place| body[*place..] == *TRACE.as_bytes());
        body.splice(place.context("the last block does not end with the trace")?.., COVER.bytes());
        forged.log.put(&Block { header: block.header, compressed_body: &compress(&body)? })?;
    }
    drop((real, forged));
    fs::remove_dir_all(dir.join(LOG_DIR))?;
    fs::rename(scratch.join(LOG_DIR), dir.join(LOG_DIR))?;
    Ok(last)
}
