//! A shelf as the node machine's jobs see it. The trait says what each method promises.

use std::time::Duration;

use anyhow::{Context, Result};
use custos_evidence::audit::{Loss, Receipt};
use custos_evidence::finding::Finding;
use custos_evidence::header::SignedHeader;
use custos_evidence::lot::Lot;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::retention::Expiry;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Name, NodeId, Signed, Span, Timestamp, Window};
use custos_protocol::host::{self, Disk, EarlierNotes, Item, Segment, UnsignedBodies, WriteTicket};

use crate::shelf::Shelf;

/// Each of these is the shelf's own method of the same name.
macro_rules! forward {
    ($(fn $method:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $method(&self, $($argument: $type),*) -> $result {
            Shelf::$method(self, $($argument),*)
        })*
    };
}

impl host::Shelf for Shelf {
    forward! {
        fn begin_block(number: u64, body: &[u8]) -> Result<()>;
        fn finish_block(block: &StoredBlock<'_>) -> Result<()>;
        fn unsigned_bodies(first: u64) -> Result<UnsignedBodies>;
        fn ticket() -> WriteTicket;
        fn put(block: &StoredBlock<'_>) -> Result<()>;
        fn sync(ticket: &WriteTicket) -> Result<()>;
        fn put_notes(notes: &[Note]) -> Result<()>;
        fn read(origin: &NodeId, number: u64) -> Result<Result<Vec<u8>, Loss>>;
        fn rivals(origin: &NodeId, number: u64, limit: usize) -> Result<Vec<Vec<u8>>>;
        fn headers(origin: &NodeId, number: u64) -> Result<Vec<SignedHeader>>;
        fn highest_header(origin: &NodeId) -> Result<Option<SignedHeader>>;
        fn next_listed(origin: &NodeId, number: u64) -> Result<Option<u64>>;
        fn listed_below(origin: &NodeId, number: u64) -> Result<Option<u64>>;
        fn blocks_dated(origin: &NodeId, window: Window) -> Result<Option<Span>>;
        fn first_block_dated(origin: &NodeId, window: Window) -> Result<Option<u64>>;
        fn notes_after(cursor: Cursor, bytes: usize) -> Result<(Vec<Note>, Cursor)>;
        fn receipts(origin: &NodeId, from: u64, limit: usize) -> Result<(Vec<Signed<Receipt>>, Option<u64>)>;
        fn lots(origin: &NodeId, from: u64, limit: usize) -> Result<Vec<Lot>>;
        fn signed_for_by(origin: &NodeId, time: Timestamp) -> Result<Option<u64>>;
        fn notes_before(cursor: Option<Cursor>, bytes: usize) -> Result<EarlierNotes>;
        fn bytes() -> Result<u64>;
        fn usage(origin: &Name) -> Result<u64>;
        fn close_segment_if_older(age: Duration) -> Result<()>;
        fn closed_segments() -> Result<Vec<Segment>>;
        fn visit(segment: &Segment, visit: &mut dyn FnMut(Item<'_>)) -> Result<()>;
        fn notes_just_after(segment: &Segment, bytes: usize) -> Result<Vec<Note>>;
        fn discard(segment: &Segment, is_wanted: &mut dyn FnMut(&Item<'_>) -> bool) -> Result<()>;
    }

    fn findings<'a>(&'a self, origin: &'a NodeId) -> Result<Box<dyn Iterator<Item = Finding> + 'a>> {
        Ok(Box::new(Shelf::findings(self, origin)?))
    }

    fn expiries<'a>(&'a self, origin: &'a NodeId) -> Result<Box<dyn Iterator<Item = Expiry> + 'a>> {
        Ok(Box::new(Shelf::expiries(self, origin)?))
    }

    /// The shelf's folder may be a disk of its own, or may have been removed.
    fn disk(&self) -> Result<Disk> {
        let stats =
            rustix::fs::statvfs(&self.dir).or_else(|_| rustix::fs::statvfs(self.dir.parent().unwrap_or(&self.dir)));
        let stats = stats.context("cannot learn how full the disk is")?;
        Ok(match stats.f_blocks.saturating_mul(stats.f_frsize) {
            // Some file systems do not say.
            0 => Disk { size: u64::MAX, free: u64::MAX },
            size => Disk { size, free: stats.f_bavail.saturating_mul(stats.f_frsize) },
        })
    }
}
