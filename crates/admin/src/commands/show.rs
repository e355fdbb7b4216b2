//! `report`, `alerts` and `ack`. The JSON fields are in `docs/commands.md`, and are never renamed or removed.

use std::time::Duration;

use anyhow::{Context, Result};
use custos_evidence::roster::{Backend, Parameters, Role};
use custos_evidence::terms::{DEFAULT_MIN_SITES, Placement};
use custos_evidence::{Digest, Fleet, Name, Span};
use custos_host::cli::terminal::{self, Outcome, count, list, table, time};
use custos_report::{
    Alert, AlertKind, AlertState, Alerts, Archive, CloserLook, Now, RangeView, RepairProgress, Report,
};
use serde::{Deserialize, Serialize};

use crate::commands::placement;
use crate::folder::{ControlRequest, Folder};
use crate::page::rounded;

/// How many of a node's newest ranges are shown with their exact holders: in the whole report, and with `--node`.
const EXACT_RANGES: (usize, usize) = (4, 10_000);

#[derive(Serialize, Deserialize)]
pub(crate) struct ReportJson {
    version: u32,
    fleet: Digest,
    roster_version: u64,
    parameters: Parameters,
    // A collector of release 0.1 that is still running sends none of the fields with a default.
    #[serde(default = "first_come")]
    placement: Placement,
    #[serde(default = "default_min_sites")]
    min_sites: u32,
    epoch: Option<u32>,
    #[serde(default)]
    readers: Vec<ReaderJson>,
    open_alerts: u64,
    repair: Option<RepairProgress>,
    #[serde(default)]
    rebuilding_from_nodes: usize,
    nodes: Vec<NodeJson>,
}

