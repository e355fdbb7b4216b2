//! Blocks, notes and sealed state on disk.
//!
//! Everything lives in append-only, fsynced segment files. The index only says where things are: sled for the newest
//! segment, and range files for the others. sled's `flush` is no fsync and it never gives space back, so the index holds
//! nothing that the segments cannot give again.

mod discard;
mod for_machine;
mod frame;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod index;
mod indexing;
mod lookup;
mod note_order;
mod notes;
mod ranges;
mod segments;
mod settling;
mod shelf;
mod state_file;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub use custos_protocol::host::{Item, Segment, UnsignedBodies, WriteTicket};
pub use shelf::Shelf;
pub use state_file::StateFile;

pub const LOG_DIR: &str = "log";
pub const REPLICAS_DIR: &str = "replicas";
pub const INDEX_DIR: &str = "index";

const SETTLE_AT_LEAST_EVERY: Duration = Duration::from_secs(60);

pub struct Store {
    /// The node's own blocks.
    pub log: Shelf,
    /// Its peers' blocks, and its notes about them.
    pub replicas: Shelf,
}

impl Store {
    /// Opens the store in a node's folder. The caller holds that folder's lock.
    pub fn open(dir: &Path) -> Result<Self> {
        let store = Self::open_for_writing(dir)?;
        store.open_index().map(|()| store)
    }

    /// Leaves out the index, which may have to be rebuilt. Reads wait for it, and the first
    /// hour's writes do not.
    pub fn open_for_writing(dir: &Path) -> Result<Self> {
        let index = Arc::new(index::Index::new(dir.join(INDEX_DIR)));
        let ranges_dir = dir.join(INDEX_DIR).join(index::RANGES_DIR);
        let shelf = |name: &str, tag| Shelf::open(dir.join(name), tag, Arc::clone(&index), ranges_dir.join(name));
        Ok(Self { log: shelf(LOG_DIR, b'L')?, replicas: shelf(REPLICAS_DIR, b'R')? })
    }

    /// If it fails, each later use of the store tries again.
    pub fn open_index(&self) -> Result<()> {
        self.log.database().and(self.replicas.database()).map(drop)
    }

    /// For a thread of its own. It moves each segment that is closed from sled to the range files, and never returns.
    pub fn keep_index_small(&self) -> ! {
        loop {
            self.log.index.wait_for_new_segment(SETTLE_AT_LEAST_EVERY);
            // It must not be the one to open the index, and there is nothing to move before that.
            let shelves = [&self.log, &self.replicas].into_iter().filter(|shelf| shelf.checked_database().is_some());
            for error in shelves.filter_map(|shelf| shelf.settle_index().err()) {
                tracing::debug!("closed segments stay in sled for now: {error:#}");
            }
        }
    }

    /// Lets the next start see whether anything has changed the index meanwhile. Nothing can be read after this.
    pub fn close_index(&self) -> Result<()> {
        self.log.index.close()
    }

    /// If the database panics, or takes longer than `patience` over one call, the index is removed and `on_stuck` is
    /// called on a thread of its own. From then on writes go on and reads fail, and only a new process can rebuild it.
    ///
    /// Call it once in a process, because it wraps the panic hook.
    pub fn watch_index(&self, patience: Duration, on_stuck: impl FnOnce() + Send + 'static) -> Result<()> {
        self.log.index.watch(patience, on_stuck)
    }
}
