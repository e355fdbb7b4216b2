//! No two nodes share an address, since only one of them could be dialled there.

use anyhow::{Result, bail};
use custos_evidence::roster::Node;
use custos_evidence::{Address, Name};

/// `counts` is asked about each of `nodes` that has one of the addresses.
pub(crate) fn ensure_free<'a>(
    name: &Name,
    wanted: &[Address],
    nodes: impl IntoIterator<Item = &'a Node>,
    counts: impl Fn(&'a Node) -> bool,
) -> Result<()> {
    for other in nodes.into_iter().filter(|other| other.name != *name && other.is_active()) {
        if let Some(address) = wanted.iter().find(|it| other.addresses.contains(it)).filter(|_| counts(other)) {
            bail!(
                "{0} already has the address {address}, and only one node can be dialled there; give {name} another, or \
                 run `custos-admin revoke {0}` if that is gone",
                other.name
            );
        }
    }
    Ok(())
}
