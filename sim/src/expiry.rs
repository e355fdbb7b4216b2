//! A holder's part in retention. Unlike the daemon it deletes block by block, which is the soonest that it may.

use custos_evidence::NodeId;
use custos_evidence::note::Note;
use custos_evidence::retention::Expiry;

use crate::host::Host;
use crate::world::World;

impl Host {
    pub(crate) fn expiry(&self, origin: &NodeId) -> Option<&Expiry> {
        self.notes.iter().flatten().rev().find_map(|note| match note {
            Note::Expiry(expiry) if expiry.last.unchecked().node == *origin => Some(expiry),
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
            let Some(Note::Receipt { receipt, last }) = host.notes[place].clone() else { continue };
            let (origin, expiry) = (last.unchecked().node.clone(), Expiry { receipt, last });
            if expiry.date() <= cutoff && host.expiry(&origin).is_none_or(|it| it.last_block() < expiry.last_block()) {
                host.keep_note(Note::Expiry(expiry.clone()))?;
                host.expired.push((expiry.last.clone(), self.now));
            }
            if let Some(level) = host.expiry(&origin).map(Expiry::last_block).filter(|it| *it >= expiry.last_block()) {
                host.notes[place] = None;
                host.replicas.retain(|(node, number), _| *node != origin || *number > level);
            }
        }
        Some(())
    }
}
