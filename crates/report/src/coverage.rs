//! Whether each node's sources are being sealed, by the node's own word. So this finds slips and clumsy intruders. Root
//! on the node can say anything.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use custos_evidence::terms::RequiredSource;
use custos_evidence::{Fleet, Name, NodeId, Span, Timestamp};
use custos_protocol::coverage::{MAX_REPORTED_SOURCES, SourceFault, SourceState, SourcesReport};
use serde::{Deserialize, Serialize};

use crate::alerts::Incident;
use crate::{AlertKind, AlertState, Now, Report};

/// A boot, a restart of auditd and a reload of its rules are all over by then.
const PATIENCE: Duration = Duration::from_secs(20);
/// A node that is up and has said nothing of its sources for this long, or for twelve periods, counts as blind.
const PATIENCE_WITH_REPORTS: Duration = Duration::from_secs(120);
const SOURCES_NAMED: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Failure {
    Unreadable,
    NoPlugin,
    AuditingOff,
    NoAuditd,
    KernelUnwatched,
    NoRules,
    Removed,
    Absent,
    Silent,
    PluginStarved,
}

#[derive(Debug, Clone)]
pub struct SourceView {
    pub name: Name,
    pub is_configured: bool,
    pub is_required: bool,
    pub records: u64,
    pub last_record: Option<Timestamp>,
    /// Only one that has lasted.
    pub failure: Option<Failure>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Coverage {
    boot: u64,
    sources: BTreeMap<Name, Source>,
    /// The failures that its alert has named.
    told: BTreeSet<(Name, Failure)>,
    /// Or when the node was last found down, or the collector began to wait.
    #[serde(skip)]
    last_report: Option<Duration>,
}

#[derive(Default, Serialize, Deserialize)]
struct Source {
    is_configured: bool,
    /// These two say what is expected of it, until somebody acknowledges their end.
    was_configured: bool,
    had_rules: bool,
    /// A command gives it records, so it need not be configured.
    is_fed: bool,
    #[serde(skip)]
    is_required: bool,
    records: u64,
    /// By the collector's clock.
    last_record: Option<Timestamp>,
    first_heard_of: Timestamp,
    failure: Option<Failure>,
    #[serde(skip)]
    failing_since: Option<Duration>,
}

impl Failure {
    /// With its cure.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Unreadable => "it cannot be read; `custos-node doctor` there says why",
            Self::NoPlugin => "auditd or its plugin is not running; start auditd",
            Self::AuditingOff => "the kernel's auditing is off; run `auditctl -e 1`",
            Self::NoAuditd => "the kernel sends its audit records to nobody; restart auditd",
            Self::KernelUnwatched => {
                "the plugin's helper, which watches the kernel's auditing, has ended; restart auditd"
            }
            Self::PluginStarved => "auditd does not pass its records on to the plugin; restart auditd",
            Self::NoRules => "there are no audit rules; run `augenrules --load`, or acknowledge this if it was meant",
            Self::Removed => {
                "it has been removed from the configuration; put it back, or acknowledge this if it was meant"
            }
            Self::Absent => "it is required, and the node does not have it; add it to config.toml there",
            Self::Silent => "it has had no record for longer than --silent-for allows",
        }
    }
}

impl From<SourceFault> for Failure {
    fn from(fault: SourceFault) -> Self {
        match fault {
            SourceFault::Unreadable => Self::Unreadable,
            SourceFault::NoPlugin => Self::NoPlugin,
            SourceFault::AuditingOff => Self::AuditingOff,
            SourceFault::NoAuditd => Self::NoAuditd,
            SourceFault::KernelUnwatched => Self::KernelUnwatched,
            SourceFault::PluginStarved => Self::PluginStarved,
        }
    }
}

