//! The keyring: each epoch's public key, and its secret wrapped to the readers and to the fleet key.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::encoding::Version;
use crate::roster::Roster;
use crate::wrap::{Secret, UnwrapKey, WrapKey, Wrapped};
use crate::{Error, PublicKey, SecretKey, Timestamp};

/// An epoch has one for each of its readers, and one for the fleet key.
pub const MAX_WRAPS: usize = 10_000;

/// All that a node needs to encrypt.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epoch {
    /// From 1.
    pub number: u32,
    pub key: WrapKey,
}

/// Epochs are only ever added, since the blocks of one cannot be read without it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keyring {
    version: Version<1>,
    epochs: Vec<Listed>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Listed {
    key: WrapKey,
    began: Timestamp,
    wraps: BTreeMap<PublicKey, Wrapped>,
}

impl Keyring {
    pub fn current(&self) -> Option<Epoch> {
        self.epoch(self.epochs.len() as u32)
    }

    pub fn epoch(&self, number: u32) -> Option<Epoch> {
        self.listed(number).map(|listed| Epoch { number, key: listed.key })
    }

    pub fn has(&self, epoch: Epoch) -> bool {
        self.epoch(epoch.number) == Some(epoch)
    }

    pub fn began(&self, number: u32) -> Option<Timestamp> {
        self.listed(number).map(|listed| listed.began)
    }

    /// The epoch that was the current one at `time`, or else the first.
    pub fn number_at(&self, time: Timestamp) -> u32 {
        self.epochs.iter().rposition(|listed| listed.began <= time).map_or(1, |index| index as u32 + 1)
    }

    /// The first epoch that is wrapped to `member`.
    pub fn first_of(&self, member: &PublicKey) -> Option<u32> {
        self.epochs.iter().position(|listed| listed.wraps.contains_key(member)).map(|index| index as u32 + 1)
    }

    /// Whether it has every epoch of `earlier`.
    pub fn extends(&self, earlier: &Self) -> bool {
        self.epochs.iter().map(|it| it.key).take(earlier.epochs.len()).eq(earlier.epochs.iter().map(|it| it.key))
    }

    /// Adds an epoch that `owner`, the fleet key, and the roster's readers can open.
    pub fn begin_epoch<E: From<Error>>(
        &mut self,
        owner: PublicKey,
        roster: &Roster,
        began: Timestamp,
        random: &mut impl FnMut() -> Result<Secret, E>,
    ) -> Result<(), E> {
        let secret = random()?;
        let mut listed = Listed { key: UnwrapKey::derive(&secret).1, began, wraps: BTreeMap::new() };
        for member in entitled(owner, roster) {
            listed.wrap_to(member, &secret, &random()?)?;
        }
        self.epochs.push(listed);
        Ok(())
    }

    /// Wraps the epochs from `first` on to `member`. Gives those that it still lacks, because `giver` lacks them too.
    pub fn share<E: From<Error>>(
        &mut self,
        giver: &SecretKey,
        member: PublicKey,
        first: u32,
        random: &mut impl FnMut() -> Result<Secret, E>,
    ) -> Result<Vec<u32>, E> {
        let (giver_key, mut lacking) = (UnwrapKey::of(giver)?, Vec::new());
        for (number, listed) in (1..).zip(&mut self.epochs) {
            if number < first || listed.wraps.contains_key(&member) {
                continue;
            }
            match listed.secret_for(&giver.public(), &giver_key) {
                Some(secret) => listed.wrap_to(member, &secret, &random()?)?,
                None => lacking.push(number),
            }
        }
        Ok(lacking)
    }

    /// Whether a revoked reader or a replaced fleet key can open the current epoch.
    pub fn is_known_to_former_members(&self, owner: PublicKey, roster: &Roster) -> bool {
        let entitled = entitled(owner, roster);
        self.epochs.last().is_some_and(|current| current.wraps.keys().any(|member| !entitled.contains(member)))
    }

    pub fn wrap_count(&self) -> usize {
        self.epochs.iter().map(|listed| listed.wraps.len().max(1)).sum()
    }

    /// Removes what is wrapped to revoked readers and to replaced fleet keys, unless nobody else has that epoch.
    pub fn forget_former_members(&mut self, owner: PublicKey, roster: &Roster) {
        let entitled = entitled(owner, roster);
        for listed in self.epochs.iter_mut().filter(|it| it.wraps.keys().any(|member| entitled.contains(member))) {
            listed.wraps.retain(|member, _| entitled.contains(member));
        }
    }

    /// Each epoch that `member` can open, by its number.
    pub fn keys_of(&self, member: &SecretKey) -> Result<BTreeMap<u32, UnwrapKey>, Error> {
        let (public, own_key) = (member.public(), UnwrapKey::of(member)?);
        let open = |(number, listed): (u32, &Listed)| {
            listed.secret_for(&public, &own_key).map(|secret| (number, UnwrapKey::derive(&secret).0))
        };
        Ok((1..).zip(&self.epochs).filter_map(open).collect())
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.wrap_count() > MAX_WRAPS {
            return Err(Error::invalid(format!(
                "the keyring holds at most {MAX_WRAPS} keys, one for each reader of each epoch; revoke a reader that is \
                 no longer needed"
            )));
        }
        Ok(())
    }

    fn listed(&self, number: u32) -> Option<&Listed> {
        self.epochs.get(usize::try_from(number).ok()?.checked_sub(1)?)
    }
}

impl Listed {
    fn wrap_to(&mut self, member: PublicKey, secret: &Secret, random: &Secret) -> Result<(), Error> {
        self.wraps.insert(member, WrapKey::of(&member)?.wrap(secret, &self.info(), random)?);
        Ok(())
    }

    fn secret_for(&self, member: &PublicKey, its_key: &UnwrapKey) -> Option<Secret> {
        its_key.open_wrapped(self.wraps.get(member)?, &self.info())
    }

    fn info(&self) -> Vec<u8> {
        [b"custos/epoch\0".as_slice(), &self.key.0].concat()
    }
}

/// No collector is among them.
fn entitled(owner: PublicKey, roster: &Roster) -> BTreeSet<PublicKey> {
    roster.readers.iter().filter(|reader| !reader.revoked).map(|reader| reader.key).chain([owner]).collect()
}
