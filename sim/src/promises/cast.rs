//! Who is not simply an honest host in one seed.

use std::collections::BTreeSet;

use crate::world::host::Snapshot;

/// Honest trouble can strike any host. Each of the other parts has a host of its own, if it is played at all.
pub(super) const LIAR: usize = 0;
pub(super) const TAKEN: usize = 1;
pub(super) const GONE: usize = 2;

#[derive(Default)]
pub(crate) struct Cast {
    /// Nothing goes wrong, and only ordinary things happen.
    pub(super) is_faultless: bool,
    /// The terms have asked for encryption from the beginning.
    pub(crate) is_always_encrypted: bool,
    pub(super) liar: Option<usize>,
    /// It has died or left, or is leaving.
    pub(super) gone: Option<usize>,
    pub(super) has_died: bool,
    /// The only member whose clock is ever wrong.
    pub(super) clock: usize,
    /// The host whose own log the intruder has been at, and what was done there.
    pub(super) taken: Option<usize>,
    pub(super) altered: BTreeSet<u64>,
    pub(super) snapshot: Option<Snapshot>,
    pub(super) has_rolled_back: bool,
    pub(super) hold: Option<Hold>,
}

#[derive(Clone, Copy)]
pub(super) struct Hold {
    pub(super) host: usize,
    pub(super) since: std::time::Duration,
}
