//! The daemon's end of the spool.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use custos_evidence::Timestamp;

use super::direct::Receiver;
use super::overflow::OverflowWatch;
use super::position::{KEY, Position};
use super::spool::{self, Frames, SAME_TIME_MICROS, SegmentId, TALLY_FILE, Tally};
use super::sweeper::Sweeper;
use crate::waiting::{self, FolderWatch};
use crate::{BATCH_BYTES, Batch, Lines, Pace, Positions, Reader, Sink};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
/// How long an overtaken serial may stay away while the spool has nothing more to give.
const SERIAL_PATIENCE: Duration = Duration::from_secs(3);
/// auditd takes a moment to restart its plugins.
const PLUGIN_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct SpoolReader {
    dir: PathBuf,
    position: Position,
    segment: Option<(SegmentId, Frames)>,
    /// The last segment that was taken up, even if it turned out to be gone.
    passed: Option<SegmentId>,
    /// Segments to remove once their tickets are committed.
    spent: VecDeque<(u64, SegmentId)>,
    direct: Receiver,
    /// Whether the next record is sure to come directly.
    is_direct: bool,
    sweeper: Sweeper,
    overflows: OverflowWatch,
    watch: FolderWatch,
    survey_at: Instant,
    awaited: Option<(u64, Instant)>,
    plugin_seen: Instant,
}

impl SpoolReader {
    pub(crate) fn open(dir: PathBuf, positions: &Positions) -> Result<Self> {
        let position = Position::saved(positions)?;
        Ok(Self {
            direct: Receiver::new(dir.clone()),
            is_direct: false,
            sweeper: Sweeper::start(dir.clone())?,
            overflows: OverflowWatch::start(&dir, &position.overflows)?,
            dir,
            position,
            segment: None,
            passed: None,
            spent: VecDeque::new(),
            watch: FolderWatch::new(),
            survey_at: Instant::now(),
            awaited: None,
            plugin_seen: Instant::now(),
        })
    }

    /// Hands over what has come directly, up to a batch, unless the spool has records that go before it.
    fn read_direct(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        let (position, mut lines, mut time, mut pace) = (&mut self.position, Lines::default(), None, Pace::Idle);
        let was_direct = self.is_direct;
        while let Some((run, frame)) =
            self.direct.peek().filter(|(run, it)| (*run, it.first) <= (position.run, position.next))
        {
            self.is_direct = run == position.run;
            if self.is_direct && frame.end() > position.next {
                let is_much_later =
                    time.is_some_and(|first: Timestamp| frame.time.0.abs_diff(first.0) > SAME_TIME_MICROS);
                if is_much_later || lines.records().is_some_and(|(_, bytes)| bytes.len() >= BATCH_BYTES) {
                    pace = Pace::Busy;
                    break;
                }
                time = time.or(Some(frame.time));
                position.take(&frame, &mut lines);
            } else {
                position.pass(run, &frame);
            }
            self.direct.advance();
        }
        if time.is_some() {
            let ticket = position.seal(&lines, time, sink)?;
            self.sweeper.mark(ticket, position.as_segment());
        } else if self.is_direct && !was_direct {
            // The spool was quicker, and from now on only the sweeper removes what was read there.
            self.sweeper.mark(sink.seal(Batch::default())?, position.as_segment());
        }
        if self.is_direct {
            (self.segment, self.passed) = (None, None);
            if !self.direct.is_connected() {
                (self.is_direct, self.survey_at) = (false, Instant::now());
            }
        }
        Ok(pace)
    }

    /// Hands over the frames that follow without a jump, up to a batch. Says whether there were any.
    fn read(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let Some((id, frames)) = &mut self.segment else { return Ok(false) };
        let (run, position, mut lines, mut time) = (id.run, &mut self.position, Lines::default(), None);
        // An error waits for the next call, so that the frames before it are not passed over.
        while let Some((frame, boot)) = frames.peek().or_else(|error| time.map(|_| None).ok_or(error))? {
            if (run, frame.end()) <= (position.run, position.next) {
                position.pass(run, &frame);
                frames.advance();
                continue;
            }
            let is_much_later = |first: Timestamp| frame.time.0.abs_diff(first.0) > SAME_TIME_MICROS;
            if time.is_some_and(|first| frame.first != position.next || is_much_later(first)) {
                break;
            }
            if frame.first > position.next {
                position.skip_to(run, frame.first, sink)?;
            }
            if boot != position.boot {
                let holes = std::mem::take(&mut position.serials).take_opened_by(u64::MAX);
                position.boot = boot;
                position.give_up(&holes, sink)?;
            }
            if std::mem::replace(&mut position.run, run) != run {
                position.serials.begin_run();
                position.next = frame.first;
            }
            time = time.or(Some(frame.time));
            position.take(&frame, &mut lines);
            frames.advance();
            if lines.records().is_some_and(|(_, bytes)| bytes.len() >= BATCH_BYTES) {
                break;
            }
        }
        if time.is_some() {
            position.seal(&lines, time, sink)?;
        }
        Ok(time.is_some())
    }

