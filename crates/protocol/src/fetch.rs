//! A reader's choices: who holds the blocks that come next, and whom to ask.

use std::collections::{BTreeMap, VecDeque};

use custos_evidence::audit::{Custody, MAX_PAGE_BLOCKS, Receipt};
use custos_evidence::{Fleet, Name, NodeId, Signed, Span, Timestamp};

use crate::wire::{Holdings, Page};

const MAX_LACKS: usize = 16;

/// It keeps a window of receipts, however long the log is.
pub struct Holders {
    origin: NodeId,
    holders: BTreeMap<Name, Holder>,
    /// Verified receipts from an archive, in the order of their last blocks. Their holders are not asked.
    archived: VecDeque<Signed<Receipt>>,
}

#[derive(Default)]
struct Holder {
    /// Verified, in the order of their last blocks.
    receipts: VecDeque<Signed<Receipt>>,
    more_from: Option<u64>,
    /// The origin's own blocks, for which there are no receipts.
    own: Option<Span>,
    /// Runs that it said it lacks after all, the latest last, so that it is not asked for each of their blocks.
    lacks: VecDeque<Span>,
    reported_load: u32,
    transfers: u32,
    standing: Standing,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    #[default]
    Good,
    /// It sent a bad block, or lacked one that it had signed for. It is asked only when nobody else can be.
    Doubtful,
    /// It failed to answer once. It gets one more try, with more patience, if nobody else can be asked.
    Slow,
    /// It failed twice in a row.
    Offline,
}

/// The way through some blocks: from one holder after another, and past those that none has.
pub struct Search {
    rest: Option<Span>,
    /// Who has been asked for the first of the rest, in vain.
    tried: Vec<Name>,
}

pub enum Move {
    /// Ask for `run`, and call [`Holders::end_transfer`]. Unless the holder failed, tell [`Search::handle_transfer`].
    Ask {
        holder: Name,
        run: Span,
    },
    Gap(Span),
}

impl Search {
    pub fn of(blocks: Span) -> Self {
        Self { rest: Some(blocks), tried: Vec::new() }
    }

    pub fn rest(&self) -> Option<Span> {
        self.rest
    }

    /// `None` once every block has come or is in a gap.
    pub fn next(&mut self, holders: &mut Holders) -> Option<Move> {
        let rest = self.rest?;
        if let Some((holder, run)) = holders.begin_transfer(rest, &self.tried) {
            return Some(Move::Ask { holder, run });
        }
        let gap = holders.unavailable(rest, &self.tried);
        self.advance(gap.count());
        Some(Move::Gap(gap))
    }

    /// The holder has answered, with so many good blocks.
    pub fn handle_transfer(&mut self, holder: Name, good_blocks: u64) {
        if good_blocks == 0 { self.tried.push(holder) } else { self.advance(good_blocks) }
    }

    fn advance(&mut self, blocks: u64) {
        self.tried.clear();
        self.rest = self.rest.and_then(|rest| Span::new(rest.first() + blocks, rest.last()));
    }
}

impl Holders {
    /// How much of the log its own host may have, given the head that it has answered with and the highest block known.
    pub fn own_blocks(origin: &NodeId, head: Option<u64>, highest: u64, fleet: &Fleet) -> Option<Span> {
        // A node that has recovered may still have its earlier generations on its disk.
        let has_recovered = fleet.node(&origin.name).is_some_and(|node| node.is_active() && node.id() != *origin);
        Span::new(1, head.or(has_recovered.then_some(highest))?)
    }

    /// `own` is the origin's log, if the origin answered.
    pub fn new(origin: NodeId, own: Option<Span>) -> Self {
        let itself = own.map(|_| (origin.name.clone(), Holder { own, ..Holder::default() }));
        Self { origin, holders: itself.into_iter().collect(), archived: VecDeque::new() }
    }

