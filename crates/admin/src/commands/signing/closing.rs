//! Finding the last header of a key generation, to pin it in the roster.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use custos_evidence::header::{BlockId, SignedHeader};
use custos_evidence::pass::Pass;
use custos_evidence::roster::Roster;
use custos_evidence::terms::{Beginning, Terms};
use custos_evidence::{Digest, NodeId, SecretKey};
use custos_host::READER_KEY_FILE;
use custos_host::cli::terminal::{list, note};
use custos_host::fleet::key_file::read_key;

use crate::folder::Folder;

#[derive(clap::Args)]
pub(crate) struct Closing {
    /// Close a log although so many nodes are silent that later blocks may exist. Those would never count again
    #[arg(long)]
    despite_silence: bool,
    /// A reader's key, to ask the fleet where a log ends [default: reader.key in the administrator's folder]
    #[arg(long, value_name = "FILE", value_parser = |path: &str| read_key(Path::new(path)).map_err(|error| format!("{error:#}")))]
    reader_key: Option<SecretKey>,
}

/// If the delegate has replaced this node, its new keys go into the roster, and it has its role back. Says whether it has.
pub(crate) fn take_over(
    folder: &Folder,
    pass: Option<&Pass>,
    roster: &mut Roster,
    terms: &mut Option<Terms>,
    closing: &Closing,
) -> Result<bool> {
    let Some(pass) = pass.filter(|pass| !pass.is_ephemeral()) else { return Ok(false) };
    let node = roster.node_mut(&pass.name)?;
    for keys in &pass.generations {
        let earlier = node.id();
        if let Some(open) = node.generations.last_mut().filter(|latest| latest.closed.is_none()) {
            open.closed = Some(last_block(folder, &earlier, None, closing)?);
        }
        node.generations.push(keys.as_generation());
        terms.iter_mut().for_each(|terms| _ = terms.lots.insert(node.id(), Beginning { block: 1, seats: keys.seats }));
    }
    node.transport_key = pass.transport_key;
    node.addresses.clone_from(&pass.addresses);
    terms.iter_mut().for_each(|terms| terms.sites.extend(pass.site.clone().map(|site| (pass.name.clone(), site))));
    Ok(true)
}

/// `claimed` is the last header on the node's own disk.
pub(crate) fn last_block(
    folder: &Folder,
    node: &NodeId,
    claimed: Option<SignedHeader>,
    closing: &Closing,
) -> Result<BlockId> {
    let own_key = folder.0.join(READER_KEY_FILE);
    ensure!(
        closing.reader_key.is_some() || own_key.exists(),
        "only a reader may ask where the log of {node} ends, and there is no {}; name one with --reader-key",
        own_key.display()
    );
    let key = closing.reader_key.clone().map_or_else(|| read_key(&own_key), Ok)?;
    let known = custos_client::survey::ask_for_last_header(&folder.0, key, node)
        .with_context(|| format!("cannot learn where the log of {node} ends"))?;
    ensure!(
        known.has_answers,
        "no node or collector answers, so nobody knows where the log of {node} ends; reach the fleet first"
    );
    let (roster, silent) = (folder.roster()?, list(&known.silent, 10));
    if !known.silent.is_empty() {
        let is_safe = known.header.is_some() && known.silent.len() < roster.fleet.replicas_for(&node.name);
        ensure!(
            is_safe || closing.despite_silence,
            "{silent} did not answer, and may hold later blocks of {node}, which closing its log would cut off for \
             good; try again when they are up, or add --despite-silence"
        );
        note(format_args!("No answer from {silent}. Any later block of {node} that only they know of is left out."));
    }
    let claimed = claimed.and_then(|it| it.verify(&roster.fleet, &mut Default::default()).ok().cloned());
    // After a restored snapshot the disk may end on another branch. What the fleet saw then counts.
    let claimed =
        claimed.filter(|it| it.node == *node && known.header.as_ref().is_none_or(|seen| !seen.conflicts_with(it)));
    let last = claimed.into_iter().chain(known.header).max_by_key(|header| header.number);
    Ok(last.map_or(BlockId { number: 0, hash: Digest::default() }, |header| header.id()))
}
