//! Which blocks have expired. It takes the word of as many holders as it would take to destroy them.

use custos_evidence::retention::Expiry;
use custos_evidence::{Error, Fleet, NodeId, Span};

use crate::log::Log;
use crate::{Now, Report};

impl Report {
    pub(crate) fn take_expiry(
        &mut self,
        holder: &NodeId,
        expiry: Expiry,
        fleet: &Fleet,
        now: Now,
    ) -> Result<(), Error> {
        // A slow clock here must not make a holder that expired its copies on time look as if it had lost them.
        let time = self.clocks.of_peers(now.monotonic).map_or(now.wall, |theirs| theirs.max(now.wall));
        let receipt = expiry.verify(fleet, time, &mut self.cache)?;
        if receipt.auditor.name != holder.name {
            return Err(Error::Invalid("the expiry rests on another holder's receipt".into()));
        }
        let (origin, last) = (receipt.origin.clone(), expiry.last_block());
        self.handle_header(expiry.last, fleet, now)?;
        let replicas = fleet.replicas_for(&origin.name).max(1);
        self.ledger.logs.entry(origin).or_default().claim_expiry(holder, last, replicas);
        Ok(())
    }
}

impl Log {
    fn claim_expiry(&mut self, holder: &NodeId, last: u64, replicas: usize) {
        let Some(blocks) = Span::new(self.holders.expired() + 1, last) else { return };
        // Until enough agree, it counts as having them. Or a copy would be made of each block that it deletes.
        self.holders.add(blocks, holder);
        let claim = self.expiry_claims.entry(holder.name.clone()).or_default();
        *claim = last.max(*claim);
        let mut claims: Vec<u64> = self.expiry_claims.values().copied().collect();
        claims.sort_unstable();
        if let Some(&level) = claims.iter().nth_back(replicas - 1) {
            self.holders.expire(level);
            self.expiry_claims.retain(|_, claim| *claim > level);
        }
    }
}
