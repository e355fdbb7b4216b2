//! Documents in the Elastic Common Schema: one for each audit event, and one for each other record.

mod audit;
mod events;

use base64::Engine;
use custos_evidence::{NodeId, Timestamp};
use custos_host::cli::when::precise;
pub(crate) use events::{Event, OpenEvents};
use serde_json::{Value, json};

use crate::provenance::Provenance;

const ECS_VERSION: &str = "8.11.0";

impl Event {
    pub(crate) fn document(&self, log: &NodeId) -> Value {
        let Provenance { block, source, number, from, time, is_late, .. } = &self.first;
        let bytes = Vec::from_iter(self.records.iter().flat_map(|record| record.iter().copied()));
        let lines = Vec::from_iter(self.records.iter().map(|it| String::from_utf8_lossy(it.trim_ascii_end())));
        let mut document = base(log, &self.id(), self.time(), &lines.join("\n"));
        document["event"]["kind"] = "event".into();
        document["event"]["created"] = precise(*time).into();
        document["event"]["dataset"] = format!("custos.{source}").into();
        document["custos"] = json!({
            "type": "record",
            "generation": log.generation,
            "block": block,
            "source": source,
            "number": number,
            "records": self.records.len(),
        });
        set(&mut document, "custos.from", from.as_deref());
        set(&mut document, "custos.late", is_late.then_some(true));
        set(&mut document, "log.file.path", from.as_deref().filter(|from| from.starts_with('/')));
        let is_binary = str::from_utf8(&bytes).is_err();
        set(&mut document, "custos.base64", is_binary.then(|| base64::engine::general_purpose::STANDARD.encode(bytes)));
        audit::describe(&self.records, &mut document);
        document
    }
}

/// A gap, a drop or a finding. `fields` go under `custos`.
pub(crate) fn alert(log: &NodeId, id: &str, time: Timestamp, message: &str, fields: Value) -> Value {
    let mut document = base(log, id, time, message);
    document["event"]["kind"] = "alert".into();
    document["event"]["dataset"] = "custos.integrity".into();
    document["event"]["action"] = fields["type"].clone();
    document["custos"] = fields;
    document
}

fn base(log: &NodeId, id: &str, time: Timestamp, message: &str) -> Value {
    json!({
        "@timestamp": precise(time),
        "ecs": {"version": ECS_VERSION},
        "event": {"id": id},
        "host": {"name": log.name},
        "message": message,
    })
}

/// `path` is a field's full name, with its dots.
fn set(document: &mut Value, path: &str, value: Option<impl Into<Value>>) {
    if let Some(value) = value {
        *path.split('.').fold(document, |object, name| &mut object[name]) = value.into();
    }
}