#[derive(Serialize, Deserialize)]
struct ReaderJson {
    name: Name,
    first_epoch: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct NodeJson {
    name: Name,
    generation: u32,
    role: Role,
    backend: Backend,
    revoked: bool,
    closed: bool,
    stopped: bool,
    blocks: u64,
    replicas: usize,
    #[serde(default)]
    sites: usize,
    #[serde(default)]
    site: Option<Name>,
    #[serde(default = "first_come")]
    placement: Placement,
    #[serde(default)]
    encrypts: bool,
    #[serde(default)]
    plain_blocks: Vec<Span>,
    last_audit: Option<String>,
    spot_checks_passed: u64,
    spot_checks_not_passed: u64,
    alerts: Vec<AlertKind>,
    conditions: Vec<AlertKind>,
    ranges: Vec<RangeView>,
    /// For the ranges that are on disk, which the machine does not read.
    #[serde(skip)]
    closer_look: Option<CloserLook>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct AlertJson {
    id: u64,
    kind: AlertKind,
    node: Name,
    generation: u32,
    state: String,
    blocks: Vec<Span>,
    detail: String,
    reporters: Vec<Name>,
    raised: String,
    closed: Option<String>,
}

fn first_come() -> Placement {
    Placement::FirstCome
}

fn default_min_sites() -> u32 {
    DEFAULT_MIN_SITES
}

pub(crate) fn compile_report(report: &mut Report, fleet: &Fleet, only: Option<&Name>, now: Now) -> Result<ReportJson> {
    let (nodes, exact) = match only {
        Some(name) => (
            std::slice::from_ref(fleet.node(name).with_context(|| format!("the roster has no node {name}"))?),
            EXACT_RANGES.1,
        ),
        None => (fleet.roster().nodes.as_slice(), EXACT_RANGES.0),
    };
    let mut open = std::collections::BTreeMap::<_, Vec<AlertKind>>::new();
    for alert in report
        .alerts()
        .all()
        .filter(|alert| alert.state == AlertState::Open && only.is_none_or(|name| *name == alert.node.name))
    {
        open.entry(alert.node.clone()).or_default().push(alert.kind);
    }
    let open_alerts = open.values().map(|kinds| kinds.len() as u64).sum();
    let nodes = nodes.iter().flat_map(|node| report.view(node, exact, fleet)).map(|view| {
        let mut alerts = open.remove(&view.node).unwrap_or_default();
        alerts.sort_unstable();
        alerts.dedup();
        NodeJson {
            closer_look: only.and_then(|_| report.closer_look(&view.node)),
            name: view.node.name,
            generation: view.node.generation,
            role: view.role,
            backend: view.backend,
            revoked: view.revoked,
            closed: view.closed,
            stopped: view.stopped,
            blocks: view.blocks,
            replicas: view.replicas,
            sites: view.sites,
            site: view.site,
            placement: view.placement,
            encrypts: view.encrypts,
            plain_blocks: view.plain_blocks,
            last_audit: view.last_audit.map(time),
            spot_checks_passed: view.spot_checks.0,
            spot_checks_not_passed: view.spot_checks.1,
            alerts,
            conditions: view.conditions,
            ranges: view.ranges,
        }
    });
    let (roster_version, parameters) = (fleet.roster().version, fleet.roster().parameters);
    let readers = fleet.roster().readers.iter().filter(|reader| !reader.revoked).map(|reader| ReaderJson {
        name: reader.name.clone(),
        first_epoch: fleet.keyring().and_then(|keyring| keyring.first_of(&reader.key)),
    });
    Ok(ReportJson {
        version: 1,
        fleet: *fleet.id(),
        roster_version,
        parameters,
        placement: placement::placement_of(fleet),
        min_sites: fleet.min_sites(),
        epoch: fleet.current_epoch().map(|epoch| epoch.number),
        readers: readers.collect(),
        open_alerts,
        repair: report.repair_progress(now.monotonic),
        rebuilding_from_nodes: report.nodes_still_to_read(),
        nodes: nodes.collect(),
    })
}

impl ReportJson {
    pub(crate) fn look_closer(&mut self, fleet: &Fleet, archive: &dyn Archive) -> Result<()> {
        for NodeJson { closer_look, ranges, .. } in &mut self.nodes {
            closer_look.take().map(|look| look.refine(ranges, EXACT_RANGES.1, fleet, archive)).transpose()?;
        }
        Ok(())
    }
}

/// A sentence for each long piece of work that is under way.
pub(crate) fn describe_work(repair: Option<RepairProgress>, nodes_still_to_read: usize) -> Vec<String> {
    let repair = repair.map(|RepairProgress { copied_blocks, remaining_blocks, remaining_seconds }| {
        let copied = format!("Repair has copied {}", count(copied_blocks, "old block"));
        let time = remaining_seconds.map(|seconds| format!(", in about {}", rounded(Duration::from_secs(seconds))));
        match remaining_blocks {
            0 => format!("{copied}, and is checking that none is left."),
            _ => format!(
                "{copied}, and has about {} to go{}.",
                count(remaining_blocks, "block"),
                time.unwrap_or_default()
            ),
        }
    });
    let rebuild = (nodes_still_to_read > 0).then(|| {
        let nodes = count(nodes_still_to_read as u64, "node");
        format!("The report is being rebuilt. Old blocks are unverified until the old notes of {nodes} have been read.")
    });
    repair.into_iter().chain(rebuild).collect()
}

pub(crate) fn compile_alerts(alerts: &Alerts, all: bool) -> Vec<AlertJson> {
    alerts.all().filter(|alert| all || alert.state == AlertState::Open).cloned().map(Into::into).collect()
}

impl From<Alert> for AlertJson {
    fn from(alert: Alert) -> Self {
        let (state, closed) = match alert.state {
            AlertState::Open => ("open", None),
            AlertState::Resolved(at) => ("resolved", Some(at)),
            AlertState::Acknowledged(at) => ("acknowledged", Some(at)),
        };
        AlertJson {
            id: alert.id,
            kind: alert.kind,
            node: alert.node.name,
            generation: alert.node.generation,
            state: state.into(),
            blocks: alert.blocks,
            detail: alert.detail,
            reporters: alert.reporters,
            raised: time(alert.raised),
            closed: closed.map(time),
        }
    }
}

pub(crate) fn report(folder: &Folder, node: Option<Name>, json: bool) -> Result<Outcome> {
    let report: ReportJson = folder.ask(&ControlRequest::Report { node })?;
    if json {
        terminal::print_json(&report)?
    } else {
        terminal::print(describe_report(&report))?
    }
    Ok(Outcome::finding_if(report.open_alerts > 0))
}

pub(crate) fn alerts(folder: &Folder, all: bool, json: bool) -> Result<Outcome> {
    let alerts: Vec<AlertJson> = folder.ask(&ControlRequest::Alerts { all })?;
    if json {
        alerts.iter().try_for_each(terminal::print_json)?;
    } else if alerts.is_empty() {
        terminal::note(if all { "No alerts." } else { "No open alerts." });
    } else {
        terminal::print(alerts.iter().map(describe_alert).collect::<Vec<_>>().join("\n"))?;
    }
    Ok(Outcome::finding_if(alerts.iter().any(|alert| alert.closed.is_none())))
}

pub(crate) fn acknowledge(folder: &Folder, ids: Vec<u64>, reason: Option<String>) -> Result<()> {
    let message = format!("No longer open: {}.", list(&ids, 20));
    folder
        .ask(&ControlRequest::Acknowledge { ids, by: crate::history::user(), reason })
        .map(|()| terminal::note(message))
}

fn describe_report(report: &ReportJson) -> String {
    let has_sites = report.nodes.iter().any(|node| node.site.is_some());
    let readers = report.readers.iter().map(|ReaderJson { name, first_epoch }| match first_epoch {
        Some(epoch @ 2..) => format!("{name} (from epoch {epoch})"),
        _ => name.to_string(),
    });
    let readers = if report.readers.is_empty() { String::new() } else { format!("\nReaders: {}", list(readers, 50)) };
    let title = format!(
        "Roster version {}: {}, {}{readers}",
        report.roster_version,
        crate::commands::set::describe(&report.parameters),
        placement::describe(report.placement, report.min_sites, has_sites, report.epoch)
    );
    if report.nodes.is_empty() {
        return format!("{title}\nNo node is enrolled yet.");
    }
    let label =
        |node: &NodeJson| custos_evidence::NodeId { name: node.name.clone(), generation: node.generation }.to_string();
    let nodes = report.nodes.iter().map(|node| {
        let state = match node.alerts.as_slice() {
            [_, ..] => list(node.alerts.iter().map(|kind| kind.name().to_uppercase()), usize::MAX),
            [] if !node.conditions.is_empty() => {
                format!("{} (acknowledged)", list(node.conditions.iter().map(|kind| kind.name()), usize::MAX))
            }
            [] if node.revoked => "revoked".into(),
            [] if node.closed => "replaced".into(),
            [] if node.stopped => "stopped cleanly".into(),
            [] if node.blocks == 0 => "not heard from yet".into(),
            [] => "ok".into(),
        };
        let last_audit = node.last_audit.clone().unwrap_or("-".into());
        let is_outside = node.placement != report.placement && !node.closed && !node.revoked;
        let mut role = node.role.name().to_owned();
        role.extend(node.site.as_ref().map(|site| format!(" at {site}")));
        role.extend(is_outside.then(|| format!(", {}", node.placement.name())));
        role.extend((report.epoch.is_some() && !node.encrypts && !node.closed && !node.revoked).then_some(", plain"));
        [label(node), role, node.backend.name().into(), node.blocks.to_string(), last_audit, state]
    });
    let ranges = report.nodes.iter().flat_map(|node| {
        node.ranges.iter().map(move |range| {
            let blocks = Span::new(range.first, range.last).map(|blocks| blocks.to_string()).unwrap_or_default();
            let holders = if range.holders.is_empty() { "-".into() } else { list(&range.holders, 6) };
            let copies = if range.state == custos_report::RangeState::Expired {
                "-".into()
            } else if range.copies < node.replicas {
                format!("{} of {}", range.copies, node.replicas)
            } else if range.sites < node.sites {
                format!("{}, in {} of {} sites", range.copies, range.sites, node.sites)
            } else if range.state == custos_report::RangeState::Partial {
                format!("{}, not all as drawn", range.copies)
            } else {
                range.copies.to_string()
            };
            let holders = if range.merged { format!("spread over {holders}") } else { holders };
            [label(node), blocks, range.state.name().into(), copies, holders]
        })
    });
    let closing = match report.open_alerts {
        0 => "No open alerts.".into(),
        open => format!("{}: see `custos-admin alerts`.", count(open, "open alert")),
    };
    let closing = [describe_work(report.repair, report.rebuilding_from_nodes), vec![closing]].concat().join("\n");
    let plain = report.nodes.iter().filter(|node| report.epoch.is_some() && !node.plain_blocks.is_empty());
    let plain = Vec::from_iter(plain.map(|node| [label(node), list(&node.plain_blocks, 8)]));
    let closing = match plain.is_empty() {
        true => closing,
        false => format!("{}\n\n{closing}", table(["NODE", "PLAIN BLOCKS, WHICH THEIR HOLDERS CAN READ"], plain)),
    };
    let nodes = table(["NODE", "ROLE", "BACK END", "BLOCKS", "LAST AUDIT", "STATE"], nodes);
    format!(
        "{title}\n\n{nodes}\n\n{}\n\n{closing}",
        table(["NODE", "BLOCKS", "RESULT", "COPIES", "VERIFIED AND HELD BY"], ranges)
    )
}

fn describe_alert(alert: &AlertJson) -> String {
    let node = custos_evidence::NodeId { name: alert.node.clone(), generation: alert.generation };
    let mut title = format!("#{} {} on {node}", alert.id, alert.kind.name());
    if !alert.blocks.is_empty() {
        title += &format!(", block {}", list(&alert.blocks, 8));
    }
    title += &format!(", raised {}", alert.raised);
    title.extend(alert.closed.as_ref().map(|closed| format!(", {} {closed}", alert.state)));
    let reporters = (!alert.reporters.is_empty()).then(|| format!(" (reported by {})", list(&alert.reporters, 4)));
    format!("{title}\n   {}{}", alert.detail, reporters.unwrap_or_default())
}
