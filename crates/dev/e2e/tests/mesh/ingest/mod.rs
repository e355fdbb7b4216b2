//! From the sources into the log.

pub(crate) mod protection;
pub(crate) mod rewrites;
pub(crate) mod sources;
pub(crate) mod streams;
pub(crate) mod system_tools;
pub(crate) mod volume;
