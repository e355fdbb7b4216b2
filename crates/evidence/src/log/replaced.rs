//! The event in which a node says that a file it follows was replaced, or written anew in place.

use alloc::string::String;

use serde::{Deserialize, Serialize};

use crate::Name;

/// One line of JSON in the node's own source. It comes before the first record of the new text.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename = "replaced")]
pub struct Replaced {
    pub source: Name,
    pub file: String,
    /// Whether lines that were sealed have changed. The block is then flagged rewritten.
    pub rewritten: bool,
    /// How many lines were sealed of the old text. 0 if that is not known.
    #[serde(default)]
    pub sealed_lines: u64,
    /// How many lines the new text had, if it is a form of the old one and is sealed from its beginning. Otherwise 0.
    #[serde(default)]
    pub new_lines: u64,
}

#[cfg(feature = "verifier")]
impl Replaced {
    pub fn parse(record: &[u8]) -> Option<Self> {
        // Serde writes a struct's tag, but does not check it.
        let event: serde_json::Value = serde_json::from_slice(record).ok()?;
        (event["event"] == "replaced").then(|| serde_json::from_value(event).ok())?
    }
}
