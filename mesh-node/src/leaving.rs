//! `custos-node leave`, both ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_host::control::Connection;
use custos_host::terminal;
use custos_protocol::timing;
use custos_protocol::wire::{MAX_MESSAGE_BYTES, Request};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use crate::folder::{ControlRequest, Folder};
use crate::node::Node;
use crate::{answering, courier};

const ROUND: Duration = Duration::from_millis(500);

/// Asks the daemon to close the log. It answers with the last block's number, and ends once that has been dropped.
pub(crate) type Closing = oneshot::Sender<(u64, oneshot::Sender<()>)>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Progress {
    Waiting(String),
    Left(String),
}

pub(crate) fn ask(folder: &Folder) -> Result<()> {
    folder.ensure_initialized()?;
    let (mut connection, mut shown) = (folder.connect(&ControlRequest::Leave)?, String::new());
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
pub(crate) fn serve(
    node: &Arc<Node>,
    runtime: &Handle,
    close: &mpsc::Sender<Closing>,
    connection: &mut Connection,
) -> Result<()> {
    let roster = node.enrolled().context("this node is not enrolled, so nobody would keep its log; just stop it")?;
    let has_log = roster.fleet.active(&node.id).is_some_and(|me| me.role.logs());
    ensure!(
        !has_log || roster.fleet.replicas_for(&node.id.name) > 0,
        "no other node could keep this one's log; enrol one first"
    );
    ensure!(!node.is_leaving.swap(true, Ordering::Relaxed), "the node is leaving already");
    let own_blocks = if has_log { node.logger.hurry() } else { 0 };
    let mut drain = || {
        while let Some(what) = runtime.block_on(obstacle(node, own_blocks)) {
            connection.reply(&Progress::Waiting(what))?;
            std::thread::sleep(ROUND);
        }
        connection.reply(&Progress::Waiting("the last block is on its way to its holders".into()))
    };
    drain().inspect_err(|_| node.is_leaving.store(false, Ordering::Relaxed))?;

    let (closing, closed) = oneshot::channel();
    close.blocking_send(closing).ok().context("the node is shutting down")?;
    let (last, _keeps_the_daemon) =
        closed.blocking_recv().context("the node stopped before its last block had its copies")?;
    let name = &node.id.name;
    connection.reply(&Progress::Left(format!(
        "{name} has left. Its log ends with block {last}, and the fleet no longer needs anything on this host.\n\
         Now run `custos-admin revoke {name}`, keep the daemon from being started again, and erase replicas/, which \
         still holds other hosts' logs."
    )))
}

async fn obstacle(node: &Arc<Node>, own_blocks: u64) -> Option<String> {
    if !node.index_tried.initialized() {
        return Some("the index is still being opened".into());
    }
    if node.logger.marks().borrow().watermark < own_blocks {
        let _ = answering::invite(node, None).await;
    }
    if node.is_taking_replicas() {
        return Some("an audit that began earlier is still running".into());
    }
    let roster = node.enrolled()?;
    let asks = roster.fleet.active_collectors().map(async |collector| {
        // The collector can move only those replicas that it knows of.
        courier::deliver(node, &collector.key, Vec::new()).await.ok()?;
        let answer = node.net.ask::<u64>(collector.into(), &Request::Leaving, MAX_MESSAGE_BYTES, timing::WORK).await;
        answer.ok().map(|(logs, _)| logs)
    });
    match futures::future::join_all(asks).await.into_iter().flatten().max() {
        None => Some("no collector answers, and it takes one to move this node's replicas".into()),
        Some(logs @ 1..) => Some(format!(
            "blocks of {} are being copied to other auditing nodes, if any is up",
            terminal::count(logs, "log")
        )),
        Some(0) => {
            (node.logger.marks().borrow().watermark < own_blocks).then(|| "its own blocks still lack copies".into())
        }
    }
}
