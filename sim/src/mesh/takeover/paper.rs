//! The adversaries of `attack`, which go by the order and the timing of audits.

use std::time::Duration;

use custos_protocol::audit::FAIR_SHARE_MARGIN;

use super::adversary::{Adversary, Contact};
use super::intruder::Intruder;
use crate::setting::Setting;
use crate::world::Reaction;

pub(super) struct InOrder;

impl Adversary for InOrder {
    fn react(&self, intruder: &mut Intruder<'_>, _: Contact) -> Reaction {
        intruder.erase_trace();
        Reaction::LetThrough
    }
}

pub(super) struct Reordering;

impl Adversary for Reordering {
    fn react(&self, intruder: &mut Intruder<'_>, contact: Contact) -> Reaction {
        match contact {
            Contact::Challenge | Contact::Invitation => Reaction::Hold(intruder.setting.timeout.mul_f64(0.95)),
            Contact::Held | Contact::Repair => InOrder.react(intruder, contact),
        }
    }
}

pub(super) struct Withholding;

impl Adversary for Withholding {
    fn react(&self, _: &mut Intruder<'_>, contact: Contact) -> Reaction {
        if contact == Contact::Challenge { Reaction::HeadOnly } else { Reaction::Refuse }
    }
}

pub(super) struct Dropping;

impl Adversary for Dropping {
    fn strike(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        intruder.erase_trace();
        Some(())
    }

    fn react(&self, _: &mut Intruder<'_>, _: Contact) -> Reaction {
        Reaction::LetThrough
    }
}

/// The host stays honest.
#[derive(PartialEq, Eq)]
pub(super) enum Polling {
    AtOnce,
    Limited,
    Invited,
}

impl Adversary for Polling {
    fn is_trace_urgent(&self) -> bool {
        *self == Self::Invited
    }

    fn react(&self, _: &mut Intruder<'_>, _: Contact) -> Reaction {
        Reaction::LetThrough
    }

    fn pause(&self, setting: &Setting, random: &mut fastrand::Rng) -> Option<Duration> {
        let between_visits_of_one = setting.peers as f64 / setting.rate() / FAIR_SHARE_MARGIN;
        let between_polls = between_visits_of_one * setting.replicas as f64 / setting.colluders.max(1) as f64;
        Some(match self {
            Self::AtOnce => Duration::ZERO,
            Self::Limited => Duration::from_secs_f64(between_polls * random.f64()),
            // The invited are taken to come first.
            Self::Invited => Duration::from_millis(100),
        })
    }

    fn follow_up(&self, intruder: &mut Intruder<'_>) -> Option<()> {
        intruder.some_colluders().into_iter().for_each(|colluder| _ = intruder.poll(colluder));
        Some(())
    }
}
