//! What the collector has to tell, and the answers to its alerts.

pub(crate) mod alerts;
pub(crate) mod history;
pub(crate) mod report;
pub(crate) mod silence;
