//! What a node does with gossip. It passes on only what it has checked.

use anyhow::ensure;
use custos_evidence::Fleet;
use custos_evidence::audit::Sighting;
use custos_evidence::block_key::ChainCache;
use custos_evidence::header::SignedHeader;

use super::sightings::{observe, with_highest_known};
use crate::machine::Next;
use crate::node::{Context, Step};
use crate::wire::Gossip;

pub(crate) fn handle_gossip(cx: &mut Context<'_>, gossip: Gossip, fleet: &Fleet) -> Step {
    match gossip {
        Gossip::Unanswered(accusation) => {
            if cx.state.agenda.handle_accusation(&accusation, fleet, cx.now.monotonic) {
                cx.pass_on();
            }
            Next::end()
        }
        Gossip::Milestone(header) => handle_milestone(cx, header),
        // The network layer fetches these by itself.
        Gossip::Roster { .. } | Gossip::Register(_) => Next::end(),
    }
}

fn handle_milestone(cx: &mut Context<'_>, header: SignedHeader) -> Step {
    cx.job(
        |work| Ok(Sighting::Header(header).verified(work.fleet()?, &mut ChainCache::default())?),
        |cx, header| {
            ensure!(header.is_milestone(), "it gossiped an ordinary header");
            with_highest_known(cx, header.node.clone(), |cx, known| {
                // An old boot's header is no news, unless it shows a fork.
                if known?.is_none_or(|known| known.boot.number <= header.boot.number || known.conflicts_with(&header)) {
                    cx.pass_on();
                    cx.state.lots.handle_sign_of_life(&header.node.name);
                }
                observe(cx, header);
                Next::end()
            })
        },
    )
}
