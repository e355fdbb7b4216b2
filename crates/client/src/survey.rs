//! Asks the fleet what it knows about one log: the holders that a collector names, or else everyone.
//!
//! A collector may be down, a few seconds behind, or lying. So its word is only where to begin. Everyone is asked if the
//! log's end is wanted and its node does not vouch for it, if it has forked, and when a block or a receipt is lacking.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::audit::{Sighting, SignedHead};
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::{Finding, Kind, Proven};
use custos_evidence::header::{Flags, Header};
use custos_evidence::retention::Expiry;
use custos_evidence::roster::Node;
use custos_evidence::{Fleet, Name, NodeId, SecretKey, Span};
use custos_host::cli::terminal;
use custos_net::{Error, Peer};
use custos_protocol::fetch::Holders;
use custos_protocol::wire::{Dossier, Holdings, MAX_EVIDENCE_BYTES, MAX_MESSAGE_BYTES, Request, Wanted};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::reader::Reader;

const MAX_BOOTS_SEEN: usize = 64;
pub const NODES_AT_ONCE: usize = 64;
/// A finding may hold a block. Those past this size in all are counted and left out.
const MAX_EVIDENCE_IN_MEMORY: usize = 32 << 20;

#[derive(Default)]
pub struct Survey {
    /// The highest block that the node is proven to have signed.
    pub highest: u64,
    /// Present if the node itself answered.
    pub head: Option<SignedHead>,
    pub findings: BTreeMap<(Span, Kind), (Proven, Finding)>,
    /// The highest header that anyone knows of each boot. The blocks that arrive must agree with them.
    pub sightings: BTreeMap<[u8; 16], Sighting>,
    pub omitted_findings: u64,
    pub holdings: Vec<(Name, Holdings)>,
    /// The auditing nodes that answered.
    pub answered: Vec<Name>,
    /// Nodes that did not answer, the origin among them.
    pub silent: Vec<(Name, Error)>,
    pub silent_collectors: Vec<(Name, Error)>,
    /// Some auditors have not been asked.
    pub is_partial: bool,
    evidence_bytes: usize,
}

/// What the fleet knows of where a log ends.
pub struct LastHeader {
    pub header: Option<Header>,
    pub has_answers: bool,
    /// The other nodes that did not answer, but for those that have left.
    pub silent: Vec<Name>,
}

/// `key` is a reader's. The origin itself is not asked, since it may be in a thief's hands.
pub fn ask_for_last_header(dir: &Path, key: SecretKey, origin: &NodeId) -> Result<LastHeader> {
    custos_net::run(async {
        let reader = Reader::connect(dir, key, Duration::from_secs(5)).await?;
        let survey = reader.survey(origin, false).await?;
        let (has_collector, Survey { sightings, holdings, silent, .. }) = (reader.has_collector(&survey), survey);
        let silent = silent.into_iter().map(async |(name, _)| (!reader.has_left(&name).await).then_some(name));
        let silent: Vec<_> = stream::iter(silent).buffered(NODES_AT_ONCE).collect().await;
        Ok(LastHeader {
            header: sightings.values().map(Sighting::unchecked).max_by_key(|header| header.number).cloned(),
            has_answers: !holdings.is_empty() || has_collector,
            silent: silent.into_iter().flatten().collect(),
        })
    })
}

impl Reader {
    pub async fn holdings(&self, holder: Peer<'_>, origin: &NodeId, from: u64) -> Result<Holdings, Error> {
        let request = Request::Holdings { origin: origin.clone(), from };
        Ok(self.ask(holder, &request, MAX_MESSAGE_BYTES).await?.0)
    }

    /// Asks everyone.
    pub async fn survey(&self, origin: &NodeId, asks_origin: bool) -> Result<Survey> {
        Ok(self.survey_among(origin, asks_origin, None).await)
    }

    /// Asks no node.
    pub(crate) async fn survey_of_collectors(&self, origin: &NodeId) -> Survey {
        self.survey_among(origin, false, Some(&BTreeSet::new())).await
    }

    /// Asks no more nodes than `wanted` takes, as far as that can be known beforehand.
    pub async fn survey_for(&self, origin: &NodeId, wanted: Wanted) -> Survey {
        let named = self.named_holders(origin, wanted).await;
        let mut survey = self.survey_among(origin, true, named.as_ref()).await;
        let is_closed = self.fleet().generation(origin).is_some_and(|generation| generation.closed.is_some());
        let is_end_unknown = survey.head.is_none() && !is_closed && survey.may_reach_the_end(wanted);
        let has_forked = survey.findings.keys().any(|(_, kind)| *kind == Kind::Fork);
        if survey.is_partial && (is_end_unknown || has_forked || survey.answered.is_empty()) {
            self.ask_everyone(origin, &mut survey).await;
        }
        survey
    }

