//! One attack on one block. `docs/simulator.md` has the assumptions.

use std::time::Duration;

use custos_protocol::audit::{FAIR_SHARE_BURST, FAIR_SHARE_MARGIN};
use fastrand::Rng;

use crate::placement::Placement;
use crate::setting::Setting;

/// The least time from one round of polling to the next.
const FASTEST_POLL_S: f64 = 0.01;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Adversary {
    /// The host answers challenges as they come (the paper's Case A)
    InOrder,
    /// The host holds an honest challenge back for up to µ (Cases A and B)
    #[default]
    Reordering,
    /// The host gives honest peers heads without blocks, until the collector would raise under-replicated
    Withholding,
    /// Colluders choose the host and challenge it without pause
    Polling,
    /// The same, within the host's rate limit
    PollingLimited,
    /// The same, for a block for which the host invites auditors
    PollingInvited,
    /// The host erases the block, and colluders who find that out tell nobody
    Dropping,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Attack {
    pub(super) setting: Setting,
    pub(super) placement: Placement,
    pub(super) adversary: Adversary,
    pub(super) taken_after: Duration,
    pub(super) stretch: Duration,
    pub(super) is_distinct: bool,
}

pub(super) enum Fate {
    /// An honest peer has a copy.
    Saved,
    Unnoticed,
    /// In seconds from the takeover.
    NoticedAfter(f64),
}

/// An attack, with what all its trials share worked out.
pub(super) struct Model {
    attack: Attack,
    rate: f64,
    taken_at: f64,
    timeout: f64,
    poll_interval: f64,
    collector_patience: f64,
}

/// The challenges that the host gets after it has committed the block.
struct Arrivals<'a> {
    model: &'a Model,
    random: &'a mut Rng,
    now: f64,
    colluders_seen: u64,
    honest_seen: u64,
}

/// What the trials of `polling-limited` tend to.
pub(crate) fn polling_odds(setting: &Setting, stretch: Duration) -> f64 {
    let attack = Attack { setting: *setting, adversary: Adversary::PollingLimited, stretch, ..Attack::default() };
    let honest_between_polls = (setting.honest_rate() * attack.model().poll_interval).max(f64::MIN_POSITIVE);
    if attack.can_be_lost() { -(-honest_between_polls).exp_m1() / honest_between_polls } else { 0.0 }
}

impl Attack {
    pub(super) fn can_be_lost(&self) -> bool {
        matches!(
            self.adversary,
            Adversary::InOrder | Adversary::Reordering | Adversary::Withholding | Adversary::Dropping
        ) || self.can_go_unnoticed()
    }

    pub(super) fn can_go_unnoticed(&self) -> bool {
        let Setting { peers, colluders, replicas, .. } = self.setting;
        colluders >= replicas
            && (self.adversary != Adversary::Dropping || colluders == peers || !self.taken_after.is_zero())
    }

    pub(super) fn model(&self) -> Model {
        let (setting, stretch) = (self.setting, self.stretch.as_secs_f64());
        let each = f64::from(FAIR_SHARE_BURST) + stretch * FAIR_SHARE_MARGIN * setting.rate() / setting.peers as f64;
        let limited = stretch * setting.replicas as f64 / (each * setting.colluders.max(1) as f64);
        Model {
            attack: *self,
            rate: setting.rate(),
            taken_at: self.taken_after.as_secs_f64(),
            timeout: setting.timeout.as_secs_f64(),
            poll_interval: FASTEST_POLL_S.max(if self.adversary == Adversary::Polling { 0.0 } else { limited }),
            collector_patience: custos_report::patience_with_copies(setting.period, setting.replicas, setting.fanout)
                .as_secs_f64(),
        }
    }
}

impl Model {
    pub(super) fn trial(&self, random: &mut Rng) -> Fate {
        let Attack { setting: Setting { colluders, replicas, .. }, adversary, .. } = self.attack;
        match adversary {
            _ if self.attack.placement == Placement::Lot => self.under_lots(random),
            Adversary::InOrder | Adversary::Reordering | Adversary::Withholding | Adversary::Dropping => {
                self.on_a_taken_host(random)
            }
            _ if colluders < replicas => Fate::Saved,
            Adversary::PollingInvited if self.draws_colluders(random) => Fate::Unnoticed,
            Adversary::PollingInvited => Fate::Saved,
            Adversary::Polling | Adversary::PollingLimited => {
                let next_poll = random.f64() * self.poll_interval;
                let mut arrivals = Arrivals::new(self, random);
                if arrivals.until_honest() && arrivals.now < next_poll { Fate::Saved } else { Fate::Unnoticed }
            }
        }
    }