impl Source {
    /// `state` is `None` if the report leaves it out.
    fn take(&mut self, state: Option<&SourceState>, required: &[&RequiredSource], now: Now) {
        let records = state.map_or(0, |state| state.records);
        let by_its_word = state.and_then(|it| it.idle_seconds).map(|idle| now.wall.minus(Duration::from_secs(idle)));
        let has_grown = records > self.records && self.first_heard_of < now.wall;
        self.last_record = by_its_word.or(has_grown.then_some(now.wall)).or(self.last_record);
        let is_new_and_alive = self.records == 0 && by_its_word.is_some();
        self.records = records;
        self.is_required = !required.is_empty();
        self.is_configured = state.is_some_and(|state| state.is_configured);
        self.was_configured |= self.is_configured;
        self.is_fed = !self.was_configured && (self.is_fed || has_grown || is_new_and_alive);
        let has_rules = state.and_then(|state| state.has_rules);
        self.had_rules |= has_rules == Some(true);

        let quiet_since = self.last_record.unwrap_or(self.first_heard_of);
        let is_too_quiet = |limit: u64| quiet_since.plus(Duration::from_millis(limit)) < now.wall;
        let causes = [
            ((self.had_rules || self.is_required) && has_rules == Some(false), Failure::NoRules),
            // What it has sealed before does not make up for a source that is gone.
            (self.is_required && !self.is_configured && !self.is_fed, Failure::Absent),
            (self.was_configured && !self.is_configured, Failure::Removed),
            (required.iter().filter_map(|it| it.silent_for_ms).any(is_too_quiet), Failure::Silent),
        ];
        let own = state.and_then(|state| state.fault).map(Failure::from);
        let found = own.or(causes.into_iter().find(|(holds, _)| *holds).map(|(_, failure)| failure));
        self.failing_since = found.map(|_| self.failing_since.unwrap_or(now.monotonic));
        let has_lasted = self.failure.is_some() || self.failing_since.is_some_and(|at| now.monotonic >= at + PATIENCE);
        self.failure = found.filter(|_| has_lasted);
    }

    fn accept_its_end(&mut self) {
        match self.failure {
            Some(Failure::Removed) => self.was_configured = false,
            Some(Failure::NoRules) if !self.is_required => self.had_rules = false,
            _ => return,
        }
        (self.failure, self.failing_since) = (None, None);
    }
}

impl Coverage {
    fn failures(&self) -> BTreeSet<(Name, Failure)> {
        self.sources.iter().filter_map(|(name, source)| Some((name.clone(), source.failure?))).collect()
    }
}

impl Report {
    /// `sender` is the node on whose connection it came.
    pub fn handle_sources(&mut self, sender: &NodeId, report: &SourcesReport, fleet: &Fleet, now: Now) {
        let coverage = self.ledger.coverage.entry(sender.clone()).or_default();
        if std::mem::replace(&mut coverage.boot, report.boot) != report.boot {
            coverage.sources.values_mut().for_each(|source| source.failing_since = None);
        }
        coverage.last_report = Some(now.monotonic);
        let states = BTreeMap::from_iter(report.sources.iter().take(MAX_REPORTED_SOURCES).map(|it| (&it.name, it)));
        let required = Vec::from_iter(required_of(&sender.name, fleet));
        let room = (2 * MAX_REPORTED_SOURCES).saturating_sub(coverage.sources.len());
        let new = states.keys().copied().filter(|name| !coverage.sources.contains_key(*name)).take(room);
        for name in Vec::from_iter(new.chain(required.iter().map(|it| &it.source)).cloned()) {
            coverage.sources.entry(name).or_insert_with(|| Source { first_heard_of: now.wall, ..Source::default() });
        }
        coverage.sources.retain(|name, source| {
            let required = Vec::from_iter(required.iter().copied().filter(|it| it.source == *name));
            source.take(states.get(name).copied(), &required, now);
            states.contains_key(name) || source.was_configured || !required.is_empty()
        });
        self.alert_on_sources(sender, now.wall);
        for (source, block) in states.iter().filter_map(|(name, state)| Some((name, state.violation_in?))) {
            let Some(blocks) = Span::new(block, block) else { continue };
            let detail = format!(
                "a gateway has found that its service broke an invariant, first in {source}; \
                 fetch the log, and run `check --gateway SOURCE` for each of this host's gateways"
            );
            self.alerts.raise_once(Incident::Violation(block), sender.clone(), blocks, detail, None, now.wall);
        }
    }

