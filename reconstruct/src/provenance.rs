//! Each record's id, and the file or sender that it came from.

use std::collections::BTreeMap;

use custos_evidence::body::Run;
use custos_evidence::header::Header;
use custos_evidence::{Name, Statement, Timestamp};
use serde::{Deserialize, Serialize};

/// Where a record is in the sealed log.
#[derive(Serialize, Deserialize)]
pub(crate) struct Provenance {
    pub(crate) id: String,
    pub(crate) block: u64,
    pub(crate) source: Name,
    pub(crate) number: u64,
    pub(crate) from: Option<String>,
    pub(crate) time: Timestamp,
    pub(crate) is_late: bool,
}

/// Goes through one block's records.
pub(crate) struct Tracker {
    block: u64,
    origins: BTreeMap<Name, String>,
    /// That of the last record. It has the block's hash, so two branches of a fork never share one.
    id: String,
    id_prefix_length: usize,
    records: u64,
}

/// The node's word on where a source's next records in the block are from.
#[derive(Deserialize)]
struct OriginEvent {
    event: String,
    source: Name,
    from: Option<String>,
}

impl Tracker {
    pub(crate) fn new(header: &Header) -> Self {
        let (node, hash) = (&header.node, hex::encode(&header.digest().0[..12]));
        let id = format!("{}/{}/{}-{hash}/", node.name, node.generation, header.number);
        Self { block: header.number, origins: BTreeMap::new(), id_prefix_length: id.len(), id, records: 0 }
    }

    /// Call it for every record, in order.
    pub(crate) fn advance(&mut self, source: &Name, record: &[u8]) {
        self.records += 1;
        self.id.truncate(self.id_prefix_length);
        self.id.push_str(itoa::Buffer::new().format(self.records));
        let event = source.is_own_source().then(|| serde_json::from_slice::<OriginEvent>(record).ok()).flatten();
        if let Some(OriginEvent { source, from, .. }) = event.filter(|it| it.event == "origin") {
            self.origins.remove(&source);
            self.origins.extend(from.map(|from| (source, from)));
        }
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(crate) fn origin_of(&self, source: &Name) -> Option<&String> {
        self.origins.get(source)
    }

    pub(crate) fn provenance(&self, run: &Run<'_>, number: u64, is_late: bool) -> Provenance {
        let (id, from) = (self.id.clone(), self.origin_of(&run.source).cloned());
        Provenance { id, block: self.block, source: run.source.clone(), number, from, time: run.time, is_late }
    }
}