    fn draws_colluders(&self, random: &mut Rng) -> bool {
        let Setting { peers, colluders, replicas, .. } = self.attack.setting;
        (0..replicas).all(|taken| random.u64(..peers - taken) < colluders.saturating_sub(taken))
    }

    /// The host is busy, so the block waits for the end of its lot.
    fn under_lots(&self, random: &mut Rng) -> Fate {
        let Attack { setting, adversary, .. } = self.attack;
        let closes_after = random.f64() * setting.lot_time() - self.taken_at;
        let is_taken_in_time = closes_after > 0.0;
        match (adversary, self.draws_colluders(random)) {
            (Adversary::Dropping, true) if is_taken_in_time => Fate::NoticedAfter(self.collector_patience),
            (_, true) => Fate::Unnoticed,
            (Adversary::InOrder | Adversary::Dropping, false) if is_taken_in_time => Fate::NoticedAfter(closes_after),
            (Adversary::Reordering, false) if is_taken_in_time => Fate::NoticedAfter(closes_after + self.timeout),
            (Adversary::Withholding, false) if is_taken_in_time => Fate::NoticedAfter(self.collector_patience),
            _ => Fate::Saved,
        }
    }

    fn on_a_taken_host(&self, random: &mut Rng) -> Fate {
        let (Attack { setting, adversary, .. }, mut arrivals) = (self.attack, Arrivals::new(self, random));
        if !arrivals.until_honest() {
            let was_captured = arrivals.now < self.taken_at;
            if adversary != Adversary::Dropping || was_captured || setting.colluders == setting.peers {
                return Fate::Unnoticed;
            }
            // Their receipts move the watermark. The collector finds the block short, and at its next look missing.
            let honest_head = arrivals.now + exponential(arrivals.random) / setting.honest_rate();
            return Fate::NoticedAfter(honest_head - self.taken_at + self.collector_patience * 4.0 / 3.0);
        }
        if arrivals.now < self.taken_at {
            return Fate::Saved;
        }
        let deadline = arrivals.now
            + match adversary {
                Adversary::Reordering => self.timeout,
                Adversary::Withholding => self.collector_patience,
                _ => return Fate::NoticedAfter(arrivals.now - self.taken_at),
            };
        if setting.colluders < setting.replicas {
            return Fate::NoticedAfter(deadline - self.taken_at);
        }
        while arrivals.colluders_seen < setting.replicas && arrivals.now <= deadline {
            arrivals.next_is_honest();
        }
        if arrivals.now <= deadline { Fate::Unnoticed } else { Fate::NoticedAfter(deadline - self.taken_at) }
    }
}

impl<'a> Arrivals<'a> {
    fn new(model: &'a Model, random: &'a mut Rng) -> Self {
        Self { model, random, now: 0.0, colluders_seen: 0, honest_seen: 0 }
    }

    /// `false` if r colluders come first.
    fn until_honest(&mut self) -> bool {
        while self.colluders_seen < self.model.attack.setting.replicas {
            if self.next_is_honest() {
                return true;
            }
        }
        false
    }

    fn next_is_honest(&mut self) -> bool {
        let Attack { setting: Setting { peers, colluders, .. }, is_distinct, .. } = self.model.attack;
        let (fresh, honest) = (colluders - self.colluders_seen, peers - colluders - self.honest_seen);
        let peer = self.random.u64(..if is_distinct { fresh + honest } else { peers });
        let is_honest = (fresh..fresh + honest).contains(&peer);
        self.now += exponential(self.random) / self.model.rate;
        self.colluders_seen += u64::from(peer < fresh);
        self.honest_seen += u64::from(is_honest && is_distinct);
        is_honest
    }
}

fn exponential(random: &mut Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}
