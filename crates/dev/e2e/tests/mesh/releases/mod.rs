//! What earlier releases wrote and spoke.

pub(crate) mod fixtures;
mod killed_migrations;
pub(crate) mod upgrade;
