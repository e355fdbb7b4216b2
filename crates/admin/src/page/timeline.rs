//! A node's audits and alerts over time, as a strip of cells.

use std::time::Duration;

use custos_report::TIMELINE_CELLS as CELLS;

use super::overview::{self, Overview, Row};

/// The newest so many alerts of a node are drawn.
const MAX_BARS: usize = 20;

pub(super) const LEGEND: &str = "<p class=legend><i class=audited></i>audited <i class=quiet></i>not audited \
    <i class=unwatched></i>collector not running <i class=warning></i>alert open \
    <i class=grave></i>tampered, missing, fork or rewritten file</p>";

pub(super) fn axis(overview: &Overview) -> String {
    format!("<div class=axis><span>{} ago</span><span>now</span></div>", overview::rounded(overview.span))
}

pub(super) fn draw(overview: &Overview, row: &Row) -> String {
    let cell =
        |age: Duration| (CELLS - 1).saturating_sub((age.div_duration_f64(overview.span) * CELLS as f64) as usize);
    let bar = |class: &str, first: usize, last: usize, top: u8, title: &str| {
        let (width, height) = (last.saturating_sub(first) + 1, if top == 0 { 6 } else { 4 });
        format!("<rect class={class} x={first} y={top} width={width} height={height}><title>{title}</title></rect>")
    };
    let mut is_audited = [false; CELLS];
    row.audits.iter().filter(|age| **age < overview.span).for_each(|age| is_audited[cell(*age)] = true);
    let (mut bars, mut first) = (bar("quiet", cell(overview.uptime), CELLS - 1, 0, "not audited"), 0);
    for run in is_audited.chunk_by(PartialEq::eq) {
        bars.extend(run.contains(&true).then(|| bar("audited", first, first + run.len() - 1, 0, "audited")));
        first += run.len();
    }
    let mut alerts: Vec<_> = row.alerts.iter().rev().take(MAX_BARS).map(|place| &overview.alerts[*place]).collect();
    alerts.sort_by_key(|alert| overview::is_grave(alert.kind));
    for alert in alerts {
        let [first, last] =
            [alert.raised, overview::closed_at(alert).unwrap_or(overview.now)].map(|at| cell(overview.age(at)));
        bars +=
            &bar(overview::class_of(alert.kind), first, last, 6, &format!("{}, alert {}", alert.kind.name(), alert.id));
    }
    let audited = is_audited.iter().filter(|it| **it).count();
    format!(
        "<svg viewBox='0 0 {CELLS} 10' preserveAspectRatio=none role=img \
         aria-label='audited in {audited} of {CELLS} intervals'>{bars}</svg>"
    )
}
