//! What the page shows, copied out of the report so that drawing holds up no alert.

use std::collections::BTreeMap;
use std::time::Duration;

use custos_evidence::roster::{Backend, Role};
use custos_evidence::{Fleet, Name, NodeId, Timestamp};
use custos_host::cli::terminal::rounded;
use custos_report::{Alert, AlertKind, AlertState, Glance, Now, Report, SourceView, timeline_span};

use crate::commands::terms::placement;

const SOURCES_SHOWN: usize = 3;

pub(crate) struct Overview {
    pub(super) now: Timestamp,
    pub(super) settings: String,
    /// Repair and rebuilding, while they are under way.
    pub(super) work: Vec<String>,
    pub(super) has_sites: bool,
    /// How far back the timeline reaches, and how much of that the collector has been running for.
    pub(super) span: Duration,
    pub(super) uptime: Duration,
    /// Those with alerts first.
    pub(super) rows: Vec<Row>,
    /// Oldest first: the open ones, and those closed within the timeline.
    pub(super) alerts: Vec<Alert>,
}

pub(super) struct Row {
    pub(super) id: NodeId,
    pub(super) role: Role,
    pub(super) backend: Backend,
    pub(super) site: Option<Name>,
    /// Its log is first-come, in a fleet that draws lots.
    pub(super) is_outside_lots: bool,
    pub(super) is_held: bool,
    pub(super) is_ephemeral: bool,
    /// `None` until the node has said.
    pub(super) sources: Option<Vec<SourceView>>,
    pub(super) glance: Glance,
    /// How long ago it was audited.
    pub(super) audits: Vec<Duration>,
    /// Places in [`Overview::alerts`], for all its generations.
    pub(super) alerts: Vec<usize>,
    pub(super) open: Vec<AlertKind>,
    pub(super) conditions: Vec<AlertKind>,
}

impl Row {
    /// The open alerts, and then the conditions that hold and have been acknowledged.
    pub(super) fn kinds(&self) -> Vec<AlertKind> {
        self.open.iter().chain(self.conditions.iter().filter(|kind| !self.is_open(**kind))).copied().collect()
    }

    /// The failing ones first.
    pub(super) fn first_sources(&self) -> Vec<&SourceView> {
        let mut sources = Vec::from_iter(self.sources.iter().flatten());
        sources.sort_by_key(|source| (source.failure.is_none(), !source.is_required, !source.is_configured));
        sources.truncate(SOURCES_SHOWN);
        sources
    }

    pub(super) fn more_sources(&self) -> usize {
        self.sources.as_ref().map_or(0, Vec::len).saturating_sub(SOURCES_SHOWN)
    }

    pub(super) fn has_no_sources(&self) -> bool {
        self.sources.as_ref().is_some_and(Vec::is_empty)
    }

    pub(super) fn is_open(&self, kind: AlertKind) -> bool {
        self.open.contains(&kind)
    }
}

impl Overview {
    pub(crate) fn gather(report: &mut Report, fleet: &Fleet, now: Now) -> Self {
        let (roster, span) = (fleet.roster(), timeline_span(fleet));
        let is_recent = |alert: &&Alert| closed_at(alert).is_none_or(|at| age(now.wall, at) < span);
        let alerts: Vec<Alert> = report.alerts().all().filter(is_recent).cloned().collect();
        let mut by_node = BTreeMap::<&Name, Vec<usize>>::new();
        alerts.iter().enumerate().for_each(|(place, alert)| by_node.entry(&alert.node.name).or_default().push(place));
        let rows = fleet.active_nodes().map(|node| {
            let (id, places) = (node.id(), by_node.remove(&node.name).unwrap_or_default());
            let open = places.iter().map(|place| &alerts[*place]).filter(|alert| alert.state == AlertState::Open);
            Row {
                role: node.role,
                backend: node.generations.last().map_or(Backend::Software, |latest| latest.backend),
                site: fleet.site_of(&node.name).cloned(),
                is_outside_lots: fleet.placement_of(&id) != placement::placement_of(fleet),
                is_held: roster.retention.hold_on(&node.name).is_some(),
                is_ephemeral: fleet.is_ephemeral(&node.name),
                sources: report.sources_of(&id, fleet),
                glance: report.glance(node, fleet),
                audits: report.audit_ages(&id, now.monotonic),
                open: open.map(|alert| alert.kind).collect::<std::collections::BTreeSet<_>>().into_iter().collect(),
                alerts: places,
                conditions: report.alerts().conditions_of(&id),
                id,
            }
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by(|one, other| one.id.cmp(&other.id));
        rows.sort_by_key(|row| {
            (!row.open.iter().any(|it| it.is_grave()), row.open.is_empty(), row.conditions.is_empty())
        });
        let (parameters, kept) = (
            crate::commands::terms::set::describe(&roster.parameters),
            crate::commands::terms::retention::describe(&roster.retention),
        );
        let placed = placement::describe_fleet(fleet);
        let settings = format!("Roster version {} · {parameters} · {placed} · blocks kept {kept}", roster.version);
        Self {
            now: now.wall,
            settings,
            work: crate::commands::watching::report::describe_work(
                report.repair_progress(now.monotonic),
                report.nodes_still_to_read(),
            ),
            has_sites: placement::has_sites(fleet),
            span,
            uptime: now.monotonic,
            rows,
            alerts,
        }
    }

    pub(super) fn age(&self, time: Timestamp) -> Duration {
        age(self.now, time)
    }

    pub(super) fn ago(&self, time: Timestamp) -> String {
        format!("{} ago", rounded(self.age(time)))
    }
}

pub(super) fn closed_at(alert: &Alert) -> Option<Timestamp> {
    match alert.state {
        AlertState::Open => None,
        AlertState::Resolved(at) | AlertState::Acknowledged(at) => Some(at),
    }
}

pub(super) fn class_of(kind: AlertKind) -> &'static str {
    if kind.is_grave() { "grave" } else { "warning" }
}

pub(super) fn age(now: Timestamp, then: Timestamp) -> Duration {
    Duration::from_micros(now.0.saturating_sub(then.0))
}
