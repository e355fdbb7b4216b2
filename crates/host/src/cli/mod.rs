//! The command line: what people type, and what a command prints.

pub(crate) mod escaping;
pub mod logging;
pub mod manuals;
pub mod terminal;
pub mod text;
pub mod when;