    /// Takes the page that `holder` gave for `from`.
    pub fn add(&mut self, holder: Name, from: u64, holdings: Holdings, fleet: &Fleet) {
        let is_genuine = |signed: &Signed<Receipt>| {
            signed.verify(fleet).is_ok_and(|receipt| {
                (&receipt.auditor.name, &receipt.origin) == (&holder, &self.origin)
                    && receipt.blocks.last() >= from
                    && matches!(receipt.custody, Custody::Held { .. })
            })
        };
        let receipts: Vec<_> = holdings.receipts.into_iter().filter(is_genuine).collect();
        let entry = self.holders.entry(holder).or_default();
        entry.receipts.extend(receipts);
        entry.receipts.make_contiguous().sort_by_key(|receipt| receipt.unchecked().blocks.last());
        (entry.more_from, entry.reported_load) = (holdings.more_from.filter(|more| *more > from), holdings.load);
    }

    /// Takes those of an archive's receipts that cover any of `blocks`.
    pub fn add_archived(&mut self, receipts: Vec<Signed<Receipt>>, blocks: Span, fleet: &Fleet) {
        for signed in receipts.into_iter().filter(|signed| signed.unchecked().blocks.overlap(blocks).is_some()) {
            let is_genuine = signed.verify(fleet).is_ok_and(|receipt| {
                receipt.origin == self.origin
                    && fleet.can_hold(&receipt.auditor.name, &self.origin.name)
                    && matches!(receipt.custody, Custody::Held { .. })
            });
            let last = signed.unchecked().blocks.last();
            if is_genuine && !self.receipts_of(last).any(|known| *known == signed) {
                let place = self.archived.partition_point(|known| known.unchecked().blocks.last() <= last);
                self.archived.insert(place, signed);
            }
        }
    }

    /// Holders whose next page may hold a receipt that covers a block up to `number`, and where that page begins.
    pub fn pages_needed(&self, number: u64) -> Vec<(Name, u64)> {
        let needed = |holder: &Holder| holder.more_from.filter(|more| *more < number + MAX_PAGE_BLOCKS as u64);
        let reachable = self.holders.iter().filter(|(_, holder)| holder.standing != Standing::Offline);
        reachable.filter_map(|(name, holder)| Some((name.clone(), needed(holder)?))).collect()
    }

    /// Picks the least busy holder of the first of `wanted` that is not in `tried`, and says how much of `wanted` it
    /// has. The origin comes after its peers, because it is the host under suspicion.
    fn begin_transfer(&mut self, wanted: Span, tried: &[Name]) -> Option<(Name, Span)> {
        let candidates = self
            .holders
            .iter_mut()
            .filter(|(name, holder)| holder.standing != Standing::Offline && !tried.contains(name));
        let (name, holder, run) = candidates
            .filter_map(|(name, holder)| holder.run_at(wanted).map(|run| (name, holder, run)))
            .min_by_key(|(_, holder, run)| {
                (
                    holder.standing,
                    holder.own.is_some(),
                    holder.transfers.saturating_add(holder.reported_load),
                    u64::MAX - run.last(),
                )
            })?;
        holder.transfers += 1;
        Some((name.clone(), run))
    }

    pub fn end_transfer(&mut self, name: &Name) {
        self.holders.entry(name.clone()).and_modify(|holder| holder.transfers -= 1);
    }

    pub fn standing(&self, name: &Name) -> Standing {
        self.holders.get(name).map_or(Standing::Offline, |holder| holder.standing)
    }

    /// The holder has answered a request that began with block `first`. Says whether its standing has fallen.
    pub fn handle_page(&mut self, name: &Name, first: u64, page: &Page) -> bool {
        if let Some(lack) = page.lack_from(first).filter(|_| page.count == 0) {
            self.note_lack(name, lack);
        }
        // The origin may have trimmed its own copy.
        if page.count == 0 && *name != self.origin.name {
            return self.lower_standing(name, Standing::Doubtful);
        }
        self.holders.entry(name.clone()).and_modify(|holder| holder.standing = holder.standing.min(Standing::Doubtful));
        false
    }

    /// Says whether its standing has fallen.
    pub fn handle_bad_block(&mut self, name: &Name) -> bool {
        self.lower_standing(name, Standing::Doubtful)
    }

