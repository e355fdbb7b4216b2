//! The node machine: every decision of a node. Events and the time go in, and actions come out.
//!
//! Nothing here opens a socket, touches a disk, reads a clock or starts a thread. The daemon and the simulator drive
//! the same [`Node`], each with its own network and its own [`host::Host`]. Begin with [`machine`], then [`node`].

mod access;
pub mod audit;
pub mod coverage;
pub mod fetch;
pub mod host;
pub mod lifecycle;
pub mod lots;
pub mod machine;
pub mod node;
mod notes;
mod rate;
pub mod replication;
pub mod retention;
pub mod timing;
pub mod wire;
mod work;

pub use machine::{Limits, Machine, Now};
pub use node::Node;
pub use rate::{Buckets, Pacer, Rate};
