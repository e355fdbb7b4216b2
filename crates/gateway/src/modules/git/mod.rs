//! Git's smart HTTP protocol. Refs and their commits are sealed, and no object. `sql/git.sql` of `custos-invariants` has
//! the tables.

mod listing;
mod packets;
mod push;

use std::io::{ErrorKind, Read};
use std::sync::Arc;

use anyhow::{Result, ensure};
use flate2::read::GzDecoder;
use hyper::http::request;
use hyper::{Method, StatusCode};
use listing::Listing;
use packets::Flaw;
use push::Push;

use super::paths::segments;
use super::{Module, Refusal, Watch, header};

/// Of the commands at a request's beginning, once unpacked.
const MAX_COMMAND_BYTES: u64 = 32 << 20;
/// Each row repeats it.
const MAX_PATH_BYTES: usize = 1024;
const MAX_HIDDEN_REFS: usize = 256;

pub(crate) struct Git {
    hidden: Arc<[String]>,
}

/// As one request has named it.
struct Repository {
    name: String,
    hidden: Arc<[String]>,
    is_request_gzipped: bool,
}

impl Git {
    pub(crate) fn new(hidden_refs: &[String]) -> Result<Self> {
        ensure!(hidden_refs.len() <= MAX_HIDDEN_REFS, "`hidden-refs` may have {MAX_HIDDEN_REFS} entries");
        let hidden =
            Vec::from_iter(hidden_refs.iter().map(|typed| typed.trim().trim_end_matches(['*', '/']).to_owned()));
        let is_valid = |name: &String| name.starts_with("refs/") && !name.contains('*');
        ensure!(
            hidden.iter().all(is_valid),
            "an entry of `hidden-refs` is a ref or a folder of them, such as \"refs/pull\""
        );
        Ok(Self { hidden: hidden.into() })
    }
}

impl Module for Git {
    fn definition(&self) -> custos_invariants::Module {
        custos_invariants::Module::Git
    }

    fn watch(&self, request: &request::Parts) -> Result<Option<Box<dyn Watch>>, Refusal> {
        let names = segments(request.uri.path())?;
        if request.uri.path().len() > MAX_PATH_BYTES
            && names.last().is_some_and(|last| last == "refs" || last.starts_with("git-"))
        {
            return Err(Refusal::new(StatusCode::URI_TOO_LONG, "a repository's path has at most 1,024 bytes"));
        }
        let repository = |names: &[String]| {
            // A server finds one repository with and without this ending.
            let path = format!("/{}", names.join("/"));
            let name = path.trim_end_matches("/.git").trim_end_matches(".git").into();
            let is_request_gzipped = matches!(header(&request.headers, "content-encoding"), Some("gzip" | "x-gzip"));
            Repository { name, hidden: Arc::clone(&self.hidden), is_request_gzipped }
        };
        Ok(match (&request.method, &names[..]) {
            (&Method::GET, [path @ .., info, refs]) if info == "info" && refs == "refs" => {
                if !matches!(request.uri.query(), Some("service=git-upload-pack" | "service=git-receive-pack")) {
                    return Err(Refusal::new(StatusCode::FORBIDDEN, "only Git's smart protocol is served here"));
                }
                Some(Box::new(Listing::advertised(repository(path))))
            }
            (&Method::POST, [path @ .., last]) if last == "git-upload-pack" => {
                Some(Box::new(Listing::if_asked_for(repository(path))))
            }
            (&Method::POST, [path @ .., last]) if last == "git-receive-pack" => {
                Some(Box::new(Push::new(repository(path))))
            }
            _ => None,
        })
    }
}

impl Repository {
    fn is_judged(&self, name: &str) -> bool {
        let hides =
            |hidden: &String| name.strip_prefix(hidden).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        name.starts_with("refs/") && !self.hidden.iter().any(hides)
    }

    /// `None` if more of the body is needed.
    fn read_request<T>(
        &self,
        body: &[u8],
        is_whole: bool,
        read: fn(&[u8]) -> Result<T, Flaw>,
    ) -> Result<Option<T>, Refusal> {
        let mut unpacked = Vec::new();
        if self.is_request_gzipped {
            let result = GzDecoder::new(body).take(MAX_COMMAND_BYTES).read_to_end(&mut unpacked);
            if result.is_err_and(|error| error.kind() != ErrorKind::UnexpectedEof) {
                return Err(Refusal::of_request("the request's gzip is damaged"));
            }
        }
        let commands = if self.is_request_gzipped { &unpacked } else { body };
        match read(commands) {
            Ok(request) => Ok(Some(request)),
            Err(Flaw::CutShort) if commands.len() as u64 >= MAX_COMMAND_BYTES => Err(Refusal::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "a request may have 32 MiB of commands; name fewer refs at once",
            )),
            Err(Flaw::CutShort) if !is_whole => Ok(None),
            Err(_) => Err(Refusal::of_request("the request is not in Git's protocol")),
        }
    }
}
