//! What the collector remembers of a join token.

use custos_evidence::delegation::Scope;
use custos_evidence::pass::Purpose;
use custos_evidence::{Name, PublicKey};
use serde::{Deserialize, Serialize};

const EPHEMERAL_HOSTS_NAMED: usize = 6;

/// What a token may do. The secret is not kept.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) key: PublicKey,
    pub(crate) scope: Scope,
    /// Where its hosts stand, whatever they say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) site: Option<Name>,
    pub(crate) hosts: u32,
    /// Of a token for ephemeral hosts, only the latest.
    pub(crate) joined: Vec<Name>,
    pub(crate) by: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) purpose: Option<Purpose>,
    /// The hosts that have dropped out of `joined`.
    #[serde(default)]
    pub(crate) joined_earlier: u32,
}

impl Grant {
    pub(crate) fn uses(&self) -> u32 {
        self.joined_earlier.saturating_add(self.joined.len() as u32)
    }

    pub(crate) fn is_used_up(&self) -> bool {
        self.uses() >= self.hosts
    }

    pub(crate) fn count_use(&mut self, name: &Name) {
        self.joined.push(name.clone());
        if self.purpose.is_some() && self.joined.len() > EPHEMERAL_HOSTS_NAMED {
            self.joined.remove(0);
            self.joined_earlier += 1;
        }
    }
}
