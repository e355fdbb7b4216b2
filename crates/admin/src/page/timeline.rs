//! A node's audits and alerts over time, as a strip of cells.

use std::time::Duration;

use custos_report::TIMELINE_CELLS as CELLS;

use super::overview::{self, Overview, Row};

/// The newest so many alerts of a node are drawn.
const MAX_ALERTS: usize = 20;

pub(super) struct Timeline {
    /// Later ones are drawn over earlier ones.
    pub(super) bars: Vec<Bar>,
    pub(super) audited_cells: usize,
}

pub(super) struct Bar {
    pub(super) class: &'static str,
    pub(super) title: String,
    pub(super) first: usize,
    pub(super) cells: usize,
    /// Alerts have the lower part of the strip.
    pub(super) is_alert: bool,
}

impl Timeline {
    pub(super) fn of(overview: &Overview, row: &Row) -> Self {
        let cell =
            |age: Duration| (CELLS - 1).saturating_sub((age.div_duration_f64(overview.span) * CELLS as f64) as usize);
        let watched_from = cell(overview.uptime);
        let title = "not audited".into();
        let mut bars =
            vec![Bar { class: "quiet", title, first: watched_from, cells: CELLS - watched_from, is_alert: false }];

        let mut is_audited = [false; CELLS];
        row.audits.iter().filter(|age| **age < overview.span).for_each(|age| is_audited[cell(*age)] = true);
        let mut first = 0;
        for run in is_audited.chunk_by(PartialEq::eq) {
            if run.contains(&true) {
                bars.push(Bar { class: "audited", title: "audited".into(), first, cells: run.len(), is_alert: false });
            }
            first += run.len();
        }

        let mut alerts: Vec<_> =
            row.alerts.iter().rev().take(MAX_ALERTS).map(|place| &overview.alerts[*place]).collect();
        alerts.sort_by_key(|alert| alert.kind.is_grave());
        for alert in alerts {
            let first = cell(overview.age(alert.raised));
            let last = cell(overview.age(overview::closed_at(alert).unwrap_or(overview.now)));
            let title = format!("{}, alert {}", alert.kind.name(), alert.id);
            let cells = last.saturating_sub(first) + 1;
            bars.push(Bar { class: overview::class_of(alert.kind), title, first, cells, is_alert: true });
        }
        Self { bars, audited_cells: is_audited.iter().filter(|it| **it).count() }
    }
}
