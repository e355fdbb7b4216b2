//! Finding where the branches of a forked log begin.

use std::collections::BTreeMap;

use custos_evidence::audit::Sighting;
use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::finding::Finding;
use custos_evidence::header::Header;
use custos_evidence::reading::Reading;
use custos_evidence::{Name, NodeId};
use custos_host::cli::terminal::{self, time};
use custos_protocol::wire::{MAX_MESSAGE_BYTES, MAX_RIVALS, Page, Request};
use futures::{StreamExt, stream};

use crate::branch::Branch;
use crate::reader::Reader;
use crate::survey::{NODES_AT_ONCE, Survey};

/// Each costs a search of the whole fleet.
const MAX_FORKS: usize = 16;

/// Lists the branches if there are several, and gives the one with that number, from 1. It raises `most` to their count.
pub async fn choose(reader: &Reader, origin: &NodeId, survey: &Survey, number: usize, most: &mut usize) -> Branch {
    let starts = starts(reader, origin, survey).await;
    let chosen = number.min(starts.len()).saturating_sub(1);
    if !starts.is_empty() {
        announce(origin, &starts, chosen);
    }
    *most = starts.len().max(*most);
    let in_findings = survey.findings.values().filter_map(|(_, finding)| forked(finding)).flatten();
    Branch::new(
        &starts,
        chosen,
        survey.sightings.values().map(Sighting::unchecked).chain(in_findings).cloned().collect(),
    )
}

/// The first known header of each branch, in the order in which the node says it wrote them. None if there is no fork.
async fn starts(reader: &Reader, origin: &NodeId, survey: &Survey) -> Vec<Header> {
    let mut lookup =
        Lookup { reader, origin, holders: survey.reachable(origin, reader.fleet()).collect(), known: BTreeMap::new() };
    let (mut pairs, mut starts) =
        (Vec::from_iter(survey.findings.values().filter_map(|(_, it)| forked(it))), Vec::new());
    pairs.sort_by_key(|[one, other]| one.number.min(other.number));
    // Auditors report one fork with different blocks. The lowest of them is nearest to it.
    let mut boots = std::collections::BTreeSet::new();
    pairs.retain(|[one, other]| {
        boots.insert((one.boot.nonce.min(other.boot.nonce), one.boot.nonce.max(other.boot.nonce)))
    });
    if pairs.len() > MAX_FORKS {
        terminal::note(format_args!("Only the first {MAX_FORKS} of {} forks are looked into.", pairs.len()));
    }
    for pair in pairs.into_iter().take(MAX_FORKS) {
        let found = lookup.first_rivals(pair).await;
        let is_explained = found.is_none() && !starts.is_empty();
        let unplaced =
            || pair.into_iter().filter(|_| pair[0].conflicts_with(pair[1]) && !is_explained).cloned().collect();
        for start in found.unwrap_or_else(unplaced) {
            starts.extend((!starts.contains(&start)).then_some(start));
        }
    }
    starts.sort_by_key(|start| (start.body.earliest, start.number, start.boot.nonce));
    starts
}

fn announce(origin: &NodeId, starts: &[Header], chosen: usize) {
    terminal::note(format_args!("The log of {origin} forks. Fetch each branch with --branch:"));
    for (index, start) in starts.iter().enumerate() {
        let mark = if index == chosen { " (this one)" } else { "" };
        let (number, boot, written) = (start.number, start.boot.number, time(start.body.earliest));
        terminal::note(format_args!("  {}  from block {number}, written at {written} in boot {boot}{mark}", index + 1));
    }
}

/// Every different block that these holders have under one number.
pub async fn rivals(reader: &Reader, origin: &NodeId, holders: &[Name], number: u64) -> Vec<Reading> {
    let ask = async |holder: &Name| {
        let (request, mut blocks) = (Request::Rivals { origin: origin.clone(), number }, Vec::new());
        let (page, mut link) =
            reader.ask::<Page>(reader.fleet().node(holder)?.into(), &request, MAX_MESSAGE_BYTES).await.ok()?;
        for _ in 0..(page.count as usize).min(MAX_RIVALS) {
            let bytes = link.receive_bytes(MAX_BLOCK_BYTES, reader.timeout).await.ok()?;
            blocks.extend(reader.read(&bytes, origin, number, &mut Default::default()));
        }
        Some(blocks)
    };
    let (mut answers, mut found) =
        (stream::iter(holders).map(ask).buffer_unordered(NODES_AT_ONCE), Vec::<Reading>::new());
    while let Some(answer) = answers.next().await {
        for block in answer.into_iter().flatten() {
            let is_new = found.len() < MAX_RIVALS && found.iter().all(|known| known.header() != block.header());
            found.extend(is_new.then_some(block));
        }
    }
    found
}

/// The two headers that show a fork.
fn forked(finding: &Finding) -> Option<[&Header; 2]> {
    match finding {
        Finding::Conflict(one, other) => Some([one, other].map(Sighting::unchecked)),
        Finding::Regression { quoted, head, .. } => Some([quoted.unchecked(), &head.unchecked().header]),
        _ => None,
    }
}

struct Lookup<'a> {
    reader: &'a Reader,
    origin: &'a NodeId,
    holders: Vec<Name>,
    known: BTreeMap<u64, Vec<Header>>,
}

impl Lookup<'_> {
    /// From the fork up to the end of the shorter branch, every number has two blocks. So it can be bisected.
    async fn first_rivals(&mut self, pair: [&Header; 2]) -> Option<Vec<Header>> {
        let lower = pair[0].number.min(pair[1].number);
        let (mut before, mut first) = (0, lower + u64::from(self.headers(lower, pair).await.len() < 2));
        while before + 1 < first {
            let middle = before.midpoint(first);
            if self.headers(middle, pair).await.len() < 2 { before = middle } else { first = middle }
        }
        Some(self.headers(first, pair).await).filter(|headers| headers.len() > 1)
    }

    async fn headers(&mut self, number: u64, pair: [&Header; 2]) -> Vec<Header> {
        if !self.known.contains_key(&number) {
            let blocks = rivals(self.reader, self.origin, &self.holders, number).await;
            self.known.insert(number, blocks.iter().map(|block| block.header().clone()).collect());
        }
        let known = self.known.entry(number).or_default();
        for header in pair.into_iter().filter(|header| header.number == number) {
            known.extend((!known.contains(header)).then(|| header.clone()));
        }
        known.clone()
    }
}
