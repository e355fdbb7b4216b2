//! What members sign about one another: audits, findings, repairs and expiries.

pub mod audit;
#[cfg(feature = "verifier")]
pub mod finding;
#[cfg(feature = "verifier")]
pub mod note;
pub mod repair;
pub mod retention;
