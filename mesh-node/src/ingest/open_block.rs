//! The block that is being filled. The host keeps its body, and the enclave its hash.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use custos_enclave::{Committed, Gate, Refusal};
use custos_evidence::body::{FULL_BODY_BYTES, MAX_BODY_BYTES, Run, SALT_KEY_BYTES, push_length};
use custos_evidence::dropped::Dropped;
use custos_evidence::header::Flags;
use custos_evidence::{Name, Span, Timestamp};
use custos_sources::Batch;
use serde_json::json;

use crate::ingest::bookmarks::Bookmarks;
use crate::ingest::deadline::Records;

const MAX_BLOCK_AGE: Duration = Duration::from_secs(1);
/// Even a full block takes records from a source that has less than this in it. So a flood delays only itself.
const FAIR_SHARE_BYTES: usize = 64 << 10;
/// Up to here, which leaves room for the node's own events.
const CROWDED_BODY_BYTES: usize = MAX_BODY_BYTES - (1 << 20);

pub(crate) struct OpenBlock {
    pub(crate) enclave: Box<dyn Gate + Send>,
    pub(crate) bookmarks: Bookmarks,
    /// `None` while it has no record.
    pub(crate) commit_at: Option<Instant>,
    pub(crate) is_stopping: bool,
    number: u64,
    /// Room for the salt key, which the enclave gives out at the commit, and then the runs.
    body: Vec<u8>,
    flags: Flags,
    shares: BTreeMap<Name, Share>,
    /// The sources that are between two slices of a batch, and its size. The block cannot close before their positions
    /// have moved.
    unfinished: BTreeMap<Name, usize>,
    /// The committer is waiting for those, so no other batch of several slices may begin.
    is_closing: bool,
}

/// What one source has in the block.
#[derive(Default)]
struct Share {
    bytes: usize,
    /// As last stated in this block, so that each block tells by itself where its records came from.
    origin: Option<String>,
}

/// Signed, and still to be made durable.
pub(crate) struct ClosedBlock {
    pub(crate) committed: Committed,
    pub(crate) body: Vec<u8>,
    /// The sources' positions after its last records, if they differ from those of the block before.
    pub(crate) bookmarks: Option<Vec<u8>>,
}

impl OpenBlock {
    pub(crate) fn new(enclave: Box<dyn Gate + Send>, number: u64, bookmarks: Bookmarks) -> Self {
        let (body, shares) = (vec![0; SALT_KEY_BYTES], BTreeMap::new());
        Self {
            enclave,
            bookmarks,
            commit_at: None,
            is_stopping: false,
            number,
            body,
            flags: Flags::NONE,
            shares,
            unfinished: BTreeMap::new(),
            is_closing: false,
        }
    }

    pub(crate) fn last_with_records(&self) -> u64 {
        self.number - u64::from(self.commit_at.is_none())
    }

    pub(crate) fn must_wait(&self, source: &Name, batch: &Batch<'_>, slices: usize) -> bool {
        let taken = self.body.len() + self.unfinished.values().sum::<usize>();
        let is_modest = self.shares.get(source).is_none_or(|share| share.bytes < FAIR_SHARE_BYTES);
        let has_room = taken < FULL_BODY_BYTES || (is_modest && taken + size_of(batch) <= CROWDED_BODY_BYTES);
        let is_in_the_way = self.unfinished.contains_key(source) || (self.is_closing && slices > 1);
        let needs_room = batch.records.is_some() || batch.loss.is_some() || batch.replacement.is_some();
        (is_in_the_way || (needs_room && !has_room)) && !self.is_stopping
    }

    /// One slice of a batch. [`OpenBlock::end_batch`] follows the last, unless one fails.
    pub(crate) fn add_slice(
        &mut self,
        source: &Name,
        time: Timestamp,
        batch: &Batch<'_>,
        (lengths, data): Records<'_>,
    ) -> Result<Span, Refusal> {
        let before = self.body.len();
        self.unfinished.remove(source);
        if self.shares.get(source).and_then(|share| share.origin.as_deref()) != batch.origin {
            self.add_own(&json!({"event": "origin", "source": source, "from": batch.origin}))?;
            self.shares.entry(source.clone()).or_default().origin = batch.origin.map(Into::into);
        }
        let numbers = self.add(source, time, lengths, data)?;
        self.shares.entry(source.clone()).or_default().bytes += self.body.len() - before;
        Ok(numbers)
    }

    /// Keeps the block open, and room in it, until the source's next slice.
    pub(crate) fn hold_for(&mut self, source: &Name, batch: &Batch<'_>) {
        self.unfinished.insert(source.clone(), size_of(batch));
    }

    /// If it says no, it will say yes once the batches that have begun are in.
    pub(crate) fn may_close(&mut self) -> bool {
        self.is_closing = !self.unfinished.is_empty();
        !self.is_closing
    }

    /// The positions move only if all else went in.
    pub(crate) fn end_batch(&mut self, source: &Name, batch: &Batch<'_>) -> Result<(), Refusal> {
        let before = self.body.len();
        if let Some(loss) = &batch.loss {
            let (cause, detail) = (loss.cause.into(), loss.detail.clone());
            self.add_event(
                &json!(Dropped { source: source.clone(), records: loss.records, cause, detail }),
                Flags::DROPPED,
            )?;
        }
        if let Some(replacement) = &batch.replacement {
            let flags = Flags::NONE.with(Flags::REWRITTEN, replacement.rewritten);
            self.add_event(&json!(replacement.event(source)), flags)?;
        }
        self.shares.entry(source.clone()).or_default().bytes += self.body.len() - before;
        self.bookmarks.advance(source, &batch.positions);
        Ok(())
    }

