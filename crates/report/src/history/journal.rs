//! The file of one stretch of one log: frames of entries, each of which says something of some blocks.
//!
//! Entries are only ever appended. Played again in their order they give the same result, so a crash may repeat some.

use std::collections::BTreeMap;

use custos_evidence::Span;
use custos_evidence::encoding::{Version, decode_prefix, encode};
use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;

/// A holder's number, and whether it was drawn for the blocks and whether it has them, in two bytes for most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Seat(u32);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Change {
    /// All that is known of them. The first ranks of their lot come first, in order.
    Settle(Vec<Seat>),
    Add(u32),
    Remove(u32),
    /// The first ranks of their lot, unless they have some.
    Draw(Vec<u32>),
    Expire,
}

/// What the entries add up to, for some blocks.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Record {
    pub(super) seats: Vec<Seat>,
    /// When the last of them ended, in seconds by their host's clock. 0 if that is not known.
    pub(super) date: u64,
    /// They have passed the look at their lot, so if they have no ranks they need none.
    pub(super) is_judged: bool,
    pub(super) is_expired: bool,
}

/// The entries of a frame that is being filled. Each is counted from the one before.
#[derive(Default, Clone, Serialize, Deserialize)]
pub(super) struct Entries {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    next_block: u64,
    date: u64,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    skipped_blocks: i64,
    further_blocks: u64,
    seconds_later: i64,
    change: Change,
}

#[derive(Serialize, Deserialize)]
struct Frame<'a> {
    version: Version<1>,
    #[serde(borrow)]
    entries: &'a Bytes,
    checksum: [u8; 4],
}

/// Ranges that do not overlap, by their first block, each with its last.
#[derive(Default)]
pub(super) struct Records(BTreeMap<u64, (u64, Record)>);

impl Seat {
    pub(super) fn new(number: u32, is_rank: bool, holds: bool) -> Self {
        Self(number << 2 | u32::from(is_rank) << 1 | u32::from(holds))
    }

    pub(super) fn number(self) -> u32 {
        self.0 >> 2
    }

    pub(super) fn is_rank(self) -> bool {
        self.0 & 2 != 0
    }

    pub(super) fn holds(self) -> bool {
        self.0 & 1 != 0
    }
}

impl Record {
    pub(super) fn holders(&self) -> impl Iterator<Item = u32> {
        self.seats.iter().filter(|seat| seat.holds()).map(|seat| seat.number())
    }

    pub(super) fn ranks(&self) -> impl Iterator<Item = Seat> {
        self.seats.iter().copied().filter(|seat| seat.is_rank())
    }

    /// The fewest changes that give it.
    pub(super) fn as_changes(&self) -> Vec<Change> {
        if self.is_expired {
            vec![Change::Expire]
        } else if self.is_judged || self.ranks().next().is_some() || self.seats.is_empty() {
            vec![Change::Settle(self.seats.clone())]
        } else {
            self.holders().map(Change::Add).collect()
        }
    }

    fn apply(&mut self, change: &Change) {
        match change {
            _ if self.is_expired => {}
            Change::Settle(seats) => {
                self.seats.clone_from(seats);
                self.is_judged = true;
            }
            Change::Add(holder) => self.set_holds(*holder, true),
            Change::Remove(holder) => self.set_holds(*holder, false),
            Change::Draw(ranks) if self.ranks().next().is_none() => {
                let holders = Vec::from_iter(self.holders());
                self.seats = ranks.iter().map(|rank| Seat::new(*rank, true, false)).collect();
                holders.into_iter().for_each(|holder| self.set_holds(holder, true));
            }
            Change::Draw(_) => {}
            Change::Expire => *self = Self { is_expired: true, date: self.date, ..Self::default() },
        }
    }

    fn set_holds(&mut self, holder: u32, holds: bool) {
        match self.seats.iter_mut().find(|seat| seat.number() == holder) {
            Some(seat) => *seat = Seat::new(holder, seat.is_rank(), holds),
            None => self.seats.push(Seat::new(holder, false, holds)),
        }
        self.seats.retain(|seat| seat.is_rank() || seat.holds());
    }
}

impl Entries {
    /// Without a date, it leaves that of the blocks as it is.
    pub(super) fn push(&mut self, blocks: Span, date: u64, change: Change) {
        let date = if change.is_dated() { date } else { self.date };
        let entry = Entry {
            skipped_blocks: blocks.first().wrapping_sub(self.next_block).cast_signed(),
            further_blocks: blocks.count() - 1,
            seconds_later: date.wrapping_sub(self.date).cast_signed(),
            change,
        };
        self.bytes.extend(encode(&entry));
        self.next_block = blocks.last() + 1;
        self.date = date;
    }

    pub(super) fn as_frame(&self) -> Vec<u8> {
        let checksum = crc32fast::hash(&self.bytes).to_be_bytes();
        encode(&Frame { version: Version, entries: Bytes::new(&self.bytes), checksum })
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }
}

impl Change {
    fn is_dated(&self) -> bool {
        matches!(self, Self::Settle(_) | Self::Add(_))
    }
}

/// How much of a file is whole frames. What follows was cut short by a crash, or is damaged.
pub fn intact_length(file: &[u8]) -> usize {
    let mut rest = file;
    while take_frame(&mut rest).is_some() {}
    file.len() - rest.len()
}

