//! When each node was audited lately. It is for the eye, and is not saved.

use std::collections::VecDeque;
use std::time::Duration;

use custos_evidence::{Fleet, NodeId};

use crate::Report;

pub const TIMELINE_CELLS: usize = 60;
/// Even at w = 1, chance alone leaves one cell in 400 without an audit.
const PERIODS_PER_CELL: u32 = 6;
/// Audits closer together than one part in this many of a cell count as one.
const SAMPLES_PER_CELL: u32 = 3;

pub fn timeline_span(fleet: &Fleet) -> Duration {
    fleet.roster().parameters.period() * PERIODS_PER_CELL * TIMELINE_CELLS as u32
}

/// The newest last.
#[derive(Default)]
pub(crate) struct Audits(VecDeque<Duration>);

impl Audits {
    pub(crate) fn add(&mut self, fleet: &Fleet, now: Duration) {
        let span = timeline_span(fleet);
        if self.0.back().is_none_or(|last| now >= *last + span / TIMELINE_CELLS as u32 / SAMPLES_PER_CELL) {
            self.0.retain(|at| now < *at + span);
            self.0.push_back(now);
        }
    }
}

impl Report {
    /// How long ago the node was audited, as far back as the timeline reaches.
    pub fn audit_ages(&self, node: &NodeId, now: Duration) -> Vec<Duration> {
        let audits = self.liveness.get(node).into_iter().flat_map(|liveness| &liveness.audits.0);
        audits.map(|at| now.saturating_sub(*at)).collect()
    }
}
