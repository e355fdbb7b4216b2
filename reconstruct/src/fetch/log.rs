//! Fetching one key generation: its blocks in order, and an account of each that is absent.

use anyhow::{Context, Result};
use custos_client::branch::Branch;
use custos_client::download::{Download, Form, Piece};
use custos_client::locate::locate;
use custos_client::reader::Reader;
use custos_client::survey::Survey;
use custos_client::{forks, gaps, unread};
use custos_evidence::audit::Sighting;
use custos_evidence::bundle::GapCause;
use custos_evidence::finding::{Finding, Kind};
use custos_evidence::header::Flags;
use custos_evidence::reading::{Cause, Reading, Unread};
use custos_evidence::{NodeId, Span, Timestamp};

use super::Options;
use super::complaints::Complaints;
use super::selection::{Place, Selection};
use super::sink::{Fetched, Sink};
use crate::output;

/// What the generations so far have shown.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) branches: usize,
    /// A sentence for each kind of thing that a survey lacked.
    pub(super) absences: Vec<String>,
    is_window_over: bool,
}

impl Progress {
    pub(super) fn note_absences(&mut self, survey: &Survey) {
        let news = Vec::from_iter(survey.absences().into_iter().filter(|absence| !self.absences.contains(absence)));
        self.absences.extend(news);
    }
}

struct LogFetch<'a, 'b> {
    reader: &'a Reader,
    origin: NodeId,
    survey: Survey,
    download: Download,
    sink: &'a mut Sink<'b>,
    has_begun: bool,
    /// The last expired block, once a gap has been reason to ask.
    expired: Option<u64>,
    /// When the last block was first witnessed, if its own dates cannot be right.
    true_date: Option<Timestamp>,
    complaints: Complaints,
}

/// A block of the chosen branch.
#[expect(clippy::large_enum_variant, reason = "one is in memory at a time")]
enum Taken {
    Read(Fetched),
    Unread(Box<Unread>, Place),
}

pub(super) async fn fetch(
    reader: &Reader,
    origin: NodeId,
    mut survey: Survey,
    options: &Options,
    sink: &mut Sink<'_>,
    progress: &mut Progress,
) -> Result<()> {
    let (all, mut dated) = (Span::new(1, survey.highest), None);
    let mut blocks = all;
    if let Some(asked) = options.blocks {
        let beyond = || format!("the last block of {origin} that anyone knows of is {}", survey.highest);
        blocks = Some(all.and_then(|all| all.overlap(asked)).with_context(beyond)?);
    } else if let Some(window) = sink.selection.as_ref().map(|selection| selection.widened()) {
        let location = locate(reader, &origin, &mut survey, window).await?;
        (blocks, dated) = (location.as_ref().map(|it| it.blocks), location.and_then(|it| it.dated));
        let was_replaced_before = replaced_at(reader, &origin).is_some_and(|at| at < window.since);
        if dated.is_none() && options.generation.is_none() && (was_replaced_before || progress.is_window_over) {
            return Ok(());
        }
    }
    let branch = forks::choose(reader, &origin, &survey, options.branch.into(), &mut progress.branches).await;
    let holders = survey.take_holders(&origin, blocks.map_or(1, Span::first), reader.fleet());
    let download = Download::new(reader.clone(), origin.clone(), Form::Plain, holders, blocks, sink.resume.clone());
    let mut log = LogFetch {
        reader,
        origin,
        survey,
        download,
        sink,
        has_begun: false,
        expired: None,
        true_date: None,
        complaints: Complaints::default(),
    };
    let was_partial = log.survey.is_partial;
    let came_to_the_end = log.follow(branch, blocks, dated).await;
    if was_partial {
        progress.note_absences(&log.survey);
    }
    if came_to_the_end? {
        let asks_for_more = options.blocks.is_some_and(|it| (log.survey.highest + 1..Span::MAX).contains(&it.last()));
        log.close(asks_for_more)?;
    } else {
        progress.is_window_over = true;
    }
    Ok(())
}

