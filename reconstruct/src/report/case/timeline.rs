//! All hosts on one axis of time, and the moments that matter in one list.

use std::collections::BTreeSet;
use std::time::Duration;

use custos_evidence::finding::Kind;
use custos_evidence::{Timestamp, Window};
use custos_host::cli::terminal::{count, time};

use super::examinations::Checks;
use super::hosts::Host;
use crate::report::figure::{self, Dot, LEFT, Label, Rectangle, WIDTH, tenths, x_of};
use crate::report::gather::{COLUMNS, Chart};
use crate::trace::graph::{Trace, What};
use crate::trace::shortened;
use crate::verdict;

const LANE: f64 = 38.0;
const BARS: f64 = 18.0;
/// More do not fit on a sheet. Hosts with a moment come first, and the last lane is all the others'.
const MAX_LANES: usize = 28;
const MAX_MOMENTS: usize = 200;
const MAX_EACH: usize = 20;
const NAME_CHARACTERS: usize = 11;

#[derive(Default)]
pub(super) struct Timeline {
    pub(super) rectangles: Vec<Rectangle>,
    pub(super) dots: Vec<Dot>,
    pub(super) labels: Vec<Label>,
    pub(super) ticks: Vec<f64>,
    /// Where each lane's bars stand, and where the axis lies.
    pub(super) baselines: Vec<f64>,
    pub(super) axis: f64,
    pub(super) moments: Vec<Moment>,
    pub(super) left_out: usize,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment {
    pub(super) time: Timestamp,
    pub(super) node: String,
    /// A class of the style sheet: `step`, `hit`, `caveat` or `finding`.
    pub(super) class: &'static str,
    pub(super) text: String,
    pub(super) reference: String,
}

impl Timeline {
    pub(super) fn of(hosts: &[Host], trace: Option<&Trace>, checks: &Checks) -> Self {
        let of_steps = trace.into_iter().flat_map(of_trace);
        let mut moments = Vec::from_iter(hosts.iter().flat_map(of_host).chain(of_steps).chain(of_checks(checks)));
        let left_out = moments.len().saturating_sub(MAX_MOMENTS);
        moments.truncate(MAX_MOMENTS);
        moments.sort();
        let mut timeline = Self { left_out, ..Self::default() };
        let times = || hosts.iter().flat_map(Host::times);
        if let Some((first, last)) = times().min().zip(times().max()) {
            let margin = Duration::from_micros(last.0 - first.0).max(Duration::from_secs(10)) / 30;
            let chart =
                Chart { span: Window { since: first.minus(margin), until: last.plus(margin) }, columns: Vec::new() };
            timeline.draw(&chart, hosts, &moments);
        }
        Self { moments, ..timeline }
    }

    fn draw(&mut self, chart: &Chart, hosts: &[Host], moments: &[Moment]) {
        let (mut hosts, marked) =
            (Vec::from_iter(hosts), BTreeSet::from_iter(moments.iter().map(|it| it.node.as_str())));
        hosts.sort_by_key(|host| !marked.contains(host.name.as_str()));
        let (alone, others) = hosts.split_at(if hosts.len() > MAX_LANES { MAX_LANES - 1 } else { hosts.len() });
        for lane in alone.chunks(1).chain((!others.is_empty()).then_some(others)) {
            let (top, baseline) = (self.axis, self.axis + BARS + 4.0);
            let text = if let [only] = lane {
                shortened(only.name.as_str(), NAME_CHARACTERS)
            } else {
                format!("{} others", lane.len())
            };
            self.labels.push(Label { text, x: LEFT - 6.0, y: baseline, anchor: "end" });
            lane.iter().for_each(|host| self.add_bands(chart, host, top));
            self.add_bars(chart, lane, baseline);
            let is_here = |moment: &&Moment| {
                chart.span.contains(moment.time) && lane.iter().any(|it| it.name.as_str() == moment.node)
            };
            self.dots.extend(moments.iter().filter(is_here).map(|Moment { time: at, class, text, .. }| Dot {
                class,
                title: format!("{}: {text}", time(*at)),
                x: x_of(chart, *at),
                y: baseline + 7.0,
                radius: 5,
            }));
            self.baselines.push(baseline);
            self.axis += LANE;
        }
        let (ticks, labels) = figure::axis(chart, self.axis);
        self.ticks = ticks;
        self.labels.extend(labels);
    }

