//! The draw: from a lot's key to its ranks, and from ranks to holders. Origins and collectors both go by it.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use crate::lot::{Draw, Pool};
use crate::roster::Node;
use crate::terms::{Beginning, DEFAULT_MIN_SITES, Placement};
use crate::{Digest, Fleet, Name, NodeId, PublicKey};

impl Fleet {
    /// `None` if the log is first-come.
    pub fn lots_begin(&self, log: &NodeId) -> Option<Beginning> {
        let terms = self.terms()?;
        let of_its_pass = || {
            let keys = self.host(&log.name)?.pass.unchecked().keys_of(log.generation)?;
            let seats = keys.seats.min(terms.seats.len() as u32);
            (terms.placement == Placement::Lot).then_some(Beginning { block: 1, seats })
        };
        terms.lots.get(log).copied().or_else(of_its_pass)
    }

    pub fn placement_of(&self, log: &NodeId) -> Placement {
        self.lots_begin(log).map_or(Placement::FirstCome, |_| Placement::Lot)
    }

    /// The pool that a lot names if it is opened now.
    pub fn pool(&self) -> Pool {
        self.terms.as_ref().and_then(|terms| terms.pools.last()).copied().unwrap_or_default()
    }

    pub fn has_seat(&self, name: &Name) -> bool {
        self.terms.as_ref().is_some_and(|terms| terms.seated.contains(name)) && self.host(name).is_none()
    }

    /// Whether `auditor` gets blocks of `log` by coming for them. Under lots only a node outside the pool does, and
    /// only while the pool is too small to give the log its copies.
    pub fn serves_first_comer(&self, log: &NodeId, auditor: &Name) -> bool {
        let is_wanted = self.lots_begin(log).is_none() || (!self.has_seat(auditor) && !self.are_ranks_enough(log));
        is_wanted && self.understands_blocks_of(auditor, &log.name)
    }

    /// Whether the pool has anyone for `log`, and as many as its blocks need.
    pub fn are_ranks_enough(&self, log: &NodeId) -> bool {
        let seated = self.seats_taken - usize::from(self.has_seat(&log.name));
        seated >= self.replicas_for(&log.name).max(1)
    }

    /// Everyone in today's pool but the origin, in the order of the draw. `None` if the lot names an unknown pool.
    ///
    /// Those who were seated after the lot was opened come last, so joining cannot win a lot from anyone.
    pub fn ranks<'a>(&'a self, origin: &'a NodeId, draw: Draw) -> Option<impl Iterator<Item = &'a Node> + use<'a>> {
        let (terms, beginning) = (self.terms.as_ref()?, self.lots_begin(origin)?);
        let is_known = terms.pools.get(draw.pool.seats as usize) == Some(&draw.pool);
        let pool = match draw.pool.seats < beginning.seats {
            true => beginning.seats,
            false => is_known.then_some(draw.pool.seats)?,
        };
        let seats = &terms.terms.seats;
        let latecomers = core::iter::once_with(move || by_own_numbers(draw.key, pool..seats.len() as u32)).flatten();
        let drawn = shuffled(draw.key, pool).chain(latecomers).filter_map(|place| seats.get(place as usize));
        let names = drawn.filter(|seat| !seat.is_vacant && seat.name != origin.name).map(|seat| &seat.name);
        Some(names.filter(|name| self.has_seat(name)).filter_map(|name| self.node(name)))
    }

    /// The first r of `ranks`. If those span too few sites, the first of each further site are added.
    pub fn first_holders<'a>(&self, origin: &Name, mut ranks: impl Iterator<Item = &'a Node>) -> Vec<&'a Node> {
        let mut holders: Vec<&Node> = ranks.by_ref().take(self.replicas_for(origin)).collect();
        let mut sites: BTreeSet<_> = holders.iter().map(|holder| self.site_of(&holder.name)).collect();
        let lacking = self.sites_for(origin).saturating_sub(sites.len());
        holders.extend(ranks.filter(|node| sites.insert(self.site_of(&node.name))).take(lacking));
        holders
    }

    pub fn site_of(&self, name: &Name) -> Option<&Name> {
        self.host(name).and_then(|host| host.pass.unchecked().site.as_ref()).or_else(|| self.terms()?.sites.get(name))
    }

    pub fn min_sites(&self) -> u32 {
        self.terms().map_or(DEFAULT_MIN_SITES, |terms| terms.min_sites)
    }

    /// The sites that the holders of `origin`'s blocks are to span: fewer than the terms ask, in a fleet with fewer.
    pub fn sites_for(&self, origin: &Name) -> usize {
        let is_auditor = self.node(origin).is_some_and(|node| node.is_active() && node.role.audits());
        let is_alone = is_auditor && self.auditors_by_site.get(&self.site_of(origin).cloned()) == Some(&1);
        (self.min_sites() as usize).min(self.auditors_by_site.len() - usize::from(is_alone))
    }

    pub fn sites_spanned<'a>(&self, holders: impl IntoIterator<Item = &'a Name>) -> usize {
        holders.into_iter().map(|holder| self.site_of(holder)).collect::<BTreeSet<_>>().len()
    }

    pub(crate) fn count_auditors_by_site(&self) -> BTreeMap<Option<Name>, usize> {
        let mut counts = BTreeMap::new();
        for node in self.active_nodes().filter(|node| node.role.audits()) {
            *counts.entry(self.site_of(&node.name).cloned()).or_default() += 1;
        }
        counts
    }
}

/// The numbers below `count`, by Fisher and Yates's shuffle. Each costs one hash, when it is asked for.
fn shuffled(key: PublicKey, count: u32) -> impl Iterator<Item = u32> {
    let mut moved = BTreeMap::new();
    (0..count).map(move |rank| {
        // With 64 bits over fewer than 2^20 seats, the bias of the remainder is below 2^-44.
        let place = rank + (number("custos/rank", key, rank) % u64::from(count - rank)) as u32;
        let displaced = moved.get(&rank).copied().unwrap_or(rank);
        moved.insert(place, displaced).unwrap_or(place)
    })
}

/// An order in which a further seat moves none of the others past each other.
fn by_own_numbers(key: PublicKey, seats: core::ops::Range<u32>) -> Vec<u32> {
    let mut seats: Vec<u32> = seats.collect();
    seats.sort_by_cached_key(|seat| number("custos/late-rank", key, *seat));
    seats
}

fn number(tag: &str, key: PublicKey, index: u32) -> u64 {
    let Digest([a, b, c, d, e, f, g, h, ..]) = Digest::tagged(tag, &[&key.0[..], &index.to_be_bytes()].concat());
    u64::from_be_bytes([a, b, c, d, e, f, g, h])
}
