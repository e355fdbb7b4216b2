//! What a log's blocks and receipts say of a window. In doubt, the window is not called quiet.

use core::time::Duration;

use crate::block::VerifiedBlock;
use crate::header::Header;
use crate::{Timestamp, Window};

const CLOCK_TOLERANCE: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct InWindow {
    /// By the node's clock or an auditor's. The node's own events do not count.
    pub may_have_records: bool,
    /// From the first stop or crash that touches the window to the last start, by the node's clock.
    pub downtime: Option<(Timestamp, Timestamp)>,
    /// The dates of the records since the last receipt.
    unwitnessed: Option<(Timestamp, Timestamp)>,
}

impl InWindow {
    pub(super) fn add_block(&mut self, window: Window, before: Option<&Header>, block: &VerifiedBlock) {
        let (header, dates) = (block.header(), (block.header().body.earliest, block.header().body.latest));
        let between =
            before.filter(|it| it.boot != header.boot).map(|it| hull((it.body.latest, it.body.latest), dates));
        if let Some(between) = between.filter(|(stop, start)| window.overlaps(*stop, *start)) {
            self.downtime = Some(hull(self.downtime.unwrap_or(between), between));
        }
        if block.sources().iter().any(|(source, _)| !source.is_own_source()) {
            self.may_have_records |= window.overlaps(dates.0, dates.1);
            self.unwitnessed = Some(hull(self.unwitnessed.unwrap_or(dates), dates));
        }
    }

    pub(super) fn add_receipt(&mut self, window: Window, time: Timestamp) {
        let Some(dates) = self.unwitnessed.take() else { return };
        let (earliest, latest) = hull(dates, (time, time));
        self.may_have_records |= window.overlaps(earliest, latest) || dates.1 > time.plus(CLOCK_TOLERANCE);
    }
}

fn hull(a: (Timestamp, Timestamp), b: (Timestamp, Timestamp)) -> (Timestamp, Timestamp) {
    (a.0.min(b.0), a.1.max(b.1))
}
