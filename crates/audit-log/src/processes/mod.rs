//! Which process each event belongs to, and where that process came from.
//!
//! A record names a process only by its id, and the kernel gives each id out again and again. So [`Tracker`] takes one
//! host's events in order, and gives a number of its own to each **run**: one program in one process. An `execve` ends
//! a run and begins the next, whose parent it is.

mod boots;
mod changes;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use boots::Boots;
pub use changes::{Basis, Change, Changes, Run};

use crate::Stamp;
use crate::event::{Event, UNSET};

/// No id is taken to have come round again sooner than after so many runs.
const SHORTEST_ROUND: u64 = 300;
const FIRST_AFTER_WRAP: u32 = 300;
/// A shell opens the files for `a >b` between its fork and its exec. An exec so soon goes on with the same run.
const PREPARATION_MICROS: u64 = 2_000_000;
const RECENT_MICROS: u64 = 10_000_000;
/// Of a path, enough is kept to tell programs apart.
const MAX_EXE_BYTES: usize = 256;
const INIT: u32 = 1;

#[derive(Default)]
pub struct Tracker {
    boots: Boots,
    /// Counts from 0.
    pub boot: u32,
    running: HashMap<u32, Running>,
    /// Forks whose child has not shown itself yet, by its id.
    forks: HashMap<u32, Fork>,
    /// Those whose LOGIN record was seen.
    sessions: HashSet<u32>,
    runs: u64,
    /// The id of the last process that was seen to begin.
    newest_pid: u32,
}

#[derive(Clone)]
struct Running {
    id: i64,
    basis: Basis,
    ppid: Option<u32>,
    session: Option<u32>,
    exe: Option<Arc<str>>,
    /// When its process first showed, and how many runs had begun when it last did.
    first_seen_at: u64,
    last_seen_after: u64,
    forked_at: Option<u64>,
    has_children: bool,
    has_begun_session: bool,
    has_logged_in: bool,
}

struct Fork {
    at: u64,
    parent_pid: u32,
    parent: Running,
}

/// What one event says of its own process.
struct Sighting<'a> {
    pid: u32,
    ppid: Option<u32>,
    session: Option<u32>,
    exe: Option<&'a str>,
    at: u64,
    is_exec: bool,
    begins_session: bool,
}

impl Fork {
    fn is_recent(&self, seen: &Sighting<'_>) -> bool {
        seen.at.saturating_sub(self.at) < RECENT_MICROS
    }
}

impl Tracker {
    /// Gives the number of the event's run, if it names a process. `kind` is the type of its first record.
    pub fn take(&mut self, kind: &str, stamp: Stamp, event: &Event, changes: &mut Changes) -> Option<i64> {
        // auditd numbers its own records, and names in them whoever signalled it.
        if kind.starts_with("DAEMON_") {
            return None;
        }
        if self.boots.advance(stamp, event.is_boot) {
            *self =
                Self { boots: std::mem::take(&mut self.boots), boot: self.boot.saturating_add(1), ..Self::default() };
        }
        let main = &event.main;
        let seen = Sighting {
            pid: main.pid.id()?,
            ppid: main.ppid.id().filter(|_| main.is_system_call),
            session: main.session.id(),
            exe: main.exe.text().map(|exe| &exe[..exe.floor_char_boundary(MAX_EXE_BYTES)]),
            at: stamp.micros,
            is_exec: event.is_exec(),
            begins_session: event.begins_session,
        };
        let mut running = self.identify(&seen, changes);
        if let Some(child) = event.forked() {
            running.has_children = true;
            self.take_fork(child, Fork { at: seen.at, parent_pid: seen.pid, parent: running.clone() }, changes);
        }
        let id = running.id;
        if main.call == Some("exit_group") {
            self.running.remove(&seen.pid);
            changes.list.push(Change::Ended { id });
        } else {
            self.running.insert(seen.pid, running);
        }
        Some(id)
    }

    /// Whether this is the first word of a successful login from that process.
    pub fn is_first_login(&mut self, pid: u32) -> bool {
        self.running.get_mut(&pid).is_none_or(|running| !std::mem::replace(&mut running.has_logged_in, true))
    }

    /// How many things it keeps in memory.
    pub fn size(&self) -> usize {
        self.running.len() + self.forks.len() + self.sessions.len()
    }

    /// Forgets the half that has been silent longest. One of those that shows again is a new run.
    pub fn shrink(&mut self) {
        let mut ages = Vec::from_iter(self.running.values().map(|it| it.last_seen_after));
        ages.sort_unstable();
        let middle = ages.get(ages.len() / 2).copied().unwrap_or(0);
        self.running.retain(|_, it| it.last_seen_after > middle);
        self.forks.clear();
        self.sessions.clear();
    }

