//! `alerts` and `ack`. The JSON fields are in `docs/commands.md`, and are never renamed or removed.

use anyhow::{Context, Result, ensure};
use custos_evidence::delegation::NamePattern;
use custos_evidence::{Name, Span};
use custos_host::cli::terminal::{self, Outcome, list, time};
use custos_report::{Alert, AlertKind, AlertState, Alerts};
use serde::{Deserialize, Serialize};

use crate::folder::{ControlRequest, Folder};
use crate::history;

/// They fit in one request.
const IDS_AT_ONCE: usize = 256;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub(crate) struct AckOptions {
    /// From `custos-admin alerts`. A pattern such as 'web-*' is as --node
    #[arg(value_name = "ID", group = "which", value_parser = parse_choice)]
    ids: Vec<Choice>,
    /// The open alerts of these nodes, with * for any characters. May be repeated
    #[arg(long = "node", value_name = "PATTERN", group = "which")]
    nodes: Vec<NamePattern>,
    /// Of the open alerts of those nodes, or of all, only this kind
    #[arg(long, group = "which", value_parser = parse_kind)]
    kind: Option<AlertKind>,
    /// For the record
    #[arg(long, value_parser = history::parse_reason)]
    reason: Option<String>,
}

#[derive(Clone)]
enum Choice {
    Id(u64),
    Nodes(NamePattern),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct AlertJson {
    id: u64,
    kind: AlertKind,
    /// A collector of release 0.1 does not say.
    #[serde(default)]
    severity: String,
    node: Name,
    generation: u32,
    state: String,
    blocks: Vec<Span>,
    detail: String,
    reporters: Vec<Name>,
    raised: String,
    closed: Option<String>,
}

pub(crate) fn compile(alerts: &Alerts, all: bool) -> Vec<AlertJson> {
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
            severity: alert.kind.severity().into(),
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

pub(crate) fn show(folder: &Folder, all: bool, json: bool) -> Result<Outcome> {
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

pub(crate) fn acknowledge(
    folder: &Folder,
    AckOptions { ids: choices, mut nodes, kind, reason }: AckOptions,
) -> Result<()> {
    let mut ids = Vec::new();
    for choice in choices {
        match choice {
            Choice::Id(id) => ids.push(id),
            Choice::Nodes(pattern) => nodes.push(pattern),
        }
    }
    ensure!(ids.is_empty() || (nodes.is_empty() && kind.is_none()), "give either ids, or nodes and a kind");
    let is_by_id = !ids.is_empty();
    if !is_by_id {
        let open: Vec<AlertJson> = folder.ask(&ControlRequest::Alerts { all: false })?;
        let is_chosen = |alert: &&AlertJson| {
            (nodes.is_empty() || nodes.iter().any(|it| it.matches(&alert.node)))
                && kind.is_none_or(|it| it == alert.kind)
        };
        ids.extend(open.iter().filter(is_chosen).map(|alert| alert.id));
    }
    if ids.is_empty() {
        terminal::note("No open alert matches; nothing changed.");
        return Ok(());
    }
    // Ids that were typed go together, so that a slip in one acknowledges none.
    for ids in ids.chunks(if is_by_id { usize::MAX } else { IDS_AT_ONCE }) {
        folder.ask::<()>(&ControlRequest::Acknowledge {
            ids: ids.into(),
            by: history::user(),
            reason: reason.clone(),
        })?;
    }
    terminal::note(format_args!("No longer open: {}.", list(&ids, 20)));
    Ok(())
}

pub(crate) fn parse_kind(text: &str) -> Result<AlertKind> {
    let kind = AlertKind::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(text.trim()));
    kind.with_context(|| format!("the kinds are {}", list(AlertKind::ALL.map(AlertKind::name), usize::MAX)))
}

fn parse_choice(text: &str) -> Result<Choice> {
    if text.contains('*') {
        return Ok(Choice::Nodes(text.parse()?));
    }
    let id = text.trim().trim_start_matches('#').parse();
    id.map(Choice::Id).context("give an alert's number, or --node for all of a node's")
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
