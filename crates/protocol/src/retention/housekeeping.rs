//! The exchange that sweeps for things to delete, as long as the node runs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::{SignedRoster, Timestamp, Window};

use super::expiry::Expiring;
use super::trimming::Trimming;
use crate::node::{Context, Node, Step, Work};

/// A segment spans at most one part in this many of the retention, and is kept that much longer.
pub const SEGMENTS_PER_TERM: u32 = 8;
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const PAUSE_WHILE_TRIMMING: Duration = Duration::from_secs(5);

pub(crate) fn keep_house(cx: &mut Context<'_>) -> Step {
    Housekeeping::default().sweep(cx)
}

#[derive(Default)]
struct Housekeeping {
    expiring: Expiring,
    trimming: Trimming,
    last_error: Option<String>,
}

/// One sweep closes old segments, then deletes expired replicas, then trims. Each part is tried even if another fails.
struct Sweep {
    roster: Arc<SignedRoster>,
    began_under: Settings,
    /// How long a segment may be written to. `None` if blocks are kept for good.
    segment_span: Option<Duration>,
    /// From the end of what has expired to now. `None` also until a peer's clock has been heard.
    young: Option<Window>,
    first_error: Option<anyhow::Error>,
}

/// A change of either begins the next sweep at once.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Settings {
    roster_revision: Option<(u64, u64)>,
    reloads: u64,
}

impl Settings {
    fn of(node: &Node) -> Self {
        Self { roster_revision: node.roster.as_ref().map(|roster| roster.fleet.revision()), reloads: node.room.reloads }
    }
}

impl Sweep {
    fn note(&mut self, result: Result<()>) {
        self.first_error = self.first_error.take().or(result.err());
    }

    fn cutoff(&self) -> Option<Timestamp> {
        self.young.map(|young| young.since)
    }
}

impl Housekeeping {
    fn sweep(self, cx: &mut Context<'_>) -> Step {
        let began_under = Settings::of(cx.state);
        let Some(roster) = cx.state.enrolled() else { return self.pause(cx, began_under, LONGEST_PAUSE) };
        let retention = &roster.fleet.roster().retention;
        let segment_span = retention.keep_ms().map(|keep_ms| Duration::from_millis(keep_ms) / SEGMENTS_PER_TERM);
        let agreed = cx.state.clocks.agreed(cx.now.wall, cx.now.monotonic);
        let young = agreed.and_then(|until| Some(Window { since: retention.cutoff(until)?, until }));
        let mut sweep = Sweep { roster, began_under, segment_span, young, first_error: None };
        let close = move |work: &mut Work<'_>| {
            work.host.release_memory();
            let Some(span) = segment_span else { return Ok(()) };
            work.host.log().close_segment_if_older(span)?;
            work.host.replicas().close_segment_if_older(span)
        };
        cx.try_job(close, |cx, closed| {
            sweep.note(closed);
            self.expire(cx, sweep)
        })
    }

    fn expire(mut self, cx: &mut Context<'_>, mut sweep: Sweep) -> Step {
        let Some((young, rest)) = sweep.young.zip(sweep.segment_span) else { return self.trim(cx, sweep) };
        let expiring = std::mem::take(&mut self.expiring);
        expiring.sweep(cx, Arc::clone(&sweep.roster), young, rest, |cx, (expiring, result)| {
            sweep.note(result);
            Self { expiring, ..self }.trim(cx, sweep)
        })
    }

    fn trim(mut self, cx: &mut Context<'_>, mut sweep: Sweep) -> Step {
        let trimming = std::mem::take(&mut self.trimming);
        trimming.sweep(cx, Arc::clone(&sweep.roster), sweep.cutoff(), |cx, (trimming, result)| {
            sweep.note(result);
            Self { trimming, ..self }.on_swept(cx, sweep)
        })
    }

    fn on_swept(mut self, cx: &mut Context<'_>, sweep: Sweep) -> Step {
        let error = sweep.first_error.map(|error| format!("{error:#}"));
        if let Some(error) = error.as_ref().filter(|_| error != self.last_error) {
            tracing::warn!("cannot delete old blocks, and will keep trying: {error}");
        }
        self.last_error = error;
        let longest = if cx.state.room.storage().own_copy.is_some() { PAUSE_WHILE_TRIMMING } else { LONGEST_PAUSE };
        let pause = sweep.segment_span.map_or(longest, |span| (span / 2).clamp(SHORTEST_PAUSE, longest));
        self.pause(cx, sweep.began_under, pause)
    }

    fn pause(self, cx: &mut Context<'_>, settings: Settings, pause: Duration) -> Step {
        cx.wait_until(move |node| Settings::of(node) != settings, Some(pause), |cx, _| self.sweep(cx))
    }
}
