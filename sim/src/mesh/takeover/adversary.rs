//! What an adversary is. To add one, write a type with this trait, and give it a name in [`Kind`].

use std::time::Duration;

use anyhow::Result;

use super::intruder::Intruder;
use super::{against_lots, paper};
use crate::setting::Setting;
use crate::world::{Reaction, World};

/// An adversary wants one block, the *trace*, to have no honest holder and raise no alert.
///
/// The host is honest until it has committed the trace. Its daemon then goes on running, and the adversary acts around
/// it through the [`Intruder`]: it has that host's disk and secrets, and all that the colluders have. The methods are
/// listed in the order in which they are called.
pub(super) trait Adversary: Sync {
    /// Once for each fleet, before anything runs.
    fn prepare(&self, _: &mut World) -> Result<()> {
        Ok(())
    }

    /// Asked every second until it says yes, and then the trace is committed. It cannot use the host yet.
    fn is_ready(&self, intruder: &mut Intruder<'_>) -> bool {
        // The first three use up the burst, so that the trace is in the middle of an open lot.
        (0..4).for_each(|_| _ = intruder.write_block());
        true
    }

    fn is_trace_urgent(&self) -> bool {
        false
    }

    /// In the instant of the commit. `None` if it could not do all that it meant to.
    fn strike(&self, _: &mut Intruder<'_>) -> Option<()> {
        Some(())
    }

    /// For each request that would bring the trace to an honest peer.
    fn react(&self, _: &mut Intruder<'_>, _: Contact) -> Reaction {
        Reaction::Refuse
    }

    /// Whether the colluders too are kept from the true lot, unless they have won it.
    fn hides_the_lot(&self) -> bool {
        false
    }

    /// How long after the strike [`Adversary::follow_up`] is called, if at all.
    fn pause(&self, _: &Setting, _: &mut fastrand::Rng) -> Option<Duration> {
        None
    }

    fn follow_up(&self, _: &mut Intruder<'_>) -> Option<()> {
        Some(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contact {
    /// Under first-come, an honest auditor has come.
    Challenge,
    /// The daemon invites an honest auditor or an honest rank.
    Invitation,
    /// Either of those, after [`Reaction::Hold`].
    Held,
    /// An honest node asks the host for the trace, on a collector's order. Colluders always refuse that.
    Repair,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Kind {
    /// Erases the block when an honest peer would get it
    InOrder,
    /// First keeps that peer waiting for nearly µ
    Reordering,
    /// Gives honest peers heads without blocks, and waits for colluders
    Withholding,
    /// Erases the block at once, and its colluders tell nobody
    Dropping,
    /// Has colluders challenge an honest host in the instant of the commit
    Polling,
    /// The same, at a random moment of their fair share
    PollingLimited,
    /// The same, for an urgent block
    PollingInvited,
    /// Waits for a lot that colluders hold, and tries to put the block into it
    LuckyLot,
    /// Tries one-time keys until colluders win, and opens the block again
    RetryingKeys,
    /// Closes the open lot later than it ended
    Stretching,
    /// Closes the open lot before the block, and begins a lot of colluders after it
    Cutting,
    /// Skips honest ranks as if they were dead
    ClaimingDead,
    /// Uses up its quota at every honest peer
    ClaimingFull,
    /// Has honest ranks accused, before witnesses that collude
    ChoosingWitnesses,
    /// Enrols colluders once the lot is known, and gives them the block
    JoiningLate,
    /// Backdates a later block, and has colluders let all up to it expire
    Expiring,
    /// Shows no lot, as if lots had not begun
    Denying,
}

impl Kind {
    pub(super) fn adversary(self) -> &'static dyn Adversary {
        match self {
            Self::InOrder => &paper::InOrder,
            Self::Reordering => &paper::Reordering,
            Self::Withholding => &paper::Withholding,
            Self::Dropping => &paper::Dropping,
            Self::Polling => &paper::Polling::AtOnce,
            Self::PollingLimited => &paper::Polling::Limited,
            Self::PollingInvited => &paper::Polling::Invited,
            Self::LuckyLot => &against_lots::LuckyLot,
            Self::RetryingKeys => &against_lots::RetryingKeys,
            Self::Stretching => &against_lots::Stretching,
            Self::Cutting => &against_lots::Cutting,
            Self::ClaimingDead => &against_lots::ClaimingDead,
            Self::ClaimingFull => &against_lots::ClaimingFull,
            Self::ChoosingWitnesses => &against_lots::ChoosingWitnesses,
            Self::JoiningLate => &against_lots::JoiningLate,
            Self::Expiring => &against_lots::Expiring,
            Self::Denying => &against_lots::Denying,
        }
    }
}
