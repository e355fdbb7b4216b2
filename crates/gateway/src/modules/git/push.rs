//! A push: the updates that a client asks for, and the server's word on each.

use std::collections::{BTreeMap, BTreeSet};

use custos_invariants::Rows;
use hyper::http::response;
use serde_json::json;

use super::Repository;
use super::packets::{Flaw, Packet, split, take_id, take_raw, take_section};
use crate::modules::paths::text_of;
use crate::modules::{Answer, Need, Refusal, Watch, rows_of};

const BAND_OF_THE_REPORT: u8 = 1;

pub(super) struct Push {
    repository: Repository,
    refs: BTreeSet<String>,
    asked: Capabilities,
}

#[derive(Default)]
struct Capabilities {
    report: bool,
    side_bands: bool,
}

struct Update {
    name: String,
    old: String,
    new: String,
}

impl Push {
    pub(super) fn new(repository: Repository) -> Self {
        Self { repository, refs: BTreeSet::new(), asked: Capabilities::default() }
    }

    /// Whether each ref was updated. The client believes the last word.
    fn read_report(&self, mut body: &[u8]) -> Result<BTreeMap<String, bool>, Flaw> {
        let mut report = Vec::new();
        while self.asked.side_bands && !body.is_empty() {
            if let Packet::Line([BAND_OF_THE_REPORT, piece @ ..]) = take_raw(&mut body)? {
                report.extend(piece);
            }
        }
        let mut report = if self.asked.side_bands { &report } else { body };
        let verdicts = take_section(&mut report)?.into_iter().filter_map(|line| match split(line, b' ') {
            (b"ok", rest) => Some((text_of(split(rest, b' ').0), true)),
            (b"ng", rest) => Some((text_of(split(rest, b' ').0), false)),
            _ => None,
        });
        Ok(verdicts.filter(|(name, _)| self.refs.contains(name)).collect())
    }
}

impl Watch for Push {
    fn on_request(&mut self, body: &[u8], is_whole: bool) -> Result<Option<Rows>, Refusal> {
        let Some((mut updates, asked)) = self.repository.read_request(body, is_whole, read_commands)? else { return Ok(None) };
        updates.retain(|update| self.repository.is_judged(&update.name));
        (self.refs, self.asked) = (updates.iter().map(|update| update.name.clone()).collect(), asked);
        if self.refs.len() < updates.len() {
            return Err(Refusal::of_request("the push names a ref twice"));
        }
        let repo = &self.repository.name;
        Ok(Some(rows_of("updates", updates.iter().map(|it| json!({"repo": repo, "ref": it.name, "old": it.old, "new": it.new})))))
    }

    fn need(&self, response: &response::Parts) -> Need {
        if response.status.is_success() && self.asked.report && !self.refs.is_empty() { Need::Whole } else { Need::Nothing }
    }

    fn on_response(&mut self, answer: &Answer<'_>) -> Result<Rows, Refusal> {
        let verdicts = match self.need(answer.head) {
            Need::Whole => self.read_report(answer.body).map_err(|_| Refusal::of_response("the service's report on the push is cut short"))?,
            _ if answer.head.status.is_client_error() => self.refs.iter().map(|name| (name.clone(), false)).collect(),
            _ => BTreeMap::new(),
        };
        Ok(rows_of("results", verdicts.iter().map(|(name, ok)| json!({"repo": self.repository.name, "ref": name, "ok": ok}))))
    }
}

/// A signed push has its commands inside a certificate, where a packet may hold several lines.
fn read_commands(mut body: &[u8]) -> Result<(Vec<Update>, Capabilities), Flaw> {
    let (mut updates, mut asked) = (Vec::new(), Capabilities::default());
    for packet in take_section(&mut body)? {
        let (commands, capabilities) = split(packet, 0);
        for capability in capabilities.split(|byte| *byte == b' ') {
            asked.report |= capability.starts_with(b"report-status");
            asked.side_bands |= capability == b"side-band-64k";
        }
        for mut command in commands.split(|byte| *byte == b'\n') {
            if let Some((old, new)) = take_id(&mut command).and_then(|old| Some((old, take_id(&mut command)?))) {
                updates.push(Update { name: text_of(command), old, new });
            }
        }
    }
    Ok((updates, asked))
}
