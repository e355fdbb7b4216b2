//! What is still to be told to whom, and which alerts are silenced.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use custos_evidence::delegation::NamePattern;
use custos_evidence::encoding::Version;
use custos_evidence::{Name, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{Alert, AlertKind, AlertState, Alerts};

/// For a destination that is this far behind, the oldest are given up.
const MAX_NOTICES: usize = 100_000;
pub const MAX_SILENCES: usize = 1000;

/// Save it before the alerts that it came from. A crash in between then repeats a notice, and never loses one.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Notices {
    version: Version<1>,
    /// Each is an alert as it was when it was raised or closed.
    queue: VecDeque<Alert>,
    /// The number of the first in the queue.
    first: u64,
    /// The number of the next notice for each destination.
    cursors: BTreeMap<Name, u64>,
    silences: BTreeMap<u64, Silence>,
    last_silence: u64,
    /// Open alerts that nobody has been told of, because of a silence.
    withheld: BTreeSet<u64>,
    #[serde(skip)]
    is_unsaved: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Silence {
    /// `None` stands for all.
    pub node: Option<NamePattern>,
    pub kind: Option<AlertKind>,
    pub until: Timestamp,
    pub by: String,
    pub reason: String,
}

impl Notices {
    /// A destination that is new hears of every alert that is open, and so do the others once more.
    pub fn set_destinations(&mut self, names: impl IntoIterator<Item = Name>, alerts: &Alerts) {
        let (old, end) = (std::mem::take(&mut self.cursors), self.end());
        self.cursors = names.into_iter().map(|name| (name.clone(), old.get(&name).copied().unwrap_or(end))).collect();
        if self.cursors.keys().any(|name| !old.contains_key(name)) {
            let told = Vec::from_iter(self.told(alerts).cloned());
            self.queue.extend(told);
        }
        self.is_unsaved |= self.cursors != old;
        self.trim();
    }

    /// Takes the alerts that were raised or closed, and lets out those whose silence is over. Gives how many notices
    /// had to be given up.
    pub fn take_news(&mut self, news: &[Alert], alerts: &Alerts, now: Timestamp) -> usize {
        let before = (self.end(), self.silences.len(), self.withheld.len());
        self.silences.retain(|_, silence| now < silence.until);
        let silences = &self.silences;
        let is_silenced = |alert: &Alert| {
            let covers = |it: &Silence| {
                it.node.as_ref().is_none_or(|node| node.matches(&alert.node.name))
                    && it.kind.is_none_or(|kind| kind == alert.kind)
            };
            silences.values().any(covers)
        };
        for alert in news {
            let is_open = alert.state == AlertState::Open;
            // Whoever was told of an alert is told of its end too.
            let was_never_told = self.withheld.remove(&alert.id);
            if is_open && is_silenced(alert) {
                self.withheld.insert(alert.id);
            } else if is_open || !was_never_told {
                self.queue.push_back(alert.clone());
            }
        }
        let is_due = |id: &u64| alerts.get(*id).is_none_or(|alert| !is_silenced(alert));
        self.queue.extend(self.withheld.extract_if(.., is_due).filter_map(|id| alerts.get(id)).cloned());
        self.is_unsaved |= before != (self.end(), self.silences.len(), self.withheld.len());
        self.trim();
        let excess = self.queue.len().saturating_sub(MAX_NOTICES);
        self.cursors.values_mut().for_each(|cursor| *cursor = (*cursor).max(self.first + excess as u64));
        self.trim();
        excess
    }

    /// The open alerts that people have been told of, or are about to be.
    pub fn told<'a>(&'a self, alerts: &'a Alerts) -> impl Iterator<Item = &'a Alert> {
        alerts.all().filter(|alert| alert.state == AlertState::Open && !self.withheld.contains(&alert.id))
    }

    /// The destination's next notice, and its number.
    pub fn next_for(&self, destination: &Name) -> Option<(u64, &Alert)> {
        let number = *self.cursors.get(destination)?;
        Some((number, self.queue.get(number.checked_sub(self.first)? as usize)?))
    }

    /// One of the notices behind the destination's next. Counting `turn` up goes round all of them.
    pub fn later_for(&self, destination: &Name, turn: u64) -> Option<(u64, &Alert)> {
        let second = self.cursors.get(destination)? + 1;
        let number = second + turn.checked_rem(self.end().checked_sub(second)?)?;
        Some((number, self.queue.get(number.checked_sub(self.first)? as usize)?))
    }

    pub fn mark_delivered(&mut self, destination: &Name, number: u64) {
        self.cursors.entry(destination.clone()).and_modify(|cursor| *cursor = (*cursor).max(number + 1));
        self.is_unsaved = true;
        self.trim();
    }

    /// How many notices each destination has yet to get.
    pub fn backlogs(&self) -> impl Iterator<Item = (&Name, u64)> {
        self.cursors.iter().map(|(name, cursor)| (name, self.end() - cursor))
    }

    /// Gives its id, or `None` if there are too many.
    pub fn add_silence(&mut self, silence: Silence) -> Option<u64> {
        (self.silences.len() < MAX_SILENCES).then(|| {
            (self.last_silence, self.is_unsaved) = (self.last_silence + 1, true);
            self.silences.insert(self.last_silence, silence);
            self.last_silence
        })
    }

    pub fn lift_silence(&mut self, id: u64) -> Option<Silence> {
        self.is_unsaved = true;
        self.silences.remove(&id)
    }

    pub fn silences(&self) -> impl Iterator<Item = (u64, &Silence)> {
        self.silences.iter().map(|(id, silence)| (*id, silence))
    }

    /// Whether anything changed since the last call.
    pub fn take_unsaved(&mut self) -> bool {
        std::mem::take(&mut self.is_unsaved)
    }

    fn end(&self) -> u64 {
        self.first + self.queue.len() as u64
    }

    fn trim(&mut self) {
        let oldest_needed = self.cursors.values().copied().min().unwrap_or(self.end());
        self.queue.drain(..(oldest_needed - self.first) as usize);
        self.first = oldest_needed;
    }
}
