//! Modules turn a request and its response into rows. There is no I/O in them.
//!
//! What a module cannot read is refused. Otherwise a service could tell a client what the log does not show.

mod git;
mod json;
mod listings;
mod paths;
mod webdav;

use custos_invariants::{Row, Rows};
pub(crate) use git::Git;
use hyper::StatusCode;
use hyper::http::{request, response};
pub(crate) use json::{Json, RouteTable};
pub(crate) use paths::is_same_resource;
use serde_json::Value;
pub(crate) use webdav::Webdav;

/// Of the rows of one request or response. Each row repeats some of it, so a small body could otherwise fill the memory.
const MAX_BYTES_OF_ROWS: usize = 16 << 20;

pub(crate) trait Module: Send + Sync {
    /// Its schema, invariants and trimming.
    fn definition(&self) -> custos_invariants::Module;

    /// `None` for a request of which nothing is sealed.
    fn watch(&self, request: &request::Parts) -> Result<Option<Box<dyn Watch>>, Refusal>;
}

/// Of one exchange. Its methods are called in this order.
pub(crate) trait Watch: Send {
    /// Gives the rows that are sealed before the service gets the request, or `None` to see more of the body first.
    fn on_request(&mut self, _body_so_far: &[u8], _is_whole: bool) -> Result<Option<Rows>, Refusal> {
        Ok(Some(Rows::new()))
    }

    fn hashes_upload(&self) -> bool {
        false
    }

    /// Whether the service may send the client elsewhere. What it shows there would be judged as something else.
    fn allows_redirect(&self) -> bool {
        false
    }

    fn need(&self, response: &response::Parts) -> Need;

    /// Gives the rows that are sealed before the response is complete.
    fn on_response(&mut self, answer: &Answer<'_>) -> Result<Rows, Refusal>;
}

/// Of a response's body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Nothing,
    Hash,
    Whole,
}

pub(crate) struct Answer<'a> {
    pub(crate) head: &'a response::Parts,
    /// With [`Need::Whole`].
    pub(crate) body: &'a [u8],
    /// With [`Need::Hash`].
    pub(crate) download: Option<Content>,
    /// If all of it had been passed on when the service answered.
    pub(crate) upload: Option<Content>,
}

pub(crate) struct Content {
    pub(crate) size: u64,
    /// SHA-256, in hex.
    pub(crate) hash: String,
}

/// The gateway's own answer.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) reason: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into() }
    }

    pub(crate) fn of_request(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }

    fn too_many_rows() -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "one request may make 16 MiB of rows; ask for less at once")
    }

    pub(crate) fn of_response(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, reason)
    }
}

/// Of JSON objects. A NULL needs no field.
fn rows_of(table: &str, objects: impl IntoIterator<Item = Value>) -> Rows {
    let as_row = |object: Value| match object {
        Value::Object(fields) => Row::from_iter(fields.into_iter().filter(|(_, value)| !value.is_null())),
        _ => Row::new(),
    };
    let rows = Vec::from_iter(objects.into_iter().map(as_row));
    Rows::from_iter((!rows.is_empty()).then(|| (table.into(), rows)))
}

fn header<'a>(headers: &'a hyper::HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

#[cfg(test)]
mod tests;
