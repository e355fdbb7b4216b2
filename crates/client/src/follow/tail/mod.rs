//! One log's task: what it does next.

mod forks;
mod holders;
mod origin;
mod taking;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use custos_evidence::block_key::ChainCache;
use custos_evidence::header::SignedHeader;
use custos_evidence::{NodeId, Span};
use custos_protocol::wire::Tip;
use tokio::sync::watch;
use tokio::time::Instant;

use self::origin::Origin;
use super::{Cursor, Item, LogStatus, Parcel, Shared};
use crate::reader::Reader;

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long one request waits for a quiet node's next block.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Tail {
    shared: Arc<Shared>,
    log: NodeId,
    cursor: Cursor,
    tips: watch::Receiver<Option<Tip>>,
    origin: Origin,
    cache: ChainCache,
    /// The cursor's last header with its signature, if it has come since the start.
    last_signed: Option<SignedHeader>,
    /// The beginnings of the hashes of blocks that the collectors have not confirmed yet.
    uncompared: VecDeque<(u64, [u8; 16])>,
    /// As many as the collectors had when they were last fetched.
    findings_seen: u32,
    /// A block, and since when it has been known to exist.
    awaited: Option<(u64, Instant)>,
    /// Everyone is asked for the log's end no sooner, while neither its node nor a collector gives that.
    next_survey: Instant,
    complaints: usize,
    /// Why it passes on nothing but gaps, if it does.
    blindness: Option<&'static str>,
}

impl Tail {
    pub(super) fn new(shared: Arc<Shared>, log: NodeId, cursor: Cursor, tips: watch::Receiver<Option<Tip>>) -> Self {
        let tail = Self {
            uncompared: cursor.last.iter().map(|last| forks::mark_of(last.id())).collect(),
            shared,
            log,
            cursor,
            tips,
            origin: Origin::new(),
            cache: ChainCache::default(),
            last_signed: None,
            findings_seen: 0,
            awaited: None,
            next_survey: Instant::now() + LONGEST_PAUSE,
            complaints: 0,
            blindness: None,
        };
        tail.show(|_| ());
        tail
    }

    pub(super) async fn run(mut self) -> Result<Cursor> {
        if self.shared.is_once {
            return self.catch_up().await.map(|()| self.cursor);
        }
        let mut pause = SHORTEST_PAUSE;
        while !self.cursor.is_finished && !self.shared.parcels.is_closed() {
            let trouble = self.step().await.err().map(|error| format!("{error:#}"));
            if let Some(trouble) = &trouble {
                if pause == SHORTEST_PAUSE * 4 {
                    tracing::warn!("cannot follow {}, and will keep trying: {trouble}", self.log);
                }
                tokio::time::sleep(pause).await;
            }
            pause = if trouble.is_some() { LONGEST_PAUSE.min(pause * 2) } else { SHORTEST_PAUSE };
            self.show(|status| status.trouble = trouble.or(self.blindness.map(Into::into)));
        }
        Ok(self.cursor)
    }

    /// All that there is now, with no waiting for copies.
    async fn catch_up(&mut self) -> Result<()> {
        let reader = self.reader().await?;
        self.fill_gaps(&reader, true).await?;
        if reader.fleet().active(&self.log).is_none() {
            return self.read_to_the_end(&reader).await;
        }
        let head = self.origin.await_head(&reader, &self.log, 0, Duration::ZERO).await;
        let place = self.shared.lanes.hauls.acquire().await?;
        let survey = match head {
            Some(_) => reader.survey_of_collectors(&self.log).await,
            None => reader.survey(&self.log, false).await?,
        };
        drop(place);
        ensure!(
            head.is_some() || survey.has_any_answer() || reader.has_collector(&survey),
            "no member answers for the log of {}; check that they are running, that this host can reach them, and that this reader is not revoked",
            self.log
        );
        let end = survey.highest.max(head.unwrap_or(0));
        self.begin_at(end).await?;
        if let Some(head) = head {
            self.look_for_rollback(&reader, head).await?;
            while self.cursor.next <= head && self.take_from_origin(head).await? {}
        }
        let end = if head.is_some() && end <= self.cursor.abandoned { 0 } else { end };
        while self.cursor.next <= end && self.take_from_holders(end, true).await? {}
        self.compare_with(&survey).await?;
        self.fill_gaps(&reader, false).await?;
        self.pass_on_findings(survey).await
    }

