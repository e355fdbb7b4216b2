//! From the sources into the enclave and onto the disk. It has threads of its own, and never waits for the machine.

pub(crate) mod bookmarks;
pub(crate) mod committer;
pub(crate) mod deadline;
pub(crate) mod delays;
pub(crate) mod logger;
pub(crate) mod open_block;
pub(crate) mod recorder;
pub(crate) mod source_worker;
pub(crate) mod sources;
pub(crate) mod urgency;