    /// Moves on to the next segment, or finds that there is none and counts what the plugin dropped since.
    fn survey(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        // Until the plugin has made the folder, the one above it tells when.
        self.watch.watch(self.dir.ancestors().find(|dir| dir.is_dir()).map(Into::into));
        self.direct.listen();
        // In this order, whatever the tally or a later segment stands for is in the open segment by the time it is read.
        let tally = File::open(self.dir.join(TALLY_FILE)).ok().map(|file| Tally::read(&file)).transpose()?.flatten();
        let segments = spool::list(&self.dir)?;
        if self.read(sink)? {
            return Ok(Pace::Busy);
        }
        if let Some(tally) = tally.filter(|tally| self.position.spool != Some(tally.spool)) {
            self.adopt(tally, segments.first(), sink)?;
        }
        let unread = &segments[segments.partition_point(|id| Some(*id) <= self.passed)..];
        // Those before the one that the position lies in are not read again.
        let (behind, ahead) =
            unread.split_at(unread.partition_point(|id| *id <= self.position.as_segment()).saturating_sub(1));
        if let Some(&next) = ahead.first().filter(|_| self.position.spool.is_some()) {
            let (frames, ticket) = (Frames::open(&self.dir, next)?, sink.seal(Batch::default())?);
            self.spent.extend(behind.iter().map(|id| (ticket, *id)));
            self.spent.extend(self.segment.take().map(|(id, _)| (ticket, id)));
            (self.segment, self.passed) = (frames.map(|frames| (next, frames)), Some(next));
            return Ok(Pace::Busy);
        }
        if let Some(tally) =
            tally.filter(|tally| tally.run >= self.position.run && tally.accounted > self.position.next)
        {
            self.position.skip_to(tally.run, tally.accounted, sink)?;
        }
        if spool::is_plugin_running(&self.dir) {
            self.plugin_seen = Instant::now();
        }
        self.survey_at = Instant::now() + SURVEY_INTERVAL;
        self.stop_awaiting(sink).map(|()| Pace::Idle)
    }

    fn adopt(&mut self, tally: Tally, oldest: Option<&SegmentId>, sink: &mut dyn Sink) -> Result<()> {
        let position = &mut self.position;
        let is_first = position.spool.replace(tally.spool).is_none();
        // If only the tally was lost, or the plugin has run on, the numbers go on too. Otherwise they begin anew.
        let goes_on =
            tally.run == position.run || (tally.run > position.run && oldest.is_some_and(|it| it.run <= position.run));
        if is_first || !goes_on {
            // What an earlier node took from this spool was not dropped, and what went with a spool is not counted.
            let unless_any = if is_first { 0 } else { tally.accounted };
            (position.run, position.next) = (0, oldest.map_or(unless_any, |oldest| oldest.first));
        }
        (self.segment, self.passed) = (None, None);
        let detail = format!("{} was removed or damaged, with any records that waited in it", self.dir.display());
        let batch = if is_first { Batch::default() } else { Batch::of_loss(None, "spool-lost", detail) };
        Ok(sink.seal(batch.at(KEY, position)).map(drop)?)
    }

    fn stop_awaiting(&mut self, sink: &mut dyn Sink) -> Result<()> {
        if let Some((mark, _)) = self.awaited.take_if(|(_, since)| since.elapsed() >= SERIAL_PATIENCE) {
            let holes = self.position.serials.take_opened_by(mark);
            self.position.give_up(&holes, sink)?;
        }
        self.awaited = self.awaited.or(self.position.serials.awaited().map(|mark| (mark, Instant::now())));
        while let Some(settled) = self.overflows.settle(&mut self.position.overflows, &mut self.position.serials) {
            self.position.save(settled.loss, sink)?;
        }
        Ok(())
    }
}

impl Reader for SpoolReader {
    fn step(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        while let Some((_, segment)) = self.spent.pop_front_if(|(ticket, _)| sink.is_committed(*ticket)) {
            let _ = fs::remove_file(segment.path(&self.dir));
        }
        let (pace, is_time) = (self.read_direct(sink)?, self.survey_at <= Instant::now());
        self.sweeper.sweep(sink, is_time && self.is_direct);
        if self.is_direct {
            if is_time {
                (self.plugin_seen, self.survey_at) = (Instant::now(), Instant::now() + SURVEY_INTERVAL);
                self.stop_awaiting(sink)?;
            }
            Ok(pace)
        } else if self.read(sink)? {
            Ok(Pace::Busy)
        } else if is_time {
            self.survey(sink)
        } else {
            Ok(Pace::Idle)
        }
    }

    fn wait(&mut self, alarm: BorrowedFd<'_>) {
        let (others, patience) = (
            self.direct.awaited().into_iter().chain([alarm]),
            self.survey_at.saturating_duration_since(Instant::now()),
        );
        if self.is_direct {
            waiting::readable(others, patience);
        } else if self.watch.wait(others, patience) {
            self.survey_at = Instant::now();
        }
    }

    fn trouble(&self) -> Option<String> {
        let is_absent = self.survey_at.saturating_duration_since(self.plugin_seen) > PLUGIN_PATIENCE;
        is_absent.then(|| super::NO_PLUGIN.into())
    }
}
