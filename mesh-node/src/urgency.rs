//! What follows a vital sign: an event in the log, a commit, and invitations.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use custos_evidence::Name;
use custos_protocol::{Pacer, Rate, timing};
use custos_sources::vitals::{Rules, Sighted, Sign};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};

use crate::node::Node;
use crate::{adaptive, answering};

const BURST: u32 = 8;
/// An audit event is several records, which come one by one. This lets the rest into the urgent block.
const REST_OF_THE_EVENT: Duration = Duration::from_millis(2);
/// Until there is a receipt, the enclave draws anew: when the invited have all ended, or this time has passed, which
/// doubles with each try.
const FIRST_PATIENCE: Duration = Duration::from_millis(120);
const TRIES: u32 = 10;
const BETWEEN_TRIES: Duration = Duration::from_millis(10);

pub(crate) struct Urgency {
    pub(crate) adaptive: adaptive::Link,
    rules: Mutex<Arc<Rules>>,
    /// Each sign has its own rate, so that a flood of one does not put off another.
    signs: Mutex<BTreeMap<Sign, (Pacer, SignCounts)>>,
    /// An urgent block, and the head at the time.
    last_sent_off: Mutex<Option<(u64, u64)>>,
    /// How often each sign has come before the index was open.
    early: Mutex<BTreeMap<Sign, u32>>,
    /// Those that have waited for the index take turns, or they would all invite at once.
    turn: tokio::sync::Mutex<()>,
    runtime: Handle,
}

/// `docs/commands.md` describes each field.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct SignCounts {
    pub(crate) records: u64,
    pub(crate) put_off: u64,
}

impl Urgency {
    pub(crate) fn new() -> Self {
        let (adaptive, rules, signs, last_sent_off, early, turn) = Default::default();
        Self { adaptive, rules, signs, last_sent_off, early, turn, runtime: Handle::current() }
    }

    pub(crate) fn rules(&self) -> Arc<Rules> {
        Arc::clone(&self.rules.lock())
    }

    pub(crate) fn set_rules(&self, rules: Rules) {
        *self.rules.lock() = Arc::new(rules);
    }

    pub(crate) fn counts(&self) -> BTreeMap<Sign, SignCounts> {
        let mut counts = BTreeMap::from_iter(self.rules().signs().map(|sign| (sign, SignCounts::default())));
        counts.extend(self.signs.lock().iter().map(|(sign, (_, seen))| (*sign, *seen)));
        counts
    }

    /// `record` is the number of the first record that shows the sign, and `block` holds it.
    pub(crate) fn raise(&self, node: &Arc<Node>, sighted: Sighted, source: &Name, record: u64, block: u64) {
        let (rate, now) =
            (Rate { interval: Duration::from_secs(1) / self.rules().per_second, burst: BURST }, node.clock());
        let mut signs = self.signs.lock();
        let (pacer, counts) = signs.entry(sighted.sign).or_default();
        let turn = pacer.book(rate, now);
        counts.records += sighted.records;
        counts.put_off += if turn == Some(now) { 0 } else { sighted.records };
        drop(signs);
        let Some(turn) = turn else { return };
        let event = serde_json::json!({"event": "urgent", "sign": sighted.sign, "source": source, "record": record});
        // It fails only at a stop, which commits and invites by itself.
        let _ = node.logger.note_event(&event);
        let node = Arc::clone(node);
        self.runtime.spawn(async move {
            sleep((turn - now).max(REST_OF_THE_EVENT)).await;
            send_off(&node, sighted.sign, block)
                .await
                .inspect_err(|error| log::debug!("an urgent block has to wait: {error:#}"))
        });
    }
}

/// If this fails, the block goes with the next audit like any other.
async fn send_off(node: &Arc<Node>, sign: Sign, block: u64) -> Result<()> {
    let (latest, mut marks) = (node.logger.hurry(), node.logger.marks());
    drop(timeout(timing::WORK, marks.wait_for(|marks| marks.head() >= latest)).await??);
    // An invitation would end the excuse of the last stop, while the node cannot answer audits yet.
    let turn = if node.index_tried.initialized() {
        None
    } else {
        let earlier = *node.urgency.early.lock().entry(sign).and_modify(|it| *it = it.saturating_add(1)).or_default();
        ensure!(earlier < BURST, "the index is not open yet");
        node.index_tried.wait().await;
        Some(node.urgency.turn.lock().await)
    };
    if turn.is_some() && marks.borrow().has_a_copy(block) {
        return Ok(());
    }
    // Several signs can be in one block.
    let is_repeated = node.urgency.last_sent_off.lock().replace((block, latest)) == Some((block, latest));
    if is_repeated || marks.borrow().watermark >= latest {
        return Ok(());
    }
    for attempt in 0..TRIES {
        let inviter = Arc::clone(node);
        let invited = tokio::spawn(async move { answering::invite(&inviter, Some(block)).await });
        tokio::select! {
            _ = marks.wait_for(|marks| marks.has_a_copy(block)) => break,
            () = sleep(FIRST_PATIENCE * (1 << attempt)) => continue,
            ended = invited => ended??,
        }
        sleep(BETWEEN_TRIES * attempt).await;
        if marks.borrow().has_a_copy(block) {
            break;
        }
    }
    Ok(())
}