    fn add_bands(&mut self, chart: &Chart, host: &Host, top: f64) {
        let gaps = host.account.logs.iter().flat_map(|log| &log.gaps).take(MAX_EACH);
        let gaps = gaps.map(|gap| ("gap", gap.after.unwrap_or_default(), gap.before.unwrap_or(chart.span.until)));
        let unknown = host
            .account
            .has_unknown_end()
            .then(|| ("unknown", host.times().max().unwrap_or_default(), chart.span.until));
        for (class, one, other) in gaps.chain(unknown) {
            let (left, right) = (x_of(chart, one.min(other)), x_of(chart, one.max(other)));
            let width = tenths(right - left).max(3.0);
            self.rectangles.push(Rectangle {
                class,
                title: class.into(),
                left,
                top: top + 2.0,
                width,
                height: LANE - 4.0,
            });
        }
    }

    fn add_bars(&mut self, chart: &Chart, lane: &[&Host], baseline: f64) {
        let mut columns = [0; COLUMNS];
        for (at, records) in lane.iter().flat_map(|host| host.activity.slots()) {
            columns[((chart.share(at) * COLUMNS as f64) as usize).min(COLUMNS - 1)] += records;
        }
        let (most, width) = (columns.iter().copied().max().unwrap_or(0), WIDTH / COLUMNS as f64);
        for (place, records) in columns.into_iter().enumerate().filter(|(_, records)| *records > 0) {
            let (height, left) = (tenths(records as f64 / most as f64 * BARS).max(1.5), LEFT + place as f64 * width);
            let (title, top) = (count(records, "record"), tenths(baseline - height));
            self.rectangles.push(Rectangle { class: "records", title, left, top, width: width - 1.0, height });
        }
    }
}

fn of_host(host: &Host) -> Vec<Moment> {
    let moment =
        |time, class, text| Moment { time, node: host.name.to_string(), class, text, reference: "The hosts".into() };
    let mut moments = Vec::from_iter(
        host.rewrites.iter().map(|(at, file)| moment(*at, "caveat", format!("the log file {file} was found edited"))),
    );
    for log in &host.account.logs {
        moments.extend(log.findings.values().filter(|it| it.kind != Kind::SourceRewritten).take(MAX_EACH).map(|it| {
            moment(
                it.time,
                if it.kind.is_misconduct() { "finding" } else { "caveat" },
                format!("{}: {}", it.kind.name(), it.detail),
            )
        }));
        let gaps = log
            .gaps
            .iter()
            .take(MAX_EACH)
            .filter_map(|gap| Some((gap.after.or(gap.before)?, verdict::describe_gap(gap))));
        moments.extend(gaps.map(|(at, gap)| moment(at, "caveat", format!("records are absent: {gap}"))));
    }
    let end = host.times().max().filter(|_| host.account.has_unknown_end());
    moments.extend(end.map(|at| moment(at, "caveat", "the last record that is known of this host".into())));
    moments
}

/// Logins, what was done to files and connections on the way to the start, and the start.
fn of_trace(trace: &Trace) -> impl Iterator<Item = Moment> {
    (1..).zip(&trace.steps).zip(trace.leads_to_start()).filter_map(|((number, step), leads)| {
        let matters = match step.what {
            What::Login { .. } => true,
            What::Process { .. } => number == trace.start + 1,
            What::Connection { .. } | What::File { .. } => leads,
        };
        let (node, text, reference) = (step.node().into(), shortened(&step.text, 200), format!("Step {number}"));
        matters.then_some(Moment { time: step.time, node, class: "step", text, reference })
    })
}

/// The first row for each check and host, of those that have a time and a node.
fn of_checks(checks: &Checks) -> impl Iterator<Item = Moment> {
    checks.broken().flat_map(|check| {
        let mut told = BTreeSet::new();
        check.rows.iter().filter_map(move |row| {
            let node = check.cell(row, "node").filter(|node| told.insert(*node))?.into();
            let time =
                Timestamp(check.cell(row, "time")?.parse::<jiff::Timestamp>().ok()?.as_microsecond().try_into().ok()?);
            let detail =
                check.cell(row, "detail").filter(|it| !it.is_empty()).map(|it| format!(": {}", shortened(it, 120)));
            let text = format!("{}{}", check.name, detail.unwrap_or_default());
            Some(Moment { time, node, class: "hit", text, reference: "Checks".into() })
        })
    })
}