    /// Makes the block due now.
    pub(crate) fn add_event(&mut self, event: &serde_json::Value, flags: Flags) -> Result<(), Refusal> {
        self.add_own(event)?;
        self.is_stopping = flags.has(Flags::STOP);
        self.flags = self.flags.with(flags, true);
        self.hurry();
        Ok(())
    }

    pub(crate) fn recover(&mut self, run: &Run<'_>) -> bool {
        !self.bookmarks.is_replayable(&run.source) && self.add(&run.source, run.time, run.lengths, run.data).is_ok()
    }

    pub(crate) fn hurry(&mut self) {
        self.commit_at = self.commit_at.map(|due| due.min(Instant::now()));
    }

    /// Has the enclave sign the block. `spare` becomes the next one's buffer.
    pub(crate) fn close(&mut self, mut spare: Vec<u8>) -> Result<ClosedBlock, Refusal> {
        let committed = self.enclave.commit(std::mem::take(&mut self.flags))?;
        spare.resize(SALT_KEY_BYTES, 0);
        let mut body = std::mem::replace(&mut self.body, spare);
        body[..SALT_KEY_BYTES].copy_from_slice(&committed.salt_key);
        (self.number, self.commit_at) = (self.number + 1, None);
        self.shares.clear();
        Ok(ClosedBlock { committed, body, bookmarks: self.bookmarks.encode_if_changed() })
    }

    pub(crate) fn add_own(&mut self, event: &serde_json::Value) -> Result<(), Refusal> {
        let (line, mut lengths) = (format!("{event}\n"), Vec::new());
        push_length(&mut lengths, line.len());
        self.add(&Name::own_source(), custos_host::now(), &lengths, line.as_bytes()).map(drop)
    }

    fn add(&mut self, source: &Name, time: Timestamp, lengths: &[u8], data: &[u8]) -> Result<Span, Refusal> {
        let numbers = self.enclave.append(custos_enclave::Batch { source: source.clone(), time, lengths, data })?;
        Run { source: source.clone(), first_number: numbers.first(), time, lengths, data }.append_to(&mut self.body);
        self.commit_at.get_or_insert_with(|| Instant::now() + MAX_BLOCK_AGE);
        if self.body.len() >= FULL_BODY_BYTES {
            self.hurry();
        }
        Ok(numbers)
    }
}

fn size_of(batch: &Batch<'_>) -> usize {
    batch.records.map_or(0, |(lengths, data)| lengths.len() + data.len())
}

#[cfg(test)]
mod tests {
    use custos_evidence::body;
    use custos_testkit::{TIME, TestFleet, name};

    use super::*;

    fn open_block() -> OpenBlock {
        let mut node = TestFleet::of_peers(2, 1).nodes.remove(0);
        let number = node.enclave.progress().unwrap().head + 1;
        OpenBlock::new(node.enclave, number, Bookmarks::default())
    }

    fn try_add(open: &mut OpenBlock, source: &str, size: usize, origin: Option<&str>) -> bool {
        let (mut lengths, data) = (Vec::new(), vec![b'x'; size]);
        push_length(&mut lengths, size);
        let batch = Batch { records: Some((&lengths, &data)), origin, ..Batch::default() };
        !open.must_wait(&name(source), &batch, 1)
            && open.add_slice(&name(source), TIME, &batch, (&lengths, &data)).map(|_| true).unwrap()
    }

    #[test]
    fn a_block_that_one_source_has_filled_still_takes_the_others_and_then_a_stop() {
        let mut open = open_block();
        while try_add(&mut open, "flood", 100_000, None) {}
        assert!((0..500).all(|_| try_add(&mut open, "quiet", 100, None)));
        assert!(!try_add(&mut open, "flood", 1, None));
        let admitted = (0..100).filter(|index| try_add(&mut open, &format!("large-{index}"), 1 << 20, None));
        assert_eq!(admitted.count(), 2);
        open.add_event(&json!({"event": "stop"}), Flags::STOP).unwrap();
    }

    #[test]
    fn between_two_slices_of_a_batch_other_sources_get_in_and_the_block_stays_open() {
        let (mut open, batch) = (open_block(), Batch::default());
        open.hold_for(&name("long"), &batch);
        assert!(!try_add(&mut open, "long", 1, None) && !open.must_wait(&name("other"), &batch, 2));
        assert!(!open.may_close() && open.must_wait(&name("other"), &batch, 2) && try_add(&mut open, "other", 1, None));
        open.add_slice(&name("long"), TIME, &batch, (&[1], b"x")).unwrap();
        assert!(open.may_close() && !open.must_wait(&name("other"), &batch, 2));
    }

    #[test]
    fn an_origin_is_stated_when_it_changes_and_again_in_each_block() {
        let mut open = open_block();
        let mut stated = |origins: &[Option<&str>]| {
            assert!(origins.iter().all(|origin| try_add(&mut open, "app", 1, *origin)));
            let closed = open.close(Vec::new()).unwrap();
            open.enclave.confirm().unwrap();
            let own = body::parse(&closed.body).unwrap().1.map(Result::unwrap).filter(|run| run.source.is_own_source());
            own.map(|run| serde_json::from_slice::<serde_json::Value>(run.data).unwrap()["from"].take())
                .collect::<Vec<_>>()
        };
        assert_eq!(stated(&[None, Some("a"), Some("a"), None, Some("b")]), [json!("a"), json!(null), json!("b")]);
        assert_eq!(stated(&[Some("b")]), [json!("b")]);
    }
}