    /// Those that have been silent are not waited for again. All others give their holdings anew.
    pub async fn ask_everyone(&self, origin: &NodeId, survey: &mut Survey) {
        let silent = BTreeSet::from_iter(survey.silent.iter().map(|(name, _)| name.clone()));
        (survey.answered, survey.holdings) = Default::default();
        survey.is_partial = false;
        self.ask_auditors(origin, survey, |name| !silent.contains(name)).await;
        survey.conclude(origin, self.fleet());
    }

    /// By its own signature, which a collector shows. It has handed on all that it held before it signed that.
    async fn has_left(&self, name: &Name) -> bool {
        let Some(id) = self.fleet().node(name).map(Node::id) else { return false };
        let request = &Request::Dossier { origin: id.clone() };
        let ask = |party| self.ask::<Dossier>(Peer::from(party), request, MAX_EVIDENCE_BYTES);
        let answers = futures::future::join_all(self.fleet().active_collectors().map(ask)).await;
        answers.into_iter().flatten().filter_map(|(dossier, _)| dossier.highest).any(|last| {
            let last = last.verify(self.fleet(), &mut ChainCache::default());
            last.is_ok_and(|header| header.node == id && header.flags.has(Flags::CLOSED))
        })
    }

    /// By the first collector that can say.
    pub(crate) async fn named_holders(&self, origin: &NodeId, wanted: Wanted) -> Option<BTreeSet<Name>> {
        let request = &Request::Holders { origin: origin.clone(), wanted };
        let ask = |party| self.ask::<Option<Vec<Name>>>(Peer::from(party), request, MAX_MESSAGE_BYTES);
        let mut answers = FuturesUnordered::from_iter(self.fleet().active_collectors().map(ask));
        let first = async {
            while let Some(answer) = answers.next().await {
                if let Ok((Some(holders), _)) = answer {
                    return Some(holders.into_iter().collect());
                }
            }
            None
        };
        // Waiting for a collector that hangs would cost more than it could save.
        tokio::time::timeout(self.timeout / 2, first).await.ok()?
    }

    async fn survey_among(&self, origin: &NodeId, asks_origin: bool, named: Option<&BTreeSet<Name>>) -> Survey {
        let (fleet, mut survey, mut cache) = (self.fleet(), Survey::default(), ChainCache::default());
        let is_asked = |name: &Name| named.is_none_or(|named| named.contains(name));
        survey.is_partial = !fleet.auditors_of(&origin.name).all(is_asked);
        // A fleet with a keyring has no collector of release 0.1.
        let request = &match fleet.keyring() {
            Some(_) => Request::WholeDossier { origin: origin.clone() },
            None => Request::Dossier { origin: origin.clone() },
        };
        let from_collectors =
            fleet.active_collectors().map(|party| self.ask::<Dossier>(party.into(), request, MAX_EVIDENCE_BYTES));
        let from_origin = async { if asks_origin { self.head_of(origin).await } else { Ok(None) } };
        let ((), collected, head) = futures::join!(
            self.ask_auditors(origin, &mut survey, is_asked),
            futures::future::join_all(from_collectors),
            from_origin
        );
        for (collector, answer) in fleet.active_collectors().zip(collected) {
            match answer {
                Ok((dossier, _)) => survey.take(dossier, origin, fleet, &mut cache),
                Err(error) => survey.silent_collectors.push((collector.name.clone(), error)),
            }
        }
        // The auditors may have been a moment ahead of the first answer, so the node gets one more chance to agree.
        let is_behind = |head: &Option<SignedHead>| {
            head.as_ref().is_some_and(|head| head.unchecked().header.number < survey.highest)
        };
        match if head.as_ref().is_ok_and(is_behind) { self.head_of(origin).await } else { head } {
            Ok(head) => survey.head = head,
            Err(error) => survey.silent.push((origin.name.clone(), error)),
        }
        survey.head.clone().into_iter().for_each(|head| survey.see(Sighting::Head(head)));
        survey.conclude(origin, fleet);
        survey
    }