    pub fn sources_of(&self, node: &NodeId, fleet: &Fleet) -> Option<Vec<SourceView>> {
        let view = |(name, source): (&Name, &Source)| SourceView {
            name: name.clone(),
            is_configured: source.is_configured,
            is_required: required_of(&node.name, fleet).any(|it| it.source == *name),
            records: source.records,
            last_record: source.last_record,
            failure: source.failure,
        };
        let coverage = self.ledger.coverage.get(node).filter(|coverage| coverage.boot > 0)?;
        Some(coverage.sources.iter().map(view).collect())
    }

    /// Closes all of them, or none and gives the id that does not exist. A source or the audit rules that have been
    /// taken away are then no longer expected.
    pub fn acknowledge(&mut self, ids: &[u64], now: Timestamp) -> Result<(), u64> {
        let alerts = ids.iter().filter_map(|id| self.alerts.get(*id));
        let of_sources = alerts.filter(|it| it.kind == AlertKind::SourceFailing && it.state == AlertState::Open);
        let nodes = Vec::from_iter(of_sources.map(|alert| alert.node.clone()));
        self.alerts.acknowledge(ids, now)?;
        for node in nodes {
            let Some(coverage) = self.ledger.coverage.get_mut(&node).filter(|it| !it.told.is_empty()) else { continue };
            coverage.sources.values_mut().for_each(Source::accept_its_end);
            self.alert_on_sources(&node, now);
        }
        Ok(())
    }

    pub(crate) fn review_coverage(&mut self, fleet: &Fleet, now: Now) {
        let is_gone = |node: &NodeId| !fleet.active(node).is_some_and(|it| it.role.logs());
        for (node, _) in self.ledger.coverage.extract_if(.., |node, _| is_gone(node)) {
            self.alerts.resolve(&node, AlertKind::SourceFailing, now.wall);
        }
        for node in fleet.active_nodes().filter(|node| node.role.logs()) {
            let id = node.id();
            let is_up = self.liveness.get(&id).is_some_and(|liveness| liveness.is_reachable());
            let coverage = self.ledger.coverage.entry(id.clone()).or_default();
            let since = coverage.last_report.filter(|_| is_up).unwrap_or(now.monotonic);
            coverage.last_report = Some(since);
            let patience = PATIENCE_WITH_REPORTS.max(fleet.parameters(&node.name).period() * 12);
            let is_expected = || coverage.boot > 0 || required_of(&node.name, fleet).next().is_some();
            if now.monotonic > since + patience && is_expected() {
                let detail =
                    "it is up, but does not say how its sources are; it needs release 0.2, and a way to this collector";
                self.alerts.raise_condition(&id, AlertKind::SourceFailing, None, detail.into(), Vec::new(), now.wall);
            } else if coverage.boot == 0 && !is_expected() {
                self.alerts.resolve(&id, AlertKind::SourceFailing, now.wall);
            }
        }
    }

    fn alert_on_sources(&mut self, node: &NodeId, now: Timestamp) {
        let Some(coverage) = self.ledger.coverage.get_mut(node) else { return };
        let failures = coverage.failures();
        let is_news = !failures.is_subset(&coverage.told);
        let mut named =
            Vec::from_iter(failures.iter().take(SOURCES_NAMED).map(|(name, it)| format!("{name}: {}", it.describe())));
        named.extend((failures.len() > SOURCES_NAMED).then(|| format!("And {} more", failures.len() - SOURCES_NAMED)));
        coverage.told = failures;
        match named.is_empty() {
            true => self.alerts.resolve(node, AlertKind::SourceFailing, now),
            false => self.alerts.restate_condition(node, AlertKind::SourceFailing, named.join(". "), is_news, now),
        }
    }
}

fn required_of<'a>(node: &'a Name, fleet: &'a Fleet) -> impl Iterator<Item = &'a RequiredSource> {
    fleet.terms().into_iter().flat_map(|terms| &terms.required_sources).filter(|it| it.nodes.matches(node))
}
