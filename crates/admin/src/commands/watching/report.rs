//! `custos-admin report`. The JSON fields are in `docs/commands.md`, and are never renamed or removed.

use std::time::Duration;

use anyhow::{Context, Result};
use custos_evidence::roster::{Backend, Parameters, Role};
use custos_evidence::terms::{DEFAULT_MIN_SITES, Placement};
use custos_evidence::{Digest, Fleet, Name, Span};
use custos_host::cli::terminal::{self, Outcome, count, list, rounded, table, time};
use custos_report::{
    AlertKind, AlertState, Archive, CloserLook, Failure, Now, RangeView, RepairProgress, Report, SourceView,
};
use serde::{Deserialize, Serialize};

use crate::commands::terms::placement;
use crate::folder::{ControlRequest, Folder};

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
    #[serde(default)]
    checked_up_to: Option<u64>,
    spot_checks_passed: u64,
    spot_checks_not_passed: u64,
    alerts: Vec<AlertKind>,
    conditions: Vec<AlertKind>,
    ranges: Vec<RangeView>,
    #[serde(default)]
    ephemeral: bool,
    /// `None` until the node has said.
    #[serde(default)]
    sources: Option<Vec<SourceJson>>,
    /// For the ranges that are on disk, which the machine does not read.
    #[serde(skip)]
    closer_look: Option<CloserLook>,
}

#[derive(Serialize, Deserialize)]
struct SourceJson {
    name: Name,
    configured: bool,
    required: bool,
    records: u64,
    last_record: Option<String>,
    failure: Option<Failure>,
}

impl From<SourceView> for SourceJson {
    fn from(SourceView { name, is_configured, is_required, records, last_record, failure }: SourceView) -> Self {
        Self {
            name,
            configured: is_configured,
            required: is_required,
            records,
            last_record: last_record.map(time),
            failure,
        }
    }
}

fn first_come() -> Placement {
    Placement::FirstCome
}

fn default_min_sites() -> u32 {
    DEFAULT_MIN_SITES
}

pub(crate) fn compile(report: &mut Report, fleet: &Fleet, only: Option<&Name>, now: Now) -> Result<ReportJson> {
    let (mut nodes, exact) = match only {
        Some(name) => {
            (vec![fleet.node(name).with_context(|| format!("the roster has no node {name}"))?], EXACT_RANGES.1)
        }
        None => (fleet.nodes().filter(|it| it.is_active() || !fleet.is_ephemeral(&it.name)).collect(), EXACT_RANGES.0),
    };
    nodes.sort_by_key(|node| &node.name);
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
            checked_up_to: report.checked_up_to(&view.node),
            ephemeral: fleet.is_ephemeral(&view.node.name),
            sources: report.sources_of(&view.node, fleet).map(|sources| sources.into_iter().map(Into::into).collect()),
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

pub(crate) fn show(folder: &Folder, node: Option<Name>, json: bool) -> Result<Outcome> {
    let report: ReportJson = folder.ask(&ControlRequest::Report { node })?;
    if json {
        terminal::print_json(&report)?
    } else {
        terminal::print(describe_report(&report))?
    }
    Ok(Outcome::finding_if(report.open_alerts > 0))
}

pub(crate) fn describe_source(failure: Option<Failure>, is_configured: bool, is_required: bool) -> String {
    let state = if is_configured { "ok" } else { "not configured; only `feed` adds to it" };
    let required = if is_required { ", required" } else { "" };
    failure.map_or(format!("{state}{required}"), |failure| format!("FAILING: {}", failure.describe()))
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
        crate::commands::terms::set::describe(&report.parameters),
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
            [] if node.ephemeral && node.revoked => "closed".into(),
            [] if node.revoked => "revoked".into(),
            [] if node.closed => "replaced".into(),
            [] if node.stopped => "stopped cleanly".into(),
            [] if node.blocks == 0 => "not heard from yet".into(),
            [] if node.sources.as_ref().is_some_and(Vec::is_empty) => "no sources".into(),
            [] => "ok".into(),
        };
        let last_audit = node.last_audit.clone().unwrap_or("-".into());
        let is_outside = node.placement != report.placement && !node.closed && !node.revoked;
        let mut role = node.role.name().to_owned();
        role.extend(node.ephemeral.then_some(", ephemeral"));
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
    let mut nodes = table(["NODE", "ROLE", "BACK END", "BLOCKS", "LAST AUDIT", "STATE"], nodes);
    let sources = report.nodes.iter().flat_map(|node| node.sources.iter().flatten().map(move |it| (node, it)));
    let sources = Vec::from_iter(sources.map(|(node, source)| {
        let last_record = source.last_record.clone().unwrap_or("-".into());
        let state = describe_source(source.failure, source.configured, source.required);
        [label(node), source.name.to_string(), source.records.to_string(), last_record, state]
    }));
    if !sources.is_empty() {
        nodes = format!("{nodes}\n\n{}", table(["NODE", "SOURCE", "RECORDS", "LAST RECORD", "STATE"], sources));
    }
    if report.nodes.iter().any(|node| node.checked_up_to.is_some()) {
        let checked = |node: &NodeJson| node.checked_up_to.map_or("-".into(), |block| block.to_string());
        let rows = report.nodes.iter().map(|node| [label(node), checked(node)]);
        nodes = format!("{nodes}\n\n{}", table(["NODE", "CHECKED BY A FOLLOWER UP TO BLOCK"], rows));
    }
    format!(
        "{title}\n\n{nodes}\n\n{}\n\n{closing}",
        table(["NODE", "BLOCKS", "RESULT", "COPIES", "VERIFIED AND HELD BY"], ranges)
    )
}
