//! Which processes were root when they were last seen, so that becoming root can be told from being root.

use custos_audit_log::Process;

/// The login user of a process that no login began.
pub(super) const NO_LOGIN: u32 = u32::MAX;

/// A process that is forgotten is judged by its record alone.
const REMEMBERED: usize = 4096;

#[derive(Default)]
pub(super) struct Lineage(Vec<Seen>);

#[derive(Clone, Copy, Default)]
struct Seen {
    /// A checksum of its `node=`. An auditd that collects from other hosts passes on their processes too.
    node: u32,
    id: u32,
    parent: u32,
    user: u32,
    is_root: bool,
}

impl Lineage {
    /// If the call itself `sets_ids`, no setuid program has brought about what its record shows. Few records need that
    /// answer.
    pub(super) fn has_become_root(&mut self, node: &[u8], process: &Process, sets_ids: impl FnOnce() -> bool) -> bool {
        self.0.resize(REMEMBERED, Seen::default());
        let Process { parent, id, login_user, user, effective_user } = *process;
        let node = if node.is_empty() { 0 } else { crc32fast::hash(node) };
        let place = |id: u32| (id ^ node) as usize % REMEMBERED;
        let find = |id: u32| Some(self.0[place(id)]).filter(|seen| seen.id == id && seen.node == node && id != 0);
        // With another parent, the number has most likely gone to a new process.
        let earlier = find(id).filter(|seen| seen.parent == parent).or_else(|| find(parent));
        let is_root = user == 0 || effective_user == 0;
        self.0[place(id)] = Seen { node, id, parent, user, is_root };
        // A service that was root may have become this user unseen, and then started a setuid program.
        let is_gain = |earlier: Seen| !earlier.is_root || (user != 0 && user != earlier.user && !sets_ids());
        is_root && earlier.map_or(user != 0 || !matches!(login_user, 0 | NO_LOGIN), is_gain)
    }
}
