//! One try to get some blocks of a lot to their holders, rank by rank.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use custos_evidence::audit::Receipt;
use custos_evidence::lot::{Draw, Lot};
use custos_evidence::roster::Node as Listed;
use custos_evidence::{Digest, Fleet, Name, NodeId, PublicKey, Signed, SignedRoster, Span};

use super::Lots;
use crate::audit::SharedPage;
use crate::machine::Next;
use crate::node::{Context, Node, Step, Work};
use crate::wire::Request;
use crate::{access, audit, timing};

/// A node that is cut off does not dial the whole fleet for every lot.
const MAX_ATTEMPTS_BEYOND_R: usize = 32;

pub(super) struct Parcel {
    pub(super) blocks: Span,
    pub(super) lot: Option<Lot>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    First,
    Urgent,
    /// No holder is avoided, since the others have not been enough.
    Again,
    /// The watermark has passed these blocks, so the enclave cannot say who has them.
    Overdue,
}

/// What the audits of one delivery share.
pub(super) struct Delivery {
    pub(super) blocks: Span,
    attempts: BTreeMap<Name, Attempt>,
    changes: u64,
    page: SharedPage,
    /// The first r receipts would raise the watermark before a further site has its copy. So all wait for the last.
    held_back: Option<Vec<Signed<Receipt>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    /// If the holder has not answered by then, the next rank is invited too.
    Waiting {
        slow_at: Duration,
    },
    Sending,
    Signed,
    Failed,
}

/// What one holder is to get in its audit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Consignment {
    pub(crate) delivery: u64,
    pub(crate) blocks: Span,
    pub(crate) is_urgent: bool,
}

impl Lots {
    pub(crate) fn page_of(&self, delivery: u64) -> SharedPage {
        self.deliveries.get(&delivery).map(|delivery| delivery.page.clone()).unwrap_or_default()
    }

    pub(crate) fn holds_back_receipts(&self, delivery: u64) -> bool {
        self.deliveries.get(&delivery).is_some_and(|delivery| delivery.held_back.is_some())
    }

    pub(crate) fn wait_for(&mut self, delivery: u64, holder: &Name, slow_at: Duration) {
        self.note(delivery, holder, Attempt::Waiting { slow_at });
    }

    /// The enclave has taken the receipt, unless it comes along to be held back.
    pub(crate) fn handle_receipt(&mut self, id: u64, holder: &Name, blocks: Span, held_back: Option<Signed<Receipt>>) {
        let Some(delivery) = self.deliveries.get_mut(&id) else { return };
        if let Some(receipts) = &mut delivery.held_back {
            receipts.extend(held_back);
        }
        let is_last = blocks.last() >= delivery.blocks.last();
        self.note(id, holder, if is_last { Attempt::Signed } else { Attempt::Sending });
    }

    fn note(&mut self, delivery: u64, holder: &Name, attempt: Attempt) {
        if let Some(delivery) = self.deliveries.get_mut(&delivery) {
            delivery.attempts.insert(holder.clone(), attempt);
            delivery.changes += 1;
        }
    }

    fn attempt(&self, delivery: u64, holder: &Name) -> Option<Attempt> {
        self.deliveries.get(&delivery)?.attempts.get(holder).copied()
    }
}

/// The delivery counts as under way from now on. Gives its exchange, which ends with whether any holder has signed.
pub(super) fn deliver(
    cx: &mut Context<'_>,
    Parcel { blocks, lot }: Parcel,
    turn: Turn,
) -> impl FnOnce(&mut Context<'_>) -> Step + Send + use<> {
    let lots = &mut cx.state.lots;
    lots.deliveries_begun += 1;
    let id = lots.deliveries_begun;
    lots.deliveries.insert(
        id,
        Delivery { blocks, attempts: BTreeMap::new(), changes: 0, page: SharedPage::default(), held_back: None },
    );
    move |cx| Sender { id, blocks, lot: lot.map(Arc::new), turn }.go_on(cx)
}

#[derive(Clone)]
struct Sender {
    id: u64,
    blocks: Span,
    lot: Option<Arc<Lot>>,
    turn: Turn,
}

