//! Noticing that `custos-capture` has gone quiet, here or in a VM.

use std::time::{Duration, Instant};

use crate::{Batch, Closed, Lines, Sink};

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Pulse {
    /// `None` until the helper is heard, and again once its absence is in the log.
    last_beat: Option<Instant>,
}

impl Pulse {
    pub(crate) fn beat(&mut self) {
        self.last_beat = Some(Instant::now());
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.last_beat.is_some()
    }

    /// The helper has said itself that it stops.
    pub(crate) fn excuse(&mut self) {
        self.last_beat = None;
    }

    /// Call it only when all that the helper has said is read, since the node itself may have been held up.
    pub(crate) fn check(&mut self, sink: &mut dyn Sink) -> Result<(), Closed> {
        let is_overdue = self.last_beat.is_some_and(|at| at.elapsed() > PATIENCE);
        if is_overdue { self.report_absence("capture-silent", sink) } else { Ok(()) }
    }

    /// With the record that auditd writes when it has to give up, which is a vital sign.
    pub(crate) fn report_absence(&mut self, cause: &str, sink: &mut dyn Sink) -> Result<(), Closed> {
        if self.last_beat.take().is_none() {
            return Ok(());
        }
        let (millis, mut lines) = (custos_host::now().0 / 1000, Lines::default());
        let stamp = format!("{}.{:03}:0", millis / 1000, millis % 1000);
        let record =
            format!("type=DAEMON_ABORT msg=audit({stamp}): op={cause} auid=-1 pid=-1 uid=-1 ses=-1 res=failed\n");
        lines.push(record.as_bytes());
        sink.seal(Batch { records: lines.records(), ..Batch::default() }).map(drop)
    }
}
