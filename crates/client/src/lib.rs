//! Finding and fetching blocks, as a reader: a resumable stream of verified blocks and gaps.
//!
//! A [`reader::Reader`] surveys the fleet, and a [`download::Download`] then takes the blocks from their holders. Whom
//! it asks is decided in `custos_protocol::fetch`.
//!
//! [`follow`] and [`archiver`] do that for every log, as it grows. What they share is in [`ongoing`].

pub mod archived;
pub mod archiver;
pub mod branch;
pub mod download;
pub mod follow;
pub mod forks;
pub mod gaps;
pub mod locate;
pub mod ongoing;
pub mod reader;
pub mod resume;
pub mod survey;
pub mod unread;
