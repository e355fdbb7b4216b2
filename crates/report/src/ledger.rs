//! What the nodes' notes add up to.

use std::collections::BTreeMap;

use custos_evidence::encoding::{Version, decode_versioned};
use custos_evidence::note::Cursor;
use custos_evidence::{Error, NodeId};
use serde::{Deserialize, Serialize};

use crate::coverage::Coverage;
use crate::history::History;
use crate::hosts::Hosts;
use crate::log::Log;

/// Each cursor is saved with the facts that it stands for, so after a crash the nodes send exactly what an older copy
/// lacks.
#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    version: Version<2>,
    pub(crate) cursors: BTreeMap<NodeId, Cursor>,
    pub(crate) logs: BTreeMap<NodeId, Log>,
    pub(crate) history: History,
    pub(crate) hosts: Hosts,
    pub(crate) coverage: BTreeMap<NodeId, Coverage>,
}

/// As release 0.1 saved it, with every range in it.
#[derive(Serialize, Deserialize)]
struct FirstLedger {
    version: Version<1>,
    cursors: BTreeMap<NodeId, Cursor>,
    logs: BTreeMap<NodeId, Log>,
}

impl Ledger {
    /// Of any release. The ranges of an earlier one go to history in the usual way.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.first() != Some(&1) {
            return decode_versioned(bytes);
        }
        let FirstLedger { cursors, logs, .. } = decode_versioned(bytes)?;
        Ok(Self { version: Version, cursors, logs, history: History::empty(), ..Self::default() })
    }

    /// Whether it belongs to a history whose last writes have this number. No history at all has the number 0.
    pub fn goes_with(&self, written: u64) -> bool {
        self.history.goes_with(written)
    }
}
