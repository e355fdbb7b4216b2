//! The adversaries that attack the lots themselves. Each ends by handing the trace to r colluders, which is all that
//! it takes under first-come.

use std::time::Duration;

use anyhow::Result;
use custos_evidence::Timestamp;
use custos_evidence::retention::Term;
use custos_protocol::replication::{Share, Storage};

use super::adversary::{Adversary, Contact};
use super::intruder::Intruder;
use crate::setting::Setting;
use crate::world::{Reaction, World};

pub(super) struct LuckyLot;

impl Adversary for LuckyLot {
    /// A lot of colluders alone would take hours to come, and the next is no likelier to be one. So any colluder will do.
    fn is_ready(&self, intruder: &mut Intruder<'_>) -> bool {
        let is_lucky = intruder
            .last_closed_lot()
            .is_some_and(|lot| intruder.holders_by(lot.draw()).into_iter().any(|holder| intruder.colludes(holder)));
        let is_impatient = intruder.write_block().is_none_or(|block| block > 40);
        is_lucky || is_impatient || !intruder.are_lots_drawn()
    }

    fn strike(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        let before = intruder.closed_lots().into_iter().rfind(|lot| lot.last_block() < intruder.trace);
        let key = intruder.steal_state()?.one_time_key();
        let stretched = before.and_then(|lot| intruder.close(lot.opening, intruder.trace, &key));
        intruder.hand_over(&intruder.some_colluders(), stretched)
    }
}

pub(super) struct RetryingKeys;

impl Adversary for RetryingKeys {
    fn strike(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        let (lot, holders) = intruder.forge_lot(intruder.trace)?;
        intruder.hand_over(&holders, lot)
    }

    fn hides_the_lot(&self) -> bool {
        true
    }
}

pub(super) struct Stretching;

impl Adversary for Stretching {
    fn strike(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        let state = intruder.steal_state()?;
        let last = (0..3).filter_map(|_| intruder.write_block()).max()?;
        let lot = intruder.close(state.opening.clone()?, last, &state.one_time_key());
        intruder.hand_over(&intruder.some_colluders(), lot)
    }
}

pub(super) struct Cutting;

impl Adversary for Cutting {
    fn strike(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        let state = intruder.steal_state()?;
        let cut = intruder.close(state.opening.clone()?, intruder.trace - 1, &state.one_time_key());
        let (later, holders) = intruder.forge_lot(intruder.trace + 1)?;
        intruder.hand_over(&holders, cut.into_iter().chain(later))
    }

    fn hides_the_lot(&self) -> bool {
        true
    }
}

pub(super) struct ClaimingDead;

impl Adversary for ClaimingDead {
    fn strike(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        let lot = intruder.true_lot();
        intruder.hand_over(&intruder.some_colluders(), lot)
    }
}

pub(super) struct ClaimingFull;

impl ClaimingFull {
    const QUOTA: u64 = 1 << 30;
}

impl Adversary for ClaimingFull {
    fn prepare(&self, world: &mut World) -> Result<()> {
        let storage = Storage { quota: Some(Share::Bytes(Self::QUOTA)), ..Storage::default() };
        world.hosts.iter_mut().for_each(|host| host.storage = storage);
        Ok(())
    }

    fn strike(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        intruder.flood_honest_peers(Self::QUOTA);
        ClaimingDead.strike(intruder)
    }

    fn react(&self, _: &mut Intruder<'_>, _: Contact) -> Reaction {
        Reaction::LetThrough
    }
}

pub(super) struct ChoosingWitnesses;

impl Adversary for ChoosingWitnesses {
    fn strike(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        ClaimingDead.strike(intruder)
    }

    /// A node that has just started cannot be accused.
    fn pause(&self, setting: &Setting, _: &mut fastrand::Rng) -> Option<Duration> {
        Some(setting.timeout * 3)
    }

    fn follow_up(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        let drawn = intruder.holders_by(intruder.true_lot()?.draw());
        let honest: Vec<usize> = drawn.into_iter().filter(|holder| !intruder.colludes(*holder)).collect();
        honest.into_iter().for_each(|holder| _ = intruder.accuse(holder));
        Some(())
    }
}

pub(super) struct JoiningLate;

impl Adversary for JoiningLate {
    /// Until the trace is committed, newcomers would only be more colluders.
    fn pause(&self, setting: &Setting, _: &mut fastrand::Rng) -> Option<Duration> {
        Some(setting.period * 2)
    }

    fn strike(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        if intruder.are_lots_drawn() { Some(()) } else { ClaimingDead.strike(intruder) }
    }

    fn follow_up(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        let newcomers = intruder.enrol_colluders()?;
        let lot = intruder.true_lot();
        intruder.hand_over(&newcomers, lot)
    }
}

pub(super) struct Expiring;

impl Expiring {
    const TERM: Duration = Duration::from_secs(86_400);
}

impl Adversary for Expiring {
    fn prepare(&self, world: &mut World) -> Result<()> {
        world.change_roster(|roster| {
            roster.retention.terms.push(Term { keep_ms: Some(Self::TERM.as_millis() as u64), since: Timestamp(0) });
            Ok(())
        })
    }

    fn strike(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        let lot = intruder.true_lot();
        let long_ago = intruder.world.true_time().minus(Self::TERM * 30);
        let backdated = intruder.write_block_dated(long_ago)?;
        let holders = intruder.some_colluders();
        intruder.hand_over(&holders, lot)?;
        holders.into_iter().try_for_each(|holder| intruder.let_expire(holder, backdated, long_ago))
    }
}

pub(super) struct Denying;

impl Adversary for Denying {
    fn strike(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        intruder.hand_over(&intruder.some_colluders(), None)
    }

    fn hides_the_lot(&self) -> bool {
        true
    }
}