    /// The holder has not answered. Says whether its standing has fallen.
    pub fn handle_failure(&mut self, name: &Name) -> bool {
        let has_failed_before = self.standing(name) >= Standing::Slow;
        self.lower_standing(name, if has_failed_before { Standing::Offline } else { Standing::Slow })
    }

    fn note_lack(&mut self, name: &Name, blocks: Span) {
        let lacks = &mut self.holders.entry(name.clone()).or_default().lacks;
        lacks.push_back(blocks);
        lacks.drain(..lacks.len().saturating_sub(MAX_LACKS));
    }

    /// Says whether that is news.
    fn lower_standing(&mut self, name: &Name, standing: Standing) -> bool {
        let holder = self.holders.entry(name.clone()).or_default();
        let before = std::mem::replace(&mut holder.standing, standing);
        holder.standing = before.max(standing);
        before < standing
    }

    /// The blocks at the beginning of `wanted` that are not worth asking anyone for.
    fn unavailable(&self, wanted: Span, tried: &[Name]) -> Span {
        let reachable = self.holders.iter().filter(|(_, holder)| holder.standing != Standing::Offline);
        let next_offer = reachable.flat_map(|(name, holder)| {
            let from = holder.past_lack(wanted.first() + u64::from(tried.contains(name)));
            holder.spans().filter(move |span| span.last() >= from).map(move |span| span.first().max(from))
        });
        let last = next_offer.min().map_or(wanted.last(), |next| wanted.last().min(next - 1));
        Span::new(wanted.first(), last.max(wanted.first())).unwrap_or(wanted)
    }

    /// The last block of the run at the beginning of `wanted` that no holder lists or could list on a later page.
    pub fn unheld_up_to(&self, wanted: Span) -> u64 {
        let unread = self
            .holders
            .values()
            .filter(|holder| holder.standing != Standing::Offline)
            .filter_map(|holder| holder.more_from);
        let listed_up_to = unread.min().map_or(u64::MAX, |more| more.saturating_sub(MAX_PAGE_BLOCKS as u64));
        self.unavailable(wanted, &[]).last().min(listed_up_to)
    }

    /// The time of the first receipt for this block.
    pub fn witnessed(&self, number: u64) -> Option<Timestamp> {
        self.receipts_of(number).map(|receipt| receipt.unchecked().time).min()
    }

    pub fn receipts_of(&self, number: u64) -> impl Iterator<Item = &Signed<Receipt>> {
        // They are in the order of their last blocks, and one for a backlog can reach past one for an urgent block.
        let is_near =
            move |it: &&Signed<Receipt>| it.unchecked().blocks.last().saturating_sub(number) < MAX_PAGE_BLOCKS as u64;
        let lists = self.holders.values().map(|holder| &holder.receipts).chain([&self.archived]);
        let near = lists.flat_map(move |receipts| {
            receipts.range(receipts.partition_point(|it| it.unchecked().blocks.last() < number)..).take_while(is_near)
        });
        near.filter(move |receipt| receipt.unchecked().blocks.contains(number))
    }

    pub fn of_block(&self, number: u64) -> Vec<Name> {
        let has_it =
            |holder: &Holder| holder.standing != Standing::Offline && holder.spans().any(|span| span.contains(number));
        self.holders.iter().filter(|(_, holder)| has_it(holder)).map(|(name, _)| name.clone()).collect()
    }

    pub fn is_any_offline(&self) -> bool {
        self.holders.values().any(|holder| holder.standing == Standing::Offline)
    }

    /// Removes and gives the receipts that end at block `number` or before.
    pub fn take_receipts(&mut self, number: u64) -> Vec<Signed<Receipt>> {
        let mut taken = Vec::new();
        for receipts in self.holders.values_mut().map(|holder| &mut holder.receipts).chain([&mut self.archived]) {
            taken.extend(std::iter::from_fn(|| receipts.pop_front_if(|it| it.unchecked().blocks.last() <= number)));
        }
        taken
    }
}

impl Holder {
    /// Nearly in order: sorted by their ends, and a receipt covers at most one page.
    fn spans(&self) -> impl Iterator<Item = Span> {
        self.receipts.iter().map(|receipt| receipt.unchecked().blocks).chain(self.own)
    }

