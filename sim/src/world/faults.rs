//! What went wrong and when, and what was refused. The checks ask whether the one explains the other.

use std::time::Duration;

use custos_protocol::wire::Denial;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    /// Stopped, crashed or dead.
    Down,
    Partition,
    /// Messages are lost, or take about as long as µ.
    BadLinks,
    FullDisk,
    /// Reads and writes are slow, and some fail.
    BadDisk,
    /// It takes no more of its peers' blocks.
    Quota,
    WrongClock,
    /// Members have different rosters for a while.
    RosterChange,
    Leaving,
    /// Every budget is so small that a few peers use it up.
    TightBudgets,
    /// Root on this host acts against the others.
    Liar,
    /// Root on this host has been at its log.
    Intruder,
}

struct Episode {
    fault: Fault,
    /// `None` if it concerns everyone.
    member: Option<usize>,
    from: Duration,
    until: Duration,
}

#[derive(Default)]
pub(crate) struct Faults {
    episodes: Vec<Episode>,
    wrong_clock: Option<WrongClock>,
}

#[derive(Clone, Copy)]
struct WrongClock {
    member: usize,
    by_seconds: i64,
}

/// Something that one member would not do for another, or could not.
pub(crate) struct Refusal {
    pub(crate) at: Duration,
    pub(crate) by: usize,
    /// The member at the other end, if there was one.
    pub(crate) peer: Option<usize>,
    pub(crate) kind: Refused,
    pub(crate) detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refused {
    Request(Denial),
    /// The collector did not count something that a node sent.
    Statement,
    /// An exchange ended because its stream did.
    Stream,
    /// An exchange ended for any other reason.
    Exchange,
    /// Nothing explains this.
    Bug,
}

impl Faults {
    /// With `Duration::MAX`, it lasts until [`Faults::end`].
    pub(crate) fn add(&mut self, fault: Fault, member: Option<usize>, from: Duration, lasts: Duration) {
        self.episodes.push(Episode { fault, member, from, until: from.saturating_add(lasts) });
    }

    pub(crate) fn end(&mut self, fault: Fault, member: Option<usize>, now: Duration) {
        let its_episodes = self.episodes.iter_mut().filter(|it| it.fault == fault && it.member == member);
        its_episodes.for_each(|episode| episode.until = episode.until.min(now));
    }

    /// Whether one of `faults` struck `member`, or anyone if that is `None`, within `lately` before `at`.
    pub(crate) fn struck(&self, faults: &[Fault], member: Option<usize>, at: Duration, lately: Duration) -> bool {
        self.episodes.iter().any(|it| {
            let is_of_member = member.is_none() || it.member.is_none() || it.member == member;
            faults.contains(&it.fault) && is_of_member && it.from <= at && at <= it.until.saturating_add(lately)
        })
    }

    /// Only one member's clock is wrong at a time. What it has dated wrongly stays so.
    pub(crate) fn set_clock(&mut self, member: usize, by_seconds: i64, now: Duration) {
        self.wrong_clock = Some(WrongClock { member, by_seconds });
        self.add(Fault::WrongClock, Some(member), now, Duration::MAX);
    }

    pub(super) fn clock_error_s(&self, member: usize) -> i64 {
        self.wrong_clock.filter(|clock| clock.member == member).map_or(0, |clock| clock.by_seconds)
    }
}