/// When the next generation was enrolled.
fn replaced_at(reader: &Reader, origin: &NodeId) -> Option<Timestamp> {
    reader.fleet().generation(&NodeId { generation: origin.generation + 1, ..origin.clone() }).map(|next| next.enrolled)
}

impl LogFetch<'_, '_> {
    /// Of the blocks on either side of a window, it keeps only the nearest. Says whether it came to the log's end.
    async fn follow(&mut self, mut branch: Branch, blocks: Option<Span>, dated: Option<Span>) -> Result<bool> {
        let (first, located) = blocks.map_or((1, 0), |blocks| (blocks.first(), blocks.last()));
        let mut last = located;
        let progress = output::progress_bar(last + 1 - first, "{bar:40} {human_pos}/{human_len} blocks, {eta} left");
        if self.sink.is_one_of_many {
            progress.set_draw_target(indicatif::ProgressDrawTarget::hidden());
        }
        let mut last_before = None;
        // The last block before the window, while it is one that this reader has no key for.
        let mut withheld = None;
        let mut begins_at = first;
        while let Some(piece) = self.download.next().await? {
            if let Some(rest) = self.first_lacking(&piece).and_then(|first| Span::new(first, last)) {
                self.ask_everyone_for(rest).await?;
                continue;
            }
            let number = piece.last();
            progress.set_position(number + 1 - first);
            let fetched = self.take(piece, &mut branch).await;
            let is_over = self.sink.selection.as_ref().is_none_or(Selection::is_over);
            // Of a backlog that came after the window, the holders' receipts locate only the first page.
            if let Some(rest) = Span::new(located + 1, self.survey.highest).filter(|_| number == located && !is_over) {
                last = rest.last();
                self.download.go_on(rest);
                progress.set_length(last + 1 - first);
            }
            let Some(taken) = fetched else { continue };
            let (Taken::Read(Fetched { place, .. }) | Taken::Unread(_, place)) = taken;
            let has_gone_past = number > located && is_over;
            let is_before = place == Place::Before && dated.is_none_or(|dated| number < dated.first());
            let is_to_spare = !self.has_begun && is_before && !has_gone_past;
            let is_past = has_gone_past || (place == Place::After && dated.is_none_or(|dated| number > dated.last()));
            let fetched = match taken {
                Taken::Read(fetched) if is_to_spare => {
                    withheld = None;
                    last_before = Some(fetched);
                    continue;
                }
                Taken::Read(fetched) => fetched,
                Taken::Unread(block, _) if matches!(block.cause, Cause::NoKey) && is_to_spare => {
                    withheld = Some(block);
                    last_before = None;
                    begins_at = number + 1;
                    continue;
                }
                Taken::Unread(block, _) if matches!(block.cause, Cause::NoKey) && is_past && self.has_begun => {
                    return Ok(false);
                }
                Taken::Unread(block, _) => {
                    // Past the beginning it is a gap, or a taken host could stop the fetch by naming an old epoch.
                    let is_first = self.sink.bundle.account.logs.is_empty() && last_before.is_none();
                    if is_first && matches!(block.cause, Cause::NoKey) {
                        return Err(unread::lack_of_key(self.reader, &block));
                    }
                    self.complaints.make(self.reader, &block).await?;
                    self.begin(begins_at, last_before.take())?;
                    self.add_gap_up_to(number - 1).await?;
                    self.add_unread(*block)?;
                    continue;
                }
            };
            self.begin(begins_at, last_before.take())?;
            self.add_gap_up_to(number - 1).await?;
            // It goes on to the end of a receipt, or the last blocks would have no witness.
            let is_last = is_past && (fetched.witnessed.is_none() || !fetched.receipts.is_empty());
            self.add_block(fetched)?;
            if is_last {
                return Ok(false);
            }
        }
        if let Some(block) = withheld.filter(|_| !self.has_begun) {
            return Err(unread::lack_of_key(self.reader, &block));
        }
        self.begin(begins_at, last_before)?;
        self.add_gap_up_to(branch.end().unwrap_or(last).min(last)).await?;
        Ok(last == self.survey.highest)
    }

