//! What the collector remembers of a join token.

use custos_evidence::delegation::Scope;
use custos_evidence::{Name, PublicKey};
use serde::{Deserialize, Serialize};

/// What a token may do. The secret is not kept.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) key: PublicKey,
    pub(crate) scope: Scope,
    /// Where its hosts stand, whatever they say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) site: Option<Name>,
    pub(crate) hosts: u32,
    pub(crate) joined: Vec<Name>,
    pub(crate) by: String,
}
