//! Posting documents to a web server, and finding those that make it refuse a whole request.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use custos_host::cli::terminal::one_line;
use custos_web::Tls;
use ureq::Agent;
use ureq::http::header::{CONTENT_TYPE, RETRY_AFTER};
use ureq::http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri};

use super::{Document, Refused};

const PATIENCE: Duration = Duration::from_secs(60);
const MAX_ANSWER_BYTES: u64 = 32 << 20;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(30);

pub(crate) struct Endpoint {
    /// For messages. The address may hold a password.
    pub(super) name: &'static str,
    pub(super) base: Uri,
    agent: Agent,
    headers: HeaderMap,
}

pub(super) struct Answer {
    pub(super) status: StatusCode,
    pub(super) body: Vec<u8>,
}

/// What has become of one request.
pub(super) enum Fate {
    /// Each document has been taken or refused, but for those at these places, which need another try for that reason.
    Answered { again: Vec<usize>, reason: String },
    /// Some document in it is to blame, or its size.
    Refused(String),
}

impl Endpoint {
    pub(crate) fn new(name: &'static str, base: &Uri, tls: &Tls, headers: HeaderMap) -> Self {
        Self { name, base: base.clone(), agent: custos_web::agent(base, tls, PATIENCE), headers }
    }

    pub(super) fn send(&self, method: Method, url: &Uri, content_type: &'static str, body: &[u8]) -> Result<Answer> {
        let mut request = Request::builder().method(method).uri(url).body(body)?;
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        let (head, body) =
            self.agent.run(request).map_err(|error| custos_web::explain(self.name, &error))?.into_parts();
        let mut answer = Answer { status: head.status, body: Vec::new() };
        let read = body.into_reader().take(MAX_ANSWER_BYTES).read_to_end(&mut answer.body);
        read.with_context(|| format!("the answer of {} broke off", self.name))?;
        let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        if let Some(seconds) = seconds.filter(|_| !head.status.is_success()) {
            std::thread::sleep(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER));
        }
        Ok(answer)
    }

    pub(super) fn failure(&self, answer: &Answer) -> anyhow::Error {
        let cure = match answer.status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                "; check the credentials in --headers, and their rights"
            }
            StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => "; check its address",
            _ => "",
        };
        anyhow!("{} answered {}{cure}", self.name, answer.describe())
    }
}

impl Answer {
    pub(super) fn describe(&self) -> String {
        format!("{} {}", self.status, excerpt(&String::from_utf8_lossy(&self.body))).trim_end().into()
    }
}

pub(super) fn excerpt(text: &str) -> String {
    one_line(&text.trim().chars().take(300).collect::<String>())
}

/// Halves a request that is refused, until the documents to blame are alone. `unsent` keeps what needs another try.
pub(super) fn send_in_halves(
    unsent: &mut Vec<Document<'_>>,
    refused: &mut Vec<Refused>,
    mut post: impl FnMut(&[Document<'_>], &mut Vec<Refused>) -> Result<Fate>,
) -> Result<()> {
    let mut at_once = unsent.len();
    while let Some(first) = unsent.first() {
        let count = at_once.min(unsent.len());
        match post(&unsent[..count], refused)? {
            Fate::Refused(_) if count > 1 => {
                at_once = count / 2;
                continue;
            }
            Fate::Refused(reason) => {
                refused.push(Refused { document: first.json.into(), reason });
                unsent.remove(0);
            }
            Fate::Answered { again, reason } => {
                let again = Vec::from_iter(again.into_iter().filter_map(|place| unsent.get(place).copied()));
                let is_done = again.is_empty();
                unsent.splice(..count, again);
                anyhow::ensure!(is_done, reason);
            }
        }
        at_once = at_once.saturating_mul(2);
    }
    Ok(())
}
