//! What a node's jobs run on. The daemon has a real enclave and real disks, and the simulator has them in memory.

use std::time::Duration;

use anyhow::Result;
use custos_enclave::{Gate, Refusal};
use custos_evidence::audit::{Loss, Receipt};
use custos_evidence::block::RecentBlocks;
use custos_evidence::finding::Finding;
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::lot::Lot;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::retention::Expiry;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Name, NodeId, Signed, SignedRoster, Span, Timestamp, Window};
use serde::{Deserialize, Serialize};

/// Whenever the [`crate::lifecycle::LogState`] changes, the host tells the machine, before the job's result arrives.
pub trait Host {
    fn wall_clock(&self) -> Timestamp;

    /// For calls that leave the open block alone.
    fn enclave(&self) -> Box<dyn Gate + '_>;
    fn set_roster(&self, roster: &SignedRoster) -> Result<(), Refusal>;
    fn take_receipt(&self, receipt: Signed<Receipt>) -> Result<(), Refusal>;

    /// Asks for a commit now, and gives the number of the last block that has any record.
    fn hurry(&self) -> u64;
    /// Adds a record of the node's own, has it committed now, and gives the number of its block.
    fn record_event(&self, event: &serde_json::Value, flags: Flags) -> Result<u64>;

    /// It may take minutes. If it fails, each later use of a shelf tries again.
    fn open_index(&self) -> Result<()>;
    /// The node's own blocks, and the lots of a backlog.
    fn log(&self) -> &dyn Shelf;
    /// Its peers' blocks, and its notes about them.
    fn replicas(&self) -> &dyn Shelf;

    /// Spares an auditor from hashing a block that it has just checked in another audit.
    fn recent_blocks(&self) -> Option<&RecentBlocks>;
    /// Gives back the memory that idle jobs keep.
    fn release_memory(&self) {}
}