    async fn ask_auditors(&self, origin: &NodeId, survey: &mut Survey, is_asked: impl Fn(&Name) -> bool) {
        let (fleet, mut cache) = (self.fleet(), ChainCache::default());
        let request = &Request::Dossier { origin: origin.clone() };
        let auditors =
            fleet.auditors_of(&origin.name).filter(|name| is_asked(name)).filter_map(|name| fleet.node(name));
        let ask = async |node: &Node| {
            let (dossier, _) = self.ask::<Dossier>(node.into(), request, MAX_EVIDENCE_BYTES).await?;
            Ok((dossier, self.holdings(node.into(), origin, 1).await?))
        };
        let mut answers = stream::iter(auditors)
            .map(async |node| (node.name.clone(), ask(node).await))
            .buffer_unordered(NODES_AT_ONCE);
        while let Some((name, answer)) = answers.next().await {
            match answer {
                Ok((dossier, holdings)) => {
                    survey.take(dossier, origin, fleet, &mut cache);
                    survey.answered.push(name.clone());
                    survey.holdings.push((name, holdings));
                }
                Err(error) => survey.silent.push((name, error)),
            }
        }
    }

    /// Asks all who have answered so far. One that does not answer now counts as silent from here on.
    pub async fn ask_all<T: Serialize + DeserializeOwned>(
        &self,
        origin: &NodeId,
        survey: &mut Survey,
        request: &Request,
    ) -> Vec<T> {
        let ask = async |node: &Node| {
            (node.name.clone(), self.ask::<T>(node.into(), request, MAX_MESSAGE_BYTES).await.map(|(it, _)| it))
        };
        let asked: Vec<_> =
            survey.reachable(origin, self.fleet()).filter_map(|name| self.fleet().node(&name)).collect();
        let (mut answers, mut answered) = (stream::iter(asked).map(ask).buffer_unordered(NODES_AT_ONCE), Vec::new());
        while let Some((name, answer)) = answers.next().await {
            match answer {
                Ok(answer) => answered.push(answer),
                Err(error) => {
                    terminal::note(format_args!("No further answer from {name}: {error}."));
                    survey.answered.retain(|other| *other != name);
                    survey.holdings.retain(|(other, _)| *other != name);
                    survey.silent.push((name, error));
                }
            }
        }
        answered
    }

    /// The highest valid expiry that any holder has.
    pub async fn expiry(&self, origin: &NodeId, survey: &mut Survey) -> Option<Expiry> {
        self.fleet().roster().retention.terms.first()?;
        let answers: Vec<Option<Expiry>> =
            self.ask_all(origin, survey, &Request::Expiry { origin: origin.clone() }).await;
        let is_valid = |it: &Expiry| {
            it.verify(self.fleet(), custos_host::now(), &mut ChainCache::default()).is_ok_and(|it| it.origin == *origin)
        };
        answers.into_iter().flatten().filter(is_valid).max_by_key(Expiry::last_block)
    }

    pub fn has_collector(&self, survey: &Survey) -> bool {
        survey.silent_collectors.len() < self.fleet().active_collectors().count()
    }

    /// `None` if the generation is no longer active, so that there is nobody to ask.
    pub(crate) async fn head_of(&self, origin: &NodeId) -> Result<Option<SignedHead>, Error> {
        let Some(node) = self.fleet().active(origin) else { return Ok(None) };
        let nonce = custos_host::random().map_err(|error| Error::Unreachable(error.to_string()))?;
        let (signed, _) = self.ask::<SignedHead>(node.into(), &Request::Head { nonce }, MAX_MESSAGE_BYTES).await?;
        let is_valid =
            signed.verify(self.fleet(), &mut ChainCache::default()).is_ok_and(|head| head.answers(origin, &nonce));
        is_valid.then_some(Some(signed)).ok_or(Error::Malformed)
    }
}

impl Survey {
    /// Who holds the blocks from `first` on.
    pub fn take_holders(&mut self, origin: &NodeId, first: u64, fleet: &Fleet) -> Holders {
        let head = self.head.as_ref().map(|head| head.unchecked().header.number);
        let is_reachable = self.reachable(origin, fleet).any(|name| name == origin.name);
        let own = Holders::own_blocks(origin, head, self.highest, fleet).filter(|_| is_reachable);
        let mut holders = Holders::new(origin.clone(), own);
        for (name, mut holdings) in std::mem::take(&mut self.holdings) {
            holdings.receipts.retain(|receipt| receipt.unchecked().blocks.last() >= first);
            holdings.more_from = holdings.more_from.map(|more| more.max(first));
            holders.add(name, 1, holdings, fleet);
        }
        holders
    }

    /// The auditors that have answered, and the origin's host unless it is silent or gone.
    pub fn reachable(&self, origin: &NodeId, fleet: &Fleet) -> impl Iterator<Item = Name> {
        let is_silent = self.silent.iter().any(|(name, _)| *name == origin.name);
        let itself =
            fleet.node(&origin.name).filter(|node| node.is_active() && !is_silent).map(|node| node.name.clone());
        self.answered.iter().cloned().chain(itself)
    }

