//! What each configured source is, and how far it has been read. It is committed in the state file with each block.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use custos_evidence::Name;
use custos_evidence::encoding::{Version, decode_versioned, encode};
use custos_sources::{Input, Positions};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Bookmarks {
    version: Version<1>,
    sources: BTreeMap<Name, Bookmark>,
    #[serde(skip)]
    has_changed: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Bookmark {
    /// Its inputs as JSON. A source that was removed has none, but goes on from its positions if it comes back.
    inputs: Option<String>,
    is_replayable: bool,
    positions: Positions,
}

impl Bookmarks {
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            Ok(Self::default())
        } else {
            decode_versioned(bytes).context("cannot read the sources' positions")
        }
    }

    pub(crate) fn encode_if_changed(&mut self) -> Option<Vec<u8>> {
        std::mem::take(&mut self.has_changed).then(|| encode(self))
    }

    pub(crate) fn positions(&self, source: &Name) -> Positions {
        self.sources.get(source).map(|bookmark| bookmark.positions.clone()).unwrap_or_default()
    }

    pub(crate) fn is_replayable(&self, source: &Name) -> bool {
        self.sources.get(source).is_some_and(|bookmark| bookmark.is_replayable)
    }

    pub(crate) fn advance(&mut self, source: &Name, changes: &[(Vec<u8>, Option<Vec<u8>>)]) {
        for (key, position) in changes {
            let positions = &mut self.sources.entry(source.clone()).or_default().positions;
            match position {
                Some(position) => positions.insert(key.clone(), position.clone()),
                None => positions.remove(key),
            };
            self.has_changed = true;
        }
    }

    /// Moves the position under `key` to `source`, from whichever source has it.
    pub(crate) fn claim(&mut self, source: &Name, key: &[u8]) {
        let position = self.sources.values_mut().find_map(|bookmark| bookmark.positions.remove(key));
        self.advance(source, &Vec::from_iter(position.map(|position| (key.to_vec(), Some(position)))));
    }

    /// Gives an event for each source that is new, changed or gone. So nobody can switch one off without a trace.
    pub(crate) fn declare(&mut self, sources: &BTreeMap<Name, Vec<Input>>) -> Vec<Value> {
        sources.keys().for_each(|name| _ = self.sources.entry(name.clone()).or_default());
        let mut events = Vec::new();
        for (name, bookmark) in &mut self.sources {
            let inputs = sources.get(name);
            let described = inputs.map(|inputs| json!(inputs).to_string());
            if std::mem::replace(&mut bookmark.inputs, described) != bookmark.inputs {
                bookmark.is_replayable = inputs.is_some_and(|inputs| inputs.iter().all(Input::is_replayable));
                events
                    .push(json!({"event": "source", "source": name, "inputs": inputs.map_or(&[][..], Vec::as_slice)}));
            }
        }
        self.has_changed |= !events.is_empty();
        events
    }
}
