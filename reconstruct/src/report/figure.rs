//! Where everything goes in a chart: the records over time, the audits under them, and the gaps and findings across
//! both. `templates/figure.html` draws it.

use custos_evidence::Timestamp;
use custos_evidence::bundle::Account;
use custos_host::cli::terminal::{count, list, time};

use super::gather::{COLUMNS, Chart};
use crate::verdict;

pub(super) const LEFT: f64 = 84.0;
pub(super) const WIDTH: f64 = 900.0;
pub(super) const TOP: f64 = 26.0;
const BARS: f64 = 100.0;
pub(super) const BARS_Y: f64 = TOP + BARS;
const AUDITS_Y: f64 = BARS_Y + 20.0;
const FINDINGS_Y: f64 = AUDITS_Y + 24.0;
pub(super) const AXIS_Y: f64 = FINDINGS_Y + 16.0;
/// Of each kind of mark. The tables below the chart have them all.
const MAX_MARKS: usize = 500;
const TICK_SECONDS: [u64; 19] = [
    1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 10_800, 21_600, 43_200, 86_400, 604_800, 2_592_000, 31_536_000,
];

#[derive(Default)]
pub(super) struct Figure {
    pub(super) since: String,
    pub(super) until: String,
    pub(super) rectangles: Vec<Rectangle>,
    pub(super) dots: Vec<Dot>,
    pub(super) labels: Vec<Label>,
    pub(super) ticks: Vec<f64>,
    pub(super) takeover: Option<f64>,
}

pub(super) struct Rectangle {
    pub(super) class: &'static str,
    pub(super) title: String,
    pub(super) left: f64,
    pub(super) top: f64,
    pub(super) width: f64,
    pub(super) height: f64,
}

pub(super) struct Dot {
    pub(super) class: &'static str,
    pub(super) title: String,
    pub(super) x: f64,
    pub(super) y: f64,
    pub(super) radius: u8,
}

pub(super) struct Label {
    pub(super) text: String,
    pub(super) x: f64,
    pub(super) y: f64,
    pub(super) anchor: &'static str,
}

/// In this order, misconduct is drawn last, and is the last to be left out.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Mark<'a> {
    is_misconduct: bool,
    at: Timestamp,
    kind: &'static str,
    detail: &'a str,
}

impl Figure {
    /// `close_up` is framed in it.
    pub(super) fn of(chart: &Chart, account: &Account, close_up: Option<&Chart>) -> Self {
        let mut figure = Self { since: time(chart.span.since), until: time(chart.span.until), ..Self::default() };
        figure.add_gaps(chart, account);
        if let Some(close_up) = close_up {
            figure.add_band(chart, "frame", [close_up.span.since, close_up.span.until], "the close-up".into());
        }
        figure.add_columns(chart);
        figure.add_marks(chart, account);
        let taken = account.inquiry.and_then(|inquiry| inquiry.compromised_at).filter(|at| chart.span.contains(*at));
        figure.takeover = taken.map(|at| x_of(chart, at));
        figure.labels.extend(figure.takeover.map(|x| Label {
            text: "taken".into(),
            x,
            y: TOP - 12.0,
            anchor: "middle",
        }));
        figure.add_axis(chart);
        figure
    }

    fn add_gaps(&mut self, chart: &Chart, account: &Account) {
        for (place, log) in account.logs.iter().enumerate() {
            let next_times = account.logs.get(place + 1).and_then(|next| next.times);
            // Not the chart's end, or a band that begins after a close-up would be turned round and reach into it.
            let next_begins = next_times.map_or(Timestamp(u64::MAX), |(earliest, _)| earliest);
            for gap in log.gaps.iter().take(MAX_MARKS) {
                let ends = [gap.after.unwrap_or_default(), gap.before.unwrap_or(next_begins)];
                self.add_band(chart, "gap", ends, verdict::describe_gap(gap));
            }
            if let Some(known) = log.known_until().filter(|_| log.has_open_end) {
                self.add_band(chart, "unknown", [known, next_begins], "unknown".into());
            }
        }
    }

