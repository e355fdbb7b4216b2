//! Which processes were root when they were last seen, so that becoming root can be told from being root.

/// A process that is forgotten is judged by its record alone.
const REMEMBERED: usize = 4096;
const UNSET: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct Lineage(Vec<Seen>);

/// From one `SYSCALL` record.
pub(super) struct Process {
    pub(super) parent: u32,
    pub(super) id: u32,
    pub(super) login_user: u32,
    pub(super) user: u32,
    pub(super) effective_user: u32,
    /// The call itself sets user ids, so no setuid program has brought about what the record shows.
    pub(super) sets_ids: bool,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    id: u32,
    parent: u32,
    user: u32,
    is_root: bool,
}

impl Lineage {
    pub(super) fn has_become_root(&mut self, process: &Process) -> bool {
        self.0.resize(REMEMBERED, Seen::default());
        let Process { parent, id, login_user, user, effective_user, sets_ids } = *process;
        let find = |id: u32| Some(self.0[id as usize % REMEMBERED]).filter(|seen| seen.id == id && id != 0);
        // With another parent, the number has most likely gone to a new process.
        let earlier = find(id).filter(|seen| seen.parent == parent).or_else(|| find(parent));
        let is_root = user == 0 || effective_user == 0;
        self.0[id as usize % REMEMBERED] = Seen { id, parent, user, is_root };
        // A service that was root may have become this user unseen, and then started a setuid program.
        let is_gain = |earlier: Seen| !earlier.is_root || (user != 0 && user != earlier.user && !sets_ids);
        is_root && earlier.map_or(user != 0 || !matches!(login_user, 0 | UNSET), is_gain)
    }
}
