//! Whether a node answers. No single party's word is enough to say that it does not.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use custos_evidence::audit::Challenge;
use custos_evidence::header::{Boot, Flags, Header};
use custos_evidence::roster::Parameters;
use custos_evidence::{Digest, Name, Statement};

/// A node that is enrolled and was never heard from has this long to be started, or six periods if that is longer.
const FIRST_START: Duration = Duration::from_secs(60);
const FAILED_PROBES: u32 = 3;
/// One auditor cannot crowd out the others' accusations.
const MAX_CASES_PER_ACCUSER: usize = 8;

pub(crate) struct Liveness {
    /// When the collector began to watch, or the last sign of life since.
    quiet_since: Duration,
    has_shown_life: bool,
    serial: (u64, u64),
    boot: Option<Boot>,
    /// Challenges that failed while the node was down are still being reported until then.
    deaf_until: Duration,
    stopped_since: Option<Duration>,
    cases: BTreeMap<Digest, Case>,
    /// When witnesses last bore out an accusation, and who took part.
    confirmed: Option<(Duration, Vec<Name>)>,
    next_probe: Option<Duration>,
    failed_probes: u32,
    silent_since: Option<Duration>,
    has_left: bool,
    pub(crate) audits: crate::timeline::Audits,
}

struct Case {
    accuser: Name,
    opened: Duration,
    failed: BTreeSet<Name>,
}

pub(crate) enum Verdict {
    Alive,
    Silent { detail: String, reporters: Vec<Name> },
    Unknown,
}

impl Liveness {
    pub(crate) fn new(now: Duration) -> Self {
        Self {
            quiet_since: now,
            has_shown_life: false,
            serial: (0, 0),
            boot: None,
            deaf_until: now,
            stopped_since: None,
            cases: BTreeMap::new(),
            confirmed: None,
            next_probe: Some(now),
            failed_probes: 0,
            silent_since: None,
            has_left: false,
            audits: Default::default(),
        }
    }

    /// Notes starts and stops from the node's highest header.
    pub(crate) fn follow(&mut self, highest: Option<&Header>, parameters: &Parameters, now: Duration) {
        let Some(highest) = highest else { return };
        if self.boot.replace(highest.boot) != Some(highest.boot) {
            self.deaf_until = now + case_window(parameters);
            (self.quiet_since, self.failed_probes, self.stopped_since, self.confirmed) = (now, 0, None, None);
        }
        self.has_left = highest.flags.has(Flags::CLOSED);
        if highest.flags.has(Flags::STOP) {
            self.stopped_since.get_or_insert(now);
        }
    }

    /// Says whether the head is newer than any before. A head that answers the collector's own nonce always is.
    pub(crate) fn take_head(&mut self, serial: (u64, u64), answers_probe: bool, now: Duration) -> bool {
        let is_fresh = answers_probe || serial > self.serial;
        if is_fresh {
            (self.serial, self.quiet_since, self.has_shown_life, self.failed_probes) = (serial, now, true, 0);
        }
        is_fresh
    }

    /// `reporter` is the accuser or one of its `witnesses`.
    pub(crate) fn take_silence(
        &mut self,
        challenge: &Challenge,
        reporter: &Name,
        witnesses: usize,
        parameters: &Parameters,
        now: Duration,
    ) {
        self.cases.retain(|_, case| now < case.opened + case_window(parameters));
        let (accuser, digest) = (&challenge.auditor.name, challenge.digest());
        let is_crowding = self.cases.values().filter(|case| case.accuser == *accuser).count() >= MAX_CASES_PER_ACCUSER;
        if now < self.deaf_until || (is_crowding && !self.cases.contains_key(&digest)) {
            return;
        }
        let case = self.cases.entry(digest).or_insert_with(|| Case {
            accuser: accuser.clone(),
            opened: now,
            failed: BTreeSet::new(),
        });
        case.failed.insert(reporter.clone());
        if case.failed.contains(accuser) && case.failed.len() > witnesses.clamp(1, 2) {
            self.confirmed = Some((now, case.failed.iter().cloned().collect()));
        }
    }

