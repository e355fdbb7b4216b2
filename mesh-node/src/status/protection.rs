//! The part of the status that says how fast records become safe.

use std::collections::BTreeMap;

use custos_host::cli::terminal::{self, count};
use custos_host::monitoring::histogram::Distribution;
use custos_host::monitoring::metrics::Exposition;
use custos_protocol::audit::SignCounts;
use custos_sources::vitals::Sign;
use serde::{Deserialize, Serialize};

use crate::adaptive::{AdaptiveStatus, Level};
use crate::driver::running::RunningNode;
use crate::ingest::delays::Stages;

const STAGES_IN_WORDS: [&str; 4] = ["the enclave", "the commit", "one receipt", "r receipts"];

/// `docs/commands.md` describes each field.
#[derive(Serialize, Deserialize)]
pub(crate) struct Protection {
    deadline_us: u64,
    realtime: bool,
    late_records: u64,
    delays: Stages<Distribution>,
    urgent_delays: Stages<Distribution>,
    vital_signs: BTreeMap<Sign, SignCounts>,
    pub(crate) adaptive: Option<AdaptiveStatus>,
}

impl Protection {
    pub(crate) fn of(node: &RunningNode) -> Self {
        let (vital_signs, adaptive) = (node.urgency.counts(), node.urgency.adaptive.status());
        let (deadline_us, timing) = (node.logger.deadline().0.as_micros() as u64, node.logger.timing.lock());
        let (delays, urgent_delays) = (timing.all.distributions(), timing.urgent.distributions());
        Self {
            deadline_us,
            realtime: custos_host::os::priority::is_on(),
            late_records: timing.late,
            delays,
            urgent_delays,
            vital_signs,
            adaptive,
        }
    }

    pub(crate) fn describe(&self) -> Vec<String> {
        let seen = self.vital_signs.iter().filter(|(_, counts)| counts.records > 0);
        let seen = terminal::list(
            seen.map(|(sign, it)| {
                let put_off = Some(it.put_off).filter(|it| *it > 0).map(|it| format!(", {it} of them put off"));
                format!("{} ({}{})", sign.name(), count(it.records, "record"), put_off.unwrap_or_default())
            }),
            6,
        );
        let none = if self.vital_signs.is_empty() { "off" } else { "none since this start" };
        let priority = if self.realtime { "" } else { " without real-time priority" };
        let late = count(self.late_records, "record");
        let mut lines =
            vec![format!("Deadline    {}{priority}, missed by {late} since this start", short(self.deadline_us))];
        lines.extend(describe_stages("Delays", &self.delays));
        lines.push(format!("Vital signs {}", if seen.is_empty() { none } else { &seen }));
        lines.extend(describe_stages("Urgent", &self.urgent_delays));
        if let Some(AdaptiveStatus { rules, switches, error }) = &self.adaptive {
            let rules = rules.map_or("not known".into(), |rules| format!("the {} rules", rules.name()));
            lines.push(format!("Adaptive    {rules}; switched {} since this start", count(*switches, "time")));
            lines.extend(error.iter().map(|error| format!("            Trouble: {error}")));
        }
        lines
    }

    pub(crate) fn expose(&self, out: &mut Exposition) {
        out.counter("late_records", "Records that reached the enclave after the deadline.", [("", self.late_records)]);
        let AdaptiveStatus { rules, error, .. } = self.adaptive.clone().unwrap_or_default();
        let (is_full, is_working) = (u64::from(rules == Some(Level::Full)), u64::from(error.is_none()));
        out.gauge("adaptive_full", "1 while the full audit rules are loaded.", [("", is_full)]);
        out.gauge("adaptive_working", "1 unless adaptive auditing is on and cannot switch.", [("", is_working)]);
        for (name, help, stages) in [
            ("delay", "From a record's arrival to each stage.", &self.delays),
            ("urgent_delay", "The same, for records that show a vital sign.", &self.urgent_delays),
        ] {
            out.labelled_by("stage").histogram(name, help, stages.named());
        }
        let by_sign =
            |value: fn(&SignCounts) -> u64| self.vital_signs.iter().map(move |(sign, it)| (sign.name(), value(it)));
        out.labelled_by("sign");
        out.counter("urgent_records", "Records that showed a vital sign.", by_sign(|it| it.records));
        out.counter("urgent_records_put_off", "Those that had to wait for the rate limit.", by_sign(|it| it.put_off));
    }
}

fn describe_stages(heading: &str, stages: &Stages<Distribution>) -> Vec<String> {
    let describe = |((_, it), words): ((_, &Distribution), &str)| {
        let [half, most, all] = [it.p50_us?, it.p99_us?, it.max_us?].map(short);
        Some(format!("to {words}: half within {half}, 99% within {most}, all within {all}"))
    };
    let lines = stages.named().into_iter().zip(STAGES_IN_WORDS).filter_map(describe);
    lines.enumerate().map(|(index, line)| format!("{:<12}{line}", if index == 0 { heading } else { "" })).collect()
}

/// Rounded up to two or three digits.
fn short(micros: u64) -> String {
    let in_units = |unit: u64| match micros.div_ceil(unit / 10) {
        tenths @ ..100 => (tenths as f64 / 10.0).to_string(),
        _ => micros.div_ceil(unit).to_string(),
    };
    match micros {
        ..1000 => format!("{micros} µs"),
        1000..1_000_000 => format!("{} ms", in_units(1000)),
        _ => format!("{} s", in_units(1_000_000)),
    }
}
