//! The terms as they are stored and sent: what the fleet key signed, and the hosts that the delegate has added.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

use crate::encoding::{Version, decode_prefix, decode_versioned, encode};
use crate::lot::Pool;
use crate::roster::MAX_NODES;
use crate::terms::{MAX_TERMS_BYTES, Newcomer, Terms};
use crate::{Digest, Error, Fleet, Name, SecretKey, Signed, Statement};

#[derive(Serialize, Deserialize)]
struct TermsFile<'a> {
    version: Version<1>,
    /// A `Signed<Terms>`.
    #[serde(borrow)]
    base: &'a Bytes,
    /// A `Signed<Newcomers>`, or nothing.
    #[serde(borrow)]
    newcomers: &'a Bytes,
}

/// The hosts of the roster's addendum, in its order.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Newcomers {
    /// The hash of the signed terms that they follow.
    base: Digest,
    hosts: Vec<Newcomer>,
}

impl Statement for Newcomers {
    const TAG: &'static str = "custos/newcomers";
    type Version = Version<1>;
}

/// Terms whose signatures have been checked, with the newcomers in them.
#[derive(Debug, Clone)]
pub(crate) struct CheckedTerms {
    pub(crate) terms: Terms,
    pub(crate) newcomers: Vec<Newcomer>,
    /// Each pool that there has been, by its number of seats.
    pub(crate) pools: Vec<Pool>,
    /// The active nodes that have a seat.
    pub(crate) seated: BTreeSet<Name>,
    /// How many active auditors cannot hold an encrypted block.
    pub(crate) plain_auditors: usize,
}

impl Terms {
    /// Gives the file. `fleet` is the roster that `key` has just signed.
    pub fn sign(mut self, fleet: &Fleet, key: &SecretKey) -> Vec<u8> {
        self.revision = fleet.revision();
        self.follow(fleet.roster());
        let base = encode(&Signed::new(self, key));
        encode(&TermsFile { version: Version, base: Bytes::new(&base), newcomers: Bytes::new(&[]) })
    }

    /// Gives `file` with these newcomers, in the place of any that it had.
    pub fn sign_newcomers(file: &[u8], hosts: Vec<Newcomer>, delegate: &SecretKey) -> Result<Vec<u8>, Error> {
        let file: TermsFile<'_> = decode_versioned(file)?;
        let newcomers = encode(&Signed::new(Newcomers { base: base_digest(file.base), hosts }, delegate));
        Ok(encode(&TermsFile { newcomers: Bytes::new(&newcomers), ..file }))
    }
}

impl CheckedTerms {
    /// They may be for an earlier roster than `fleet`, since a member of release 0.1 passes on a roster alone.
    pub(crate) fn open(encoded: &[u8], fleet: &Fleet) -> Result<Self, Error> {
        if encoded.len() > MAX_TERMS_BYTES {
            return Err(Error::TooLarge(MAX_TERMS_BYTES));
        }
        let file: TermsFile<'_> = decode_versioned(encoded)?;
        let mut terms = open_base(file.base, fleet)?;
        let newcomers = open_newcomers(&file, &terms, fleet)?;
        newcomers.iter().try_for_each(|newcomer| terms.add(newcomer))?;
        if terms.revision > fleet.revision() {
            return Err(Error::invalid("they are for a later roster"));
        }
        terms.check()?;

        let mut pools = alloc::vec![Pool::default()];
        for seat in &terms.seats {
            pools.extend(pools.last().map(|smaller| smaller.with(&seat.name)));
        }
        let is_active = |name: &&Name| fleet.listed(name).is_some_and(|node| node.is_active() && node.role.audits());
        let occupants = terms.seats.iter().filter(|seat| !seat.is_vacant).map(|seat| &seat.name);
        let seated = occupants.filter(is_active).cloned().collect();
        let plain_auditors = terms.encryption.plain_nodes.iter().filter(is_active).count();
        Ok(Self { terms, newcomers, pools, seated, plain_auditors })
    }
}

fn open_base(base: &[u8], fleet: &Fleet) -> Result<Terms, Error> {
    // Decoding takes many times the input's size, so the signature comes first. The front says whose it is.
    let ((_, id, (successions, _)), _) = decode_prefix::<(Version<1>, Digest, (u64, u64))>(base)?;
    if id != *fleet.id() {
        return Err(Error::OtherFleet);
    }
    let key = usize::try_from(successions).ok().and_then(|successions| fleet.roster().fleet_keys().nth(successions));
    Signed::open(base, &key.ok_or_else(|| Error::invalid("they are for a later roster"))?)
}

fn open_newcomers(file: &TermsFile<'_>, terms: &Terms, fleet: &Fleet) -> Result<Vec<Newcomer>, Error> {
    if file.newcomers.is_empty() {
        return Ok(Vec::new());
    }
    let is_of_this_version = terms.revision == fleet.revision_before_joins();
    let delegates: Vec<_> = match is_of_this_version {
        true => fleet.roster().delegate().into_iter().collect(),
        false => fleet.roster().delegates.iter().rev().collect(),
    };
    let opened = delegates.into_iter().find_map(|it| Signed::<Newcomers>::open(file.newcomers, &it.key).ok());
    let Newcomers { base, hosts } = opened.ok_or(Error::BadSignature)?;
    let are_its_own = || {
        fleet.joined().zip(&hosts).all(|(node, newcomer)| (&node.name, node.role) == (&newcomer.name, newcomer.role))
    };
    // Each raises the revision, so enough of them would pass old terms off as later ones.
    let are_too_many = hosts.len() > MAX_NODES;
    if base != base_digest(file.base) || are_too_many || (is_of_this_version && !are_its_own()) {
        return Err(Error::invalid("its delegate has done what it may not"));
    }
    Ok(hosts)
}

fn base_digest(base: &[u8]) -> Digest {
    Digest::tagged("custos/base-terms", base)
}
