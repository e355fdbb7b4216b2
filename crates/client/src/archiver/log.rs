//! Archiving what is new in one log: its notes, its gaps that have filled, and its next blocks.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_archive::format::{Chunk, Notes, Stretch};
use custos_evidence::audit::Receipt;
use custos_evidence::encoding::encode;
use custos_evidence::finding::Kind;
use custos_evidence::{Digest, NodeId, Signed, Span, Window};
use custos_protocol::wire::{PAGE_BYTES, Tip};
use tokio::time::Instant;

use super::{Addition, Archiver, LogProgress};
use crate::download::{Form, Piece, Stored};
use crate::ongoing::{Absence, Haul};
use crate::reader::Reader;
use crate::survey::Survey;

/// A younger block with no receipt is left for the next round, since nothing would show when it was written.
const WAIT_FOR_A_RECEIPT: Duration = Duration::from_secs(600);
/// Then the rest waits for the next round, so that no log keeps the others from theirs.
const TURN: Duration = Duration::from_secs(600);
/// So that a window needs few receipts that are not its own.
const MAX_CHUNK_BLOCKS: u64 = 4096;

struct LogArchiver<'a> {
    archiver: &'a Archiver,
    reader: Reader,
    log: &'a NodeId,
    progress: LogProgress,
    open: Option<OpenChunk>,
    turn_ends: Instant,
}

struct OpenChunk {
    stretch: Stretch,
    chunk: Chunk,
    bytes: usize,
}

pub(super) async fn archive(archiver: &Archiver, log: &NodeId, progress: LogProgress, tip: Option<Tip>) -> Result<()> {
    let reader = archiver.reader.for_log(log).await?;
    let has_ended = reader.fleet().active(log).is_none();
    let mut work = LogArchiver { archiver, reader, log, progress, open: None, turn_ends: Instant::now() + TURN };
    let end = work.find_end(tip, has_ended).await?;
    work.fill_gaps().await?;
    let is_in_a_hurry = has_ended || archiver.is_thorough;
    let overdue = if is_in_a_hurry { end } else { tip.map_or(end, |tip| tip.settled.max(work.progress.seen)) };
    if let Some(blocks) = Span::new(work.progress.last + 1, end) {
        work.add_blocks(blocks, overdue, has_ended).await?;
    }
    archiver.shared.lock().round.waiting += usize::from(work.progress.last < end);
    work.progress.seen = end;
    work.progress.is_finished = has_ended && work.progress.last >= end && work.progress.gaps.is_empty();
    work.save(Addition::Nothing).await
}

