//! The first look at each request. What concerns membership is answered here, and the rest goes to the machine.

use std::time::Duration;

use custos_evidence::{Fleet, Member, PublicKey};
use custos_protocol::wire::{Denial, DialledBack, Envelope, MAX_MESSAGE_BYTES, Request};
use serde_bytes::Bytes;
use tokio::sync::mpsc;

use crate::{Error, Incoming, Link, Net};

const REQUEST_WAIT: Duration = Duration::from_secs(10);
const DIAL_BACK_WAIT: Duration = Duration::from_secs(3);

pub(crate) async fn receive(net: Net, mut link: Link, events: mpsc::Sender<Incoming>) -> Result<(), Error> {
    let received = link.receive::<Envelope<Request>>(MAX_MESSAGE_BYTES, REQUEST_WAIT).await;
    let Envelope { roster_revision, message: request } =
        received.inspect_err(|error| tracing::debug!("refused a request: {error}"))?;
    let sender = *link.peer();
    let is_to_join = matches!(request, Request::Join(_) | Request::JoinAt { .. } | Request::NextGeneration { .. });
    if is_to_join && net.membership.is_guest(&sender) {
        // The host has no part in the roster yet, so it is not told of a newer one.
        link.roster_revision = (0, 0);
        return events.send(Incoming::Request { request, link }).await.map_err(|_| Error::Closed);
    }
    if net.membership.is_member(&sender) {
        net.pull_in_background(sender, roster_revision);
    } else {
        net.pull_if_newer(sender, roster_revision).await;
    }
    let Some(roster) = net.roster().filter(|roster| roster.fleet.member(&sender).is_some()) else {
        link.roster_revision = (0, 0);
        return link.deny(Denial::NotAllowed).await;
    };
    link.roster_revision = roster.fleet.revision();
    match request {
        Request::Roster => link.reply(Ok(Bytes::new(&roster.encoded))).await,
        Request::Terms => link.reply(Ok(Bytes::new(&roster.encoded_terms))).await,
        Request::Register { known } if roster.fleet.register_edition() <= known => {
            link.reply(Ok(Bytes::new(&[]))).await
        }
        Request::Register { .. } => link.reply(Ok(Bytes::new(&roster.encoded_register))).await,
        Request::Pass { name } => link.reply(Ok(net.pass_of(name).await)).await,
        Request::Hosts { enrolled_since, group } if matches!(roster.fleet.member(&sender), Some(Member::Reader(_))) => {
            link.reply(net.hosts_enrolled_since(enrolled_since, group).await.map_err(|_| Denial::Unable)).await
        }
        Request::Changes { versions } => link.reply(Ok(net.changes_of(versions).await)).await,
        Request::DialBack => link.reply(dial_back(&net, &sender, &roster.fleet).await).await,
        request => {
            if let Some(log) = request.origin() {
                net.recall_for_request(log, &sender).await;
            }
            events.send(Incoming::Request { request, link }).await.map_err(|_| Error::Closed)
        }
    }
}

/// The sender names no address, so it cannot aim this member at anything.
async fn dial_back(net: &Net, sender: &PublicKey, fleet: &Fleet) -> Result<DialledBack, Denial> {
    let Some(Member::Node(node)) = fleet.member(sender) else { return Err(Denial::NotAllowed) };
    let time = custos_host::now();
    Ok(DialledBack { result: net.dial(node.into(), DIAL_BACK_WAIT).await.map_err(|error| error.to_string()), time })
}
