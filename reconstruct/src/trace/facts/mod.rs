//! What a trace asks of the database. Each question is answered from an index.

mod rows;

use anyhow::{Context, Result};
use custos_audit_log::event::UNSET;
use rows::{CLIENT, LOGIN, PROCESS, TOUCH};
pub(super) use rows::{Client, Connect, Login, Process, Touch};
use rusqlite::{Connection, Params, Row, params};

use super::graph::Citation;

/// Two logs that tell of a login by one process within this time tell of the same.
const SAME_LOGIN_MICROS: i64 = 60_000_000;
/// Of one question about connections or logins. A fleet has fewer in two minutes.
const MAX_ROWS: usize = 50_000;
/// Their files are no place to leave something for another process.
const REAL_FILES: &str = "p.path NOT GLOB '/dev/[^s]*' AND p.path NOT GLOB '/proc/*' AND p.path NOT GLOB '/sys/*'";
/// The same event puts another file in its place.
const IS_REPLACED: &str = "(p.action = 'delete' AND coalesce(e.call, '') GLOB 'rename*')";

#[derive(Clone, Copy)]
pub(crate) struct Facts<'a>(pub(crate) &'a Connection);

type Reader<T> = fn(&Row<'_>) -> rusqlite::Result<T>;

impl Facts<'_> {
    pub(super) fn all<T>(self, sql: &str, values: impl Params, read: Reader<T>) -> Result<Vec<T>> {
        Ok(self.0.prepare_cached(sql)?.query_map(values, read)?.collect::<Result<_, _>>()?)
    }

    pub(super) fn first<T>(self, sql: &str, values: impl Params, read: Reader<T>) -> Result<Option<T>> {
        Ok(self.0.prepare_cached(sql)?.query_map(values, read)?.next().transpose()?)
    }

    pub(super) fn cite(self, record: i64) -> Result<Citation> {
        let read = |row: &Row<'_>| {
            Ok(Citation {
                node: row.get(0)?,
                generation: row.get(1)?,
                source: row.get(2)?,
                number: row.get(3)?,
                id: row.get(4)?,
            })
        };
        let sql = "SELECT node, generation, source, number, id FROM _records WHERE id = ?";
        self.first(sql, [record], read)?.context("the index lacks a record; delete it")
    }

    pub(super) fn process(self, id: i64) -> Result<Process> {
        let found = self.first(&format!("{PROCESS} WHERE p.id = ?"), [id], Process::read)?;
        found.context("the index lacks a process; delete it")
    }

    pub(super) fn processes_with(self, trail: i64, pid: u32) -> Result<Vec<Process>> {
        self.all(
            &format!("{PROCESS} WHERE p.trail = ? AND p.pid = ? ORDER BY p.id"),
            params![trail, pid],
            Process::read,
        )
    }

    /// Whether its events came as the messages of another log, where any user could have written them.
    pub(super) fn is_hearsay(self, process: &Process) -> Result<bool> {
        let sql = "SELECT 1 FROM _trails WHERE id = ? AND carrier = 'text'";
        Ok(self.first(sql, [process.trail], |_| Ok(()))?.is_some())
    }

    pub(super) fn children(self, parent: &Process, since: i64, limit: usize) -> Result<Vec<Process>> {
        let sql = format!("{PROCESS} WHERE p.parent = ? AND p.event >= ? ORDER BY p.id LIMIT ?");
        self.all(&sql, [parent.id, since, limit as i64], Process::read)
    }

    pub(super) fn login_of(self, process: &Process) -> Result<Option<Login>> {
        let sql = format!(
            "{LOGIN} WHERE l.success AND l.trail = ? AND l.boot = ? AND l.session = ? AND l.session <> {UNSET} ORDER BY l.record"
        );
        self.first(&sql, params![process.trail, process.boot, process.session], Login::read)
    }

    /// The processes of its session that the service started, or whose parent is not known. The service's own forks
    /// count only if they change a file, as sshd's does for SFTP. What PAM runs before the login does not count.
    pub(super) fn first_processes(self, login: &Login, limit: usize) -> Result<Vec<Process>> {
        let sql = format!(
            "{PROCESS} LEFT JOIN _processes above ON above.id = p.parent
            WHERE p.trail = ?1 AND p.boot = ?2 AND p.session = ?3 AND ?3 <> {UNSET} AND p.id <> ?4 AND p.basis <> 'named'
                AND p.event > (SELECT event FROM _logins WHERE record = ?7)
                AND (above.session IS NOT ?3 OR above.basis = 'named' OR above.id = ?4 OR above.exe = ?5)
                AND (p.exe IS NOT ?5 OR EXISTS (SELECT 1 FROM _events own CROSS JOIN _paths f ON f.event = own.id
                    WHERE own.process = p.id AND f.action IN ('create', 'write', 'delete', 'rename-to')
                        AND {}))
            ORDER BY p.id LIMIT ?6",
            REAL_FILES.replace("p.path", "f.path")
        );
        let values =
            params![login.trail, login.boot, login.session, login.process, login.exe, limit as i64, login.record];
        self.all(&sql, values, Process::read)
    }

    /// Whether a shell of its session was given this command.
    pub(super) fn has_run(self, login: &Login, command: &str) -> Result<bool> {
        let sql = "SELECT 1 FROM (SELECT command FROM _processes WHERE trail = ? AND boot = ? AND session = ? LIMIT 200) \
            WHERE substr(command, instr(command, ' ')) = ' -c ' || ?";
        Ok(self.first(sql, params![login.trail, login.boot, login.session, command], |_| Ok(()))?.is_some())
    }

    /// What other logs say of the same login.
    pub(super) fn retellings(self, login: &Login) -> Result<Vec<Login>> {
        let sql = format!(
            "{LOGIN} WHERE l.node = ? AND l.address IS ? AND l.micros BETWEEN ? AND ? AND l.pid = ? AND l.success \
             AND l.told_by <> 'audit' AND l.record <> ? LIMIT 3"
        );
        let (since, until) =
            (login.micros.saturating_sub(SAME_LOGIN_MICROS), login.micros.saturating_add(SAME_LOGIN_MICROS));
        self.all(&sql, params![login.node, login.address, since, until, login.pid, login.record], Login::read)
    }

    /// Those from an address on all hosts, whose process began by `latest_beginning` if that is recorded.
    pub(super) fn logins_between(self, since: i64, until: i64, latest_beginning: i64) -> Result<Vec<Login>> {
        let sql = format!(
            "{LOGIN} WHERE l.success AND l.micros BETWEEN ?1 AND ?2 AND l.address NOT NULL
                AND coalesce(p.forked, iif(p.basis = 'exec', p.micros, ?1)) BETWEEN ?1 AND ?3 LIMIT {MAX_ROWS}"
        );
        self.all(&sql, [since, until, latest_beginning], Login::read)
    }

    /// Whether a better log tells of the same login.
    pub(super) fn is_told_better(self, login: &Login) -> Result<bool> {
        let sql = format!(
            "SELECT 1 FROM _logins l CROSS JOIN _logins o INDEXED BY _logins_by_pid ON o.node = l.node AND o.pid = l.pid
            WHERE l.record = ? AND o.success AND o.rank < l.rank AND o.address = l.address
                AND o.micros BETWEEN l.micros - {SAME_LOGIN_MICROS} AND l.micros + {SAME_LOGIN_MICROS}"
        );
        Ok(self.first(&sql, [login.record], |_| Ok(()))?.is_some())
    }

    /// Those of all hosts, each by the best way that its kernel's events came.
    pub(super) fn clients_between(self, since: i64, until: i64) -> Result<Vec<Client>> {
        let sql = format!(
            "{CLIENT} WHERE s.micros BETWEEN ? AND ? AND NOT EXISTS (
                SELECT 1 FROM _trails o WHERE o.node = t.node AND o.generation = t.generation AND o.rank < t.rank
            ) LIMIT {MAX_ROWS}"
        );
        self.all(&sql, [since, until], Client::read)
    }

    pub(super) fn clients_of(self, process: &Process, since: i64) -> Result<Vec<Client>> {
        self.all(
            &format!("{CLIENT} WHERE s.process = ? AND s.event >= ? LIMIT 1000"),
            [process.id, since],
            Client::read,
        )
    }

    pub(super) fn connects_of(self, process: &Process, since: i64, limit: usize) -> Result<Vec<Connect>> {
        let sql = "SELECT min(e.id), e.first, e.micros, s.address, s.port FROM _events e CROSS JOIN _sockets s ON s.event = e.id \
            WHERE e.process = ? AND e.id >= ? AND e.call = 'connect' AND (e.success OR e.exit = -115) AND s.port > 0 \
            AND s.address NOT NULL GROUP BY s.address, s.port ORDER BY 1 LIMIT ?";
        self.all(sql, [process.id, since, limit as i64], |row| {
            Ok(Connect {
                event: row.get(0)?,
                record: row.get(1)?,
                micros: row.get(2)?,
                address: row.get(3)?,
                port: row.get(4)?,
            })
        })
    }

    /// Its first change of each kind to each file, from an event on.
    pub(super) fn changes_by(self, process: &Process, since: i64, limit: usize) -> Result<Vec<Touch>> {
        let sql = format!(
            "{TOUCH}, min(p.record) FROM _events e CROSS JOIN _paths p ON p.event = e.id
            WHERE e.process = ? AND e.id >= ? AND e.success AND {REAL_FILES}
                AND p.action IN ('create', 'write', 'delete', 'rename-to', 'attributes')
                AND NOT {IS_REPLACED}
            GROUP BY p.path, p.action ORDER BY p.record LIMIT ?"
        );
        self.all(&sql, [process.id, since, limit as i64], Touch::read)
    }

    /// Its last use of each file, up to an event.
    pub(super) fn uses_by(self, process: &Process, until: i64) -> Result<Vec<Touch>> {
        let sql = format!(
            "{TOUCH}, max(p.record) FROM _events e CROSS JOIN _paths p ON p.event = e.id
            WHERE e.process = ? AND e.id <= ? AND e.success AND {REAL_FILES} AND p.basis <> 'guess'
                AND p.uses
            GROUP BY p.path ORDER BY p.record LIMIT {MAX_ROWS}"
        );
        self.all(&sql, [process.id, until], Touch::read)
    }

    /// `None` also if the file was deleted or moved away since, for then it is another by now.
    pub(super) fn change_before(self, used: &Touch) -> Result<Option<Touch>> {
        Ok(self.nearest_change(used, "p.event < ?3 ORDER BY p.event DESC")?.filter(Touch::leaves_content))
    }

    /// Up to its end, or the next change by another process.
    pub(super) fn uses_after(self, change: &Touch, limit: usize) -> Result<Vec<Touch>> {
        let by_another = "(p.action IN ('rename-from', 'delete') OR e.process <> (SELECT process FROM _events WHERE id = ?3)) \
 AND p.event > ?3 ORDER BY p.event";
        let until = self.nearest_change(change, by_another)?.map_or(i64::MAX, |next| next.event);
        let sql = format!(
            "{TOUCH} FROM _paths p CROSS JOIN _events e ON e.id = p.event
            WHERE p.uses AND p.trail = ? AND p.path = ? AND p.event > ? AND p.event <= ?
                AND e.success AND e.process NOT NULL AND p.basis <> 'guess'
            ORDER BY p.event LIMIT ?"
        );
        self.all(&sql, params![change.trail, change.path, change.event, until, limit as i64], Touch::read)
    }

    fn nearest_change(self, touch: &Touch, side: &str) -> Result<Option<Touch>> {
        let sql = format!(
            "{TOUCH} FROM _paths p CROSS JOIN _events e ON e.id = p.event
            WHERE p.changes AND p.trail = ?1 AND p.path = ?2
                AND NOT {IS_REPLACED}
                AND e.success AND e.process NOT NULL AND p.basis <> 'guess' AND {side} LIMIT 1"
        );
        self.first(&sql, params![touch.trail, touch.path, touch.event], Touch::read)
    }
}
