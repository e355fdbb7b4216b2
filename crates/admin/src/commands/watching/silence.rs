//! `custos-admin silence`.

use std::time::Duration;

use anyhow::Result;
use custos_evidence::Timestamp;
use custos_evidence::delegation::NamePattern;
use custos_host::cli::terminal::{self, note, table, time};
use custos_report::{AlertKind, Silence};

use crate::commands::watching::alerts::parse_kind;
use crate::folder::{ControlRequest, Folder};
use crate::history;

const LONGEST: Duration = Duration::from_secs(31 * 86_400);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// When it ends: a time from now such as 2h, a local one such as '2026-12-31 18:00', or one in UTC such as 2026-12-31T18:00:00Z. Without it, silences are listed
    #[arg(long, value_parser = |text: &str| custos_host::cli::when::parse_until(text, LONGEST), conflicts_with = "lift")]
    until: Option<Timestamp>,
    /// Only these nodes' alerts, with * for any characters, such as 'web-*' [default: all]
    #[arg(long, value_name = "PATTERN", requires = "until")]
    node: Option<NamePattern>,
    /// Only alerts of this kind, such as unresponsive [default: all]
    #[arg(long, requires = "until", value_parser = parse_kind)]
    kind: Option<AlertKind>,
    /// For the record
    #[arg(long, requires = "until", value_parser = history::parse_reason)]
    reason: Option<String>,
    /// End this silence now
    #[arg(long, value_name = "ID")]
    lift: Option<u64>,
}

pub(crate) fn run(folder: &Folder, Options { until, node, kind, reason, lift }: Options) -> Result<()> {
    let by = history::user();
    if let Some(until) = until {
        let id: u64 = folder.ask(&ControlRequest::Silence(Silence {
            node,
            kind,
            until,
            by,
            reason: reason.unwrap_or_default(),
        }))?;
        note(format_args!("Silence {id} lasts until {}. Alerts that are still open then are sent then.", time(until)));
    } else if let Some(id) = lift {
        folder.ask::<()>(&ControlRequest::LiftSilence { id, by })?;
        note(format_args!("Silence {id} has ended."));
    } else {
        let silences: Vec<(u64, Silence)> = folder.ask(&ControlRequest::Silences)?;
        if silences.is_empty() {
            note("Nothing is silenced.");
            return Ok(());
        }
        let rows = silences.into_iter().map(|(id, it)| {
            let (node, kind) =
                (it.node.map_or("all".into(), |node| node.to_string()), it.kind.map_or("all", AlertKind::name));
            [id.to_string(), node, kind.into(), time(it.until), it.by, it.reason]
        });
        terminal::print(table(["ID", "NODE", "KIND", "UNTIL", "BY", "REASON"], rows))?;
    }
    Ok(())
}
