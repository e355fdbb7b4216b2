//! Which idle connections to close.
//!
//! libp2p would keep them all, because gossipsub never closes its own streams. A node would then end up with a connection,
//! and its buffers, for every member of the fleet.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use libp2p::PeerId;

/// So a small fleet shakes hands only once.
const KEPT_PEERS: usize = 32;
pub(crate) const IDLE_AFTER: Duration = Duration::from_secs(30);
/// After this, a connection gives way to a new one. The other end has had time to open its stream.
const GIVES_WAY_AFTER: Duration = Duration::from_secs(3);

/// When each connected peer was last used.
#[derive(Default)]
pub(crate) struct LastUses(HashMap<PeerId, Instant>);

impl LastUses {
    pub(crate) fn connected(&mut self, peer: PeerId, now: Instant) {
        self.0.insert(peer, now);
    }

    pub(crate) fn used(&mut self, peer: PeerId, now: Instant) {
        self.0.entry(peer).and_modify(|last| *last = now);
    }

    pub(crate) fn disconnected(&mut self, peer: &PeerId) {
        self.0.remove(peer);
    }

    /// The peers that have been idle for longest, as far as there are too many.
    pub(crate) fn surplus(&self, now: Instant, is_needed: impl Fn(&PeerId) -> bool) -> Vec<PeerId> {
        self.idlest(now, IDLE_AFTER, is_needed)
    }

    /// Those that give way to a peer that has just connected. A heap keeps the size of its busiest moment, so this keeps
    /// such moments alike. A member that needs far more connections, as a collector does, is spared the search.
    ///
    /// `timeout` is µ. A witness tries again after a quarter of it, and may have no other way to the accused.
    pub(crate) fn displaced(
        &self,
        now: Instant,
        timeout: Duration,
        is_needed: impl Fn(&PeerId) -> bool,
    ) -> Vec<PeerId> {
        let idle_for = GIVES_WAY_AFTER.max(timeout / 2);
        if self.0.len() > 2 * KEPT_PEERS { Vec::new() } else { self.idlest(now, idle_for, is_needed) }
    }

    fn idlest(&self, now: Instant, idle_for: Duration, is_needed: impl Fn(&PeerId) -> bool) -> Vec<PeerId> {
        let is_idle = |(peer, last): &(&PeerId, &Instant)| now - **last >= idle_for && !is_needed(peer);
        let mut idle: Vec<_> = self.0.iter().filter(is_idle).collect();
        idle.sort_unstable_by_key(|(_, last)| **last);
        idle.into_iter().take(self.0.len().saturating_sub(KEPT_PEERS)).map(|(peer, _)| *peer).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_oldest_of_too_many_are_closed_and_none_that_is_needed_or_fresh() {
        let (mut uses, began) = (LastUses::default(), Instant::now());
        let peers = Vec::from_iter((0..KEPT_PEERS + 2).map(|_| PeerId::random()));
        for (order, peer) in (0..).zip(&peers) {
            uses.connected(*peer, began + Duration::from_millis(order));
        }
        assert_eq!(uses.surplus(began + IDLE_AFTER / 2, |_| false), []);
        assert_eq!(uses.displaced(began + GIVES_WAY_AFTER / 2, Duration::ZERO, |_| false), []);
        assert_eq!(uses.displaced(began + GIVES_WAY_AFTER * 2, GIVES_WAY_AFTER * 8, |_| false), []);
        assert_eq!(uses.displaced(began + GIVES_WAY_AFTER * 2, Duration::ZERO, |peer| *peer == peers[0]), peers[1..3]);
        let later = began + IDLE_AFTER * 2;
        uses.used(peers[1], later);
        assert_eq!(uses.surplus(later, |peer| *peer == peers[0]), peers[2..4]);
        peers[2..4].iter().for_each(|peer| uses.disconnected(peer));
        assert_eq!(uses.surplus(later, |_| false), []);
    }
}
