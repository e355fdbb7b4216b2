//! The time of day by other members' clocks, so that no single wrong clock decides what has expired.

use std::collections::VecDeque;
use std::time::Duration;

use custos_evidence::{Name, Timestamp};

const PEERS: usize = 7;

/// The last few members heard from: what their clocks said, and when that was.
#[derive(Debug, Default)]
pub struct Clocks(VecDeque<Reading>);

#[derive(Debug)]
struct Reading {
    peer: Name,
    time: Timestamp,
    /// On this member's monotonic clock.
    seen: Duration,
}

impl Clocks {
    /// `time` is from something that `peer` has just signed.
    pub fn observe(&mut self, peer: &Name, time: Timestamp, now: Duration) {
        self.0.retain(|reading| reading.peer != *peer);
        self.0.truncate(PEERS - 1);
        self.0.push_front(Reading { peer: peer.clone(), time, seen: now });
    }

    /// The median, or the earlier of the two in the middle.
    pub fn of_peers(&self, now: Duration) -> Option<Timestamp> {
        let run_on = |Reading { time, seen, .. }: &Reading| {
            Timestamp(time.0.saturating_add(Timestamp::from(now.saturating_sub(*seen)).0))
        };
        let mut times: Vec<_> = self.0.iter().map(run_on).collect();
        times.sort_unstable();
        times.get(times.len().checked_sub(1)? / 2).copied()
    }

    /// A time that has come both by this host's clock and by its peers'. `None` until a peer has been heard.
    pub fn agreed(&self, own: Timestamp, now: Duration) -> Option<Timestamp> {
        self.of_peers(now).map(|theirs| theirs.min(own))
    }
}
