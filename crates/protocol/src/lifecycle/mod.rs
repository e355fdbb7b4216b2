//! A node's own log from start to stop: recovery after a crash, commits, joining in, leaving, and the last block.

mod commit;
mod leave;
mod log_state;
mod start;
mod stop;

pub use commit::{CommitStep, Recovery, pack_body, recover};
pub use leave::{Departure, Obstacle};
pub use log_state::LogState;
pub use start::Start;
pub(crate) use start::start_what_is_due;
pub use stop::Stopped;
pub(crate) use stop::stop;

/// Where a node is between its start and its stop.
pub(crate) struct Lifecycle {
    start: Start,
    phase: Phase,
    /// The first try to open the index has ended, so the node can answer for its blocks.
    pub(crate) has_tried_index: bool,
    has_announced_start: bool,
    has_explained_fleet: bool,
    departure: Option<Departure>,
    /// Tells one try to leave from the next.
    departures: u64,
    /// The exchange that sees to this departure is running.
    is_departure_driven: bool,
    /// The node has been told to stop without waiting for more copies.
    pub(crate) is_impatient: bool,
    stopped: Option<Stopped>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    New,
    /// It seals records, and waits for its index and its start block.
    Starting,
    Running,
    /// It still answers audits, and makes no more.
    Stopping,
}

impl Lifecycle {
    pub(crate) fn new(start: Start) -> Self {
        Self {
            start,
            phase: Phase::New,
            has_tried_index: false,
            has_announced_start: false,
            has_explained_fleet: false,
            departure: None,
            departures: 0,
            is_departure_driven: false,
            is_impatient: false,
            stopped: None,
        }
    }

    /// Whether the node draws rounds, invites and sends notes by itself.
    pub(crate) fn takes_part(&self) -> bool {
        self.phase == Phase::Running
    }

    /// Whoever gets a yes holds the budget of audits or of repairs, which a node that is leaving waits for.
    pub(crate) fn takes_replicas(&self) -> bool {
        self.departure.is_none()
    }
}
