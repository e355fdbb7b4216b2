//! Telling the collectors how this node's sources are. It is names, counts and causes from a fixed list, and no log text.

use std::time::Duration;

use custos_evidence::Name;
use serde::{Deserialize, Serialize};

use crate::machine::Next;
use crate::node::Context;
use crate::wire::Request;

/// Of one report. A node can have no more.
pub const MAX_REPORTED_SOURCES: usize = 1024;
/// A report goes out once a period, and at least this often.
pub const LONGEST_BETWEEN_REPORTS: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SourcesReport {
    pub boot: u64,
    pub sources: Vec<SourceState>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SourceState {
    pub name: Name,
    /// Otherwise it is fed by a command, or was configured once.
    pub is_configured: bool,
    pub records: u64,
    /// Since its last record. `None` if it has had none in this boot.
    pub idle_seconds: Option<u64>,
    pub fault: Option<SourceFault>,
    /// For auditd's source: whether the kernel has rules that record something, if that is known.
    pub has_rules: Option<bool>,
    /// For a gateway's source: the last block in which it told of a broken invariant.
    pub violation_in: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum SourceFault {
    Unreadable,
    NoPlugin,
    AuditingOff,
    /// The kernel sends its records to nobody.
    NoAuditd,
    /// The plugin's helper, which asks the kernel, has ended.
    KernelUnwatched,
    /// auditd has started the plugin, and passes it no records.
    PluginStarved,
}

/// The last report that went out, and when.
#[derive(Default)]
pub(crate) struct Reported(Option<(SourcesReport, Duration)>);

impl SourcesReport {
    /// All but the counts and times.
    fn gist(&self) -> impl Iterator<Item = (&Name, bool, Option<SourceFault>, Option<bool>, Option<u64>)> {
        self.sources.iter().map(|it| (&it.name, it.is_configured, it.fault, it.has_rules, it.violation_in))
    }
}

/// Sends it on if it is news, or if the last one is old.
pub(crate) fn handle_report(cx: &mut Context<'_>, report: SourcesReport) {
    let Some(roster) = cx.state.enrolled().filter(|_| cx.state.lifecycle.takes_part()) else { return };
    let interval = roster.fleet.parameters(&cx.state.id.name).period().min(LONGEST_BETWEEN_REPORTS);
    let is_told =
        |(last, at): &(SourcesReport, Duration)| !cx.has_passed(*at + interval) && last.gist().eq(report.gist());
    if !cx.state.has_log_in(&roster.fleet) || cx.state.reported.0.as_ref().is_some_and(is_told) {
        return;
    }
    for collector in roster.fleet.active_collectors().map(Into::into) {
        let request = Request::Sources(report.clone());
        // One of release 0.1 hangs up.
        let tell = move |cx: &mut Context<'_>| {
            cx.ask(collector, request, LONGEST_BETWEEN_REPORTS / 2, |_, _: Result<(), _>| Next::end())
        };
        cx.start("reporting sources", tell);
    }
    cx.state.reported = Reported(Some((report, cx.now.monotonic)));
}
