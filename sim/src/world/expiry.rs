//! A holder's part in retention. Unlike the daemon it deletes block by block, which is the soonest that it may.

use custos_evidence::NodeId;
use custos_evidence::note::Note;
use custos_evidence::retention::Expiry;

use crate::world::World;
use crate::world::host::Host;

impl Host {
    pub(crate) fn expiry(&self, origin: &NodeId) -> Option<&Expiry> {
        self.expiries(origin).max_by_key(|it| it.last_block())
    }

    /// By its own receipts, and not by what was handed on to it.
    fn level(&self, origin: &NodeId) -> u64 {
        self.expiries(origin)
            .filter(|it| it.receipt.unchecked().auditor == self.id)
            .map(Expiry::last_block)
            .max()
            .unwrap_or(0)
    }

    fn expiries(&self, origin: &NodeId) -> impl Iterator<Item = &Expiry> + use<'_> {
        let origin = origin.clone();
        self.notes.iter().flatten().filter_map(move |note| match &**note {
            Note::Expiry(expiry) if expiry.last.unchecked().node == origin => Some(expiry),
            _ => None,
        })
    }
}

impl World {
    pub(crate) fn expire(&mut self, me: usize) -> Option<()> {
        let own = self.wall_clock(me);
        let host = self.hosts.get_mut(me).filter(|host| !host.is_liar)?;
        let cutoff =
            host.roster.fleet.roster().retention.cutoff(host.daemon.as_ref()?.clocks.agreed(own, self.now)?)?;
        for place in 0..host.notes.len() {
            let Some(Note::Receipt { receipt, last }) = host.notes[place].as_deref().cloned() else { continue };
            let (origin, expiry) = (last.unchecked().node.clone(), Expiry { receipt, last });
            if expiry.date() <= cutoff && host.level(&origin) < expiry.last_block() {
                host.keep_note(Note::Expiry(expiry.clone()))?;
                host.expired.push((expiry.last.clone(), self.now));
            }
            if let Some(level) = Some(host.level(&origin)).filter(|it| *it >= expiry.last_block()) {
                host.notes[place] = None;
                host.replicas.retain(|(node, number), _| *node != origin || *number > level);
            }
        }
        Some(())
    }
}
