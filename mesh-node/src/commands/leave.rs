//! `custos-node leave`, both ends.

use std::time::Duration;

use anyhow::{Context, Result};
use custos_host::cli::terminal;
use custos_host::os::control::Connection;
use custos_protocol::lifecycle::{Departure, Obstacle};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::config::folder::Folder;
use crate::driver::requests::ControlRequest;
use crate::driver::running::RunningNode;

const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

/// Asks the daemon to close the log.
pub(crate) type Closing = oneshot::Sender<Closed>;

pub(crate) struct Closed {
    pub(crate) last_block: u64,
    /// The daemon ends once this has been dropped.
    pub(crate) _keeps_the_daemon: oneshot::Sender<()>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Progress {
    Waiting(String),
    Left(String),
}

pub(crate) fn ask(folder: &Folder) -> Result<()> {
    folder.ensure_initialized()?;
    let (mut connection, mut shown) = (ControlRequest::Leave.send_to(folder)?, String::new());
    loop {
        match connection.read_reply()? {
            Progress::Waiting(what) if what == shown => {}
            Progress::Waiting(what) => {
                terminal::note(format_args!("Waiting: {what}."));
                shown = what;
            }
            Progress::Left(text) => {
                terminal::note(text);
                return Ok(());
            }
        }
    }
}

/// If the command is interrupted before the log is closed, the node goes on as before.
pub(crate) fn serve(node: &RunningNode, close: &mpsc::Sender<Closing>, connection: &mut Connection) -> Result<()> {
    node.machine.call(|node, _| node.begin_leaving())??;
    if let Err(error) = report_until_ready(node, connection) {
        node.machine.call(|node, _| node.cancel_leaving())?;
        return Err(error);
    }
    let is_ephemeral = node.net.roster().is_some_and(|roster| roster.fleet.is_ephemeral(&node.id.name));
    let (closing, closed) = oneshot::channel();
    close.blocking_send(closing).ok().context("the node is shutting down")?;
    let closed = closed.blocking_recv().context("the node stopped before its last block had its copies")?;
    let (name, last) = (&node.id.name, closed.last_block);
    let next_step = match is_ephemeral {
        true => "The delegate closes it by itself.".into(),
        false => {
            format!("Now run `custos-admin revoke {name}`, and erase replicas/, which still holds other hosts' logs.")
        }
    };
    connection.reply(&Progress::Left(format!(
        "{name} has left. Its log ends with block {last}, and the fleet no longer needs anything on this host.\n{next_step}"
    )))
}

fn report_until_ready(node: &RunningNode, connection: &mut Connection) -> Result<()> {
    loop {
        match node.machine.call(|node, _| node.departure())?.context("the node is no longer leaving")? {
            Departure::Beginning => {}
            Departure::Waiting(obstacle) => connection.reply(&Progress::Waiting(describe(obstacle)))?,
            Departure::Ready => {
                return connection.reply(&Progress::Waiting("the last block is on its way to its holders".into()));
            }
        }
        std::thread::sleep(BETWEEN_LOOKS);
    }
}

fn describe(obstacle: Obstacle) -> String {
    match obstacle {
        Obstacle::IndexNotOpen => "the index is still being opened".into(),
        Obstacle::AuditRunning => "an audit that began earlier is still running".into(),
        Obstacle::NoCollector => "no collector answers, and it takes one to move this node's replicas".into(),
        Obstacle::ReplicasNeeded { logs } => {
            format!("blocks of {} are being copied to other auditing nodes, if any is up", terminal::count(logs, "log"))
        }
        Obstacle::OwnBlocksLackCopies => "its own blocks still lack copies".into(),
    }
}