    fn past_lack(&self, number: u64) -> u64 {
        self.lacks.iter().find(|lack| lack.contains(number)).map_or(number, |lack| lack.last() + 1)
    }

    /// The longest beginning of `wanted` that it holds without a break.
    fn run_at(&self, wanted: Span) -> Option<Span> {
        if self.past_lack(wanted.first()) != wanted.first() {
            return None;
        }
        let reach = |next: u64, span: Span| if span.contains(next) { span.last() + 1 } else { next };
        Span::new(wanted.first(), (self.spans().fold(wanted.first(), reach) - 1).min(wanted.last()))
    }
}

#[cfg(test)]
mod tests {
    use custos_testkit::{TestFleet, name, span};

    use super::*;

    /// `n0` has ten blocks and answers for itself. `n1` holds 1-4 and 5-6, and the busier `n2` holds 1-3 and 9.
    fn holders() -> Holders {
        let mut mesh = TestFleet::of_peers(3, 2);
        (1..10).for_each(|_| drop(mesh.nodes[0].log(&[b"x"])));
        let mut holders = Holders::new(mesh.nodes[0].id.clone(), Some(span(1, 10)));
        for (holder, load, spans) in [(1, 0, [span(1, 4), span(5, 6)]), (2, 1, [span(1, 3), span(9, 9)])] {
            let mut receipts = spans.map(|blocks| mesh.receipt(holder, 0, blocks)).to_vec();
            receipts.push(mesh.receipt(3 - holder, 0, span(1, 10)));
            holders.add(
                mesh.nodes[holder].id.name.clone(),
                1,
                Holdings { receipts, more_from: None, load },
                &mesh.fleet,
            );
        }
        holders
    }

    #[test]
    fn a_block_is_witnessed_although_an_earlier_receipt_lacks_it() {
        let mut mesh = TestFleet::of_peers(2, 1);
        (1..4).for_each(|_| drop(mesh.nodes[0].log(&[b"x"])));
        let receipts = [span(3, 3), span(2, 4)].map(|blocks| mesh.receipt(1, 0, blocks)).to_vec();
        let mut holders = Holders::new(mesh.nodes[0].id.clone(), None);
        holders.add(name("n1"), 1, Holdings { receipts, more_from: None, load: 0 }, &mesh.fleet);
        assert_eq!([1, 2, 3].map(|number| holders.witnessed(number).is_some()), [false, true, true]);
    }

    #[test]
    fn work_goes_to_the_least_busy_peer_and_to_the_origin_last() {
        let mut holders = holders();
        let picks = [(); 3].map(|()| holders.begin_transfer(span(2, 10), &[]).unwrap());
        assert_eq!(picks, [(name("n1"), span(2, 6)), (name("n1"), span(2, 6)), (name("n2"), span(2, 3))]);
        assert_eq!(holders.begin_transfer(span(2, 10), &[name("n1"), name("n2")]), Some((name("n0"), span(2, 10))));
    }

    #[test]
    fn a_holder_that_failed_is_passed_over_and_the_gap_ends_at_the_next_copy() {
        let mut holders = holders();
        holders.lower_standing(&name("n0"), Standing::Offline);
        holders.lower_standing(&name("n1"), Standing::Doubtful);
        assert_eq!(holders.begin_transfer(span(1, 10), &[]), Some((name("n2"), span(1, 3))));
        assert_eq!(holders.begin_transfer(span(4, 10), &[]), Some((name("n1"), span(4, 6))));
        assert_eq!(holders.unavailable(span(4, 10), &[name("n1")]), span(4, 4));
        assert_eq!(
            (holders.begin_transfer(span(7, 10), &[]), holders.unavailable(span(7, 10), &[])),
            (None, span(7, 8))
        );
        holders.note_lack(&name("n1"), span(4, 5));
        assert_eq!(
            (holders.begin_transfer(span(4, 10), &[]), holders.unavailable(span(4, 10), &[])),
            (None, span(4, 5))
        );
    }
}
