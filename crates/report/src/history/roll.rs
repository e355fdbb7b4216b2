//! The holders that history names, each by a small number.

use std::collections::BTreeMap;
use std::sync::Arc;

use custos_evidence::{Fleet, Name, NodeId};
use serde::{Deserialize, Serialize};

use crate::presence::Presence;

/// A holder's number is its place here, and never changes. Jobs share it.
#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(from = "Vec<Enrolled>", into = "Vec<Enrolled>")]
pub(super) struct Roll {
    holders: Arc<Vec<Enrolled>>,
    numbers: BTreeMap<NodeId, u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Enrolled {
    pub(super) id: NodeId,
    pub(super) standing: Standing,
}

/// How a holder stood at the last poll. The summaries of history rest on this.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Standing {
    /// A reader could get its copies, so the report lists them.
    pub(super) is_listed: bool,
    /// It is also neither gone nor leaving, so repair relies on them.
    pub(super) is_counted: bool,
    pub(super) site: Option<Name>,
}

/// The numbers of some holders.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(super) struct HolderSet(Vec<u64>);

/// Whose standing has changed.
#[derive(Default)]
pub(super) struct Shifts {
    /// Their copies are worth less than they were, or lie in another site.
    pub(super) weakened: HolderSet,
    pub(super) has_any_returned: bool,
}

impl Roll {
    pub(super) fn shared(&self) -> Arc<Vec<Enrolled>> {
        Arc::clone(&self.holders)
    }

    pub(super) fn get(&self, number: u32) -> Option<&Enrolled> {
        self.holders.get(number as usize)
    }

    pub(super) fn find(&self, id: &NodeId) -> Option<u32> {
        self.numbers.get(id).copied()
    }

    /// A newcomer is taken to count until [`Roll::follow`] says otherwise.
    pub(super) fn number_of(&mut self, id: &NodeId, fleet: &Fleet) -> u32 {
        self.find(id).unwrap_or_else(|| {
            let number = self.holders.len() as u32;
            let standing = Standing { is_listed: true, is_counted: true, site: fleet.site_of(&id.name).cloned() };
            Arc::make_mut(&mut self.holders).push(Enrolled { id: id.clone(), standing });
            self.numbers.insert(id.clone(), number);
            number
        })
    }

    pub(super) fn follow(&mut self, presence: &Presence, fleet: &Fleet) -> Shifts {
        let mut shifts = Shifts::default();
        for number in 0..self.holders.len() {
            let Enrolled { id, standing: before } = &self.holders[number];
            let now = Standing {
                is_listed: fleet.is_active_holder(id) && !presence.undialable.contains(id),
                is_counted: presence.counted.contains(id),
                site: fleet.site_of(&id.name).cloned(),
            };
            if now == *before {
                continue;
            }
            let is_weaker = (before.is_listed && !now.is_listed) || (before.is_counted && !now.is_counted);
            if is_weaker || now.site != before.site {
                shifts.weakened.insert(number as u32);
            }
            shifts.has_any_returned |= !is_weaker;
            Arc::make_mut(&mut self.holders)[number].standing = now;
        }
        shifts
    }
}

impl From<Vec<Enrolled>> for Roll {
    fn from(holders: Vec<Enrolled>) -> Self {
        let numbers = holders.iter().map(|holder| holder.id.clone()).zip(0..).collect();
        Self { holders: Arc::new(holders), numbers }
    }
}

impl From<Roll> for Vec<Enrolled> {
    fn from(roll: Roll) -> Self {
        Arc::unwrap_or_clone(roll.holders)
    }
}

impl HolderSet {
    pub(super) fn insert(&mut self, number: u32) {
        let word = number as usize / 64;
        self.0.resize(self.0.len().max(word + 1), 0);
        self.0[word] |= 1 << (number % 64);
    }

    pub(super) fn contains(&self, number: u32) -> bool {
        self.0.get(number as usize / 64).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }

    pub(super) fn meets(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|(one, other)| one & other != 0)
    }

    pub(super) fn add_all(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word |= other);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = u32> {
        (0..self.0.len() as u32 * 64).filter(|number| self.contains(*number))
    }
}
