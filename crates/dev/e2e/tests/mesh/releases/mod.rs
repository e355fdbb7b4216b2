//! What earlier releases wrote and spoke.

pub(crate) mod fixtures;
pub(crate) mod upgrade;
