//! A bundle: one node's blocks with everything needed to check them offline.
//!
//! The file is [`MAGIC`], a version byte, and [`Entry`] values, each after its length as four big-endian bytes.
//! [`Verifier`] takes the entries in order, in constant memory.

mod account;
mod ahead;
mod in_window;
mod numbering;
mod verdict;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

pub use account::{Account, ClosingHead, Gap, LogAccount, SealedDrop, SourceAccount, Witness};
pub use ahead::{Prechecked, Prechecker};
pub use in_window::InWindow;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
pub use verdict::{End, Verdict};

use self::ahead::Found;
use crate::audit::{Receipt, SignedHead};
use crate::block::{MAX_BLOCK_BYTES, VerifiedBlock};
use crate::block_key::ChainCache;
use crate::encoding::{Version, decode, decode_versioned, encode};
use crate::finding::Finding;
use crate::retention::Expiry;
use crate::{Digest, Error, Fleet, Name, NodeId, SecretKey, Signed, Span, Statement, Timestamp, Window, stored};

type BundleVersion = Version<1>;

pub const MAGIC: &[u8; 14] = b"custos-bundle\n";
pub const PREAMBLE_BYTES: usize = MAGIC.len() + 1;
/// Room for a finding around the largest block.
pub const MAX_ENTRY_BYTES: usize = MAX_BLOCK_BYTES + (64 << 10);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "one entry is in memory at a time")]
pub enum Entry<'a> {
    /// First, and only once.
    Roster(#[serde(with = "serde_bytes")] &'a [u8]),
    /// Begins the part for one key generation, at block `first`.
    Log {
        node: NodeId,
        first: u64,
    },
    /// The next block, encoded.
    Block(#[serde(with = "serde_bytes")] &'a [u8]),
    /// The next blocks, which the reader could not get.
    Gap {
        blocks: Span,
        cause: GapCause,
    },
    /// A receipt whose range ends with the block before this entry.
    Receipt(Signed<Receipt>),
    Finding(Finding),
    /// The node's head, which is the block before this entry.
    Head(SignedHead),
    /// Last, and only once.
    Seal(Signed<Seal>),
    /// The quote and collateral that the roster names for this log's generation, encoded.
    Attestation(#[serde(with = "serde_bytes")] &'a [u8]),
    /// Shows that the blocks up to one were past the roster's retention when the bundle was sealed.
    Expiry(Expiry),
    /// What the reader asked for. At most once, and before the first log.
    Inquiry(Inquiry),
    /// The reader's word that the window reaches past all that is known of this log.
    OpenEnd,
}

impl Entry<'_> {
    /// Comes once, before the first entry of version 2. A bundle is written as it is fetched, perhaps to a pipe, so its
    /// preamble cannot say. To release 0.1 this is a block of a newer format, which it refuses by name.
    pub const VERSION_2: Entry<'static> = Entry::Block(&[2]);

    pub fn is_of_version_2(&self) -> bool {
        match self {
            Self::Finding(finding) => finding.is_of_version_2(),
            other => matches!(other, Self::Gap { cause: GapCause::Unreadable, .. }),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inquiry {
    /// Whether only a part of the log was asked for.
    pub is_partial: bool,
    pub window: Option<Window>,
    pub compromised_at: Option<Timestamp>,
}

/// What an entry has turned out to be, for a caller that wants more than the verdict.
pub enum Checked {
    Block(Box<VerifiedBlock>),
    Receipt(Box<Signed<Receipt>>),
    Other,
}

/// The reader's word for why blocks are absent. If they are lost, tampered or expired, a finding or an expiry that
/// covers the gap must come before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GapCause {
    /// No node that answered holds them, and some nodes did not answer.
    HolderOffline,
    /// Every node answered, and none holds a good copy.
    NoCopy,
    /// The origin declared them lost.
    Lost,
    /// The origin vouched for an altered block.
    Tampered,
    /// They were past the roster's retention.
    Expired,
    /// Their envelopes do not give their keys.
    Unreadable,
}

/// The reader's signature over every byte before it, so that not even a gap or a receipt can be dropped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seal {
    pub reader: Name,
    pub time: Timestamp,
    pub contents: Digest,
}

impl Statement for Seal {
    const TAG: &'static str = "custos/bundle";
    type Version = Version<1>;
}

/// Turns entries into the bytes of a bundle.
pub struct Encoder(Sha256);

impl Encoder {
    /// Also gives the bytes that open the file.
    pub fn begin() -> (Self, Vec<u8>) {
        let preamble = [MAGIC.as_slice(), &encode(&BundleVersion::default())].concat();
        (Self(Sha256::new_with_prefix(&preamble)), preamble)
    }

    pub fn entry(&mut self, entry: &Entry<'_>) -> Vec<u8> {
        let encoded = encode(entry);
        let framed = [(encoded.len() as u32).to_be_bytes().as_slice(), &encoded].concat();
        self.0.update(&framed);
        framed
    }

    pub fn seal(mut self, reader: Name, time: Timestamp, key: &SecretKey) -> Vec<u8> {
        let contents = Digest(self.0.clone().finalize().into());
        self.entry(&Entry::Seal(Signed::new(Seal { reader, time, contents }, key)))
    }
}

/// Call [`Verifier::begin`], then [`Verifier::entry`] for each entry, then [`Verifier::finish`].
pub struct Verifier {
    fleet_id: Option<Digest>,
    contents: Sha256,
    fleet: Option<Arc<Fleet>>,
    roster_file: Vec<u8>,
    account: Account,
    seal: Option<Seal>,
    is_of_version_2: bool,
    cache: ChainCache,
}

impl Verifier {
    /// With no `fleet_id` it takes the bundle's own word for its fleet, and shows only that the bundle is consistent.
    pub fn begin(preamble: &[u8], fleet_id: impl Into<Option<Digest>>) -> Result<Self, Error> {
        let fleet_id = fleet_id.into();
        let version = preamble.strip_prefix(MAGIC).ok_or_else(|| Error::invalid("it is not a Custos bundle"))?;
        decode_versioned::<BundleVersion>(version)?;
        let contents = Sha256::new_with_prefix(preamble);
        Ok(Self {
            fleet_id,
            contents,
            fleet: None,
            roster_file: Vec::new(),
            account: Account::default(),
            seal: None,
            is_of_version_2: false,
            cache: Default::default(),
        })
    }

    /// `None` until the roster has come.
    pub fn prechecker(&self) -> Option<Prechecker> {
        Some(Prechecker { fleet: Arc::clone(self.fleet.as_ref()?), cache: ChainCache::default() })
    }

    pub fn entry(&mut self, encoded: &[u8]) -> Result<Checked, Error> {
        self.take(encoded, None)
    }

    /// The same as [`Verifier::entry`] gives.
    pub fn prechecked_entry(&mut self, Prechecked { encoded, found }: Prechecked) -> Result<Checked, Error> {
        let is_ours = |fleet: &Arc<Fleet>| self.fleet.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, fleet));
        self.take(&encoded, found.filter(|(fleet, _)| is_ours(fleet)).map(|(_, found)| found))
    }

    fn take(&mut self, encoded: &[u8], found: Option<Found>) -> Result<Checked, Error> {
        if self.seal.is_some() {
            return Err(Error::invalid("something follows its seal"));
        }
        let (entry, mut checked) = (decode::<Entry<'_>>(encoded)?, Checked::Other);
        if entry.is_of_version_2() && !self.is_of_version_2 {
            return Err(Error::invalid("it has evidence of version 2, and does not say so"));
        }
        match (&self.fleet, entry) {
            (None, Entry::Roster(roster)) => {
                let id = self.fleet_id.map_or_else(|| Fleet::claimed_id(roster), Ok)?;
                self.fleet = Some(Arc::new(Fleet::open_as_evidence(roster, &id)?));
                self.roster_file = roster.into();
            }
            (None, _) | (_, Entry::Roster(_)) => return Err(Error::invalid("it must open with its one roster")),
            (Some(fleet), Entry::Log { node, first }) => self.account.begin_log(node, first, fleet)?,
            (Some(fleet), Entry::Attestation(encoded)) => self.account.add_attestation(encoded, fleet)?,
            (Some(_), entry) if entry == Entry::VERSION_2 => {
                self.account.next_block()?;
                if core::mem::replace(&mut self.is_of_version_2, true) {
                    return Err(Error::invalid("it states its version twice"));
                }
            }
            (Some(_), Entry::Block(block)) if stored::is_encrypted(block) => {
                return Err(Error::invalid("it holds an encrypted block"));
            }
            (Some(fleet), Entry::Block(block)) => {
                let (node, number) = self.account.next_block()?;
                // The account checks that it is the block that has to come.
                let block = match found {
                    Some(Found::Block(block)) => block,
                    _ => Box::new(VerifiedBlock::verify(block, node, number, fleet, &mut self.cache)?),
                };
                self.account.add_block(&block)?;
                checked = Checked::Block(block);
            }
            (Some(_), Entry::Gap { blocks, cause }) => self.account.add_gap(blocks, cause)?,
            (Some(fleet), Entry::Receipt(receipt)) => {
                let is_signed = matches!(found, Some(Found::ReceiptIsSigned));
                self.account.add_receipt(if is_signed { receipt.unchecked() } else { receipt.verify(fleet)? })?;
                checked = Checked::Receipt(Box::new(receipt));
            }
            (Some(_), Entry::Inquiry(inquiry)) => self.account.set_inquiry(inquiry)?,
            (Some(_), Entry::OpenEnd) => self.account.add_open_end()?,
            (Some(fleet), Entry::Finding(finding)) => {
                self.account.add_finding(finding.verify(fleet, &mut self.cache)?)?;
            }
            (Some(fleet), Entry::Expiry(expiry)) => {
                // The seal will tell the time.
                expiry.verify(fleet, Timestamp(u64::MAX), &mut self.cache)?;
                self.account.add_expiry(expiry)?;
            }
            (Some(fleet), Entry::Head(head)) => self.account.add_head(head.verify(fleet, &mut self.cache)?)?,
            (Some(fleet), Entry::Seal(seal)) => {
                let reader = fleet.roster().readers.iter().find(|reader| reader.name == seal.unchecked().reader);
                let reader = reader.filter(|reader| !reader.revoked);
                let seal = seal.verify_with(&reader.ok_or_else(|| Error::invalid("no reader sealed it"))?.key)?;
                if seal.contents.0 != <[u8; 32]>::from(self.contents.clone().finalize()) {
                    return Err(Error::invalid("its contents changed after it was sealed"));
                }
                if !self.account.logs.iter().flat_map(|log| &log.expiry).all(|it| it.is_due(fleet, seal.time)) {
                    return Err(Error::invalid("it calls blocks expired that were still to be kept"));
                }
                self.account.doubt_expiries(&fleet.roster().retention, seal.time);
                self.seal = Some(seal.clone());
            }
        }
        self.contents.update((encoded.len() as u32).to_be_bytes());
        self.contents.update(encoded);
        Ok(checked)
    }

    /// The fleet and its roster file, once that entry has come.
    pub fn roster(&self) -> Option<(&Fleet, &[u8])> {
        self.fleet.as_deref().map(|fleet| (fleet, self.roster_file.as_slice()))
    }

    pub fn finish(self) -> Result<(Account, Seal), Error> {
        let seal = self.seal.ok_or_else(|| Error::invalid("it is cut short: its seal is missing"))?;
        Ok((self.account, seal))
    }
}
