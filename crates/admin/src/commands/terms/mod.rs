//! The fleet's parameters and terms.

pub(crate) mod placement;
pub(crate) mod required_sources;
pub(crate) mod retention;
pub(crate) mod set;