    async fn step(&mut self) -> Result<()> {
        let (reader, tip) = (self.reader().await?, *self.tips.borrow_and_update());
        if let Some(tip) = tip.filter(|tip| tip.findings != self.findings_seen || self.differs_from(tip.highest)) {
            let survey = reader.survey_of_collectors(&self.log).await;
            self.findings_seen = if reader.has_collector(&survey) { tip.findings } else { self.findings_seen };
            self.compare_with(&survey).await?;
            self.pass_on_findings(survey).await?;
        }
        tip.into_iter().for_each(|tip| self.confirm(tip.highest));
        self.fill_gaps(&reader, false).await?;
        if reader.fleet().active(&self.log).is_none() {
            self.read_to_the_end(&reader).await?;
            drop(reader);
            return self.rest(if self.cursor.is_finished { Duration::ZERO } else { PATIENCE }).await;
        }

        let told = tip.map_or(0, |tip| tip.highest.number);
        let is_behind = (told >= self.cursor.next && told > self.cursor.abandoned) || self.cursor.next == 0;
        let patience = if is_behind { Duration::ZERO } else { self.until_a_gap_is_due(PATIENCE) };
        let head = tokio::select! {
            biased;
            head = self.origin.await_head(&reader, &self.log, self.cursor.next.saturating_sub(1), patience) => head,
            // A node that keeps blocks back, or has lost power, does not end that wait.
            Ok(()) = self.tips.changed(), if !is_behind => return Ok(()),
        };
        let reader = self.reader().await?;
        let mut end = if head.is_some() && told <= self.cursor.abandoned { 0 } else { told };
        if head.is_none() && tip.is_none() && Instant::now() >= self.next_survey {
            let _place = self.shared.lanes.hauls.acquire().await?;
            let survey = reader.survey(&self.log, false).await?;
            ensure!(
                survey.has_any_answer() || reader.has_collector(&survey),
                "no member answers for the log of {}",
                self.log
            );
            end = survey.highest;
            self.next_survey = Instant::now() + LONGEST_PAUSE * 2;
        }
        if let Some(known_end) = head.or(Some(end).filter(|end| *end > 0)) {
            self.begin_at(known_end).await?;
        }
        if let Some(head) = head {
            if self.look_for_rollback(&reader, head).await? {
                return Ok(());
            }
            // A node that owns to less than its tip is keeping blocks back, or has just been rolled back.
            let has_given = self.cursor.next <= head && self.take_from_origin(head).await?;
            if has_given && (head >= end || end <= self.cursor.abandoned) {
                return Ok(());
            }
        }
        let is_overdue = self.is_overdue(end, &reader);
        drop(reader);
        if self.cursor.next > 0 && self.take_from_holders(end, is_overdue).await? {
            return Ok(());
        }
        let is_idle = head.is_some_and(|head| head + 1 == self.cursor.next) && end < self.cursor.next;
        if is_idle { Ok(()) } else { self.rest(self.origin.pause().max(SHORTEST_PAUSE)).await }
    }

    /// For a log that no longer grows.
    async fn read_to_the_end(&mut self, reader: &Reader) -> Result<()> {
        if self.next_survey > Instant::now() + LONGEST_PAUSE && !self.cursor.gaps.is_empty() {
            return Ok(());
        }
        let place = self.shared.lanes.hauls.acquire().await?;
        let survey = reader.survey_of_ended(&self.log).await?;
        drop(place);
        let survey = survey
            .ok_or_else(|| anyhow::anyhow!("too few members answer to know where the log of {} ends", self.log))?;
        let end = survey.highest;
        self.begin_at(end).await?;
        while self.take_from_holders(end, true).await? {}
        ensure!(self.cursor.next > end, "the last blocks of {} cannot be had now", self.log);
        self.pass_on_findings(survey).await?;
        self.next_survey = Instant::now() + Duration::from_secs(3600);
        self.cursor.is_finished = self.cursor.gaps.is_empty();
        self.send(None).await
    }

    /// If the log's history is to be skipped, `last` is where it ends.
    async fn begin_at(&mut self, last: u64) -> Result<()> {
        if self.cursor.next > 0 {
            return Ok(());
        }
        // The node's own word must not skip what it has yet to write.
        let reader = self.reader().await?;
        let survey = reader.survey_of_collectors(&self.log).await;
        let last = if reader.has_collector(&survey) { last.min(survey.highest) } else { last };
        self.cursor.next = last.min(Span::MAX) + 1;
        self.cursor.compared = last;
        self.send(None).await
    }

    /// Whether the next block has been known for longer than its copies take. Until then it is no gap.
    fn is_overdue(&mut self, end: u64, reader: &Reader) -> bool {
        let parameters = reader.fleet().parameters(&self.log.name);
        self.awaited = self.awaited.filter(|(block, _)| *block >= self.cursor.next);
        self.awaited = self.awaited.or((end >= self.cursor.next).then(|| (self.cursor.next, Instant::now())));
        let grace = custos_protocol::timing::lot_time(&parameters) + parameters.period() + parameters.timeout() * 2;
        self.awaited.is_some_and(|(_, since)| since.elapsed() >= grace)
    }

    fn until_a_gap_is_due(&self, longest: Duration) -> Duration {
        let until =
            |turn: custos_evidence::Timestamp| Duration::from_micros(turn.0.saturating_sub(custos_host::now().0));
        self.cursor.gaps.next_turn().map_or(longest, |turn| until(turn).min(longest))
    }

    async fn rest(&mut self, longest: Duration) -> Result<()> {
        let _ = tokio::time::timeout(self.until_a_gap_is_due(longest), self.tips.changed()).await;
        Ok(())
    }

    async fn reader(&self) -> Result<Reader> {
        self.shared.reader()?.for_log(&self.log).await
    }

    async fn send(&mut self, item: Option<Item>) -> Result<()> {
        self.shared.send(Parcel::Log { log: self.log.clone(), item, cursor: Box::new(self.cursor.clone()) }).await?;
        self.show(|_| ());
        Ok(())
    }

    fn show(&self, change: impl FnOnce(&mut LogStatus)) {
        let mut all = self.shared.status.lock();
        let status = all.logs.entry(self.log.clone()).or_default();
        if std::mem::replace(&mut status.next, self.cursor.next) != self.cursor.next {
            status.stuck_since = None;
        }
        status.checked = self.cursor.checked;
        status.open_gaps = self.cursor.gaps.spans().count();
        change(status);
    }
}
