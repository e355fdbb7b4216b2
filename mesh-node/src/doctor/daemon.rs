//! What only the running daemon can find out for `doctor`, since it alone may speak under the node's key.

use std::time::Duration;

use custos_evidence::{Name, Timestamp};
use custos_host::os::descriptors;
use custos_net::{Error, Net, Peer};
use custos_protocol::wire::{DialledBack, MAX_MESSAGE_BYTES, Request};
use futures::future::join_all;
use serde::{Deserialize, Serialize};

use crate::driver::running::RunningNode;

/// Beside the collectors.
const NODES_ASKED: usize = 3;
/// The member's own dial takes up to half of this.
const WAIT: Duration = Duration::from_secs(6);

#[derive(Serialize, Deserialize)]
pub(crate) struct Diagnosis {
    pub(super) collectors: Vec<(Name, Answer)>,
    pub(super) nodes: Vec<(Name, Answer)>,
    pub(super) open_files: usize,
    pub(super) file_limit: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    /// Whether it could dial this node, and how many seconds this host's clock is at least ahead of its own.
    DialledBack {
        result: Result<(), String>,
        lead_seconds: i64,
    },
    /// It lets this node in, and does not know the request.
    OlderRelease,
    HungUp,
    Unanswered,
}

impl Diagnosis {
    pub(crate) async fn of(node: &RunningNode) -> Self {
        let roster = node.net.roster().filter(|_| node.net.is_enrolled());
        let fleets = || roster.iter().map(|roster| &roster.fleet);
        let auditors =
            Vec::from_iter(fleets().flat_map(|fleet| fleet.auditors_of(&node.id.name).filter_map(|it| fleet.node(it))));
        let asked = auditors.iter().step_by(auditors.len().div_ceil(NODES_ASKED).max(1));
        let ask = async |name: &Name, peer| (name.clone(), ask_to_dial_back(&node.net, peer).await);
        let (collectors, nodes) = futures::join!(
            join_all(
                fleets().flat_map(|fleet| fleet.active_collectors()).map(|party| ask(&party.name, Peer::from(party)))
            ),
            join_all(asked.map(|node| ask(&node.name, Peer::from(*node)))),
        );
        let open_files = std::fs::read_dir("/proc/self/fd").map_or(descriptors::limit(), Iterator::count);
        Self { collectors, nodes, open_files, file_limit: descriptors::limit() }
    }
}

async fn ask_to_dial_back(net: &Net, peer: Peer<'_>) -> Answer {
    let sent = custos_host::now();
    match net.ask::<DialledBack>(peer, &Request::DialBack, MAX_MESSAGE_BYTES, WAIT).await {
        Ok((DialledBack { result, time }, _)) => {
            let seconds = |time: Timestamp| (time.0 / 1_000_000) as i64;
            let own = time.clamp(sent, custos_host::now().max(sent));
            Answer::DialledBack { result, lead_seconds: seconds(own) - seconds(time) }
        }
        Err(Error::Closed) if tokio::time::timeout(WAIT, net.pull(peer)).await.is_ok_and(|it| it.is_ok()) => {
            Answer::OlderRelease
        }
        Err(Error::Timeout) => Answer::Unanswered,
        Err(_) => Answer::HungUp,
    }
}
