//! How far the daemon has come in the plugin's records, and what it knows of those that are missing.

use anyhow::Result;
use custos_evidence::Timestamp;
use custos_host::cli::terminal::{list, one_line};
use serde::{Deserialize, Serialize};

use super::overflow::Overflows;
use super::serials::{Hole, OldSerials, Serials};
use super::spool::{BootId, Frame, SegmentId};
use crate::{Batch, Lines, Loss, Positions, Sink, saved_position};

pub(super) const KEY: &[u8] = b"auditd";
/// An [`OldPosition`] has 0 or 1 in this place.
const LAYOUT: u8 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Position {
    layout: u8,
    pub(super) spool: Option<u64>,
    /// The plugin's run that the last record came from, and the number after that record.
    pub(super) run: u64,
    pub(super) next: u64,
    pub(super) boot: BootId,
    pub(super) serials: Serials,
    pub(super) overflows: Overflows,
}

/// What version 0.1.0 saved.
#[derive(Serialize, Deserialize)]
struct OldPosition {
    spool: Option<u64>,
    run: u64,
    next: u64,
    boot: BootId,
    serials: OldSerials,
}

impl Position {
    pub(super) fn saved(positions: &Positions) -> Result<Self> {
        let first = Self {
            layout: LAYOUT,
            spool: None,
            run: 0,
            next: 0,
            boot: BootId::default(),
            serials: Serials::default(),
            overflows: Overflows::default(),
        };
        let mut position = match saved_position(positions, KEY) {
            Ok(Some(OldPosition { spool, run, next, boot, serials })) => {
                Self { spool, run, next, boot, serials: serials.into(), ..first }
            }
            _ => saved_position(positions, KEY)?.unwrap_or(first),
        };
        position.overflows.note_watching_at(custos_host::now());
        Ok(position)
    }

    pub(super) fn as_segment(&self) -> SegmentId {
        SegmentId { run: self.run, first: self.next }
    }

    /// The frame may begin with records that have come the other way.
    pub(super) fn take(&mut self, frame: &Frame<&[u8]>, lines: &mut Lines) {
        let mut start = 0;
        let ends = memchr::memchr_iter(b'\n', frame.bytes).map(|at| at + 1).chain([frame.bytes.len()]);
        for (number, end) in (0..).map(|index| frame.first.saturating_add(index)).zip(ends) {
            let record = &frame.bytes[std::mem::replace(&mut start, end)..end];
            if number >= self.next && !record.is_empty() {
                lines.push_whole(record);
                self.serials.observe(record, frame.time);
            }
        }
        self.overflows.note_watching_at(frame.time);
        self.next = frame.end();
    }

    /// For a frame that has no new record.
    pub(super) fn pass(&mut self, run: u64, frame: &Frame<&[u8]>) {
        if frame.is_reload() && (run, frame.first) == (self.run, self.next) {
            self.serials.note_reload(frame.time);
        }
    }

    pub(super) fn seal(&mut self, lines: &Lines, time: Option<Timestamp>, sink: &mut dyn Sink) -> Result<u64> {
        let ticket = sink.seal(Batch { records: lines.records(), time, ..Batch::default() }.at(KEY, self))?;
        let overdue = self.serials.take_overdue();
        self.give_up(&overdue, sink).map(|()| ticket)
    }

    pub(super) fn save(&self, loss: Option<Loss>, sink: &mut dyn Sink) -> Result<()> {
        Ok(sink.seal(Batch { loss, ..Batch::default() }.at(KEY, self)).map(drop)?)
    }

    pub(super) fn skip_to(&mut self, run: u64, next: u64, sink: &mut dyn Sink) -> Result<()> {
        let dropped = next - self.next;
        self.run = run;
        self.next = next;
        // The serials of those records are accounted for with them.
        self.serials.forget_numbers();
        let detail = "the plugin got them, but its spool or its disk was full, or they were removed from the spool";
        self.save(Some(Loss { records: Some(dropped), cause: "spool-full", detail: detail.into() }), sink)
    }

    pub(super) fn give_up(&mut self, holes: &[Hole], sink: &mut dyn Sink) -> Result<()> {
        if holes.is_empty() {
            return Ok(());
        }
        if let Some(opened_at) = holes.iter().rev().find_map(|hole| hole.overflow_at) {
            self.overflows.note_gap(opened_at);
        }
        let detail = format!(
            "the kernel or auditd never passed on the events with serial {}; each had one record or more",
            list(holes.iter().map(describe), 20)
        );
        let events = holes.iter().map(|hole| u64::from(hole.count)).sum();
        self.save(Some(Loss { records: Some(events), cause: "serial-gap", detail }), sink)
    }
}

fn describe(hole: &Hole) -> String {
    let serials = match hole.count {
        1 => hole.first.to_string(),
        count => format!("{}-{}", hole.first, hole.first.wrapping_add(count - 1)),
    };
    match hole.name.as_slice() {
        [] => serials,
        name => format!("{serials} of {}", one_line(&String::from_utf8_lossy(name))),
    }
}