impl LogArchiver<'_> {
    /// It also archives the notes, if they have changed.
    async fn find_end(&mut self, tip: Option<Tip>, has_ended: bool) -> Result<u64> {
        let (reader, log) = (&self.reader, self.log);
        let head = match self.archiver.is_thorough || tip.is_none() {
            true => reader.head_of(log).await.ok().flatten().map(|head| head.unchecked().header.number),
            false => None,
        };
        let told = tip.map(|tip| tip.highest.number).max(head);
        let has_no_news = self.progress.notes.is_some() && tip.is_some_and(|it| it.findings == self.progress.findings);
        let survey = match told {
            _ if has_ended => {
                reader.survey_of_ended(log).await?.context("too few members answer to know where it ends")?
            }
            Some(end) if has_no_news && (head.is_some() || !self.archiver.is_thorough) => return Ok(end),
            Some(_) if head.is_some() || !self.archiver.is_thorough => reader.survey_of_collectors(log).await,
            _ => reader.survey(log, false).await?,
        };
        let has_collector = reader.has_collector(&survey);
        ensure!(has_ended || told.is_some() || has_collector || survey.has_any_answer(), "no member answers for it");
        let end = told.filter(|_| !has_ended).unwrap_or(0).max(survey.highest);
        if has_collector {
            self.progress.findings = tip.map_or(0, |tip| tip.findings);
        }
        self.add_notes(survey).await.map(|()| end)
    }

    async fn add_notes(&mut self, survey: Survey) -> Result<()> {
        let has_forked = survey.findings.keys().any(|(_, kind)| *kind == Kind::Fork);
        if has_forked && !std::mem::replace(&mut self.progress.has_forked, true) {
            let loss = format!(
                "The log of {} has forked. Only one block under each number is archived, so fetch each branch as a bundle.",
                self.log
            );
            self.archiver.shared.lock().round.losses.push(loss);
        }
        let pass = self.reader.fleet().host(&self.log.name).map(|host| host.pass.clone());
        let notes = Notes { pass, findings: survey.findings.into_values().map(|(_, finding)| finding).collect() };
        let digest = Some(Digest::of(&[&encode(&notes)]));
        let is_news = std::mem::replace(&mut self.progress.notes, digest) != digest;
        let has_any = notes.pass.is_some() || !notes.findings.is_empty();
        self.save(if is_news && has_any { Addition::Notes(Box::new(notes)) } else { Addition::Nothing }).await
    }

    async fn fill_gaps(&mut self) -> Result<()> {
        let now = custos_host::now();
        for open in self.progress.gaps.take_turns(now, self.archiver.is_thorough) {
            let mut haul = Haul::begin(&self.reader, self.log, open.blocks, Form::Stored).await;
            while let Some(piece) = self.next(&mut haul).await? {
                match piece {
                    Piece::Stored(block) => self.add_block(*block, &haul).await?,
                    Piece::Gap(gap) => {
                        let absences = self.explain(&mut haul, gap).await?.into_iter();
                        for lost in absences.filter(|it| it.has_everyone_answered && open.has_settled(now)) {
                            self.progress.gaps.close(lost.blocks);
                            self.progress.given_up.open(lost.blocks, now);
                            let loss = format!(
                                "No holder has block {} of {}, so the archive will lack it.",
                                lost.blocks, self.log
                            );
                            self.archiver.shared.lock().round.losses.push(loss);
                        }
                    }
                    Piece::Block(_) | Piece::Unread(_) => {}
                }
            }
            self.close_chunk().await?;
        }
        Ok(())
    }

    /// Absent blocks up to `overdue` are a gap. It stops before later ones.
    async fn add_blocks(&mut self, blocks: Span, overdue: u64, has_ended: bool) -> Result<()> {
        let mut haul = Haul::begin(&self.reader, self.log, blocks, Form::Stored).await;
        while let Some(piece) = self.next(&mut haul).await? {
            match piece {
                Piece::Stored(block) if !has_ended && self.waits_for_a_receipt(&block, &haul) => break,
                Piece::Stored(block) => self.add_block(*block, &haul).await?,
                Piece::Gap(gap) => {
                    self.close_chunk().await?;
                    let Some(due) = Span::new(gap.first(), gap.last().min(overdue)) else { break };
                    let is_explained = haul.has_asked_everyone();
                    for absence in self.explain(&mut haul, due).await? {
                        if !absence.may_fill() && self.progress.last > 0 {
                            let loss =
                                format!("Block {} of {} expired before it was archived.", absence.blocks, self.log);
                            self.archiver.shared.lock().round.losses.push(loss);
                        }
                        self.progress.last = absence.blocks.last();
                        // One holder's expiry says nothing of another that is down, and may still have them.
                        if absence.may_fill() || !absence.has_everyone_answered {
                            self.progress.gaps.open(absence.blocks, custos_host::now());
                        }
                    }
                    if is_explained && self.progress.last < gap.last() {
                        break;
                    }
                }
                Piece::Block(_) | Piece::Unread(_) => {}
            }
        }
        self.close_chunk().await
    }

    /// `None` too when this log's turn is over.
    async fn next(&self, haul: &mut Haul) -> Result<Option<Piece>> {
        let piece =
            tokio::time::timeout_at(self.turn_ends, haul.next()).await.ok().filter(|_| Instant::now() < self.turn_ends);
        if piece.is_none() {
            self.archiver.shared.lock().round.is_behind = true;
        }
        piece.unwrap_or(Ok(None))
    }

    async fn explain(&self, haul: &mut Haul, gap: Span) -> Result<Vec<Absence>> {
        let absences = haul.explain(gap).await?;
        ensure!(!haul.is_cut_off(), "no node answers");
        Ok(absences)
    }

    fn waits_for_a_receipt(&self, Stored { header, .. }: &Stored, haul: &Haul) -> bool {
        let now = custos_host::now();
        haul.download.witnessed(header.number).is_none()
            && self.reader.fleet().replicas_for(&self.log.name) > 0
            && (now.minus(WAIT_FOR_A_RECEIPT)..now.plus(WAIT_FOR_A_RECEIPT)).contains(&header.body.latest)
    }

    async fn add_block(&mut self, Stored { header, encoded }: Stored, haul: &Haul) -> Result<()> {
        let takes_it = |open: &OpenChunk| {
            let blocks = open.stretch.blocks;
            blocks.last() + 1 == header.number && blocks.count() < MAX_CHUNK_BLOCKS && open.bytes < PAGE_BYTES
        };
        if !self.open.as_ref().is_some_and(takes_it) {
            self.close_chunk().await?;
        }
        let mut receipts = haul.download.receipts_of(header.number);
        haul.download.take_receipts(header.number);
        let times = || receipts.iter().map(|it| it.unchecked().time).chain([header.body.earliest, header.body.latest]);
        let times = Window { since: times().min().unwrap_or_default(), until: times().max().unwrap_or_default() };
        let stretch = Stretch { blocks: Span::single(header.number).context("there is no such block")?, times };
        // The chunk has the others from an earlier block.
        let is_new =
            |receipt: &Signed<Receipt>| self.open.is_none() || receipt.unchecked().blocks.first() == header.number;
        receipts.retain(is_new);
        let open = self.open.get_or_insert_with(|| OpenChunk { stretch, chunk: Chunk::default(), bytes: 0 });
        open.stretch = open.stretch.hull(stretch);
        open.bytes += encoded.len();
        open.chunk.blocks.push(encoded.into());
        open.chunk.receipts.extend(receipts);
        Ok(())
    }

    async fn close_chunk(&mut self) -> Result<()> {
        let Some(OpenChunk { stretch, chunk, .. }) = self.open.take() else { return Ok(()) };
        self.progress.gaps.close(stretch.blocks);
        self.progress.last = self.progress.last.max(stretch.blocks.last());
        self.save(Addition::Chunk(stretch, chunk)).await
    }

    async fn save(&self, addition: Addition) -> Result<()> {
        self.archiver.add(self.log, addition, &self.progress).await
    }
}
