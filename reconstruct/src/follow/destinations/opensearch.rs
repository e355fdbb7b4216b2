//! OpenSearch's bulk API. Each document is created under its id, so a repeat changes nothing.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use custos_evidence::Timestamp;
use custos_host::cli::terminal::time;
use serde::Deserialize;
use ureq::http::{Method, StatusCode, Uri};

use super::endpoint::{Endpoint, Fate, excerpt, send_in_halves};
use super::{Destination, Document, Refused};

const DEFAULT_INDEX: &str = "custos-{month}";
const MAPPINGS: &str = include_str!("../../../../deploy/opensearch/mappings.json");
const INDEXES_REMEMBERED: usize = 4096;

pub(crate) struct OpenSearch {
    endpoint: Endpoint,
    bulk: Uri,
    index: String,
    /// Those that it has tried to make.
    prepared: BTreeSet<String>,
    /// Earlier indexes that take no more. Their documents go to today's, or one late record would hold up all others.
    retired: BTreeSet<String>,
}

#[derive(Deserialize)]
struct BulkAnswer {
    items: Vec<BulkItem>,
}

#[derive(Deserialize)]
struct BulkItem {
    create: ItemResult,
}

#[derive(Deserialize)]
struct ItemResult {
    status: u16,
    #[serde(default)]
    error: ItemError,
}

#[derive(Default, Deserialize)]
struct ItemError {
    #[serde(rename = "type")]
    kind: String,
    reason: Option<String>,
}

impl OpenSearch {
    pub(crate) fn new(endpoint: Endpoint, index: Option<&str>) -> Result<Self> {
        let index = index.unwrap_or(DEFAULT_INDEX).trim().to_lowercase();
        let example = index_for(&index, Timestamp::default());
        let is_valid = example.len() <= 200
            && example.starts_with(|first: char| first.is_ascii_alphanumeric())
            && example.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it));
        ensure!(is_valid, "--index takes letters, digits, . _ - {{date}} and {{month}}, with a letter or digit first");
        let bulk = custos_web::with_path(&endpoint.base, "/_bulk?filter_path=items.*.status,items.*.error")?;
        Ok(Self { endpoint, bulk, index, prepared: BTreeSet::new(), retired: BTreeSet::new() })
    }

    /// Left to itself, OpenSearch would type each field by its first value, and one line that looks like a date would
    /// have all other text refused. It is no error if the index exists, is a data stream, or is not ours to make.
    fn prepare(&mut self, index: &str) -> Result<()> {
        if self.prepared.contains(index) {
            return Ok(());
        }
        let url = custos_web::parse_url(&format!("{}/{index}", self.endpoint.base.to_string().trim_end_matches('/')))?;
        let answer = self.endpoint.send(Method::PUT, &url, "application/json", MAPPINGS.as_bytes())?;
        if !matches!(answer.status, StatusCode::OK | StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN) {
            return Err(self.endpoint.failure(&answer));
        }
        if self.prepared.len() == INDEXES_REMEMBERED {
            self.prepared.clear();
        }
        self.prepared.insert(index.into());
        Ok(())
    }

    fn post(&mut self, documents: &[Document<'_>], refused: &mut Vec<Refused>) -> Result<Fate> {
        let (mut body, mut dated) = (Vec::new(), None);
        for Document { id, json, label } in documents {
            if dated.as_ref().is_none_or(|(time, _)| *time != label.time) {
                let own = Some(index_for(&self.index, label.time)).filter(|index| !self.retired.contains(index));
                let index = own.unwrap_or_else(|| index_for(&self.index, custos_host::now()));
                self.prepare(&index)?;
                dated = Some((label.time, index));
            }
            let index = dated.as_ref().map_or("", |(_, index)| index);
            writeln!(body, r#"{{"create":{{"_index":"{index}","_id":"{id}"}}}}"#)?;
            body.extend_from_slice(json);
            body.push(b'\n');
        }
        let answer = self.endpoint.send(Method::POST, &self.bulk, "application/x-ndjson", &body)?;
        match answer.status {
            StatusCode::OK => {}
            StatusCode::PAYLOAD_TOO_LARGE => return Ok(Fate::Refused(answer.describe())),
            _ => return Err(self.endpoint.failure(&answer)),
        }
        let items =
            serde_json::from_slice::<BulkAnswer>(&answer.body).ok().filter(|it| it.items.len() == documents.len());
        let items = items.context("that is no answer to a bulk request; check --opensearch")?.items;
        let (mut again, mut first_reason) = (Vec::new(), None);
        for (place, (document, BulkItem { create })) in documents.iter().zip(items).enumerate() {
            let ItemResult { status, error } = create;
            let reason =
                || excerpt(&format!("{status} {}: {}", error.kind, error.reason.as_deref().unwrap_or_default()));
            match status {
                // The second says that it has the document already.
                200..=299 | 409 => {}
                400 if error.is_the_documents_fault() => {
                    refused.push(Refused { document: document.json.into(), reason: reason() })
                }
                _ => {
                    let index = index_for(&self.index, document.label.time);
                    let takes_no_more = error.kind == "index_closed_exception"
                        || (status == 403 && error.kind == "cluster_block_exception");
                    if takes_no_more && index != index_for(&self.index, custos_host::now()) {
                        self.retired.insert(index);
                    }
                    again.push(place);
                    first_reason.get_or_insert_with(reason);
                }
            }
        }
        Ok(Fate::Answered { again, reason: format!("OpenSearch answered {}", first_reason.unwrap_or_default()) })
    }
}

impl Destination for OpenSearch {
    fn send(&mut self, _: &[u8], unsent: &mut Vec<Document<'_>>, refused: &mut Vec<Refused>) -> Result<()> {
        let sent = send_in_halves(unsent, refused, |documents, refused| self.post(documents, refused));
        // The server may come back without its indexes.
        sent.inspect_err(|_| self.prepared.clear())
    }
}

impl ItemError {
    /// A closed index, a lack of shards and a missing pipeline have the status 400 too, and can be mended.
    fn is_the_documents_fault(&self) -> bool {
        let says = |words| self.reason.as_ref().is_some_and(|reason| reason.contains(words));
        match self.kind.as_str() {
            "mapper_parsing_exception" | "document_parsing_exception" | "strict_dynamic_mapping_exception" => true,
            "illegal_argument_exception" => says("immense term") || says("mapper [") || says("DocValuesField"),
            _ => false,
        }
    }
}

/// A node's clock chooses the index, so a date that is far off goes to one index for all such.
fn index_for(pattern: &str, when: Timestamp) -> String {
    const DAY: std::time::Duration = std::time::Duration::from_secs(86_400);
    let now = custos_host::now();
    let is_likely = (now.minus(DAY * 366 * 10)..now.plus(DAY)).contains(&when);
    let date = time(if is_likely { when } else { Timestamp::default() }).replace('-', ".");
    pattern.replace("{date}", &date[..10]).replace("{month}", &date[..7])
}
