//! Logs that flow on: `follow`, its destinations, and the archive.

mod archiving;
mod destinations;
mod following;
mod servers;

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use crate::support::harness::{Mesh, json_lines, wait_for};

pub(crate) const FOLLOW: &str = "custos-reconstruct follow --dir admin --state state";

impl Mesh {
    pub(crate) fn start_follower(&mut self, flags: &str) {
        self.spawn_as("follower", &mut self.command(&format!("{FOLLOW} {flags}")));
    }

    /// What is in a file of JSON lines so far, without repeats.
    fn documents(&self, file: &str) -> Vec<Value> {
        let lines = fs::read(self.path(file)).unwrap_or_default();
        let whole = lines.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        without_repeats(json_lines(&lines[..whole]))
    }

    #[track_caller]
    fn wait_for_document(&self, what: &str, is_it: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || self.documents("out").into_iter().find(&is_it))
    }

    #[track_caller]
    fn wait_for_text(&self, text: &str) -> Value {
        self.wait_for_document(text, |document| document["text"] == text)
    }
}

fn without_repeats(mut documents: Vec<Value>) -> Vec<Value> {
    let mut ids = BTreeSet::new();
    documents.retain(|it| ids.insert(it["id"].as_str().or(it["event"]["id"].as_str()).unwrap().to_owned()));
    documents
}

/// Of one node's source, in the order in which it came.
fn text_of(documents: &[Value], node: &str, source: &str) -> String {
    let records = documents.iter().filter(|it| it["type"] == "record" && it["node"] == node && it["source"] == source);
    records.map(|record| record["text"].as_str().unwrap()).collect()
}