impl Sender {
    fn go_on(self, cx: &mut Context<'_>) -> Step {
        let Some(roster) = cx.state.enrolled().filter(|_| cx.state.lots.are_drawn()) else { return self.end(cx) };
        let (fleet, now) = (&roster.fleet, cx.now.monotonic);
        let me = cx.state.id.clone();
        let holders = fleet.first_holders(&me.name, self.usable_ranks(cx.state, &me, fleet, now));
        let delivery = cx.state.lots.deliveries.get_mut(&self.id).context("the delivery is gone")?;
        if holders.len() > fleet.replicas_for(&me.name) {
            delivery.held_back.get_or_insert_default();
        }
        let slow_at = now + timing::patience_with_a_rank(&fleet.parameters(&me.name));
        let mut invited = Vec::new();
        for holder in &holders {
            delivery.attempts.entry(holder.name.clone()).or_insert_with(|| {
                invited.push(holder.name.clone());
                Attempt::Waiting { slow_at }
            });
        }

        let is_running = |attempt: &Attempt| matches!(attempt, Attempt::Waiting { .. } | Attempt::Sending);
        let are_enough = holders.len() >= fleet.replicas_for(&me.name)
            && fleet.sites_spanned(holders.iter().map(|holder| &holder.name)) >= fleet.sites_for(&me.name);
        let is_awaited = |name: &Name| !are_enough || holders.iter().any(|holder| holder.name == *name);
        if !delivery.attempts.iter().any(|(name, attempt)| is_running(attempt) && is_awaited(name)) {
            return self.release_receipts(cx);
        }
        let waits = delivery.attempts.values().filter_map(|attempt| match attempt {
            Attempt::Waiting { slow_at } if *slow_at > now => Some(*slow_at - now),
            _ => None,
        });
        let (patience, id, changes) = (waits.min(), self.id, delivery.changes);
        for holder in invited {
            let (sender, roster) = (self.clone(), Arc::clone(&roster));
            cx.start("a rank", move |cx| sender.attempt(cx, holder, roster));
        }
        let has_changed = move |node: &Node| node.lots.deliveries.get(&id).is_none_or(|it| it.changes != changes);
        cx.wait_until(has_changed, patience, |cx, has_changed| {
            if !has_changed {
                cx.exercised("slow rank");
            }
            self.go_on(cx)
        })
    }

