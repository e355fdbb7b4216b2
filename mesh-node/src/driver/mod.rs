//! The daemon around the node machine. It decides nothing about peers.

pub(crate) mod daemon;
pub(crate) mod jobs;
pub(crate) mod requests;
pub(crate) mod running;
pub(crate) mod stuck_index;
