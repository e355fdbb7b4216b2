//! Whether a fault of this seed explains a passing alert or a refusal. What none explains is a fault of the protocol.

use std::time::Duration;

use custos_protocol::wire::Denial;
use custos_report::patience_with_copies;

use crate::world::faults::{Fault, Refusal, Refused};
use crate::world::{World, seconds};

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

/// The alert comes when blocks have lacked copies for a while, so the cause may have ended that long before.
pub(super) fn explains_too_few_copies(world: &World, at: Duration) -> bool {
    use Fault::{BadDisk, BadLinks, Down, FullDisk, Intruder, Leaving, Liar, Partition, Quota};
    let parameters = world.roster.fleet.roster().parameters;
    let patience = patience_with_copies(parameters.period(), parameters.replicas.into(), parameters.fanout.into());
    let causes = [Down, Partition, BadLinks, FullDisk, BadDisk, Quota, Leaving, Liar, Intruder];
    world.faults.struck(&causes, None, at, patience + parameters.shutdown_grace())
}

pub(super) fn explains_refusal(world: &World, refusal: &Refusal) -> bool {
    use Fault::{
        BadDisk, BadLinks, Down, FullDisk, Intruder, Leaving, Liar, Partition, Quota, RosterChange, TightBudgets,
        WrongClock,
    };
    let struck = |faults: &[Fault], member, lately| world.faults.struck(faults, member, refusal.at, lately);
    let refuser = Some(refusal.by);
    match refusal.kind {
        Refused::Request { asker, denial: Denial::NotAllowed } => {
            struck(&[Liar], Some(asker), Duration::ZERO) || struck(&[RosterChange], None, ONE_REQUEST)
        }
        Refused::Request { denial: Denial::Busy, .. } => {
            struck(&[Leaving, TightBudgets, BadDisk, BadLinks, Partition], refuser, LONGEST_EXCHANGE)
        }
        // A node and a collector whose clocks differ also differ on what has expired.
        Refused::Request { asker, denial: Denial::Unable } => {
            struck(&[FullDisk, BadDisk, Down, WrongClock], refuser, ONE_REQUEST)
                || struck(&[WrongClock], Some(asker), Duration::ZERO)
        }
        Refused::Statement => {
            struck(&[Liar, WrongClock], None, Duration::ZERO) || struck(&[RosterChange], None, ONE_REQUEST)
        }
        Refused::ByTheEnclave => {
            struck(&[Down, FullDisk, BadDisk], refuser, LONGEST_EXCHANGE)
                || struck(&[Liar], None, Duration::ZERO)
                || struck(&[RosterChange], None, ONE_REQUEST)
        }
        Refused::Exchange => {
            struck(&[Down, FullDisk, BadDisk, Quota, Liar, Intruder], None, LONGEST_EXCHANGE)
                || struck(&[RosterChange], None, ONE_REQUEST)
        }
        // The other end has a reason of its own, which is judged there.
        Refused::Stream => world.faults.is_any_before(refusal.at, LONGEST_EXCHANGE + seconds(10)),
    }
}
