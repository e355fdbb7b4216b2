//! Whether a fault of this seed explains a passing alert or a refusal. What none explains is a fault of the protocol.

use std::time::Duration;

use custos_protocol::wire::Denial;
use custos_report::patience_with_copies;

use crate::world::faults::{Fault, Refusal, Refused};
use crate::world::{COLLECTOR, World};

/// The longest wait on a stream, and some more.
const LONGEST_EXCHANGE: Duration = Duration::from_secs(130);
/// A request is on its way for less than this.
const ONE_REQUEST: Duration = Duration::from_secs(10);
/// Witnesses' reports wait for a collector that is down, and its own probes fail three times.
const SILENCE_REPORTED_WITHIN: Duration = Duration::from_secs(60);

pub(super) fn explains_silence(world: &World, host: usize, at: Duration) -> bool {
    let causes = [Fault::Down, Fault::Partition, Fault::BadLinks, Fault::BadDisk, Fault::FullDisk];
    world.faults.struck(&causes, Some(host), at, SILENCE_REPORTED_WITHIN)
}

/// One dial may fail for any reason, but the last has to fail while the host is up.
pub(super) fn explains_failed_dials(world: &World, host: usize, at: Duration) -> bool {
    world.faults.struck(&[Fault::Partition, Fault::BadLinks], Some(host), at, ONE_REQUEST)
}

/// A holder's last write may have failed some time ago, with none since.
pub(super) fn explains_declining(world: &World, host: usize, at: Duration, detail: &str) -> bool {
    detail.contains("does not take the blocks")
        && world.faults.struck(&[Fault::FullDisk, Fault::BadDisk], Some(host), at, LONGEST_EXCHANGE)
}

/// The alert comes when blocks have lacked copies for a while, so the cause may have ended that long before.
pub(super) fn explains_too_few_copies(world: &World, origin: usize, at: Duration) -> bool {
    use Fault::{BadDisk, BadLinks, Down, FullDisk, Intruder, Leaving, Liar, Partition, Quota};
    let parameters = world.roster.fleet.roster().parameters;
    let patience = patience_with_copies(parameters.period(), parameters.replicas.into(), parameters.fanout.into());
    let lately = patience + parameters.shutdown_grace();
    // Any host may be a holder, and a liar may discard a copy whose loss shows much later.
    let of_anyone = [Down, Partition, BadLinks, FullDisk, BadDisk, Quota, Leaving, Liar];
    world.faults.struck(&of_anyone, None, at, lately) || world.faults.struck(&[Intruder], Some(origin), at, lately)
}

/// The fault must have struck one of the two ends, or the network between them.
pub(super) fn explains_refusal(world: &World, refusal: &Refusal) -> bool {
    use Fault::{
        BadDisk, BadLinks, Down, FullDisk, Intruder, Leaving, Liar, Partition, Quota, RosterChange, TightBudgets,
        WrongClock,
    };
    let here = |faults: &[Fault], lately| world.faults.struck(faults, Some(refusal.by), refusal.at, lately);
    let there = |faults: &[Fault], lately| {
        refusal.peer.is_some_and(|peer| world.faults.struck(faults, Some(peer), refusal.at, lately))
    };
    let either = |faults: &[Fault], lately| here(faults, lately) || there(faults, lately);
    let is_of_two_rosters = here(&[RosterChange], ONE_REQUEST);
    // A member that was cut off or down may not have heard of a change for as long as that lasted. Without the
    // collector, word of it is slow for everyone.
    let was_collector_down = world.faults.struck(&[Down], Some(COLLECTOR), refusal.at, LONGEST_EXCHANGE);
    let is_of_an_old_roster = here(&[RosterChange], LONGEST_EXCHANGE)
        && (was_collector_down || either(&[Down, Partition, BadLinks], LONGEST_EXCHANGE));
    let is_of_rosters = is_of_two_rosters || is_of_an_old_roster;
    match refusal.kind {
        Refused::Request(Denial::NotAllowed) => there(&[Liar], Duration::ZERO) || is_of_two_rosters,
        Refused::Request(Denial::Busy) => {
            // An earlier repair keeps its place in the budget while it waits for a third host.
            let is_behind_a_repair = refusal.peer == Some(COLLECTOR)
                && world.faults.struck(&[Down, BadDisk], None, refusal.at, LONGEST_EXCHANGE);
            is_behind_a_repair || here(&[Leaving, TightBudgets, BadDisk, BadLinks, Partition], LONGEST_EXCHANGE)
        }
        // A node and a collector whose clocks differ also differ on what has expired.
        Refused::Request(Denial::Unable) => {
            here(&[FullDisk, BadDisk, Down, Quota], ONE_REQUEST) || either(&[WrongClock], ONE_REQUEST) || is_of_rosters
        }
        // A report of silence may have waited for the next visit since before its target was revoked.
        Refused::Statement => {
            there(&[Liar], Duration::ZERO)
                || either(&[WrongClock], ONE_REQUEST)
                || here(&[RosterChange], SILENCE_REPORTED_WITHIN)
                || is_of_rosters
        }
        Refused::Exchange => {
            here(&[Down, FullDisk, BadDisk, Quota, Liar, Intruder], LONGEST_EXCHANGE)
                || there(&[Liar], Duration::ZERO)
                || is_of_rosters
        }
        // The other end has a reason of its own, which is judged there.
        Refused::Stream => {
            let causes =
                [Down, Partition, BadLinks, FullDisk, BadDisk, Leaving, TightBudgets, Liar, Intruder, WrongClock];
            either(&causes, LONGEST_EXCHANGE) || is_of_rosters
        }
        Refused::Bug => false,
    }
}
