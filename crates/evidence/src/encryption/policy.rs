//! Which logs the terms have encrypted, and who can hold those.

use crate::keyring::{Epoch, Keyring};
use crate::{Fleet, Name};

impl Fleet {
    /// `None` if the fleet has never encrypted.
    pub fn keyring(&self) -> Option<&Keyring> {
        self.terms().map(|terms| &terms.encryption.keyring).filter(|keyring| keyring.current().is_some())
    }

    /// `None` while encryption is off.
    pub fn current_epoch(&self) -> Option<Epoch> {
        self.terms().filter(|terms| terms.encryption.is_on)?.encryption.keyring.current()
    }

    /// `None` if this node's next blocks are to be plain.
    pub fn epoch_for(&self, node: &Name) -> Option<Epoch> {
        self.current_epoch().filter(|_| !self.stays_plain(node))
    }

    /// A node of release 0.1 can make nothing of an encrypted block, so it is given none.
    pub fn understands_blocks_of(&self, holder: &Name, origin: &Name) -> bool {
        !self.stays_plain(holder) || self.stays_plain(origin)
    }

    /// Whether its terms lack an epoch that `known` has. Blocks would be lost with it, so members refuse such terms,
    /// unless a new fleet key has signed them: a thief's epoch must not outlast the stolen key.
    pub fn drops_epochs_of(&self, known: &Self) -> bool {
        let signer = |fleet: &Self| fleet.terms_revision().map(|(successions, _)| successions);
        signer(self) == signer(known) && !self.has_epochs_of(known)
    }

    pub fn has_epochs_of(&self, other: &Self) -> bool {
        other.keyring().is_none_or(|other| self.keyring().is_some_and(|keyring| keyring.extends(other)))
    }

    /// Whether one fleet key has signed later terms that lack an epoch of earlier ones. No member takes those.
    pub fn is_split_from(&self, other: &Self) -> bool {
        let drops = |later: &Self, earlier: &Self| {
            later.terms_revision() >= earlier.terms_revision() && later.drops_epochs_of(earlier)
        };
        drops(self, other) || drops(other, self)
    }

    /// How many active auditors cannot hold the blocks of `origin`.
    pub(crate) fn auditors_unfit_for(&self, origin: &Name) -> usize {
        self.terms.as_ref().filter(|_| !self.stays_plain(origin)).map_or(0, |terms| terms.plain_auditors)
    }

    fn stays_plain(&self, node: &Name) -> bool {
        self.terms().is_some_and(|terms| terms.encryption.plain_nodes.contains(node))
    }
}
