//! OTLP over HTTP, in its JSON encoding. Each document is the body of a log record.

use anyhow::Result;
use serde_json::{Value, json};
use ureq::http::{Method, StatusCode, Uri};

use super::endpoint::{Answer, Endpoint, Fate, excerpt, send_in_halves};
use super::{Destination, Document, Refused};

/// The severity's number and name for a record, and for a gap, a drop or a finding.
const SEVERITIES: [(u8, &str); 2] = [(9, "INFO"), (13, "WARN")];

pub(crate) struct Otlp {
    endpoint: Endpoint,
    url: Uri,
}

impl Otlp {
    pub(crate) fn new(endpoint: Endpoint) -> Result<Self> {
        Ok(Self { url: custos_web::with_path(&endpoint.base, "/v1/logs")?, endpoint })
    }

    fn post(&self, documents: &[Document<'_>]) -> Result<Fate> {
        let answer = self.export(documents)?;
        match answer.status {
            status if status.is_success() => {
                // A web page or a login form answers 200 too.
                let is_otlp = answer.body.trim_ascii().is_empty()
                    || serde_json::from_slice::<Value>(&answer.body).is_ok_and(|it| it.is_object());
                anyhow::ensure!(is_otlp, "that is no answer of an OTLP receiver; check --otlp");
                // It does not say which it has rejected, so the halves are sent again to find them.
                Ok(rejection(&answer.body)
                    .map_or(Fate::Answered { again: Vec::new(), reason: String::new() }, Fate::Refused))
            }
            StatusCode::PAYLOAD_TOO_LARGE => Ok(Fate::Refused(answer.describe())),
            // If it refuses an empty request too, the fault is not in the documents.
            StatusCode::BAD_REQUEST if self.export(&[])?.status.is_success() => Ok(Fate::Refused(answer.describe())),
            _ => Err(self.endpoint.failure(&answer)),
        }
    }

    fn export(&self, documents: &[Document<'_>]) -> Result<Answer> {
        let now = custos_host::now().0.saturating_mul(1000).to_string();
        let record = |Document { id, json, label }: &Document<'_>| {
            let (number, name) = SEVERITIES[usize::from(label.is_warning)];
            json!({
                "timeUnixNano": label.time.0.saturating_mul(1000).to_string(),
                "observedTimeUnixNano": now,
                "severityNumber": number,
                "severityText": name,
                "body": {"stringValue": String::from_utf8_lossy(json)},
                "attributes": [attribute("log.record.uid", id)],
            })
        };
        let of_node = |documents: &[Document<'_>]| {
            let host = documents.first().map_or("", |first| first.label.node.as_str());
            json!({
                "resource": {"attributes": [attribute("service.name", "custos"), attribute("host.name", host)]},
                "scopeLogs": [{"scope": {"name": "custos"}, "logRecords": Value::from_iter(documents.iter().map(record))}],
            })
        };
        let resources =
            Value::from_iter(documents.chunk_by(|one, next| one.label.node == next.label.node).map(of_node));
        let body = serde_json::to_vec(&json!({"resourceLogs": resources}))?;
        self.endpoint.send(Method::POST, &self.url, "application/json", &body)
    }
}

impl Destination for Otlp {
    fn send(&mut self, _: &[u8], unsent: &mut Vec<Document<'_>>, refused: &mut Vec<Refused>) -> Result<()> {
        send_in_halves(unsent, refused, |documents, _| self.post(documents))
    }
}

fn attribute(key: &str, text: &str) -> Value {
    json!({"key": key, "value": {"stringValue": text}})
}

/// Why it has rejected some, if it has. The count may be a number or a string.
fn rejection(answer: &[u8]) -> Option<String> {
    let partial = serde_json::from_slice::<Value>(answer).ok()?.get_mut("partialSuccess")?.take();
    let count = partial.get("rejectedLogRecords")?;
    (*count != 0 && count != "0")
        .then(|| format!("rejected: {}", excerpt(partial["errorMessage"].as_str().unwrap_or_default())))
}