    /// Where the piece begins, if nodes that have not been asked may have it, or its receipts.
    fn first_lacking(&self, piece: &Piece) -> Option<u64> {
        let replicated = self.survey.head.as_ref().map_or(Span::MAX, |head| head.unchecked().watermark);
        let first = match piece {
            Piece::Gap(gap) => Some(gap.first()),
            block => Some(block.last()).filter(|it| *it <= replicated && self.download.witnessed(*it).is_none()),
        };
        first.filter(|_| self.survey.is_partial)
    }

    async fn ask_everyone_for(&mut self, blocks: Span) -> Result<()> {
        let (highest, known) = (self.survey.highest, Vec::from_iter(self.survey.findings.keys().copied()));
        self.reader.ask_everyone(&self.origin, &mut self.survey).await;
        // The log may have grown meanwhile.
        self.survey.highest = highest;
        let holders = self.survey.take_holders(&self.origin, blocks.first(), self.reader.fleet());
        self.download.start_over(holders, blocks);
        if self.has_begun { self.add_findings(&known) } else { Ok(()) }
    }

    async fn take(&mut self, piece: Piece, branch: &mut Branch) -> Option<Taken> {
        let reached = piece.last();
        let reading = match piece {
            Piece::Block(block) => self.on_branch(Reading::Block(block), branch).await,
            Piece::Unread(block) => self.on_branch(Reading::Unread(block), branch).await,
            Piece::Stored(_) | Piece::Gap(_) => None,
        };
        let (witnessed, mut receipts) = (self.download.witnessed(reached), self.download.take_receipts(reached));
        let (reading, mut place) = (reading?, Place::Near);
        receipts.retain(|receipt| receipt.unchecked().ends_with(reading.header()));
        if let Some(selection) = &mut self.sink.selection {
            place = selection.place(&reading.header().body, witnessed.unwrap_or_else(custos_host::now));
            self.true_date = witnessed.filter(|_| selection.is_misdated(&reading.header().body));
        }
        Some(match reading {
            Reading::Block(block) => Taken::Read(Fetched { block: *block, place, witnessed, receipts }),
            Reading::Unread(block) => Taken::Unread(block, place),
        })
    }

    /// `block`, or else the branch's own block under that number.
    async fn on_branch(&self, block: Reading, branch: &mut Branch) -> Option<Reading> {
        let number = block.header().number;
        if branch.take(block.header()) {
            return Some(block);
        }
        let holders = branch.may_have(number).then(|| self.download.holders_of(number))?;
        let rivals = forks::rivals(self.reader, &self.origin, &holders, number).await;
        rivals.into_iter().find(|rival| branch.take(rival.header()))
    }

    fn add_unread(&mut self, Unread { header, cause, .. }: Unread) -> Result<()> {
        let blocks = Span::single(header.number).context("there is no such block")?;
        let Cause::BadBody(finding) = cause else { return self.sink.bundle.add_gap(blocks, GapCause::Unreadable) };
        if !self.survey.findings.contains_key(&(blocks, Kind::Tampered)) {
            self.sink.bundle.add_finding(*finding)?;
        }
        self.sink.bundle.add_gap(blocks, GapCause::Tampered)
    }

    fn begin(&mut self, first: u64, last_before: Option<Fetched>) -> Result<()> {
        if std::mem::replace(&mut self.has_begun, true) {
            return Ok(());
        }
        let first = last_before.as_ref().map_or(first, |it| it.block.header().number);
        self.sink.bundle.begin_log(&self.origin, first)?;
        self.add_findings(&[])?;
        last_before.map_or(Ok(()), |fetched| self.add_block(fetched))
    }

