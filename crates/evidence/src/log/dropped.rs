//! The event in which a node says that a source lost records before they could be sealed.

use alloc::string::String;

use serde::{Deserialize, Serialize};

use crate::Name;

/// One line of JSON in the node's own source, in a block that is flagged as holding it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename = "dropped")]
pub struct Dropped {
    pub source: Name,
    /// `None` if nobody can know how many, or whether there were any.
    pub records: Option<u64>,
    /// A word for programs. Later releases may add others.
    pub cause: String,
    pub detail: String,
}

#[cfg(feature = "verifier")]
impl Dropped {
    pub fn parse(record: &[u8]) -> Option<Self> {
        // Serde writes a struct's tag, but does not check it.
        let event: serde_json::Value = serde_json::from_slice(record).ok()?;
        (event["event"] == "dropped").then(|| serde_json::from_value(event).ok())?
    }
}
