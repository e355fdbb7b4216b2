//! A gateway's sealed records, and the invariants over their rows.
//!
//! The gateway applies each record to a [`Ledger`] once it is committed, and an investigator applies the same records
//! from a bundle. Checks and trimming happen at records of their own, so both find the same violations.

mod ledger;
mod record;
mod rules;

pub use ledger::{Coverage, Ledger};
pub use record::{Module, Record, Row, Rows, Stage, Violation};
