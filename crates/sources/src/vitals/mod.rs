//! Vital signs: the records that should not wait for the next audit. There is no I/O and no clock here.

mod audit;
mod lineage;
mod rules;

use std::collections::VecDeque;
use std::time::Duration;

pub use rules::{Rules, Sign};

use lineage::Lineage;

/// What one input has seen so far.
#[derive(Default)]
pub struct Watcher {
    lineage: Lineage,
    failed_logins: VecDeque<Duration>,
}

/// The records of one batch that show one sign.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sighted {
    pub sign: Sign,
    /// The place of the first of them in the batch, from 0.
    pub index: u64,
    pub records: u64,
    /// False if all of them only tell of rules that a service loaded, or that adaptive auditing switched. Those must
    /// not switch the rules up, or quiet would never come.
    pub is_suspect: bool,
}

/// What a single record shows.
enum Symptom {
    Sign(Sign),
    RoutineRuleChange,
    FailedLogin,
}

impl Watcher {
    /// `now` is any monotonic time.
    pub fn scan<'a>(&mut self, rules: &Rules, records: impl Iterator<Item = &'a [u8]>, now: Duration) -> Vec<Sighted> {
        let mut sighted = Vec::<Sighted>::new();
        if rules.is_empty() {
            return sighted;
        }
        for (index, record) in (0..).zip(records) {
            let Some((sign, is_suspect)) = self.judge(rules, record, now) else { continue };
            match sighted.iter_mut().find(|it| it.sign == sign) {
                Some(known) => (known.records, known.is_suspect) = (known.records + 1, known.is_suspect || is_suspect),
                None => sighted.push(Sighted { sign, index, records: 1, is_suspect }),
            }
        }
        sighted
    }

    fn judge(&mut self, rules: &Rules, record: &[u8], now: Duration) -> Option<(Sign, bool)> {
        let symptom = match audit::from_type_on(record) {
            Some(typed) => audit::symptom(typed, rules, &mut self.lineage),
            None => rules.text_symptom(record),
        };
        let built_in = match symptom {
            Some(Symptom::Sign(sign)) => Some((sign, true)),
            Some(Symptom::RoutineRuleChange) => Some((Sign::AuditConfig, false)),
            Some(Symptom::FailedLogin) => self.is_one_too_many(rules, now).then_some((Sign::FailedLogins, true)),
            None => None,
        };
        built_in.filter(|(sign, _)| rules.has(*sign)).or_else(|| rules.matches(record).then_some((Sign::Pattern, true)))
    }

    fn is_one_too_many(&mut self, rules: &Rules, now: Duration) -> bool {
        while self.failed_logins.pop_front_if(|at| *at + rules.failures_within < now).is_some() {}
        self.failed_logins.push_back(now);
        let is_too_many = self.failed_logins.len() >= rules.failures;
        if is_too_many {
            self.failed_logins.clear();
        }
        is_too_many
    }
}
