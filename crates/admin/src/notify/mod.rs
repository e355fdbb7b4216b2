//! Telling people of alerts.

pub(crate) mod delivery;
pub(crate) mod destination;
pub(crate) mod notice;
pub(crate) mod webhook;
