//! Chosen records of one or more logs with all that it takes to verify them, and nothing of any other record.
//!
//! It is version 2 of a [proof](crate::proof).

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::audit::Receipt;
use crate::block::VerifiedBlock;
use crate::block_key::ChainCache;
use crate::body::{self, Salt, Salts};
use crate::encoding::{Version, decode_versioned, encode};
use crate::header::{Flags, Header, SignedHeader};
use crate::key_list::Keys;
use crate::merkle::{hidden_subtrees, root_from_leaves};
use crate::proof::{MAGIC, Provenance};
use crate::{Digest, Error, Fleet, Name, NodeId, Signed, Span, Statement, Timestamp};

pub const VERSION: u8 = 2;
pub const MAX_EXCERPT_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Excerpt {
    version: Version<VERSION>,
    pub parts: Vec<Part>,
}

/// What is shown of one node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub keys: Keys,
    pub stretches: Vec<Stretch>,
}

/// Blocks that follow each other, and receipts that end with any of them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stretch {
    pub links: Vec<Link>,
    pub receipts: Vec<Signed<Receipt>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Link {
    Opened(Box<Opened>),
    /// A block with no chosen record, on the way to the next one or to a receipt.
    Passed(Header),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opened {
    pub header: SignedHeader,
    pub records: Vec<Shown>,
    hidden: Vec<Digest>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shown {
    index: u64,
    pub source: Name,
    pub number: u64,
    pub time: Timestamp,
    #[serde(with = "serde_bytes")]
    pub record: Vec<u8>,
    salt: Salt,
}

/// Records of one source with no number absent between them, in one chain of blocks.
#[derive(Debug, Clone)]
pub struct Sequence {
    pub node: NodeId,
    pub provenance: Provenance,
    pub source: Name,
    pub numbers: Span,
    /// When the first and the last arrived, by the node's clock.
    pub times: [Timestamp; 2],
    /// The earliest receipt that covers them all: who signed it, and when.
    pub witness: Option<(Name, Timestamp)>,
    /// Some were found unsigned after a crash.
    pub is_recovered: bool,
    /// The node says that some source lost records meanwhile, which have no numbers.
    pub has_drops: bool,
    /// The node started again meanwhile, after it had not stopped cleanly.
    pub has_crash: bool,
}

impl Opened {
    /// `None` if no record of the block is chosen.
    pub fn choose(block: &VerifiedBlock, mut is_chosen: impl FnMut(&Name, u64) -> bool) -> Result<Option<Self>, Error> {
        let body = block.body()?;
        let (salt_key, runs) = body::parse(&body)?;
        let (mut salts, mut leaves, mut records) = (Salts::new(salt_key), Vec::new(), Vec::new());
        for run in runs {
            let run = run?;
            for (number, record) in (run.first_number..).zip(run.records()) {
                let (index, salt) = (leaves.len() as u64, salts.draw());
                if is_chosen(&run.source, number) {
                    records.push(Shown {
                        index,
                        source: run.source.clone(),
                        number,
                        time: run.time,
                        record: record.into(),
                        salt,
                    });
                }
                leaves.push(body::record_hash(&salt, &run.source, number, run.time, record));
            }
        }
        let indexes = Vec::from_iter(records.iter().map(|shown| shown.index));
        let header = block.signed_header().clone();
        Ok((!records.is_empty()).then(|| Self { header, records, hidden: hidden_subtrees(&leaves, &indexes) }))
    }

    fn verify(&self, fleet: &Fleet, cache: &mut ChainCache) -> Result<(), Error> {
        let body = self.header.verify(fleet, cache)?.body;
        if self
            .records
            .iter()
            .any(|it| Span::new(it.number, it.number).is_none() || it.record.len() > body::MAX_RECORD_BYTES)
        {
            return Err(Error::Malformed);
        }
        let leaf = |it: &Shown| (it.index, body::record_hash(&it.salt, &it.source, it.number, it.time, &it.record));
        if root_from_leaves(&Vec::from_iter(self.records.iter().map(leaf)), body.records, &self.hidden)
            != Some(body.root)
        {
            return Err(Error::invalid("a record in it is not in the block that the node signed"));
        }
        Ok(())
    }
}

impl Link {
    pub fn header(&self) -> &Header {
        match self {
            Self::Opened(opened) => opened.header.unchecked(),
            Self::Passed(header) => header,
        }
    }

    pub fn records(&self) -> &[Shown] {
        if let Self::Opened(opened) = self { &opened.records } else { &[] }
    }
}

impl Excerpt {
    pub fn new(parts: Vec<Part>) -> Self {
        Self { version: Version, parts }
    }

    pub fn encode(&self) -> Vec<u8> {
        [MAGIC.as_slice(), &encode(self)].concat()
    }

    pub fn open(file: &[u8], fleet_id: &Digest) -> Result<(Self, Vec<Sequence>), Error> {
        if file.len() > MAX_EXCERPT_BYTES {
            return Err(Error::TooLarge(MAX_EXCERPT_BYTES));
        }
        let excerpt: Self =
            decode_versioned(file.strip_prefix(MAGIC).ok_or_else(|| Error::invalid("it is not a Custos proof"))?)?;
        let (mut sequences, mut last_block) = (Vec::new(), None);
        for Part { keys, stretches } in &excerpt.parts {
            let (fleet, mut cache) = (keys.open(fleet_id)?, ChainCache::default());
            for stretch in stretches {
                let [first, last] =
                    stretch.verify(&fleet, &mut cache)?.map(|it| (&it.node.name, it.node.generation, it.number));
                if last_block.replace(last).is_some_and(|before| before >= first) {
                    return Err(Error::invalid("its blocks are not in order"));
                }
                let backend = fleet.generation_in(fleet_id, &stretch.links[0].header().node)?.backend;
                sequences
                    .extend(stretch.sequences(Provenance { backend, is_by_delegate: fleet.is_by_delegate(first.0) }));
            }
        }
        if excerpt.parts.is_empty() || excerpt.parts.iter().any(|part| part.stretches.is_empty()) {
            return Err(Error::invalid("it has a part with no record"));
        }
        Ok((excerpt, sequences))
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.parts.iter().flat_map(|part| &part.stretches).flat_map(|stretch| &stretch.links)
    }
}

impl Stretch {
    /// Gives its first and its last header.
    fn verify(&self, fleet: &Fleet, cache: &mut ChainCache) -> Result<[&Header; 2], Error> {
        let (Some(first @ Link::Opened(_)), Some(last)) = (self.links.first(), self.links.last()) else {
            return Err(Error::invalid("a stretch in it does not begin with a record"));
        };
        let follows = |[before, after]: [&Header; 2]| {
            after.previous == before.digest()
                && (after.fleet, &after.node) == (before.fleet, &before.node)
                && before.number.checked_add(1) == Some(after.number)
        };
        if !self.links.windows(2).all(|two| follows([two[0].header(), two[1].header()])) {
            return Err(Error::invalid("a header in it does not follow the one before"));
        }
        for link in &self.links {
            if let Link::Opened(opened) = link {
                opened.verify(fleet, cache)?;
            }
        }
        let (mut is_last_vouched_for, first) = (matches!(last, Link::Opened(_)), first.header());
        for receipt in &self.receipts {
            let receipt = receipt.verify(fleet)?;
            let place = receipt.blocks.last().checked_sub(first.number).and_then(|place| usize::try_from(place).ok());
            let is_for_a_link =
                place.and_then(|place| self.links.get(place)).is_some_and(|end| receipt.ends_with(end.header()));
            if !is_for_a_link || receipt.origin != first.node || receipt.auditor.name == first.node.name {
                return Err(Error::invalid("a receipt in it is not for its blocks"));
            }
            is_last_vouched_for |= receipt.blocks.last() == last.header().number;
        }
        if !is_last_vouched_for {
            return Err(Error::invalid("its last header is covered by no signature"));
        }
        Ok([first, last.header()])
    }

    fn sequences(&self, provenance: Provenance) -> Vec<Sequence> {
        let (mut sequences, mut latest) = (Vec::<Sequence>::new(), BTreeMap::<&Name, (usize, u64)>::new());
        let (witnesses, mut last_drop, mut last_crash) = (self.earliest_witnesses(), 0, 0);
        for (link, witness) in self.links.iter().zip(witnesses) {
            let header = link.header();
            last_drop = if header.flags.has(Flags::DROPPED) { header.number } else { last_drop };
            last_crash = if header.flags.has(Flags::UNCLEAN) { header.number } else { last_crash };
            for Shown { source, number, time, .. } in link.records() {
                let goes_on =
                    |(place, _): &(usize, u64)| sequences[*place].numbers.last().checked_add(1) == Some(*number);
                let Some(numbers) = Span::new(*number, *number) else { continue };
                let (place, first_block) = latest.get(source).copied().filter(goes_on).unwrap_or_else(|| {
                    let (node, source, times) = (header.node.clone(), source.clone(), [*time; 2]);
                    sequences.push(Sequence {
                        node,
                        provenance,
                        source,
                        numbers,
                        times,
                        witness: None,
                        is_recovered: false,
                        has_drops: false,
                        has_crash: false,
                    });
                    (sequences.len() - 1, header.number)
                });
                latest.insert(source, (place, first_block));
                let sequence = &mut sequences[place];
                sequence.numbers = Span::new(sequence.numbers.first(), *number).unwrap_or(numbers);
                sequence.times[1] = *time;
                sequence.witness = witness.map(|receipt| (receipt.auditor.name.clone(), receipt.time));
                sequence.is_recovered |= header.flags.has(Flags::RECOVERED);
                sequence.has_drops = last_drop >= first_block;
                sequence.has_crash = last_crash > first_block;
            }
        }
        sequences
    }

    /// For each link, the earliest receipt that ends with it or a later one.
    fn earliest_witnesses(&self) -> Vec<Option<&Receipt>> {
        let mut receipts = Vec::from_iter(self.receipts.iter().map(Signed::unchecked));
        receipts.sort_by_key(|receipt| receipt.blocks.last());
        let (mut earliest, mut witnesses) = (None::<&Receipt>, Vec::new());
        for link in self.links.iter().rev() {
            while let Some(receipt) = receipts.pop_if(|receipt| receipt.blocks.last() >= link.header().number) {
                earliest = earliest.filter(|it| it.time <= receipt.time).or(Some(receipt));
            }
            witnesses.push(earliest);
        }
        witnesses.reverse();
        witnesses
    }
}

impl Sequence {
    pub fn has_caveats(&self) -> bool {
        self.witness.is_none() || self.is_recovered || self.has_drops || self.has_crash
    }
}
