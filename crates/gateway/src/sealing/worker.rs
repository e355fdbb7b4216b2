//! The thread that has the node and the working database. While one commit is under way, the next one's records gather.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use custos_invariants::{Module, Record};
use custos_sources::gateway::{Answer, MAX_OFFER_BYTES, Offer};
use tokio::sync::oneshot;

use super::node::Node;
use super::store::Store;
use super::{Job, Shared};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// An idle gateway asks as often whether the node is there.
const PULSE_INTERVAL: Duration = Duration::from_secs(1);
/// SQL of the operator's own is sealed again so often, for whoever fetches only a part of the log.
const DEFINITION_INTERVAL: Duration = Duration::from_secs(3600);
/// For the gateway's own records in an offer.
const ROOM_FOR_ROWS: usize = MAX_OFFER_BYTES / 2;

pub(super) struct Worker {
    shared: Arc<Shared>,
    jobs: Receiver<Job>,
    store: Store,
    module: Module,
    node: Option<Node>,
    /// Each with whoever waits for it, if it is the last of their records.
    lines: VecDeque<(String, Option<oneshot::Sender<String>>)>,
    awaiting_check: Vec<oneshot::Sender<()>>,
    owes_start: bool,
    /// The last record that a check has to get past, with its horizon.
    last_news: u64,
    checked_at: Instant,
    defined_at: Instant,
}

impl Worker {
    pub(super) fn new(shared: Arc<Shared>, jobs: Receiver<Job>, store: Store, module: Module) -> Self {
        Self {
            shared,
            jobs,
            store,
            module,
            node: None,
            lines: VecDeque::new(),
            awaiting_check: Vec::new(),
            owes_start: true,
            last_news: 0,
            checked_at: Instant::now(),
            defined_at: Instant::now(),
        }
    }

    /// It fails only if the working database does.
    pub(super) fn run(mut self) -> Result<()> {
        while self.take_jobs() {
            self.step()?;
        }
        Ok(())
    }

    pub(super) fn step(&mut self) -> Result<()> {
        if self.node.is_none() {
            self.connect()?;
        }
        if self.node.is_some() {
            self.commit()?;
        }
        Ok(())
    }

    /// Waits for work, or for the time to look for some. Says whether the gateway goes on.
    fn take_jobs(&mut self) -> bool {
        let has_work = !self.lines.is_empty() || !self.awaiting_check.is_empty() || self.store.findings.untold > 0;
        let patience = match self.node {
            None => RETRY_INTERVAL,
            Some(_) if has_work => Duration::ZERO,
            Some(_) => PULSE_INTERVAL.min(self.shared.settings.check_every),
        };
        let first = match self.jobs.recv_timeout(patience) {
            Err(RecvTimeoutError::Disconnected) => return false,
            first => first.ok(),
        };
        for job in first.into_iter().chain(self.jobs.try_iter()) {
            match job {
                Job::Seal { lines, named } => {
                    self.lines.extend(lines.into_iter().map(|line| (line, None)));
                    self.lines.back_mut().into_iter().zip([named]).for_each(|(last, named)| last.1 = Some(named));
                }
                Job::Check(done) => self.awaiting_check.push(done),
            }
        }
        true
    }

