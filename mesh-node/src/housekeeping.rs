//! The task that deletes what has had its time.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use custos_evidence::{Timestamp, Window};
use custos_store::Segment;
use tokio::time::timeout;

use crate::expiring::Expiring;
use crate::node::Node;
use crate::trimming::Trimming;

/// A segment spans at most one part in this many of the retention, and is kept that much longer.
pub(crate) const SEGMENTS_PER_TERM: u32 = 8;
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(60)];
const PAUSE_WHILE_TRIMMING: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Housekeeping {
    expiring: Expiring,
    trimming: Trimming,
    last_error: Option<String>,
}

pub(crate) async fn run(node: Arc<Node>) -> Result<()> {
    let (mut state, mut rosters) = (Housekeeping::default(), node.net.rosters());
    loop {
        let pause;
        (pause, state) = node.blocking(move |node| Ok((state.sweep(node), state))).await?;
        let woken = futures::future::select(Box::pin(rosters.changed()), Box::pin(node.reloaded.notified()));
        let _ = timeout(pause, woken).await;
    }
}

/// A hold may have been placed while this node was away, so the fleet is asked before anything is deleted.
pub(crate) fn is_roster_current(node: &Node, revision: (u64, u64)) -> bool {
    let newest = tokio::runtime::Handle::current().block_on(node.net.catch_up());
    newest.is_some_and(|roster| roster.fleet.revision() == revision)
}

pub(crate) fn last_written(segment: &Segment) -> Timestamp {
    SystemTime::duration_since(&segment.last_written, UNIX_EPOCH).unwrap_or_default().into()
}

impl Housekeeping {
    /// Gives the time until the next sweep.
    fn sweep(&mut self, node: &Node) -> Duration {
        custos_evidence::release_scratch();
        let Some(roster) = node.enrolled() else { return PAUSES[1] };
        let (fleet, retention) = (&roster.fleet, &roster.fleet.roster().retention);
        let span = retention.keep_ms().map(|keep_ms| Duration::from_millis(keep_ms) / SEGMENTS_PER_TERM);
        let agreed = node.clocks.lock().agreed(custos_host::now(), node.clock());
        let cutoff = agreed.and_then(|now| retention.cutoff(now));
        let young = cutoff.zip(agreed).map(|(since, until)| Window { since, until });
        let close =
            |span| [&node.store.log, &node.store.replicas].iter().try_for_each(|it| it.close_segment_if_older(span));
        let results = [
            span.map_or(Ok(()), close),
            young.zip(span).map_or(Ok(()), |(young, span)| self.expiring.sweep(node, fleet, young, span)),
            self.trimming.sweep(node, fleet, cutoff),
        ];
        let error = results.into_iter().find_map(Result::err).map(|error| format!("{error:#}"));
        if let Some(error) = error.as_ref().filter(|_| error != self.last_error) {
            log::warn!("cannot delete old blocks, and will keep trying: {error}");
        }
        self.last_error = error;
        let longest = if node.room.storage.lock().trims() { PAUSE_WHILE_TRIMMING } else { PAUSES[1] };
        span.map_or(longest, |span| (span / 2).clamp(PAUSES[0], longest))
    }
}
