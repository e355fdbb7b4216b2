//! Overflows of auditd's own queue before its plugins.
//!
//! auditd drops single records there, so an event may lose some and still bring its serial. It tells of that only in
//! the journal, five times until its next reload, and in its state report, by a flag that stays set. An overflow often
//! shows in both and as a gap in the serials too, and is to be one drop.

mod journal;
mod listener;
pub(super) mod report;

use std::path::Path;
use std::time::{Duration, Instant};

use custos_evidence::Timestamp;
use serde::{Deserialize, Serialize};

use self::listener::{Listener, News};
use super::serials::{Excuse, Serials};
use crate::Loss;

/// How long a gap has to show, which would give a count.
const GAP_PATIENCE: Duration = Duration::from_secs(5);
/// Lines in the journal that are this close to the first are about the same overflow.
const SAME_OVERFLOW_MICROS: u64 = 10_000_000;
/// journald may stamp a line a little after the gap that it is about has opened.
const JOURNAL_DELAY: Duration = Duration::from_secs(2);
/// The last event that got into the queue may be this much older than the overflow.
const QUEUE_SECONDS: u64 = 60;
/// A gap that lasts longer than this is news of its own.
const EXCUSE_SECONDS: u64 = 600;

/// auditd's word that its queue has overflowed.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Notice {
    /// auditd's process.
    pid: u32,
    /// When it was given, in microseconds since the boot.
    monotonic: u64,
    /// The earliest that the overflow can have been.
    earliest: Timestamp,
    channel: Channel,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Channel {
    Journal,
    /// With the time since the boot at which a report last said that there had been none.
    Report {
        clean_at: Option<u64>,
    },
}

/// What is saved with the position.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Overflows {
    /// The boot whose notices are being heard, and the last of them that is dealt with.
    boot: Option<String>,
    settled: Option<Notice>,
    /// Before this, no record was on its way to this node.
    since: Option<Timestamp>,
    last_gap_at: Option<Timestamp>,
}

pub(super) struct OverflowWatch {
    listener: Listener,
    pending: Option<(Notice, Instant)>,
}

/// [`Overflows`] has changed, and must be saved together with the loss.
pub(super) struct Settlement {
    pub(super) loss: Option<Loss>,
}

impl Overflows {
    pub(super) fn note_watching_at(&mut self, time: Timestamp) {
        self.since = Some(self.since.map_or(time, |since| since.min(time)));
    }

    pub(super) fn note_gap(&mut self, opened_at: Timestamp) {
        self.last_gap_at = Some(opened_at);
    }

    fn has_settled(&self, notice: &Notice) -> bool {
        self.settled.is_some_and(|settled| {
            let is_same_overflow = match notice.channel {
                Channel::Journal => notice.monotonic <= settled.monotonic.saturating_add(SAME_OVERFLOW_MICROS),
                Channel::Report { clean_at } => clean_at.is_none_or(|at| at <= settled.monotonic),
            };
            notice.monotonic <= settled.monotonic || (notice.pid == settled.pid && is_same_overflow)
        })
    }

    fn needs_no_drop(&self, notice: &Notice) -> bool {
        let is_too_early = matches!(notice.channel, Channel::Journal) && Some(notice.earliest) < self.since;
        is_too_early || self.last_gap_at.is_some_and(|at| at.plus(JOURNAL_DELAY) >= notice.earliest)
    }
}

impl OverflowWatch {
    pub(super) fn start(spool: &Path, saved: &Overflows) -> std::io::Result<Self> {
        Ok(Self { listener: Listener::start(spool.into(), saved.boot.clone())?, pending: None })
    }

    /// Call it about once a second, when the records that have come are read, until it gives `None`.
    pub(super) fn settle(&mut self, saved: &mut Overflows, serials: &mut Serials) -> Option<Settlement> {
        while self.pending.is_none() {
            match self.listener.take()? {
                News::Boot(boot) if saved.boot.as_ref() == Some(&boot) => {}
                News::Boot(boot) => {
                    saved.boot = Some(boot);
                    saved.settled = None;
                    return Some(Settlement { loss: None });
                }
                News::Overflow(notice) if saved.has_settled(&notice) => {}
                News::Overflow(notice) => self.pending = Some((notice, Instant::now())),
            }
        }
        let (notice, heard_at) = self.pending?;
        let needs_a_drop = !saved.needs_no_drop(&notice);
        if needs_a_drop && (heard_at.elapsed() < GAP_PATIENCE || serials.awaits_an_overflow()) {
            return None;
        }
        self.pending = None;
        saved.settled = Some(notice);
        if needs_a_drop {
            // Events that were lost at the very end leave no hole until the next one comes.
            let now = custos_host::now().0 / 1_000_000;
            let events_from = (notice.earliest.0 / 1_000_000).saturating_sub(QUEUE_SECONDS);
            serials.excuse(Excuse { events_from, events_until: now, expires_at: now + EXCUSE_SECONDS });
        }
        Some(Settlement { loss: needs_a_drop.then(|| notice.loss()) })
    }
}

impl Notice {
    fn loss(&self) -> Loss {
        let time = custos_host::cli::terminal::time(self.earliest);
        let evidence = match self.channel {
            Channel::Journal => format!("at {time}, as it says in the journal"),
            Channel::Report { .. } => format!("after {time}, as it says in its state report"),
        };
        let detail = format!(
            "auditd's queue to its plugins overflowed {evidence}; what it dropped is only in audit.log, and a higher \
             q_depth in auditd.conf prevents that"
        );
        Loss { records: None, cause: "queue-overflow", detail }
    }
}

/// As the journal spells it.
fn this_boot() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().replace('-', ""))
}