/// A file that says the same in the fewest entries.
pub fn shortened(file: &[u8]) -> Vec<u8> {
    let mut records = Records::default();
    records.play(file);
    records.as_file()
}

fn take_frame<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (Frame { entries, checksum, .. }, after) = decode_prefix(rest).ok()?;
    (crc32fast::hash(entries).to_be_bytes() == checksum).then(|| *rest = after)?;
    Some(entries)
}

impl Records {
    pub(super) fn play(&mut self, mut frames: &[u8]) {
        while let Some(mut entries) = take_frame(&mut frames) {
            let (mut next_block, mut date) = (0u64, 0u64);
            while let Ok((entry, rest)) = postcard::take_from_bytes::<Entry>(entries) {
                entries = rest;
                let first = next_block.wrapping_add_signed(entry.skipped_blocks);
                let Some(blocks) = Span::new(first, first.saturating_add(entry.further_blocks)) else { break };
                next_block = blocks.last() + 1;
                date = date.wrapping_add_signed(entry.seconds_later);
                self.apply(blocks, date, entry.change);
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (Span, &Record)> {
        Span::new(1, Span::MAX).into_iter().flat_map(|all| self.within(all))
    }

    pub(super) fn as_file(&self) -> Vec<u8> {
        let mut entries = Entries::default();
        for (blocks, record) in self.all() {
            record.as_changes().into_iter().for_each(|change| entries.push(blocks, record.date, change));
        }
        entries.as_frame()
    }

    /// In order. Blocks that no entry mentions are left out.
    pub(super) fn within(&self, blocks: Span) -> impl DoubleEndedIterator<Item = (Span, &Record)> {
        let from = self.0.range(..=blocks.first()).next_back().map_or(blocks.first(), |(first, _)| *first);
        let ranges = self.0.range(from..=blocks.last());
        ranges.filter_map(move |(first, (last, record))| Some((Span::new(*first, *last)?.overlap(blocks)?, record)))
    }

    pub(super) fn apply(&mut self, blocks: Span, date: u64, change: Change) {
        // Nearly every entry is of this kind.
        let is_next = self.0.last_key_value().is_none_or(|(_, (last, _))| *last < blocks.first());
        let change = match change {
            Change::Settle(seats) if is_next => {
                let record = Record { seats, date, is_judged: true, is_expired: false };
                self.0.insert(blocks.first(), (blocks.last(), record));
                return;
            }
            change => change,
        };
        self.split_before(blocks.first());
        self.split_before(blocks.last() + 1);
        if !matches!(change, Change::Remove(_)) {
            self.fill_gaps(blocks);
        }
        for (_, record) in self.0.range_mut(blocks.numbers()).map(|(_, range)| range) {
            record.apply(&change);
            if change.is_dated() && record.date == 0 {
                record.date = date;
            }
        }
    }

    fn fill_gaps(&mut self, blocks: Span) {
        let mut next = blocks.first();
        let covered = Vec::from_iter(self.0.range(blocks.numbers()).map(|(first, (last, _))| (*first, *last)));
        for (first, last) in covered.into_iter().chain([(blocks.last() + 1, blocks.last())]) {
            if next < first {
                self.0.insert(next, (first - 1, Record::default()));
            }
            next = last + 1;
        }
    }

    fn split_before(&mut self, number: u64) {
        if let Some((_, (last, record))) =
            self.0.range_mut(..number).next_back().filter(|(_, (last, _))| *last >= number)
        {
            let right = (std::mem::replace(last, number - 1), record.clone());
            self.0.insert(number, right);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use custos_testkit::{seeded, span};
    use proptest::prelude::*;

    use super::*;

    fn holders_by_block(file: &[u8]) -> Vec<BTreeSet<u32>> {
        let mut records = Records::default();
        records.play(file);
        let of_block = |block| records.within(span(block, block)).flat_map(|(_, it)| it.holders()).collect();
        (1..=40).map(of_block).collect()
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_file_says_what_a_list_of_every_block_would_even_if_its_end_is_repeated_or_torn(
            changes in prop::collection::vec((1..30u64, 0..10u64, 0..4u32, 0..4u8), 1..40),
        ) {
            let (mut frames, mut model) = (Vec::new(), vec![BTreeSet::new(); 40]);
            for some in changes.chunks(3) {
                let mut entries = Entries::default();
                for &(first, more, holder, kind) in some {
                    let settle = Change::Settle(vec![Seat::new(holder, true, true), Seat::new(9, true, false)]);
                    let change = [settle, Change::Add(holder), Change::Remove(holder), Change::Draw(vec![holder])];
                    entries.push(span(first, first + more), first, change[usize::from(kind)].clone());
                    for holders in &mut model[first as usize - 1..(first + more) as usize] {
                        match kind {
                            0 => *holders = [holder].into(),
                            1 => _ = holders.insert(holder),
                            2 => _ = holders.remove(&holder),
                            _ => {}
                        }
                    }
                }
                frames.push(entries.as_frame());
            }
            let file = frames.concat();
            prop_assert_eq!(&holders_by_block(&file), &model);
            prop_assert_eq!(&holders_by_block(&[file.clone(), frames[frames.len() / 2..].concat()].concat()), &model);
            prop_assert_eq!(intact_length(&[&file, &frames[0][..frames[0].len() - 1]].concat()), file.len());
        }
    }
}
