//! The refs that a server lists, in version 0 or 2 of the protocol.

use std::collections::BTreeMap;

use custos_invariants::Rows;
use hyper::StatusCode;
use hyper::http::response;
use serde_json::{Value, json};

use super::Repository;
use super::packets::{Flaw, Packet, split, take, take_id, take_section};
use crate::modules::listings::take_ranges;
use crate::modules::paths::text_of;
use crate::modules::{Answer, Need, Refusal, Watch, rows_of};

/// A listing of one of these is remembered as whole. Others are the client's choice, and there is no end to them.
const USUAL_PREFIXES: [&str; 4] = ["", "refs/", "refs/heads/", "refs/tags/"];
const MAX_PREFIXES: usize = 4096;

pub(super) struct Listing {
    repository: Repository,
    kind: Kind,
}

enum Kind {
    /// The answer to `info/refs`.
    Advertisement,
    /// A request to `git-upload-pack` that is still to be read.
    Unread,
    /// Version 2's `ls-refs`, for these prefixes.
    Command(Vec<String>),
    /// A request for objects.
    Other,
}

impl Listing {
    pub(super) fn advertised(repository: Repository) -> Self {
        Self { repository, kind: Kind::Advertisement }
    }

    pub(super) fn if_asked_for(repository: Repository) -> Self {
        Self { repository, kind: Kind::Unread }
    }

    /// `refs` has a name twice if the server shows it twice, or through HEAD.
    fn rows(&self, prefixes: &[String], refs: Vec<(String, String)>) -> Rows {
        let (mut entries, mut others) = (BTreeMap::<String, Value>::new(), Vec::new());
        for (name, id) in refs.into_iter().filter(|(name, _)| self.repository.is_judged(name)) {
            if *entries.entry(name.clone()).or_insert_with(|| id.clone().into()) != id {
                others.push(json!({name: id}));
            }
        }
        let (repo, mut rows) = (&self.repository.name, Vec::new());
        for prefix in prefixes {
            let closes = USUAL_PREFIXES.contains(&prefix.as_str()).then_some(true);
            let ranges = take_ranges(&mut entries, prefix).into_iter();
            rows.extend(
                ranges.map(
                    |it| json!({"repo": repo, "low": it.low, "high": it.high, "closes": closes, "refs": it.entries}),
                ),
            );
        }
        // A server may list more than it was asked for.
        others.extend(
            take_ranges(&mut entries, "").into_iter().filter(|it| !it.entries.is_empty()).map(|it| it.entries.into()),
        );
        rows.extend(others.into_iter().map(|refs| json!({"repo": repo, "refs": refs})));
        rows_of("listings", rows)
    }
}

impl Watch for Listing {
    fn on_request(&mut self, body: &[u8], is_whole: bool) -> Result<Option<Rows>, Refusal> {
        if matches!(self.kind, Kind::Unread) {
            let Some(kind) = self.repository.read_request(body, is_whole, read_command)? else { return Ok(None) };
            self.kind = kind;
        }
        Ok(Some(Rows::new()))
    }

    fn need(&self, response: &response::Parts) -> Need {
        if response.status.is_success() && !matches!(self.kind, Kind::Other) { Need::Whole } else { Need::Nothing }
    }

    fn on_response(&mut self, answer: &Answer<'_>) -> Result<Rows, Refusal> {
        if self.need(answer.head) == Need::Nothing {
            return Ok(Rows::new());
        }
        let unreadable =
            || Refusal::new(StatusCode::BAD_GATEWAY, "the service's list of refs is not in Git's smart protocol");
        let mut rest = answer.body;
        // The client gives up at this.
        if matches!(take(&mut { rest }), Ok(Packet::Line(line)) if line.starts_with(b"ERR ")) {
            return Ok(Rows::new());
        }
        let mut lines = take_section(&mut rest).map_err(|_| unreadable())?;
        if let Kind::Command(prefixes) = &self.kind {
            return Ok(self.rows(prefixes, read_refs(&lines, b' ', b"symref-target:").ok_or_else(unreadable)?));
        }
        if lines.first().is_some_and(|line| line.starts_with(b"# service=")) {
            lines = take_section(&mut rest).map_err(|_| unreadable())?;
        }
        if lines.first() == Some(&&b"version 2"[..]) {
            return Ok(Rows::new());
        }
        if !rest.is_empty() {
            return Err(unreadable());
        }
        lines.retain(|line| *line != b"version 1" && !line.starts_with(b"shallow "));
        Ok(self.rows(&[String::new()], read_refs(&lines, 0, b"symref=HEAD:").ok_or_else(unreadable)?))
    }
}

fn read_command(mut body: &[u8]) -> Result<Kind, Flaw> {
    let lines = take_section(&mut body)?;
    if !lines.contains(&&b"command=ls-refs"[..]) {
        return Ok(Kind::Other);
    }
    let mut asked = Vec::from_iter(lines.iter().filter_map(|line| line.strip_prefix(b"ref-prefix ")).map(text_of));
    asked.sort_unstable();
    asked.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
    if asked.is_empty() {
        asked.push(String::new());
    }
    // Git tries each name in several places, and most are not below refs/. Fewer prefixes only judge less.
    asked.retain(|prefix| prefix.starts_with("refs/") || "refs/".starts_with(prefix.as_str()));
    asked.truncate(MAX_PREFIXES);
    Ok(Kind::Command(asked))
}

/// HEAD's commit counts as that of the ref that it points to. `mark` ends a name, and `target` comes before that ref.
fn read_refs(lines: &[&[u8]], mark: u8, target: &[u8]) -> Option<Vec<(String, String)>> {
    let (mut refs, mut head) = (Vec::new(), None);
    for line in lines.iter().filter(|line| !line.starts_with(b"unborn ")) {
        let mut rest = *line;
        let id = take_id(&mut rest)?;
        let (name, attributes) = split(rest, mark);
        if name == b"HEAD" {
            let pointed_to = attributes.split(|byte| *byte == b' ').find_map(|word| word.strip_prefix(target));
            head = pointed_to.map(|name| (text_of(name), id));
        } else if !name.ends_with(b"^{}") {
            refs.push((text_of(name), id));
        }
    }
    Some(refs.into_iter().chain(head).collect())
}