/// Blocks and notes, in segments that are appended to and deleted whole.
///
/// An error is the disk's trouble, and says nothing of any block.
pub trait Shelf {
    /// The first step of a commit. The body is durable when this returns.
    fn begin_block(&self, number: u64, body: &[u8]) -> Result<()>;
    /// The last step of a commit. It needs no sync, because the sealed state holds this header until the next one.
    fn finish_block(&self, block: &StoredBlock<'_>) -> Result<()>;
    /// What a crash in the middle of a commit left at the end of the log, from block `first` on.
    fn unsigned_bodies(&self, first: u64) -> Result<UnsignedBodies>;

    fn ticket(&self) -> WriteTicket;
    /// Adds a whole block. It is durable only after [`Shelf::sync`].
    fn put(&self, block: &StoredBlock<'_>) -> Result<()>;
    fn sync(&self, ticket: &WriteTicket) -> Result<()>;
    /// The notes are durable when this returns.
    fn put_notes(&self, notes: &[Note]) -> Result<()>;
    fn put_note(&self, note: &Note) -> Result<()> {
        self.put_notes(std::slice::from_ref(note))
    }

    /// The encoded block; after a fork, the one stored first.
    fn read(&self, origin: &NodeId, number: u64) -> Result<Result<Vec<u8>, Loss>>;
    /// Up to `limit` different encoded blocks under this number.
    fn rivals(&self, origin: &NodeId, number: u64, limit: usize) -> Result<Vec<Vec<u8>>>;
    /// The header of each intact block under this number. There are several only after a fork.
    fn headers(&self, origin: &NodeId, number: u64) -> Result<Vec<SignedHeader>>;
    /// The header of the highest block that is listed, if that block is intact.
    fn highest_header(&self, origin: &NodeId) -> Result<Option<SignedHeader>>;
    /// The lowest block from `number` on that is listed.
    fn next_listed(&self, origin: &NodeId, number: u64) -> Result<Option<u64>>;
    /// The highest block below `number` that is listed.
    fn listed_below(&self, origin: &NodeId, number: u64) -> Result<Option<u64>>;
    /// From the lowest block with a record that is dated in the window to the highest.
    fn blocks_dated(&self, origin: &NodeId, window: Window) -> Result<Option<Span>>;
    /// The lowest block whose latest record is dated in the window.
    fn first_block_dated(&self, origin: &NodeId, window: Window) -> Result<Option<u64>>;

    /// The notes after `cursor`, up to the one that brings them to `bytes`, and the cursor after those. A cursor into
    /// segments that are gone starts over.
    fn notes_after(&self, cursor: Cursor, bytes: usize) -> Result<(Vec<Note>, Cursor)>;
    /// About `bytes` of the notes just before the one at `cursor`, or of the newest. There are none at the beginning.
    fn notes_before(&self, cursor: Option<Cursor>, bytes: usize) -> Result<EarlierNotes>;
    /// About `limit` receipts that end at block `from` or later, and where to go on if there are more.
    fn receipts(&self, origin: &NodeId, from: u64, limit: usize) -> Result<(Vec<Signed<Receipt>>, Option<u64>)>;
    /// Up to `limit` lots that end at block `from` or later, in that order.
    fn lots(&self, origin: &NodeId, from: u64, limit: usize) -> Result<Vec<Lot>>;
    /// The highest block with a receipt from `time` or before.
    fn signed_for_by(&self, origin: &NodeId, time: Timestamp) -> Result<Option<u64>>;
    /// Reads them one at a time, because each may hold a block.
    fn findings<'a>(&'a self, origin: &'a NodeId) -> Result<Box<dyn Iterator<Item = Finding> + 'a>>;
    /// The highest first.
    fn expiries<'a>(&'a self, origin: &'a NodeId) -> Result<Box<dyn Iterator<Item = Expiry> + 'a>>;

    /// The file system that the shelf is on.
    fn disk(&self) -> Result<Disk>;
    /// The size of the segments.
    fn bytes(&self) -> Result<u64>;
    /// The bytes that all generations of `origin` take here, with the notes about them.
    fn usage(&self, origin: &Name) -> Result<u64>;

    /// Lets the next write begin a new segment, so that the old contents of a quiet one can go too.
    fn close_segment_if_older(&self, age: Duration) -> Result<()>;
    /// Oldest first.
    fn closed_segments(&self) -> Result<Vec<Segment>>;
    /// Fails if a note is one that this release could not keep.
    fn visit(&self, segment: &Segment, visit: &mut dyn FnMut(Item<'_>)) -> Result<()>;
    /// The notes at the beginning of what follows `segment`. A receipt comes just after its blocks.
    fn notes_just_after(&self, segment: &Segment, bytes: usize) -> Result<Vec<Note>>;
    /// Deletes the segment, once what is wanted of it is durable in a newer one. Call [`Shelf::visit`] first.
    fn discard(&self, segment: &Segment, is_wanted: &mut dyn FnMut(&Item<'_>) -> bool) -> Result<()>;
}

/// Stored bodies that no header follows, by block number.
pub type UnsignedBodies = std::collections::BTreeMap<u64, Vec<u8>>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct EarlierNotes {
    /// In the order in which they were written.
    pub notes: Vec<Note>,
    /// The cursors at the first of them and at the last.
    pub ends: Option<[Cursor; 2]>,
}

/// Taken before some writes. [`Shelf::sync`] then vouches for all of them, or fails.
pub struct WriteTicket {
    /// How often the shelf had lost unsynced writes by then.
    pub mishaps: u64,
}

/// A segment that is no longer written to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    pub number: u64,
    /// Tells it from an earlier segment of the same number.
    pub salt: u64,
    pub bytes: u64,
    pub last_written: Timestamp,
}

#[expect(clippy::large_enum_variant, reason = "one item is in memory at a time")]
pub enum Item<'a> {
    Block(StoredBlock<'a>),
    Note(Note),
}

#[derive(Debug, Clone, Copy)]
pub struct Disk {
    pub size: u64,
    pub free: u64,
}
