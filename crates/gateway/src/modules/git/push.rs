//! A push: the updates that a client asks for, and the server's word on each.

use std::collections::{BTreeMap, BTreeSet};

use custos_invariants::Rows;
use hyper::http::response;
use serde_json::json;

use super::Repository;
use super::packets::{Flaw, Packet, split, take, take_id, take_raw, take_section};
use crate::modules::paths::text_of;
use crate::modules::{Answer, MAX_BYTES_OF_ROWS, Need, Refusal, Watch, rows_of};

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
        let Some((mut updates, asked)) = self.repository.read_request(body, is_whole, read_commands)? else {
            return Ok(None);
        };
        updates.retain(|update| self.repository.is_judged(&update.name));
        (self.refs, self.asked) = (updates.iter().map(|update| update.name.clone()).collect(), asked);
        if self.refs.len() < updates.len() {
            return Err(Refusal::of_request("the push names a ref twice"));
        }
        // Git would take any 200 for a success, and the log would not show one.
        if !self.asked.report && !updates.is_empty() {
            return Err(Refusal::of_request("the push does not ask for report-status, which the service has to offer"));
        }
        let repo = &self.repository.name;
        if updates.iter().map(|it| repo.len() + it.name.len() + 2 * it.new.len().max(it.old.len())).sum::<usize>()
            > MAX_BYTES_OF_ROWS
        {
            return Err(Refusal::too_many_rows());
        }
        Ok(Some(rows_of(
            "updates",
            updates.iter().map(|it| json!({"repo": repo, "ref": it.name, "old": it.old, "new": it.new})),
        )))
    }

    fn need(&self, response: &response::Parts) -> Need {
        if response.status.is_success() && !self.refs.is_empty() { Need::Whole } else { Need::Nothing }
    }

    fn on_response(&mut self, answer: &Answer<'_>) -> Result<Rows, Refusal> {
        let verdicts = match self.need(answer.head) {
            Need::Whole => self
                .read_report(answer.body)
                .map_err(|_| Refusal::of_response("the service's report on the push is cut short"))?,
            _ if answer.head.status.is_client_error() => self.refs.iter().map(|name| (name.clone(), false)).collect(),
            _ => BTreeMap::new(),
        };
        Ok(rows_of(
            "results",
            verdicts.iter().map(|(name, ok)| json!({"repo": self.repository.name, "ref": name, "ok": ok})),
        ))
    }
}

fn read_commands(mut body: &[u8]) -> Result<(Vec<Update>, Capabilities), Flaw> {
    let (mut updates, mut asked) = (Vec::new(), Capabilities::default());
    while let Packet::Line(packet) = take(&mut body)? {
        let (command, capabilities) = split(packet, 0);
        for capability in capabilities.split(|byte| *byte == b' ') {
            asked.report |= matches!(capability, b"report-status" | b"report-status-v2");
            asked.side_bands |= capability == b"side-band-64k";
        }
        if command == b"push-cert" {
            updates.extend(take_certificate(&mut body)?.split(|byte| *byte == b'\n').filter_map(read_update));
        } else if !command.starts_with(b"shallow ") {
            updates.push(read_update(command).ok_or(Flaw::Malformed)?);
        }
    }
    Ok((updates, asked))
}

/// A signed push has its commands in this text, whose lines need not end where its packets do.
fn take_certificate(body: &mut &[u8]) -> Result<Vec<u8>, Flaw> {
    let mut text = Vec::new();
    loop {
        match take_raw(body)? {
            Packet::Line(b"push-cert-end\n") => return Ok(text),
            Packet::Line(piece) if !piece.contains(&0) => text.extend(piece),
            _ => return Err(Flaw::Malformed),
        }
    }
}

fn read_update(mut command: &[u8]) -> Option<Update> {
    let (old, new) = (take_id(&mut command)?, take_id(&mut command)?);
    Some(Update { name: text_of(command), old, new })
}