    /// Without those that have failed, or are slow.
    fn usable_ranks<'a>(
        &self,
        node: &Node,
        me: &'a NodeId,
        fleet: &'a Fleet,
        now: Duration,
    ) -> impl Iterator<Item = &'a Listed> {
        // Blocks with no lot that the terms know still need copies. The collectors see to where those belong.
        let stand_in = Draw { key: PublicKey(Digest::of(&[&self.blocks.last().to_be_bytes()]).0), pool: fleet.pool() };
        let drawn = self.lot.as_ref().and_then(|lot| fleet.ranks(me, lot.draw()));
        let lots = &node.lots;
        let made = lots.deliveries.get(&self.id).map_or(0, |delivery| delivery.attempts.len());
        let may_invite = made < fleet.replicas_for(&me.name) + MAX_ATTEMPTS_BEYOND_R;
        let avoids = matches!(self.turn, Turn::First | Turn::Urgent);
        let id = self.id;
        let is_usable = move |rank: &&Listed| match lots.attempt(id, &rank.name) {
            None => may_invite && !(avoids && lots.avoided.get(&rank.name).is_some_and(|until| now < *until)),
            Some(Attempt::Waiting { slow_at }) => now < slow_at,
            Some(Attempt::Sending | Attempt::Signed) => true,
            Some(Attempt::Failed) => false,
        };
        drawn.or_else(|| fleet.ranks(me, stand_in)).into_iter().flatten().filter(is_usable)
    }

    /// An exchange. However the audit ends, the delivery hears of it.
    fn attempt(self, cx: &mut Context<'_>, holder: Name, roster: Arc<SignedRoster>) -> Step {
        let (id, turn, name) = (self.id, self.turn, holder.clone());
        let avoided_for = roster.fleet.parameters(&cx.state.id.name).period() * 2;
        cx.call(
            "a delivery to a holder",
            |cx| self.find_lack(cx, holder, roster),
            move |cx, ended: Result<()>| {
                let until = cx.after(avoided_for);
                let lots = &mut cx.state.lots;
                let attempt = lots.attempt(id, &name);
                // Of an overdue lot, the blocks themselves may have been trimmed.
                let has_served = attempt.is_none_or(|it| it == Attempt::Signed) || turn == Turn::Overdue;
                if attempt == Some(Attempt::Signed) || (ended.is_ok() && has_served) {
                    lots.avoided.remove(&name);
                    lots.note(id, &name, Attempt::Signed);
                } else {
                    lots.note(id, &name, Attempt::Failed);
                    lots.avoided.insert(name, until);
                    cx.exercised("rank skipped");
                }
                Next::end()
            },
        )
    }

    fn find_lack(self, cx: &mut Context<'_>, holder: Name, roster: Arc<SignedRoster>) -> Step {
        let id = roster.fleet.node(&holder).context("it has left the roster")?.id();
        let (blocks, turn) = (self.blocks, self.turn);
        let find = move |work: &mut Work<'_>| match turn {
            Turn::Overdue => {
                let kept = work.host.log().next_listed(&work.brief.me, blocks.first())?;
                Ok(kept.and_then(|first| Span::new(first, blocks.last())).or(Some(blocks)))
            }
            _ => Ok(work.host.enclave().lacked_by(id, blocks)?),
        };
        let then = move |cx: &mut Context<'_>, lacked: Result<Option<Span>>| match lacked? {
            Some(blocks) => self.invite(cx, blocks, holder, roster),
            None => {
                cx.state.lots.note(self.id, &holder, Attempt::Signed);
                Next::end()
            }
        };
        if turn == Turn::Overdue { cx.try_job(find, then) } else { cx.quick_job(find, then) }
    }

    fn invite(self, cx: &mut Context<'_>, blocks: Span, holder: Name, roster: Arc<SignedRoster>) -> Step {
        let listed = roster.fleet.node(&holder).context("it has left the roster")?;
        let (peer, key) = (listed.into(), listed.transport_key);
        let wait = roster.fleet.parameters(&cx.state.id.name).timeout();
        let request = Request::Deliver { lot: self.lot.as_deref().cloned().map(Box::new), blocks };
        cx.ask(peer, request, wait, move |cx, challenge| {
            let challenge = access::own_challenge(challenge?, &key, &cx.state.id, &roster.fleet);
            let challenge = challenge.context("it sent a challenge that is not its own")?;
            cx.state.lots.note(self.id, &holder, Attempt::Sending);
            let consignment = Consignment { delivery: self.id, blocks, is_urgent: self.turn == Turn::Urgent };
            audit::hand_over(cx, challenge, consignment, &roster.fleet)
        })
    }

    fn release_receipts(self, cx: &mut Context<'_>) -> Step {
        let delivery = cx.state.lots.deliveries.get_mut(&self.id);
        let receipts = delivery.and_then(|it| it.held_back.as_mut()).map(std::mem::take).unwrap_or_default();
        if receipts.is_empty() {
            return self.end(cx);
        }
        cx.exercised("further site");
        let take = move |work: &mut Work<'_>| {
            let refused = receipts.into_iter().filter(|receipt| work.host.take_receipt(receipt.clone()).is_err());
            Ok(Vec::from_iter(refused.map(|receipt| receipt.unchecked().auditor.name.clone())))
        };
        cx.try_job(take, |cx, refused| {
            for holder in refused.unwrap_or_default() {
                cx.state.lots.note(self.id, &holder, Attempt::Failed);
            }
            self.go_on(cx)
        })
    }

    fn end(self, cx: &mut Context<'_>) -> Step {
        let lots = &mut cx.state.lots;
        let attempts = lots.deliveries.remove(&self.id).map(|delivery| delivery.attempts).unwrap_or_default();
        let has_a_holder = attempts.values().any(|attempt| *attempt == Attempt::Signed);
        lots.is_cut_off = !has_a_holder;
        Next::end_with(has_a_holder)
    }
}
