//! Other nodes' blocks: taking them in, having room for them, giving them out, and copying them on a collector's order.

mod chain;
mod intake;
mod repair;
mod room;
mod serving;

pub use chain::{Chain, Held};
pub(crate) use intake::Intake;
pub(crate) use repair::obey;
pub use room::{Room, Share, Storage};
pub(crate) use serving::{PageSize, Reads, read_run, serve};