    fn connect(&mut self) -> Result<()> {
        match Node::connect(&self.shared.settings.socket) {
            Ok(node) => self.node = Some(node),
            Err(error) => self.lose_node(&error),
        }
        let Some(answer) = self.ask_node(Offer::default(), &[]) else { return Ok(()) };
        self.store.catch_up(answer.records)?;
        self.owes_start |= self.store.coverage().last == 0;
        self.shared.traffic.lock().last = answer.records;
        tracing::info!("sealing into {}, after its record {}", answer.log, answer.records);
        if self.store.findings.lacks_records {
            tracing::warn!("{}", super::LACKS_RECORDS);
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        let (offer, mut lines) = self.own_records()?;
        let (unsealed, tells_violations, mut waiting) = (offer.unsealed, offer.violation, Vec::new());
        let mut bytes = 0;
        let mut has_news = self.owes_start || unsealed > 0;
        while let Some((line, named)) = self.lines.pop_front_if(|(line, _)| bytes + line.len() <= ROOM_FOR_ROWS) {
            bytes += line.len();
            has_news = true;
            lines.push(line);
            waiting.extend(named.map(|named| (lines.len() as u64, named)));
        }
        let check = self.due_check();
        lines.extend(check.as_ref().map(Record::encode).transpose()?);

        let expected = self.shared.traffic.lock().last;
        if !lines.is_empty() {
            self.store.note_offer(expected + 1, &lines)?;
        }
        let Some(Answer { log, records }) = self.ask_node(offer, &lines) else { return Ok(()) };
        // If something else has fed the source, the numbers jump, and the ledger knows that it has missed records.
        let before = records.saturating_sub(lines.len() as u64);
        self.shared.note_commit(records, unsealed);
        waiting.into_iter().for_each(|(place, named)| drop(named.send(format!("{log}/{}", before + place))));

        self.owes_start = false;
        self.last_news = if has_news { records } else { self.last_news };
        if tells_violations {
            self.store.findings.mark_as_told();
        }
        if !lines.is_empty() {
            self.store.apply((before + 1..).zip(&lines).map(Ok))?;
        }
        self.shared.publish(&self.store);
        if check.is_some() {
            self.awaiting_check.drain(..).for_each(|done| _ = done.send(()));
        }
        Ok(())
    }

    /// They come first. In particular, no row that an unsealed request could have affected is before the gap.
    fn own_records(&self) -> Result<(Offer, Vec<String>)> {
        let (findings, unsealed) = (&self.store.findings, self.shared.traffic.lock().unsealed);
        for violation in &findings.first_untold {
            let details = serde_json::to_string(&violation.details)?;
            tracing::warn!("record {} shows that {}: {details}", violation.record, violation.invariant);
        }
        let records = [
            self.owes_start.then(|| Record::Start { module: self.module.clone() }),
            (unsealed > 0).then_some(Record::Gap { requests: unsealed }),
            (findings.untold > 0).then(|| Record::Violations { count: findings.untold, first: findings.briefly() }),
        ];
        let offer = Offer { violation: findings.untold > 0, unsealed, ..Offer::default() };
        Ok((offer, records.iter().flatten().map(Record::encode).collect::<Result<_>>()?))
    }

    fn due_check(&mut self) -> Option<Record> {
        let is_asked = !self.awaiting_check.is_empty();
        if !is_asked && self.checked_at.elapsed() < self.shared.settings.check_every {
            return None;
        }
        let (horizon, done) = (self.shared.traffic.lock().horizon(Instant::now()), self.store.coverage());
        let can_trim_more = done.horizon < self.last_news && done.horizon < horizon;
        if !is_asked && done.checked >= self.last_news && !can_trim_more {
            return None;
        }
        self.checked_at = Instant::now();
        let is_due = self.defined_at.elapsed() >= DEFINITION_INTERVAL;
        self.defined_at = if is_due { Instant::now() } else { self.defined_at };
        let names_module = is_due || !matches!(self.module, Module::Json { .. });
        Some(Record::Check { horizon, module: names_module.then(|| self.module.clone()) })
    }

    fn ask_node(&mut self, offer: Offer, lines: &[String]) -> Option<Answer> {
        self.node.as_mut()?.commit(offer, lines).inspect_err(|error| self.lose_node(error)).ok()
    }

    /// Whoever waits learns of it when their channel closes.
    fn lose_node(&mut self, error: &anyhow::Error) {
        self.node = None;
        self.lines.clear();
        self.awaiting_check.clear();
        let trouble = Some(format!("{error:#}"));
        if std::mem::replace(&mut self.shared.status.lock().node_trouble, trouble).is_none() {
            tracing::warn!("cannot seal: {error:#}");
        }
    }
}