    fn identify(&mut self, seen: &Sighting<'_>, changes: &mut Changes) -> Running {
        let fork = self.fork_of(seen);
        let known = self.running.get(&seen.pid).filter(|it| fork.is_none() && self.is_same_process(it, seen)).cloned();
        let mut running = match known {
            Some(known) => self.go_on(known, seen, changes),
            None => self.begin(fork, seen, changes),
        };
        if let Some(session) = seen.session.filter(|session| running.session != Some(*session)) {
            running.session = Some(session);
            changes.list.push(Change::Session { id: running.id, session });
        }
        if seen.begins_session {
            running.has_begun_session = true;
            self.sessions.extend(seen.session);
        }
        Running { ppid: seen.ppid.or(running.ppid), last_seen_after: self.runs, ..running }
    }

    /// In a container, a fork gives an id that means another process out here. So the child has to fit.
    fn fork_of(&mut self, seen: &Sighting<'_>) -> Option<Fork> {
        let fork = self.forks.get(&seen.pid)?;
        // A thread's id stays here too, until some process gets it.
        let may_be_orphan = seen.ppid.is_none_or(|ppid| ppid == INIT) && fork.is_recent(seen);
        let is_alike = may_be_orphan
            && seen.session == fork.parent.session
            && (seen.is_exec || seen.exe == fork.parent.exe.as_deref());
        let is_other = self.running.get(&seen.pid).is_some_and(|known| self.is_same_process(known, seen));
        let fits = seen.ppid == Some(fork.parent_pid) || (is_alike && !is_other);
        fits.then(|| self.forks.remove(&seen.pid))?
    }

    fn is_same_process(&self, known: &Running, seen: &Sighting<'_>) -> bool {
        let is_same_program = !seen.is_exec && (seen.exe.is_none() || known.exe.is_none() || is_same_file(known, seen));
        let keeps_session = known.session.zip(seen.session).is_none_or(|(before, now)| before == now);
        // The LOGIN record may be absent.
        let gets_session = seen.begins_session || (known.session == Some(UNSET) && is_same_program);
        if !keeps_session && !gets_session {
            return false;
        }
        // An orphan gets a new parent. But init also starts programs of its own, outside any session.
        let is_orphan = is_same_program || (seen.ppid == Some(INIT) && seen.session != Some(UNSET));
        if known.ppid.zip(seen.ppid).is_some_and(|(before, now)| before != now) && !is_orphan {
            return false;
        }
        // Ids are given out in rising order, so this is the next to be given, and it was silent for a whole round.
        let last_given = if seen.pid < self.newest_pid { FIRST_AFTER_WRAP } else { self.newest_pid };
        let is_due = seen.pid.checked_sub(last_given).is_some_and(|ahead| u64::from(ahead) < SHORTEST_ROUND);
        is_same_program || !(is_due && self.runs - known.last_seen_after >= SHORTEST_ROUND)
    }

    fn go_on(&mut self, known: Running, seen: &Sighting<'_>, changes: &mut Changes) -> Running {
        let has_other_program =
            seen.ppid.is_some() && known.exe.is_some() && seen.exe.is_some() && !is_same_file(&known, seen);
        let is_preparing = matches!(known.basis, Basis::Fork | Basis::Seen)
            && seen.at.saturating_sub(known.first_seen_at) < PREPARATION_MICROS
            && !(known.has_children || known.has_begun_session || known.ppid.is_none());
        if seen.is_exec && is_preparing {
            return announce(
                Running { basis: Basis::Exec, exe: seen.exe.map(Into::into), ..known },
                None,
                seen,
                changes,
            );
        }
        if seen.is_exec || has_other_program {
            changes.list.push(Change::Ended { id: known.id });
            let basis = if seen.is_exec { Basis::Exec } else { Basis::Seen };
            let next = Running { id: self.next_id(changes), basis, exe: seen.exe.map(Into::into), ..known };
            return announce(next, Some(known.id), seen, changes);
        }
        // Only a system call's record names the parent.
        if known.ppid.is_none() && seen.ppid.is_some() || known.basis == Basis::Named {
            let parent = self.parent_of(seen, changes);
            let basis = if known.basis == Basis::Named { Basis::Seen } else { known.basis };
            return announce(
                Running { basis, exe: seen.exe.map(Into::into).or(known.exe), ..known },
                parent,
                seen,
                changes,
            );
        }
        known
    }

