//! The signs in audit records.

use custos_audit_log::{Process, Record, SystemCall, program};

use super::lineage::{Lineage, NO_LOGIN};
use super::{Rules, Sign, Symptom};
use crate::auditd::ADAPTIVE_KEY;

/// The key under which `baseline.rules` watches auditd's settings and logs, and the node's folder.
const AUDIT_TRAIL_KEY: &[u8] = b"audit-trail";
/// These open a session for root as a matter of course.
const SCHEDULERS: [&str; 3] = ["cron", "atd", "systemd"];

pub(super) fn symptom(record: &Record<'_>, rules: &Rules, lineage: &mut Lineage) -> Option<Symptom> {
    match record.kind {
        "SYSCALL" => system_call(&SystemCall::read(record), rules, lineage).map(Symptom::Sign),
        "CONFIG_CHANGE" if is_routine(record) => Some(Symptom::RoutineRuleChange),
        "CONFIG_CHANGE" | "FEATURE_CHANGE" | "DAEMON_CONFIG" | "DAEMON_END" | "DAEMON_ABORT" => {
            Some(Symptom::Sign(Sign::AuditConfig))
        }
        "KERN_MODULE" => Some(Symptom::Sign(Sign::ModuleLoad)),
        "USER_CMD" if record.succeeded() == Some(true) => Some(Symptom::Sign(Sign::RootGain)),
        "USER_START" if opens_root_session(record) => Some(Symptom::Sign(Sign::RootGain)),
        "USER_AUTH" | "USER_LOGIN" if record.succeeded() == Some(false) => Some(Symptom::FailedLogin),
        _ => None,
    }
}

fn is_routine(change: &Record<'_>) -> bool {
    change.field("auid").and_then(|user| user.number()) == Some(NO_LOGIN.into())
        || change.has_key(|key| key == ADAPTIVE_KEY.as_bytes())
}

fn opens_root_session(record: &Record<'_>) -> bool {
    let text = |name| record.field(name).and_then(|field| field.text());
    text("acct").is_some_and(|account| *account == *b"root")
        && record.succeeded() == Some(true)
        && !text("exe").as_deref().and_then(program).is_some_and(|program| SCHEDULERS.contains(&program))
}

pub(super) fn system_call(call: &SystemCall<'_>, rules: &Rules, lineage: &mut Lineage) -> Option<Sign> {
    let has_become_root = |process: Process| lineage.has_become_root(call.node, &process, || call.sets_user_ids());
    if call.process.is_some_and(has_become_root) && rules.has(Sign::RootGain) {
        return Some(Sign::RootGain);
    }
    let mut sign = None;
    call.has_key(|key| {
        let is_trail = key == AUDIT_TRAIL_KEY && rules.has(Sign::AuditConfig);
        sign = rules.keys.contains(key).then_some(Sign::Key).or(is_trail.then_some(Sign::AuditConfig));
        sign.is_some()
    });
    sign
}