    fn add_findings(&mut self, added_before: &[(Span, Kind)]) -> Result<()> {
        // Crashes and drops show in their own blocks, and are of no interest elsewhere.
        let is_whole = !self.sink.bundle.is_partial();
        for (key, (proven, finding)) in &self.survey.findings {
            if (is_whole || proven.kind.is_misconduct()) && !added_before.contains(key) {
                self.sink.bundle.add_finding(finding.clone())?;
            }
        }
        Ok(())
    }

    fn add_block(&mut self, fetched: Fetched) -> Result<()> {
        let header = fetched.block.signed_header().clone();
        self.sink.add_block(fetched)?;
        // No auditor may have met the other branch yet.
        let mut rivals =
            self.survey.sightings.extract_if(.., |_, seen| seen.unchecked().conflicts_with(header.unchecked()));
        rivals.try_for_each(|(_, rival)| {
            self.sink.bundle.add_finding(Finding::Conflict(rival, Sighting::Header(header.clone())))
        })
    }

    async fn add_gap_up_to(&mut self, last: u64) -> Result<()> {
        let Some(gap) = Span::new(self.sink.bundle.account.next_block()?.1, last) else { return Ok(()) };
        if self.expired.is_none() {
            let expiry =
                self.reader.expiry(&self.origin, &mut self.survey).await.filter(|it| it.last_block() >= gap.first());
            self.expired = Some(expiry.as_ref().map_or(0, |expiry| expiry.last_block()));
            expiry.into_iter().try_for_each(|expiry| self.sink.bundle.add_expiry(expiry))?;
        }
        let is_anyone_offline = !self.survey.silent.is_empty() || self.download.has_lost_a_holder();
        let expired = self.expired.filter(|_| !self.follows_a_young_block()).unwrap_or(0);
        let parts = gaps::explain(gap, self.survey.findings.keys().copied(), expired, is_anyone_offline);
        parts.into_iter().try_for_each(|(blocks, cause)| self.sink.bundle.add_gap(blocks, cause))
    }

    /// What follows a block that is still to be kept cannot have expired, whatever date a later block was given.
    fn follows_a_young_block(&self) -> bool {
        let (retention, now) = (&self.reader.fleet().roster().retention, custos_host::now());
        let last = self.sink.bundle.account.logs.last().and_then(|log| log.last_header());
        last.is_some_and(|last| retention.is_young(&self.origin.name, last.body.latest, now))
    }

    /// Adds the node's latest word that nothing follows, and says so if the window or the range reaches past that.
    fn close(self, asks_for_more: bool) -> Result<()> {
        let bundle = &mut self.sink.bundle;
        let (window, log) = (bundle.window(), bundle.account.logs.last().context("no log has begun")?);
        let last = log.last_header().filter(|last| log.span().is_some_and(|span| span.last() == last.number)).cloned();
        let remembered =
            self.survey.sightings.into_values().filter(|_| window.is_some()).filter_map(|seen| match seen {
                Sighting::Head(head) => Some(head),
                Sighting::Header(_) => None,
            });
        let has_answered = self.survey.head.is_some();
        let head =
            self.survey.head.into_iter().chain(remembered).find(|head| Some(&head.unchecked().header) == last.as_ref());
        head.into_iter().try_for_each(|head| bundle.add_head(head))?;

        let Some(log) = bundle.account.logs.last() else { return Ok(()) };
        let has_ended = log.has_left() || (log.is_closed() && last.is_some_and(|last| last.flags.has(Flags::STOP)));
        let reaches_past =
            asks_for_more || window.is_some_and(|it| self.true_date.or(log.known_until()) < Some(it.until));
        let is_superseded =
            replaced_at(self.reader, &self.origin).zip(window).is_some_and(|(at, window)| at < window.since);
        if reaches_past && !has_answered && !has_ended && !is_superseded { bundle.add_open_end() } else { Ok(()) }
    }
}