    fn begin(&mut self, fork: Option<Fork>, seen: &Sighting<'_>, changes: &mut Changes) -> Running {
        let parent = fork.as_ref().map(|fork| fork.parent.id).or_else(|| self.parent_of(seen, changes));
        let basis = match &fork {
            _ if seen.is_exec => Basis::Exec,
            Some(_) => Basis::Fork,
            None => Basis::Seen,
        };
        if basis != Basis::Seen {
            self.newest_pid = seen.pid;
        }
        let running = Running {
            ppid: fork.as_ref().map(|fork| fork.parent_pid),
            exe: seen.exe.map(Into::into).or_else(|| fork.as_ref()?.parent.exe.clone()),
            forked_at: fork.filter(|fork| fork.is_recent(seen)).map(|fork| fork.at),
            ..self.new_running(basis, seen, changes)
        };
        announce(running, parent, seen, changes)
    }

    fn parent_of(&mut self, child: &Sighting<'_>, changes: &mut Changes) -> Option<i64> {
        let pid = child.ppid.filter(|ppid| *ppid != 0 && *ppid != child.pid)?;
        if let Some(known) = self.running.get(&pid).filter(|known| pid == INIT || self.may_be_parent(known, child)) {
            let id = known.id;
            self.running.entry(pid).and_modify(|known| known.has_children = true);
            return Some(id);
        }
        let fork = self.forks.remove(&pid).filter(|fork| {
            let is_in_a_session = child.session.is_some_and(|session| session != UNSET);
            self.may_be_parent(&fork.parent, child) && (is_in_a_session || fork.is_recent(child))
        });
        let running = Running {
            ppid: fork.as_ref().map(|fork| fork.parent_pid),
            exe: fork.as_ref().and_then(|fork| fork.parent.exe.clone()),
            forked_at: fork.as_ref().map(|fork| fork.at),
            has_children: true,
            // The child has its parent's session, unless it has just got its own, or lost its parent.
            session: child.session.filter(|_| !child.begins_session && pid != INIT),
            ..self.new_running(if fork.is_some() { Basis::Fork } else { Basis::Named }, child, changes)
        };
        let Running { id, basis, ppid, session, forked_at, .. } = running;
        let (parent, exe) = (fork.map(|fork| fork.parent.id), running.exe.clone());
        changes.list.push(Change::Run(Run { id, basis, pid, ppid, parent, session, exe, forked_at, is_actor: false }));
        self.running.insert(pid, running);
        Some(id)
    }

    /// A process that ended unseen still stands under its id. Its session tells it from the one that has the id now.
    fn may_be_parent(&self, known: &Running, child: &Sighting<'_>) -> bool {
        match known.session.zip(child.session) {
            Some((UNSET, session)) => child.begins_session || !self.sessions.contains(&session),
            Some((_, UNSET)) => known.has_begun_session,
            Some((of_parent, of_child)) => of_parent == of_child || child.begins_session,
            None => true,
        }
    }

    /// The kernel writes a fork's record when the call returns, and the child may have been quicker.
    fn take_fork(&mut self, child: u32, fork: Fork, changes: &mut Changes) {
        let is_that_child = |it: &&mut Running| {
            it.first_seen_at >= fork.at && it.forked_at.is_none() && it.ppid.is_none_or(|ppid| ppid == fork.parent_pid)
        };
        match self.running.get_mut(&child).filter(is_that_child) {
            Some(running) => {
                running.forked_at = Some(fork.at);
                running.basis = if running.basis == Basis::Seen { Basis::Fork } else { running.basis };
                changes.list.push(Change::Forked { id: running.id, at: fork.at });
            }
            None => drop(self.forks.insert(child, fork)),
        }
    }

    fn new_running(&mut self, basis: Basis, seen: &Sighting<'_>, changes: &mut Changes) -> Running {
        Running {
            id: self.next_id(changes),
            basis,
            ppid: None,
            session: seen.session,
            exe: None,
            first_seen_at: seen.at,
            last_seen_after: self.runs,
            forked_at: None,
            has_children: false,
            has_begun_session: false,
            has_logged_in: false,
        }
    }

    fn next_id(&mut self, changes: &mut Changes) -> i64 {
        self.runs += 1;
        changes.last_id += 1;
        changes.last_id
    }
}

fn announce(running: Running, parent: Option<i64>, seen: &Sighting<'_>, changes: &mut Changes) -> Running {
    let Running { id, basis, session, forked_at, .. } = running;
    let (ppid, exe) = (running.ppid.or(seen.ppid), running.exe.clone());
    changes.list.push(Change::Run(Run {
        id,
        basis,
        pid: seen.pid,
        ppid,
        parent,
        session,
        exe,
        forked_at,
        is_actor: true,
    }));
    running
}

/// An upgrade, or an intruder, may delete a program while it runs.
fn is_same_file(known: &Running, seen: &Sighting<'_>) -> bool {
    known
        .exe
        .as_deref()
        .zip(seen.exe)
        .is_some_and(|(before, now)| before == now || (now.ends_with(" (deleted)") && now.starts_with(before)))
}
