//! Keeping to one branch of a forked log.

use std::collections::BTreeSet;

use custos_evidence::header::Header;
use custos_evidence::{Digest, Statement};

/// Takes the blocks of a log in order, and tells those of one branch from the others.
#[derive(Default)]
pub struct Branch {
    /// Headers that are on it. With none, the log has no known fork and every block belongs.
    anchors: Vec<Header>,
    /// What the fleet has seen, on any branch.
    sightings: Vec<Header>,
    last: Option<Header>,
    /// The latest blocks that were turned down. What follows one of them is not on this branch either.
    rivals: Vec<(u64, Digest)>,
    rival_boots: BTreeSet<[u8; 16]>,
}

impl Branch {
    /// `starts` are the first known headers of all branches. At forks other than that of `starts[chosen]`, it takes
    /// the earliest way that fits.
    pub fn new(starts: &[Header], chosen: usize, sightings: Vec<Header>) -> Self {
        let mut anchors = Vec::<Header>::new();
        for start in starts.get(chosen).into_iter().chain(starts) {
            if anchors.iter().all(|anchor| anchor != start && !anchor.conflicts_with(start)) {
                anchors.push(start.clone());
            }
        }
        let mut branch = Self { anchors, sightings, ..Self::default() };
        starts
            .iter()
            .filter(|start| !branch.anchors.contains(start))
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|it| branch.turn_down(it));
        branch
    }

    /// Says whether the block is on this branch.
    pub fn take(&mut self, header: &Header) -> bool {
        let follows_rival = self.rivals.contains(&(header.number - 1, header.previous));
        let belongs = self.anchors.is_empty() || (self.fits(header) && !follows_rival);
        self.rivals.retain(|(number, _)| number + 1 >= header.number);
        if belongs {
            self.last = Some(header.clone())
        } else {
            self.turn_down(header)
        }
        belongs
    }

    /// Whether to ask the holders for another block under this number.
    pub fn may_have(&self, number: u64) -> bool {
        self.last.as_ref().is_none_or(|last| last.number + 1 == number) || self.proven_end() >= Some(number)
    }

    /// Where the branch is known to reach, once every block has been taken. `None` if the log has no known fork.
    pub fn end(&self) -> Option<u64> {
        // A snapshot with the daemon's memory in it gives two branches one boot. Then the higher is not this one's.
        let is_shared = self.last.as_ref().is_some_and(|last| self.rival_boots.contains(&last.boot.nonce));
        let is_outlived = self.last.as_ref().is_some_and(|last| self.rivals.iter().any(|(it, _)| *it > last.number));
        (!self.anchors.is_empty()).then(|| self.proven_end().filter(|_| !(is_shared && is_outlived)).unwrap_or(0))
    }

    fn proven_end(&self) -> Option<u64> {
        self.sightings.iter().chain(&self.anchors).filter(|it| self.fits(it)).map(|it| it.number).max()
    }

    fn fits(&self, header: &Header) -> bool {
        let own = || self.anchors.iter().chain(&self.last);
        let is_before_the_forks = self.anchors.iter().all(|anchor| header.number < anchor.number);
        let has_own_boot = is_before_the_forks || own().any(|it| it.boot == header.boot);
        own().all(|it| !it.conflicts_with(header)) && (has_own_boot || !self.rival_boots.contains(&header.boot.nonce))
    }

    fn turn_down(&mut self, header: &Header) {
        self.rivals.push((header.number, header.digest()));
        self.rival_boots.insert(header.boot.nonce);
    }
}

#[cfg(test)]
mod tests {
    use custos_evidence::header::Boot;
    use custos_testkit::TestFleet;

    use super::*;

    /// Adds a block for each of `boots`. A boot that differs from the last begins there.
    fn grown(log: &[Header], mark: u8, boots: &[u8]) -> Vec<Header> {
        let mut log = log.to_vec();
        for &boot in boots {
            let mut next = log.last().unwrap().clone();
            (next.previous, next.number, next.body.root) = (next.digest(), next.number + 1, Digest([mark; 32]));
            if next.boot.nonce != [boot; 16] {
                next.boot = Boot { number: next.boot.number + 1, first_block: next.number, nonce: [boot; 16] };
            }
            log.push(next);
        }
        log
    }

    #[test]
    fn each_branch_comes_whole_and_unmixed_whichever_holder_answers_first() {
        let trunk = grown(&[TestFleet::of_peers(1, 1).nodes[0].head()], 0, &[1, 1]);
        let cases: [(&[u8], &[u8]); 4] = [
            (&[1, 1], &[2, 2, 2, 3, 3]),
            (&[2, 2, 4, 4, 4], &[3, 3]),
            (&[1, 1, 1], &[1, 1, 1, 1, 1]),
            (&[1, 4], &[2, 3, 5]),
        ];
        for (old, new) in cases {
            let logs = [grown(&trunk, 1, old), grown(&trunk, 2, new)];
            let (starts, tips) =
                ([0, 1].map(|it| logs[it][3].clone()), [0, 1].map(|it| logs[it].last().unwrap().clone()));
            for (chosen, order) in [0, 1].into_iter().flat_map(|chosen| (0..256).map(move |order| (chosen, order))) {
                let (mut branch, mut taken) = (Branch::new(&starts, chosen, tips.to_vec()), Vec::new());
                for index in 0..logs[0].len().max(logs[1].len()) {
                    let first = order >> index & 1;
                    let offered: Vec<_> = [first, 1 - first].iter().filter_map(|log| logs[*log].get(index)).collect();
                    if branch.take(offered[0]) {
                        taken.push(offered[0].clone());
                    } else if branch.may_have(index as u64 + 1) {
                        taken.extend(offered.into_iter().find(|header| branch.take(header)).cloned());
                    }
                }
                assert_eq!(taken, logs[chosen], "{old:?} {new:?} {chosen} {order}");
                assert!(branch.end() <= Some(taken.len() as u64), "{old:?} {new:?} {chosen} {order}");
            }
        }
    }
}
