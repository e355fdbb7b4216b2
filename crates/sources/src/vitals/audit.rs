//! The signs in auditd's records. Most records are passed over by their type.
//!
//! The kernel and libaudit write in hex any value that holds a space, so no file or user name can imitate a field.

use std::sync::LazyLock;

use memchr::memmem::{self, Finder};

use super::lineage::{Lineage, Process};
use super::{Rules, Sign, Symptom};
use crate::auditd::ADAPTIVE_KEY;

/// The key under which `baseline.rules` watches auditd's settings and logs, and the node's folder.
const AUDIT_TRAIL_KEY: &[u8] = b"audit-trail";
/// These open a session for root as a matter of course.
const SCHEDULERS: [&str; 5] = ["/cron\"", "/crond\"", "/atd\"", "/systemd\"", "/systemd-executor\""];

/// `setreuid` and `setresuid` on x86-64 and AArch64. They can give up the real user and keep the effective one.
const ID_CALLS: [&str; 4] = [
    " arch=c000003e syscall=113 ",
    " arch=c000003e syscall=117 ",
    " arch=c00000b7 syscall=145 ",
    " arch=c00000b7 syscall=147 ",
];

static PARENT: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(" ppid="));
static KEY: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(" key="));

/// What follows `type=`, if it is an audit record.
pub(super) fn from_type_on(mut record: &[u8]) -> Option<&[u8]> {
    if record.starts_with(b"node=") {
        record = &record[memchr::memchr(b' ', record)? + 1..];
    }
    record.strip_prefix(b"type=")
}

pub(super) fn symptom(typed: &[u8], rules: &Rules, lineage: &mut Lineage) -> Option<Symptom> {
    if typed.starts_with(b"SYSCALL ") {
        return system_call(typed, rules, lineage).map(Symptom::Sign);
    }
    if typed.starts_with(b"P") || typed.starts_with(b"CWD") || typed.starts_with(b"E") {
        return None;
    }
    let has = |text: &str| memmem::find(typed, text.as_bytes()).is_some();
    match &typed[..memchr::memchr(b' ', typed)?] {
        b"CONFIG_CHANGE" if has(" auid=4294967295 ") || has_key(typed, |key| key == ADAPTIVE_KEY.as_bytes()) => {
            Some(Symptom::RoutineRuleChange)
        }
        b"CONFIG_CHANGE" | b"FEATURE_CHANGE" | b"DAEMON_CONFIG" | b"DAEMON_END" | b"DAEMON_ABORT" => {
            Some(Symptom::Sign(Sign::AuditConfig))
        }
        b"KERN_MODULE" => Some(Symptom::Sign(Sign::ModuleLoad)),
        b"USER_CMD" if has(" res=success") => Some(Symptom::Sign(Sign::RootGain)),
        b"USER_START" if has(" acct=\"root\"") && has(" res=success") && !SCHEDULERS.into_iter().any(has) => {
            Some(Symptom::Sign(Sign::RootGain))
        }
        b"USER_AUTH" | b"USER_LOGIN" if has(" res=failed") => Some(Symptom::FailedLogin),
        _ => None,
    }
}

fn system_call(typed: &[u8], rules: &Rules, lineage: &mut Lineage) -> Option<Sign> {
    let (call, mut rest) = typed.split_at(PARENT.find(typed).unwrap_or(0));
    if process(call, &mut rest).is_some_and(|it| lineage.has_become_root(&it)) && rules.has(Sign::RootGain) {
        return Some(Sign::RootGain);
    }
    let mut sign = None;
    has_key(rest, |key| {
        let is_trail = key == AUDIT_TRAIL_KEY && rules.has(Sign::AuditConfig);
        sign = rules.keys.contains(key).then_some(Sign::Key).or(is_trail.then_some(Sign::AuditConfig));
        sign.is_some()
    });
    sign
}

/// The kernel has always written these fields in this order.
fn process(call: &[u8], rest: &mut &[u8]) -> Option<Process> {
    let (parent, id, login_user) = (number(rest, b" ppid=")?, number(rest, b" pid=")?, number(rest, b" auid=")?);
    let (user, _) = (number(rest, b" uid=")?, number(rest, b" gid=")?);
    let effective_user = number(rest, b" euid=")?;
    // It matters for few records, and the others are spared the search.
    let has = |text: &str| memmem::find(call, text.as_bytes()).is_some();
    let sets_ids = user != 0 && effective_user == 0 && ID_CALLS.into_iter().any(has) && has(" success=yes ");
    Some(Process { parent, id, login_user, user, effective_user, sets_ids })
}

fn number<const N: usize>(rest: &mut &[u8], name: &[u8; N]) -> Option<u32> {
    *rest = rest.strip_prefix(name)?;
    let mut value = 0u32;
    while let [digit @ b'0'..=b'9', after @ ..] = rest {
        (value, *rest) = (value.wrapping_mul(10).wrapping_add((digit - b'0').into()), after);
    }
    Some(value)
}

/// One key stands in quotes. Several are joined by the byte 1, and written in hex.
fn has_key(fields: &[u8], mut is_wanted: impl FnMut(&[u8]) -> bool) -> bool {
    match KEY.find(fields).map(|at| &fields[at + KEY.needle().len()..]) {
        None | Some([b'(', ..]) => false,
        Some([b'"', quoted @ ..]) => quoted.split(|byte| *byte == b'"').next().is_some_and(is_wanted),
        Some(digits) => {
            let digits = digits.split(|byte| !byte.is_ascii_hexdigit()).next().unwrap_or_default();
            hex::decode(digits).is_ok_and(|keys| keys.split(|byte| *byte == 1).any(&mut is_wanted))
        }
    }
}
