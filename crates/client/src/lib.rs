//! Finding and fetching blocks, as a reader: a resumable stream of verified blocks and gaps.
//!
//! A [`survey::Reader`] surveys the fleet, and a [`download::Download`] then takes the blocks from their holders. Whom
//! it asks is decided in `custos_protocol::fetch`.

pub mod branch;
pub mod download;
pub mod forks;
pub mod gaps;
pub mod locate;
pub mod resume;
pub mod survey;
pub mod unread;
