//! Vital signs: the records that should not wait for the next audit. There is no I/O and no clock here.

mod audit;
mod lineage;
mod rules;

use std::collections::VecDeque;
use std::time::Duration;

use custos_audit_log::{Carrier, Glance, Record};
use lineage::Lineage;
pub use rules::{Rules, Sign};

/// What one input has seen so far. Each carrier is followed apart, so that a forged line can hide nothing that the
/// kernel said, and a login that fails counts once.
#[derive(Default)]
pub struct Watcher {
    plain: History,
    from_journal: History,
    from_text: History,
}

#[derive(Default)]
struct History {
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
    /// not switch the rules up, or quiet would never come. Nor must audit records inside other lines, which may be
    /// forged, or another host's.
    pub is_suspect: bool,
}

/// What a single record shows.
enum Symptom {
    Sign(Sign),
    RoutineRuleChange,
    FailedLogin,
}

/// The sign that a record amounts to, after those before it.
struct Verdict {
    sign: Sign,
    is_suspect: bool,
}

impl Watcher {
    /// `now` is any monotonic time.
    pub fn scan<'a>(&mut self, rules: &Rules, records: impl Iterator<Item = &'a [u8]>, now: Duration) -> Vec<Sighted> {
        let mut sighted = Vec::<Sighted>::new();
        if rules.is_empty() {
            return sighted;
        }
        for (index, record) in (0..).zip(records) {
            let Some(Verdict { sign, is_suspect }) = self.judge(rules, record, now) else { continue };
            match sighted.iter_mut().find(|it| it.sign == sign) {
                Some(known) => (known.records, known.is_suspect) = (known.records + 1, known.is_suspect || is_suspect),
                None => sighted.push(Sighted { sign, index, records: 1, is_suspect }),
            }
        }
        sighted
    }

    fn judge(&mut self, rules: &Rules, line: &[u8], now: Duration) -> Option<Verdict> {
        let built_in = match Glance::at(line) {
            Glance::SystemCall(call) => {
                audit::system_call(&call, rules, &mut self.plain.lineage).map(|sign| Verdict { sign, is_suspect: true })
            }
            Glance::Other if rules::may_show_a_sign(line) => self.built_in_sign(rules, line, now),
            Glance::Other | Glance::Detail => None,
        };
        built_in.or_else(|| rules.matches(line).then_some(Verdict { sign: Sign::Pattern, is_suspect: true }))
    }

    /// The record has the text in hex. An audit record inside it counts for nothing.
    fn sign_in_log_text(&mut self, rules: &Rules, text: &[u8], now: Duration) -> Option<Verdict> {
        text.split_inclusive(|byte| *byte == b'\n').find_map(|line| {
            let built_in = rules.text_symptom(line).and_then(|symptom| self.plain.weigh(symptom, rules, now));
            built_in.or_else(|| rules.matches(line).then_some(Verdict { sign: Sign::Pattern, is_suspect: true }))
        })
    }

    fn built_in_sign(&mut self, rules: &Rules, line: &[u8], now: Duration) -> Option<Verdict> {
        let Some(record) = Record::find(line) else { return self.plain.weigh(rules.text_symptom(line)?, rules, now) };
        if let Some(text) = record.written_to_a_log().filter(|_| record.carrier == Carrier::None) {
            return self.sign_in_log_text(rules, &text, now);
        }
        let history = match record.carrier {
            Carrier::None => &mut self.plain,
            Carrier::Journal => &mut self.from_journal,
            Carrier::Text => &mut self.from_text,
        };
        let verdict = audit::symptom(&record, rules, &mut history.lineage).and_then(|it| history.weigh(it, rules, now));
        match (record.carrier, verdict) {
            (Carrier::None, verdict) => verdict,
            (_, Some(verdict)) => Some(Verdict { is_suspect: false, ..verdict }),
            // Looking like an audit record must not hide what else a line says.
            (_, None) => self.plain.weigh(rules.text_symptom(line)?, rules, now),
        }
    }
}

impl History {
    fn weigh(&mut self, symptom: Symptom, rules: &Rules, now: Duration) -> Option<Verdict> {
        let verdict = match symptom {
            Symptom::Sign(sign) => Verdict { sign, is_suspect: true },
            Symptom::RoutineRuleChange => Verdict { sign: Sign::AuditConfig, is_suspect: false },
            Symptom::FailedLogin if self.is_one_too_many(rules, now) => {
                Verdict { sign: Sign::FailedLogins, is_suspect: true }
            }
            Symptom::FailedLogin => return None,
        };
        rules.has(verdict.sign).then_some(verdict)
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
