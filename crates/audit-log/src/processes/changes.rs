//! What the tracker tells of runs.

use std::sync::Arc;

/// How a run came to be known.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Basis {
    Exec,
    Fork,
    /// It did something, and its beginning is not recorded.
    Seen,
    /// It is known only as another's `ppid`.
    Named,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Run {
    pub id: i64,
    pub basis: Basis,
    pub pid: u32,
    pub ppid: Option<u32>,
    pub parent: Option<i64>,
    pub session: Option<u32>,
    pub exe: Option<Arc<str>>,
    /// When its process was made, if that is recorded.
    pub forked_at: Option<u64>,
    /// Whether the event at hand is its own, and so has its user and its command.
    pub is_actor: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    /// A new run, or more about one that was known in part. That one keeps its parent if none is given.
    Run(Run),
    /// The fork's record has come after the child's first.
    Forked {
        id: i64,
        at: u64,
    },
    Session {
        id: i64,
        session: u32,
    },
    Ended {
        id: i64,
    },
}

/// Where [`Tracker`](super::Tracker) says what an event has shown. One serves all trackers, so that no two runs have one number.
#[derive(Default)]
pub struct Changes {
    pub list: Vec<Change>,
    pub(super) last_id: i64,
}

impl Basis {
    pub fn name(self) -> &'static str {
        match self {
            Self::Exec => "exec",
            Self::Fork => "fork",
            Self::Seen => "seen",
            Self::Named => "named",
        }
    }
}
