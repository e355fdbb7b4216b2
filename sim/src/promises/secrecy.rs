//! Promise 8, and whether the report is true about which blocks are plain.

use custos_evidence::body::SALT_KEY_BYTES;
use custos_evidence::stored::StoredBlock;
use custos_report::RangeState;

use super::broken::{Broken, When, require};
use super::cast::Cast;
use crate::world::World;

pub(super) fn check(world: &World, cast: &Cast, index: usize) -> Result<(), Broken> {
    let (host, fleet) = (&world.hosts[index], &world.roster.fleet);
    let id = &host.id;
    for block in &host.history.written {
        let header = block.header.unchecked();
        // It is random, so compression leaves it as it is.
        let salt_key = &block.body[..SALT_KEY_BYTES];
        let shows_body = |stored: StoredBlock<'_>| stored.body.windows(SALT_KEY_BYTES).any(|it| it == salt_key);
        let is_shown = header.is_encrypted() && StoredBlock::decode(&block.encoded).is_ok_and(shows_body);
        require!(!is_shown, Always, "promise 8: block {} of {id} is stored in plain", header.number);
        // A start block is signed before the enclave has any terms.
        let is_due = cast.is_always_encrypted && header.number > header.boot.first_block;
        require!(
            header.is_encrypted() || !is_due,
            Always,
            "promise 8: block {} of {id} is not encrypted",
            header.number
        );
    }
    if cast.taken == Some(index) {
        return Ok(());
    }
    let views = world.collector.report().zip(fleet.node(&id.name)).map(|(report, node)| report.view(node, 0, fleet));
    for view in views.into_iter().flatten() {
        let replicated = view.ranges.iter().filter(|range| range.state == RangeState::Replicated);
        for number in replicated.flat_map(|range| range.first..=range.last) {
            let is_plain =
                host.history.written.get(number as usize - 1).is_some_and(|it| !it.header.unchecked().is_encrypted());
            let is_listed = view.plain_blocks.iter().any(|blocks| blocks.contains(number));
            require!(
                is_listed == is_plain,
                Eventually,
                "promise 8: the report is wrong on whether block {number} of {id} is plain"
            );
        }
    }
    Ok(())
}
