//! Who may ask a node what. Every request passes here before anything is read or signed for it.

use std::time::Duration;

use custos_evidence::audit::{Challenge, Invitation};
use custos_evidence::lot::Lot;
use custos_evidence::note::Cursor;
use custos_evidence::repair::RepairOrder;
use custos_evidence::retention::Expiry;
use custos_evidence::{Fleet, Member, Name, NodeId, PublicKey, Signed, Span, Verified, Window};

use crate::wire::Request;

/// A request that its sender may make.
pub(crate) enum Permit {
    Challenge(Verified<Signed<Challenge>>),
    Invitation { from: NodeId },
    Delivery { from: NodeId, lot: Option<Box<Lot>>, blocks: Span },
    Greeting,
    Archiver(Name),
    Repair(Verified<Signed<RepairOrder>>),
    Query(Query),
}

/// What readers, collectors and the new holder in a repair ask. [`Request`] describes each answer.
pub(crate) enum Query {
    Head {
        nonce: [u8; 16],
    },
    Holdings {
        origin: NodeId,
        from: u64,
    },
    Dossier {
        origin: NodeId,
    },
    Expiry {
        origin: NodeId,
    },
    KeepExpiry(Box<Expiry>),
    Dates {
        origin: NodeId,
        window: Window,
    },
    Neighbours {
        origin: NodeId,
        blocks: Span,
    },
    Rivals {
        reader: Name,
        origin: NodeId,
        number: u64,
    },
    Await {
        known: u64,
        patience: Duration,
    },
    Read {
        reader: Name,
        is_ongoing: bool,
        origin: NodeId,
        blocks: Span,
    },
    /// It gets one block at a time, at a rate that does not add up to reading a log.
    SpotCheck {
        collector: Name,
        origin: NodeId,
        blocks: Span,
    },
    Copy {
        origin: NodeId,
        blocks: Span,
    },
    Lots {
        origin: NodeId,
        runs: Vec<Span>,
        from: u64,
    },
    Room {
        origin: NodeId,
    },
    EarlierNotes {
        before: Option<Cursor>,
    },
}

/// `sender` is the transport key on whose connection the request came.
pub(crate) fn authorize(request: Request, sender: &PublicKey, me: &NodeId, fleet: &Fleet) -> Option<Permit> {
    use Member::{Collector, Node, Reader};
    let query = match (fleet.member(sender)?, request) {
        (_, Request::Challenge(challenge)) => {
            return own_challenge(challenge, sender, me, fleet).map(Permit::Challenge);
        }
        (_, Request::Invite(invitation)) => {
            return inviter(invitation, sender, me, fleet).map(|from| Permit::Invitation { from });
        }
        (_, Request::Repair(order)) => {
            let order = order.verified_order(fleet).ok()?;
            return (order.collector == *sender && order.repair.to == *me).then_some(Permit::Repair(order));
        }
        (Reader(_) | Collector(_), Request::Head { nonce }) => Query::Head { nonce },
        (Reader(_) | Collector(_), Request::Expiry { origin }) => Query::Expiry { origin },
        (Reader(_), Request::Holdings { origin, from }) => Query::Holdings { origin, from },
        (Reader(_), Request::Dossier { origin }) => Query::Dossier { origin },
        (Reader(_), Request::Dates { origin, window }) => Query::Dates { origin, window },
        (Reader(_), Request::Neighbours { origin, blocks }) => Query::Neighbours { origin, blocks },
        (Reader(reader), Request::Rivals { origin, number }) => {
            Query::Rivals { reader: reader.name.clone(), origin, number }
        }
        (Reader(reader), Request::Blocks { origin, blocks }) => {
            Query::Read { reader: reader.name.clone(), is_ongoing: false, origin, blocks }
        }
        (Reader(reader), Request::OngoingRead { origin, blocks }) => {
            Query::Read { reader: reader.name.clone(), is_ongoing: true, origin, blocks }
        }
        (Reader(_), Request::Await { known, patience_ms }) => {
            Query::Await { known, patience: Duration::from_millis(patience_ms.into()) }
        }
        (Reader(reader), Request::Archived) => {
            return (fleet.archiver() == Some(&reader.name)).then(|| Permit::Archiver(reader.name.clone()));
        }
        (Collector(_), Request::KeepExpiry(expiry)) => Query::KeepExpiry(expiry),
        (Collector(collector), Request::Blocks { origin, blocks }) if origin.name != me.name => {
            Query::SpotCheck { collector: collector.name.clone(), origin, blocks }
        }
        (Collector(_), Request::Room { origin }) => Query::Room { origin },
        (Collector(_), Request::EarlierNotes { before }) => Query::EarlierNotes { before },
        (Node(_), Request::Greeting { .. }) => return Some(Permit::Greeting),
        (Node(origin), Request::Deliver { lot, blocks }) => {
            let is_a_holder = fleet.active(me)?.role.audits() && origin.role.logs();
            return is_a_holder.then(|| Permit::Delivery { from: origin.id(), lot, blocks });
        }
        (Node(asker), Request::Copy { order, blocks }) => {
            Query::Copy { origin: ordered_log(order, blocks, &asker.id(), me, fleet)?, blocks }
        }
        (Node(asker), Request::Lots { order, from }) => {
            let runs = order.unchecked().repair.runs.clone();
            Query::Lots { runs, origin: ordered_log(order, Span::single(from)?, &asker.id(), me, fleet)?, from }
        }
        _ => return None,
    };
    Some(Permit::Query(query))
}

/// The log, if a collector has ordered `asker` to copy these blocks of it from this node.
fn ordered_log(order: Signed<RepairOrder>, blocks: Span, asker: &NodeId, me: &NodeId, fleet: &Fleet) -> Option<NodeId> {
    let order = order.verified_order(fleet).ok()?;
    let repair = &order.repair;
    let is_ordered = repair.runs.iter().any(|run| run.overlap(blocks) == Some(blocks));
    (is_ordered && repair.from == *me && repair.to == *asker).then(|| repair.origin.clone())
}

/// A challenge counts only on its signer's own connection, so nobody can replay one to read the log.
pub(crate) fn own_challenge(
    challenge: Signed<Challenge>,
    sender: &PublicKey,
    me: &NodeId,
    fleet: &Fleet,
) -> Option<Verified<Signed<Challenge>>> {
    let challenge = challenge.verified(fleet).ok()?;
    let auditor = fleet.active(&challenge.auditor)?;
    (challenge.target == *me && auditor.role.audits() && auditor.transport_key == *sender).then_some(challenge)
}

fn inviter(invitation: Signed<Invitation>, sender: &PublicKey, me: &NodeId, fleet: &Fleet) -> Option<NodeId> {
    let invitation = invitation.verified(fleet).ok()?;
    let is_from_its_signer = fleet.active(&invitation.node)?.transport_key == *sender;
    (is_from_its_signer && invitation.auditors.contains(&me.name)).then(|| invitation.node.clone())
}
