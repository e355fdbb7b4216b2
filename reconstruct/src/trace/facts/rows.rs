//! The things that a trace is made of, and the SELECT that gives each.

use rusqlite::Row;

pub(super) const PROCESS: &str = "SELECT p.id, p.trail, p.boot, p.event, p.micros, p.basis, p.pid, p.parent, p.session, p.exe, p.uid, \
    p.command, e.first, p.ended FROM _processes p CROSS JOIN _events e ON e.id = p.event";
pub(super) const LOGIN: &str = "SELECT l.record, l.node, l.micros, l.pid, l.service, l.user, l.address, l.port, l.method, l.process, \
    coalesce(p.forked, iif(p.basis = 'exec', p.micros, NULL)), p.exe, l.trail, l.boot, l.session, l.carrier = 'text' \
    FROM _logins l LEFT JOIN _processes p ON p.id = l.process";
pub(super) const CLIENT: &str = "SELECT s.event, e.first, t.node, s.micros, s.address, s.port, s.process, p.pid, p.command, p.ended, p.exe \
    FROM _ssh s CROSS JOIN _events e ON e.id = s.event CROSS JOIN _trails t ON t.id = e.trail \
    CROSS JOIN _processes p ON p.id = s.process";
pub(super) const TOUCH: &str =
    "SELECT p.record, p.event, e.process, e.micros, p.trail, p.path, p.action, p.basis = 'guess'";

/// One program in one process.
#[derive(Clone)]
pub(crate) struct Process {
    pub(crate) id: i64,
    pub(super) trail: i64,
    pub(super) boot: i64,
    pub(crate) event: i64,
    pub(crate) micros: i64,
    /// `exec`, `fork`, `seen` or `named`.
    pub(crate) basis: String,
    pub(crate) pid: u32,
    pub(crate) parent: Option<i64>,
    pub(crate) session: Option<u32>,
    pub(crate) exe: Option<String>,
    pub(crate) uid: Option<u32>,
    pub(crate) command: Option<String>,
    pub(crate) record: i64,
    pub(crate) ended: Option<i64>,
}

/// One that succeeded.
#[derive(Clone)]
pub(crate) struct Login {
    pub(crate) record: i64,
    pub(crate) node: String,
    pub(crate) micros: i64,
    pub(crate) pid: Option<u32>,
    pub(crate) service: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) address: Option<String>,
    pub(crate) port: Option<u16>,
    pub(crate) method: Option<String>,
    /// The service's process, when that began, and its program.
    pub(crate) process: Option<i64>,
    pub(crate) began: Option<i64>,
    pub(crate) exe: Option<String>,
    pub(super) trail: Option<i64>,
    pub(super) boot: Option<i64>,
    pub(crate) session: Option<u32>,
    pub(crate) is_hearsay: bool,
}

/// A connection that may have ended in a login.
#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) event: i64,
    pub(crate) record: i64,
    pub(crate) node: String,
    pub(crate) micros: i64,
    pub(crate) address: String,
    pub(crate) port: u16,
    pub(crate) process: i64,
    pub(crate) pid: u32,
    pub(crate) command: Option<String>,
    pub(crate) ended: Option<i64>,
    pub(crate) exe: Option<String>,
}

/// A call that did something with a file.
#[derive(Clone)]
pub(crate) struct Touch {
    pub(crate) record: i64,
    pub(crate) event: i64,
    pub(crate) process: i64,
    pub(crate) micros: i64,
    pub(super) trail: i64,
    pub(crate) path: String,
    pub(crate) action: String,
    pub(crate) is_guess: bool,
}

/// A process's first connection to an address and a port.
pub(crate) struct Connect {
    pub(crate) event: i64,
    pub(crate) record: i64,
    pub(crate) micros: i64,
    pub(crate) address: String,
    pub(crate) port: u16,
}

impl Process {
    pub(super) fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let (id, trail, boot, event, micros, basis, pid, parent, session, exe, uid, command, record, ended) =
            row.try_into()?;
        Ok(Self { id, trail, boot, event, micros, basis, pid, parent, session, exe, uid, command, record, ended })
    }
}

impl Login {
    pub(super) fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let (
            record,
            node,
            micros,
            pid,
            service,
            user,
            address,
            port,
            method,
            process,
            began,
            exe,
            trail,
            boot,
            session,
            is_hearsay,
        ) = row.try_into()?;
        Ok(Self {
            record,
            node,
            micros,
            pid,
            service,
            user,
            address,
            port,
            method,
            process,
            began,
            exe,
            trail,
            boot,
            session,
            is_hearsay,
        })
    }
}

impl Client {
    pub(super) fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let (event, record, node, micros, address, port, process, pid, command, ended, exe) = row.try_into()?;
        Ok(Self { event, record, node, micros, address, port, process, pid, command, ended, exe })
    }
}

impl Touch {
    pub(crate) fn leaves_content(&self) -> bool {
        matches!(self.action.as_str(), "create" | "write" | "rename-to")
    }

    pub(super) fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let (record, event, process, micros, trail, path, action, is_guess) = row.try_into()?;
        Ok(Self { record, event, process, micros, trail, path, action, is_guess })
    }
}
