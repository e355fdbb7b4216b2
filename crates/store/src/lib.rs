//! Blocks, notes and sealed state on disk.
//!
//! Everything lives in append-only, fsynced segment files. sled only says where things are: its `flush` is no fsync
//! and it never gives space back, so it holds nothing that the segments cannot give again.

mod discard;
mod for_machine;
mod frame;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod index;
mod indexing;
mod notes;
mod segments;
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

    /// Leaves out the index, which takes longer to open the more it holds. Reads wait for it, and the first
    /// hour's writes do not.
    pub fn open_for_writing(dir: &Path) -> Result<Self> {
        let index = Arc::new(index::Index::new(dir.join(INDEX_DIR)));
        Ok(Self {
            log: Shelf::open(dir.join(LOG_DIR), b'L', Arc::clone(&index))?,
            replicas: Shelf::open(dir.join(REPLICAS_DIR), b'R', index)?,
        })
    }

    /// If it fails, each later use of the store tries again.
    pub fn open_index(&self) -> Result<()> {
        self.log.database().and(self.replicas.database()).map(drop)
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
