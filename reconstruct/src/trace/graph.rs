//! A trace: steps, and what led to each.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;

use custos_evidence::Timestamp;
use serde::Serialize;

#[derive(Default)]
pub(crate) struct Trace {
    /// Once it is sorted, each comes after its causes, and otherwise by time.
    pub(crate) steps: Vec<Step>,
    /// The step at which the walk began, and the record that was asked for.
    pub(crate) start: usize,
    pub(crate) record: Option<Citation>,
    /// Where the walk had to stop, in words.
    pub(crate) open_ends: Vec<String>,
    places: HashMap<Key, usize>,
}

/// What makes a step the same step, however the walk comes to it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Key {
    Process(i64),
    /// By its record.
    Login(i64),
    /// By its event.
    Connection(i64),
    File(i64, String),
}

pub(crate) struct Step {
    pub(crate) time: Timestamp,
    /// What happened, in words.
    pub(crate) text: String,
    pub(crate) what: What,
    /// Any user of the host could have written its record.
    pub(crate) is_hearsay: bool,
    /// The first is the step's own, and names its node.
    pub(crate) records: Vec<Citation>,
    pub(crate) causes: Vec<Cause>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub(crate) enum What {
    Process { pid: u32, uid: Option<u32>, session: Option<u32>, exe: Option<String>, command: Option<String> },
    Login { user: Option<String>, address: Option<String>, service: Option<String>, session: Option<u32> },
    Connection { address: String, port: u16 },
    File { path: String, action: String },
}

#[derive(Clone, Serialize)]
pub(crate) struct Citation {
    pub(crate) node: String,
    pub(crate) generation: u32,
    pub(crate) source: String,
    pub(crate) number: i64,
    /// Its `id` in `records`.
    #[serde(skip)]
    pub(crate) id: i64,
}

pub(crate) struct Cause {
    pub(crate) step: usize,
    pub(crate) link: Link,
}

#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) basis: Basis,
    /// It reads on from the effect to the cause: "started by".
    pub(crate) relation: &'static str,
    /// What an inference rests on.
    pub(crate) reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Basis {
    /// A record names both ends, as a `ppid` or a session's number does.
    Recorded,
    Inferred,
}

impl Trace {
    pub(super) fn place_of(&self, key: &Key) -> Option<usize> {
        self.places.get(key).copied()
    }

    pub(super) fn add(&mut self, key: Key, step: Step) -> usize {
        self.steps.push(step);
        self.places.insert(key, self.steps.len() - 1);
        self.steps.len() - 1
    }

    pub(super) fn link(&mut self, cause: usize, effect: usize, link: Link) {
        let causes = &mut self.steps[effect].causes;
        if cause != effect && causes.iter().all(|known| known.step != cause) {
            causes.push(Cause { step: cause, link });
        }
    }

    pub(super) fn leave_open(&mut self, text: String) {
        if !self.open_ends.contains(&text) {
            self.open_ends.push(text);
        }
    }

    /// Clocks differ between hosts, so time alone could put an effect before its cause.
    pub(super) fn sorted(mut self) -> Self {
        let mut pending = Vec::from_iter(0..self.steps.len());
        // A daemon that was running long before the first login is told of only where the story needs it.
        let first_login = self.steps.iter().filter(|it| matches!(it.what, What::Login { .. })).map(|it| it.time).min();
        pending.sort_by_key(|place| {
            let step = &self.steps[*place];
            let waits = first_login.is_some_and(|first| step.time < first)
                && matches!(step.what, What::Process { session: None, .. });
            Reverse((waits, step.time, step.records[0].id))
        });
        let (mut is_opened, mut new_places, mut count) = (vec![false; pending.len()], vec![None; pending.len()], 0);
        while let Some(place) = pending.pop() {
            if !std::mem::replace(&mut is_opened[place], true) {
                pending.push(place);
                pending
                    .extend(self.steps[place].causes.iter().map(|cause| cause.step).filter(|cause| !is_opened[*cause]));
            } else if new_places[place].is_none() {
                new_places[place] = Some(count);
                count += 1;
            }
        }
        let moved = |place: usize| new_places[place].unwrap_or_default();
        self.steps.iter_mut().flat_map(|step| &mut step.causes).for_each(|cause| cause.step = moved(cause.step));
        let mut steps = Vec::from_iter(self.steps.into_iter().enumerate());
        steps.sort_by_key(|(place, _)| moved(*place));
        let steps = steps.into_iter().map(|(_, step)| step).collect();
        Self { steps, start: moved(self.start), places: HashMap::new(), ..self }
    }

    /// For each step, whether it is the start or led to it.
    pub(crate) fn leads_to_start(&self) -> Vec<bool> {
        let (mut leads, mut pending) = (vec![false; self.steps.len()], vec![self.start]);
        while let Some(place) = pending.pop() {
            if !std::mem::replace(&mut leads[place], true) {
                pending.extend(self.steps[place].causes.iter().map(|cause| cause.step));
            }
        }
        leads
    }
}

impl Step {
    pub(crate) fn node(&self) -> &str {
        &self.records[0].node
    }

    pub(crate) fn citations(&self) -> String {
        Vec::from_iter(self.records.iter().map(Citation::to_string)).join(", ")
    }
}

impl Link {
    pub(super) fn recorded(relation: &'static str) -> Self {
        Self { basis: Basis::Recorded, relation, reason: None }
    }

    pub(super) fn inferred(relation: &'static str, reason: impl Into<String>) -> Self {
        Self { basis: Basis::Inferred, relation, reason: Some(reason.into()) }
    }
}

impl Basis {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Recorded => "recorded",
            Self::Inferred => "inferred",
        }
    }
}

impl fmt::Display for Citation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.source, self.number)?;
        if self.generation > 1 { write!(f, " of generation {}", self.generation) } else { Ok(()) }
    }
}

/// Steps are counted from 1 for people.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} step {}", self.link.basis.name(), self.link.relation, self.step + 1)?;
        self.link.reason.as_ref().map_or(Ok(()), |reason| write!(f, ", {reason}"))
    }
}