    pub fn has_any_answer(&self) -> bool {
        self.head.is_some() || !self.answered.is_empty()
    }

    /// A sentence for each kind of thing that the survey lacks.
    pub fn absences(&self) -> Vec<String> {
        let mut absences = Vec::new();
        if let [(name, error)] = self.silent.as_slice() {
            absences.push(format!("No answer from {name}: {error}."));
        } else if let Some((name, error)) = self.silent.first() {
            let names = terminal::list(self.silent.iter().map(|(name, _)| name), 20);
            absences.push(format!("No answer from {names}. For {name}, {error}."));
        }
        for (name, error) in &self.silent_collectors {
            absences.push(format!("No answer from {name}, so only what the nodes know is used: {error}."));
        }
        if self.omitted_findings > 0 {
            let omitted = terminal::count(self.omitted_findings, "further finding");
            absences.push(format!("Too large to include: {omitted}."));
        }
        absences
    }

    pub(crate) fn conclude(&mut self, origin: &NodeId, fleet: &Fleet) {
        self.add_unreported_fork(fleet, &mut ChainCache::default());
        let closed = fleet.generation(origin).and_then(|generation| generation.closed);
        self.highest = closed.map_or(self.highest, |last| last.number);
        self.silent.sort_by(|one, other| one.0.cmp(&other.0));
    }

    fn may_reach_the_end(&self, wanted: Wanted) -> bool {
        let highest = self.sightings.values().map(Sighting::unchecked).max_by_key(|header| header.number);
        match wanted {
            Wanted::Blocks(blocks) => blocks.last() >= self.highest,
            Wanted::Window(window) => highest.is_none_or(|highest| highest.body.earliest <= window.until),
        }
    }

    fn see(&mut self, verified: Sighting) {
        let header = verified.unchecked();
        self.highest = self.highest.max(header.number);
        let known = self.sightings.get(&header.boot.nonce);
        if known.map_or(self.sightings.len() < MAX_BOOTS_SEEN, |known| {
            known.unchecked().number < header.number || verified.renews(known)
        }) {
            self.sightings.insert(header.boot.nonce, verified);
        }
    }

    /// No auditor may have met both branches yet.
    fn add_unreported_fork(&mut self, fleet: &Fleet, cache: &mut ChainCache) {
        let seen = || self.sightings.values();
        let mut pairs = seen().flat_map(|one| seen().map(move |other| (one, other)));
        let pair = pairs.find(|(one, other)| one.unchecked().conflicts_with(other.unchecked()));
        let is_reported = self.findings.keys().any(|(_, kind)| *kind == Kind::Fork);
        let fork = pair.filter(|_| !is_reported).map(|(one, other)| Finding::Conflict(one.clone(), other.clone()));
        let proven = fork.and_then(|fork| Some((fork.verify(fleet, cache).ok()?, fork)));
        self.findings.extend(proven.map(|(proven, fork)| ((proven.blocks, proven.kind), (proven, fork))));
    }

    /// Whatever does not verify is ignored, so a lying node can withhold but not invent.
    pub(crate) fn take(&mut self, dossier: Dossier, origin: &NodeId, fleet: &Fleet, cache: &mut ChainCache) {
        let is_genuine = |sighting: &Sighting| sighting.verify(fleet, cache).is_ok_and(|header| header.node == *origin);
        dossier.highest.filter(is_genuine).into_iter().for_each(|sighting| self.see(sighting));
        self.omitted_findings += dossier.omitted;
        for finding in dossier.findings.into_iter().filter(|finding| finding.accused() == origin) {
            let Ok(proven) = finding.verify(fleet, cache) else { continue };
            self.highest = self.highest.max(proven.blocks.last());
            // Auditors follow the branch that they saw last, so this may be the only word of the other.
            match &finding {
                Finding::Conflict(one, other) => [one, other].into_iter().for_each(|it| self.see(it.clone())),
                Finding::Regression { quoted, .. } => self.see(quoted.clone()),
                _ => {}
            }
            if !self.findings.contains_key(&(proven.blocks, proven.kind)) {
                self.evidence_bytes += custos_evidence::encoding::encoded_size(&finding);
                if self.evidence_bytes <= MAX_EVIDENCE_IN_MEMORY {
                    self.findings.insert((proven.blocks, proven.kind), (proven, finding));
                } else {
                    self.omitted_findings += 1;
                }
            }
        }
    }
}