    /// The collector asks for itself when no auditor has news, which covers a fleet with too few witnesses.
    pub(crate) fn begin_probe(&mut self, parameters: &Parameters, now: Duration) -> bool {
        let is_due = self.next_probe.is_some_and(|at| now >= at) && now >= self.quiet_since + parameters.period() * 2;
        if is_due {
            self.next_probe = None;
        }
        is_due
    }

    pub(crate) fn end_probe(&mut self, answered: bool, parameters: &Parameters, now: Duration) {
        self.next_probe = Some(now + parameters.period());
        self.failed_probes = if answered { 0 } else { self.failed_probes.saturating_add(1) };
    }

    pub(crate) fn is_stopped(&self, parameters: &Parameters, now: Duration) -> bool {
        self.stopped_since.is_some_and(|since| now < since + parameters.shutdown_grace())
    }

    /// Whether it is worth asking to give or take replicas.
    pub(crate) fn is_reachable(&self) -> bool {
        self.answers() && self.silent_since.is_none()
    }

    /// Whether it is up, whatever others have said of it.
    pub(crate) fn answers(&self) -> bool {
        self.has_shown_life && self.stopped_since.is_none() && self.failed_probes == 0
    }

    pub(crate) fn has_lived_since(&self, time: Duration) -> bool {
        self.has_shown_life && self.quiet_since > time
    }

    /// By its own word, or the collector's own probes.
    pub(crate) fn is_found_down(&self) -> bool {
        self.has_left || self.failed_probes >= FAILED_PROBES
    }

    /// Whether its copies no longer count.
    pub(crate) fn is_gone(&self, parameters: &Parameters, now: Duration) -> bool {
        self.has_left || self.is_long_silent(parameters, now)
    }

    pub(crate) fn is_long_silent(&self, parameters: &Parameters, now: Duration) -> bool {
        self.silent_since.is_some_and(|since| now >= since + patience_with_the_silent(parameters))
    }

    pub(crate) fn has_left(&self) -> bool {
        self.has_left
    }

    pub(crate) fn judge(&mut self, parameters: &Parameters, now: Duration) -> Verdict {
        let verdict = self.verdict(parameters, now);
        match verdict {
            Verdict::Alive => self.silent_since = None,
            Verdict::Silent { .. } => _ = self.silent_since.get_or_insert(now),
            Verdict::Unknown => {}
        }
        verdict
    }

    fn verdict(&self, parameters: &Parameters, now: Duration) -> Verdict {
        let is_new = self.boot.is_none() && now < self.quiet_since + FIRST_START.max(parameters.period() * 6);
        if is_new || self.is_stopped(parameters, now) {
            return Verdict::Unknown;
        }
        // While auditors keep failing, a head that some accomplice got does not clear the node.
        let recent =
            self.confirmed.as_ref().filter(|(at, _)| now < *at + parameters.period() * 2 + case_window(parameters));
        let evidence = match recent {
            Some((_, reporters)) => Some((
                "an auditor and its witnesses got no answer, or none of the blocks that were due",
                reporters.clone(),
            )),
            None if self.failed_probes >= FAILED_PROBES => {
                Some(("no auditor has reached it, and nor can the collector", Vec::new()))
            }
            None => None,
        };
        let Some((evidence, reporters)) = evidence else {
            let has_answered_since =
                self.has_shown_life && self.confirmed.as_ref().is_none_or(|(at, _)| self.quiet_since > *at);
            return if has_answered_since && self.failed_probes == 0 { Verdict::Alive } else { Verdict::Unknown };
        };
        let detail = match (self.boot, self.stopped_since) {
            (None, _) => "it is enrolled, but has never been heard from; is it running?",
            _ if self.has_left => "it has left the fleet; if that was meant, revoke it",
            (_, Some(_)) => "it shut down cleanly, and has not come back within the grace period",
            _ => evidence,
        };
        Verdict::Silent { detail: detail.into(), reporters }
    }
}

/// A crash and a reboot should not set off the copying of all that a node holds.
pub(crate) fn patience_with_the_silent(parameters: &Parameters) -> Duration {
    parameters.shutdown_grace().max(parameters.period() * 3)
}

/// Long enough for a challenge, its witnesses' challenges, and the reports of both.
fn case_window(parameters: &Parameters) -> Duration {
    parameters.timeout() * 3 + Duration::from_secs(2)
}
