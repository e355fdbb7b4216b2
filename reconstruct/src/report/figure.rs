//! A chart as SVG: the records over time, the audits under them, and the gaps and findings across both.

use std::fmt::{Error, Write};

use custos_evidence::Timestamp;
use custos_evidence::bundle::Account;
use custos_host::html::Text;
use custos_host::terminal::{count, list, time};

use super::gather::{COLUMNS, Chart};
use crate::verdict;

const LEFT: f64 = 84.0;
const WIDTH: f64 = 900.0;
const TOP: f64 = 26.0;
const BARS: f64 = 100.0;
const AUDITS_Y: f64 = TOP + BARS + 20.0;
const FINDINGS_Y: f64 = AUDITS_Y + 24.0;
const AXIS_Y: f64 = FINDINGS_Y + 16.0;
/// Of each kind of mark. The tables below the chart have them all.
const MAX_MARKS: usize = 500;
const TICK_SECONDS: [u64; 19] = [
    1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 10_800, 21_600, 43_200, 86_400, 604_800, 2_592_000, 31_536_000,
];

pub(super) const LEGEND: &str = "<p class=legend><span><i class=records></i>records, by the host's clock</span>\
    <span><i class='audit round'></i>a peer verified and stored blocks, by its clock</span>\
    <span><i class='finding round'></i>tampered, missing or fork</span><span><i class='caveat round'></i>crash, drop or rewritten file</span>\
    <span><i class=gap></i>gap</span><span><i class=unknown></i>unknown</span></p>";

/// `close_up` is framed in it.
pub(super) fn draw(chart: &Chart, account: &Account, close_up: Option<&Chart>) -> Result<String, Error> {
    let mut svg = format!(
        "<svg viewBox='0 0 {} {}' role=img aria-label='Records, audits, gaps and findings over time'>",
        LEFT + WIDTH + 40.0,
        AXIS_Y + 36.0
    );
    let (span, x) = (chart.span, |time: Timestamp| LEFT + chart.share(time) * WIDTH);
    let mut band = |class: &str, from: Timestamp, to: Timestamp, title: &str| {
        let (left, width, height) = (x(from.min(to)), (x(to) - x(from)).abs().max(3.0), AXIS_Y - TOP);
        let rect = format!(
            "<rect class={class} x={left:.1} y={TOP} width={width:.1} height={height}><title>{}</title></rect>",
            Text(title)
        );
        svg.extend(span.overlaps(from.min(to), from.max(to)).then_some(rect));
    };
    for (place, log) in account.logs.iter().enumerate() {
        let next_begins =
            account.logs.get(place + 1).and_then(|next| next.times).map_or(span.until, |(earliest, _)| earliest);
        for gap in log.gaps.iter().take(MAX_MARKS) {
            band(
                "gap",
                gap.after.unwrap_or(span.since),
                gap.before.unwrap_or(next_begins),
                &verdict::describe_gap(gap),
            );
        }
        log.known_until()
            .filter(|_| log.has_open_end)
            .into_iter()
            .for_each(|known| band("unknown", known, next_begins, "unknown"));
    }
    close_up.into_iter().for_each(|close_up| band("frame", close_up.span.since, close_up.span.until, "the close-up"));
    draw_columns(&mut svg, chart)?;
    let findings = account
        .logs
        .iter()
        .flat_map(|log| log.findings.values())
        .map(|it| (it.kind.is_misconduct(), it.time, it.kind.name(), it.detail.as_str()));
    let drops = account
        .logs
        .iter()
        .flat_map(|log| &log.drops)
        .map(|drop| (false, drop.time, "records-dropped", "a source lost records"));
    let mut marks: Vec<_> = findings.chain(drops).filter(|(_, at, ..)| span.contains(*at)).collect();
    marks.sort_unstable();
    for (is_misconduct, at, kind, detail) in &marks[marks.len().saturating_sub(MAX_MARKS)..] {
        let class = if *is_misconduct { "finding" } else { "caveat" };
        write!(
            svg,
            "<circle class={class} cx={:.1} cy={FINDINGS_Y} r=6><title>{kind} at {}: {}</title></circle>",
            x(*at),
            time(*at),
            Text(detail)
        )?;
    }
    if let Some(at) = account.inquiry.and_then(|inquiry| inquiry.compromised_at).filter(|at| span.contains(*at)) {
        write!(
            svg,
            "<path class=takeover d='M{0:.1} {1}V{AXIS_Y}'/><text x={0:.1} y={2} text-anchor=middle>taken</text>",
            x(at),
            TOP - 8.0,
            TOP - 12.0
        )?;
    }
    draw_axis(&mut svg, chart)?;
    Ok(svg + "</svg>")
}

fn draw_columns(svg: &mut String, chart: &Chart) -> Result<(), Error> {
    let (most, width) = (chart.columns.iter().map(|column| column.records).max().unwrap_or(0), WIDTH / COLUMNS as f64);
    for (place, column) in chart.columns.iter().enumerate() {
        let (left, height) =
            (LEFT + place as f64 * width, (column.records as f64 / most.max(1) as f64 * BARS).max(2.0));
        if column.records > 0 {
            let (top, title) = (TOP + BARS - height, count(column.records, "record"));
            write!(
                svg,
                "<rect class=records x={left:.1} y={top:.1} width={} height={height:.1}><title>{title}</title></rect>",
                width - 1.0
            )?;
        }
        if column.receipts > 0 {
            let (middle, title) =
                (left + width / 2.0, format!("{}: {}", count(column.receipts, "receipt"), list(&column.auditors, 3)));
            write!(svg, "<circle class=audit cx={middle:.1} cy={AUDITS_Y} r=4><title>{title}</title></circle>")?;
        }
    }
    let labels = [
        (TOP + 6.0, most.to_string()),
        (TOP + BARS / 2.0, "Records".into()),
        (AUDITS_Y, "Audits".into()),
        (FINDINGS_Y, "Findings".into()),
    ];
    labels.iter().try_for_each(|(y, label)| {
        write!(svg, "<text x={} y={} text-anchor=end>{label}</text>", LEFT - 10.0, y + 4.0)
    })?;
    write!(svg, "<path class=rule d='M{LEFT} {}h{WIDTH}M{LEFT} {AXIS_Y}h{WIDTH}'/>", TOP + BARS)
}

fn draw_axis(svg: &mut String, chart: &Chart) -> Result<(), Error> {
    let (first, last) = (chart.span.since.0.div_ceil(1_000_000), chart.span.until.0 / 1_000_000);
    let least = last.saturating_sub(first).div_ceil(8);
    let (step, mut day) = (TICK_SECONDS.into_iter().find(|step| *step >= least).unwrap_or(least), String::new());
    for second in (first.next_multiple_of(step)..=last).step_by(step as usize) {
        let at = Timestamp(second * 1_000_000);
        let (x, text) = (LEFT + chart.share(at) * WIDTH, time(at));
        let (date, clock) = text.trim_end_matches('Z').split_once('T').unwrap_or_default();
        write!(
            svg,
            "<path class=rule d='M{x:.1} {AXIS_Y}v5'/><text x={x:.1} y={} text-anchor=middle>{clock}</text>",
            AXIS_Y + 18.0
        )?;
        if std::mem::replace(&mut day, date.into()) != date {
            write!(svg, "<text x={x:.1} y={} text-anchor=middle>{date} UTC</text>", AXIS_Y + 32.0)?;
        }
    }
    Ok(())
}