    fn add_band(&mut self, chart: &Chart, class: &'static str, mut ends: [Timestamp; 2], title: String) {
        ends.sort();
        if chart.span.overlaps(ends[0], ends[1]) {
            let [left, right] = ends.map(|end| x_of(chart, end));
            let width = tenths(right - left).max(3.0);
            self.rectangles.push(Rectangle { class, title, left, top: TOP, width, height: AXIS_Y - TOP });
        }
    }

    fn add_columns(&mut self, chart: &Chart) {
        let most = chart.columns.iter().map(|column| column.records).max().unwrap_or(0);
        let width = WIDTH / COLUMNS as f64;
        for (place, column) in chart.columns.iter().enumerate() {
            let left = LEFT + place as f64 * width;
            if column.records > 0 {
                let height = tenths(column.records as f64 / most as f64 * BARS).max(2.0);
                let title = count(column.records, "record");
                let top = tenths(BARS_Y - height);
                self.rectangles.push(Rectangle { class: "records", title, left, top, width: width - 1.0, height });
            }
            if column.receipts > 0 {
                let title = format!("{}: {}", count(column.receipts, "receipt"), list(&column.auditors, 3));
                self.dots.push(Dot { class: "audit", title, x: left + width / 2.0, y: AUDITS_Y, radius: 4 });
            }
        }
        let rows = [
            (TOP + 6.0, most.to_string()),
            (TOP + BARS / 2.0, "Records".into()),
            (AUDITS_Y, "Audits".into()),
            (FINDINGS_Y, "Findings".into()),
        ];
        self.labels.extend(rows.map(|(y, text)| Label { text, x: LEFT - 10.0, y: y + 4.0, anchor: "end" }));
    }

    fn add_marks(&mut self, chart: &Chart, account: &Account) {
        let findings = account.logs.iter().flat_map(|log| log.findings.values()).map(|it| Mark {
            is_misconduct: it.kind.is_misconduct(),
            at: it.time,
            kind: it.kind.name(),
            detail: &it.detail,
        });
        let drops = account.logs.iter().flat_map(|log| &log.drops).map(|drop| Mark {
            is_misconduct: false,
            at: drop.time,
            kind: "records-dropped",
            detail: "a source lost records",
        });
        let mut marks: Vec<_> = findings.chain(drops).filter(|mark| chart.span.contains(mark.at)).collect();
        marks.sort_unstable();
        for mark in &marks[marks.len().saturating_sub(MAX_MARKS)..] {
            let class = if mark.is_misconduct { "finding" } else { "caveat" };
            let title = format!("{} at {}: {}", mark.kind, time(mark.at), mark.detail);
            self.dots.push(Dot { class, title, x: x_of(chart, mark.at), y: FINDINGS_Y, radius: 6 });
        }
    }

    fn add_axis(&mut self, chart: &Chart) {
        let (ticks, labels) = axis(chart, AXIS_Y);
        self.ticks = ticks;
        self.labels.extend(labels);
    }
}

/// Where the ticks of a time axis at height `y` go, and their labels.
pub(super) fn axis(chart: &Chart, y: f64) -> (Vec<f64>, Vec<Label>) {
    let first = chart.span.since.0.div_ceil(1_000_000);
    let last = chart.span.until.0 / 1_000_000;
    let least = last.saturating_sub(first).div_ceil(8);
    let step = TICK_SECONDS.into_iter().find(|step| *step >= least).unwrap_or(least);
    let (mut day, mut ticks, mut labels) = (String::new(), Vec::new(), Vec::new());
    for second in (first.next_multiple_of(step)..=last).step_by(step as usize) {
        let at = Timestamp(second * 1_000_000);
        let x = x_of(chart, at);
        let text = time(at);
        let (date, clock) = text.trim_end_matches('Z').split_once('T').unwrap_or_default();
        ticks.push(x);
        labels.push(Label { text: clock.into(), x, y: y + 18.0, anchor: "middle" });
        if std::mem::replace(&mut day, date.into()) != date {
            labels.push(Label { text: format!("{date} UTC"), x, y: y + 32.0, anchor: "middle" });
        }
    }
    (ticks, labels)
}

pub(super) fn x_of(chart: &Chart, time: Timestamp) -> f64 {
    tenths(LEFT + chart.share(time) * WIDTH)
}

pub(super) fn tenths(length: f64) -> f64 {
    (length * 10.0).round() / 10.0
}
