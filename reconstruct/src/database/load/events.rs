//! The rows that one audit event adds.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use custos_audit_log::event::{Main, Piece, Value};
use custos_audit_log::logins::{Login, Notice, usual_address};
use custos_audit_log::processes::{Changes, Tracker};
use custos_audit_log::{Socket, program};
use custos_evidence::Timestamp;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, params};

use super::parcels::{Gathered, Trail};
use super::processes::{self, Occasion};
use super::speech::LoginRow;
use crate::database::paths;

/// Past these, processes are forgotten. One that shows again is then a new one.
const MAX_TRAILS: usize = 4096;
const MAX_TRACKED: usize = 300_000;
const EVENTS_BETWEEN_COUNTS: i64 = 4096;
const PARTS_AT_ONCE: usize = 64;
const SSH_PORT: u16 = 22;
const DNS_PORT: u16 = 53;

#[derive(Default)]
pub(super) struct EventWriter {
    trails: HashMap<Arc<Trail>, Followed>,
    changes: Changes,
    last_id: i64,
}

struct Followed {
    id: i64,
    tracker: Tracker,
    /// No event of the trail has a higher time and serial, so one that does is new.
    highest: (u64, u32),
}

/// An event that was written before this part of it came.
struct Earlier {
    id: i64,
    has_system_call: bool,
}

impl EventWriter {
    pub(super) fn add_all(&mut self, database: &Connection, events: &[Gathered]) -> Result<()> {
        let mut parts = Vec::new();
        for gathered in events {
            let id = self.add(database, gathered)?;
            parts.extend(gathered.records.iter().map(|(record, kind)| (*record, id, &**kind)));
        }
        add_parts(database, &parts)
    }

    /// Gives the event's `id`.
    fn add(&mut self, database: &Connection, gathered: &Gathered) -> Result<i64> {
        self.keep_within_limits();
        let Gathered { trail, stamp, records, event, .. } = gathered;
        let Followed { id: trail_id, tracker, highest } = match self.trails.get_mut(trail) {
            Some(followed) => followed,
            None => self.trails.entry(trail.clone()).or_insert(Followed::begin(database, trail)?),
        };
        let place = (stamp.micros, stamp.serial);
        let earlier = if place > *highest { None } else { find_earlier(database, *trail_id, gathered)? };
        *highest = place.max(*highest);
        self.last_id += i64::from(earlier.is_none());
        let id = earlier.as_ref().map_or(self.last_id, |earlier| earlier.id);
        add_details(database, id, gathered)?;
        match earlier {
            None => paths::add(database, *trail_id, id, event)?,
            Some(_) => paths::defer(database, id)?,
        }
        // A later line with the same stamp cannot displace the SYSCALL, or the first record if there is none.
        if earlier.is_some_and(|earlier| earlier.has_system_call || !event.main.is_system_call) {
            return Ok(id);
        }

        let process = tracker.take(&records[0].1, *stamp, event, &mut self.changes);
        let occasion = Occasion { trail: *trail_id, boot: tracker.boot, micros: stamp.micros.cast_signed(), id, event };
        self.changes.list.drain(..).try_for_each(|change| processes::apply(database, &occasion, &change))?;
        add_event(database, &occasion, gathered, process)?;
        add_ssh_connections(database, &occasion, process)?;
        match &event.notice {
            Some(Notice::Login(login)) if is_news(login, &event.main, tracker) => {
                add_login(database, &occasion, gathered, login, process)
            }
            Some(Notice::Logout) => process.map_or(Ok(()), |process| end_login(database, &occasion, process)),
            _ => Ok(()),
        }?;
        Ok(id)
    }

    /// No other bundle goes on with its trails.
    pub(super) fn end_bundle(&mut self) {
        self.trails.clear();
    }

    fn keep_within_limits(&mut self) {
        if self.trails.len() > MAX_TRAILS {
            self.trails.clear();
        }
        let tracked = || self.trails.values().map(|it| it.tracker.size()).sum::<usize>();
        if self.last_id % EVENTS_BETWEEN_COUNTS == 0 && tracked() > MAX_TRACKED {
            self.trails.values_mut().for_each(|it| it.tracker.shrink());
        }
    }
}

impl Followed {
    fn begin(database: &Connection, Trail { log, source, host, carrier }: &Trail) -> Result<Self> {
        let mut upsert = database.prepare_cached(
            "INSERT INTO _trails VALUES (NULL, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET host = host RETURNING id",
        )?;
        let values =
            params![log.name.as_str(), log.generation, source.as_str(), String::from_utf8_lossy(host), carrier.name()];
        let id = upsert.query_one(values, |row| row.get(0))?;
        let is_known = database.prepare_cached("SELECT 1 FROM _events WHERE trail = ?")?.exists([id])?;
        Ok(Self { id, tracker: Tracker::default(), highest: if is_known { (u64::MAX, u32::MAX) } else { (0, 0) } })
    }
}

fn find_earlier(database: &Connection, trail: i64, gathered: &Gathered) -> Result<Option<Earlier>> {
    let mut select = database.prepare_cached(
        "SELECT id, has_system_call FROM _events \
         WHERE trail = ? AND micros = ? AND serial = ?",
    )?;
    let mut rows = select.query(params![trail, gathered.stamp.micros.cast_signed(), gathered.stamp.serial])?;
    rows.next()?.map(|row| Ok(Earlier { id: row.get(0)?, has_system_call: row.get(1)? })).transpose()
}

/// There is a row for nearly every record, and a statement for each would cost more than the row.
fn add_parts(database: &Connection, parts: &[(i64, i64, &str)]) -> Result<()> {
    let (whole, rest) = parts.split_at(parts.len() - parts.len() % PARTS_AT_ONCE);
    for (parts, at_once) in [(whole, PARTS_AT_ONCE), (rest, 1)] {
        let mut insert =
            database.prepare_cached(&format!("INSERT INTO _parts VALUES {}", vec!["(?, ?, ?)"; at_once].join(", ")))?;
        for rows in parts.chunks(at_once) {
            for (first, (record, event, kind)) in (1..).step_by(3).zip(rows) {
                insert.raw_bind_parameter(first, record)?;
                insert.raw_bind_parameter(first + 1, event)?;
                insert.raw_bind_parameter(first + 2, kind)?;
            }
            insert.raw_execute()?;
        }
    }
    Ok(())
}

fn add_details(database: &Connection, id: i64, Gathered { event, .. }: &Gathered) -> Result<()> {
    for Piece { position, piece, bytes } in &event.arguments {
        let mut insert = database.prepare_cached("INSERT OR IGNORE INTO _pieces VALUES (?, ?, ?, ?)")?;
        insert.execute(params![id, position, piece, bytes])?;
    }
    for (record, Socket { family, address, port }) in &event.sockets {
        let mut insert = database.prepare_cached("INSERT INTO _sockets VALUES (?, ?, ?, ?, ?)")?;
        insert.execute(params![record, id, family, address, port])?;
    }
    Ok(())
}

fn add_event(database: &Connection, occasion: &Occasion<'_>, gathered: &Gathered, process: Option<i64>) -> Result<()> {
    let mut upsert = database.prepare_cached(
        "INSERT INTO _events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET \
         (main, process, call, syscall, success, exit, pid, ppid, auid, uid, euid, session, exe, has_system_call) = (?8, ?9, ?10, ?11, \
         ?12, ?13, ?14, ?15, ?16, ?17, ?18, ?19, ?20, ?21)",
    )?;
    let (main, (first, kind)) = (&gathered.event.main, &gathered.records[0]);
    upsert.execute(params![
        occasion.id,
        occasion.trail,
        occasion.micros,
        gathered.time,
        gathered.stamp.serial,
        kind,
        first,
        main.record,
        process,
        main.call,
        bound(&main.written_call),
        main.success,
        bound(&main.exit),
        bound(&main.pid),
        bound(&main.ppid),
        bound(&main.auid),
        bound(&main.uid),
        bound(&main.euid),
        bound(&main.session),
        bound(&main.exe),
        main.is_system_call,
    ])?;
    Ok(())
}

/// Those that may end in a login on another host.
fn add_ssh_connections(database: &Connection, occasion: &Occasion<'_>, process: Option<i64>) -> Result<()> {
    let event = occasion.event;
    for (_, socket) in event.sockets.iter().filter(|_| event.connects()) {
        let (Some(process), Some(address), Some(port)) = (process, &socket.address, socket.port) else { continue };
        let is_client = event.main.exe.text().and_then(|exe| program(exe.as_bytes())) == Some("ssh");
        if port == SSH_PORT || (is_client && port != DNS_PORT) {
            // A program that looks a name up may try an address just before it connects, so the later call counts.
            let address = usual_address(address);
            let values = params![occasion.id, process, address, port, occasion.micros];
            let earlier =
                "DELETE FROM _ssh WHERE (process, address, port) = (?2, ?3, ?4) AND micros BETWEEN ?5 - 100000 AND ?5";
            database.prepare_cached(earlier)?.execute(values)?;
            database.prepare_cached("INSERT OR IGNORE INTO _ssh VALUES (?, ?, ?, ?, ?)")?.execute(values)?;
        }
    }
    Ok(())
}

fn is_news(login: &Login, main: &Main, tracker: &mut Tracker) -> bool {
    !login.success || main.pid.id().is_none_or(|pid| tracker.is_first_login(pid))
}

fn add_login(
    database: &Connection,
    occasion: &Occasion<'_>,
    gathered: &Gathered,
    login: &Login,
    process: Option<i64>,
) -> Result<()> {
    let (main, record) = (&gathered.event.main, gathered.records[0].0);
    let row = LoginRow {
        record,
        node: gathered.trail.log.name.clone(),
        time: Timestamp(gathered.stamp.micros),
        told_by: "audit",
        carrier: gathered.trail.carrier,
        pid: main.pid.id(),
        login: login.clone(),
    };
    row.insert(database)?;
    let mut update = database.prepare_cached(
        "UPDATE _logins SET (event, process, trail, boot, session) = (?, ?, ?, ?, ?) WHERE record = ?",
    )?;
    Ok(update
        .execute(params![occasion.id, process, occasion.trail, occasion.boot, main.session.id(), record])
        .map(drop)?)
}

fn end_login(database: &Connection, occasion: &Occasion<'_>, process: i64) -> Result<()> {
    let mut update = database.prepare_cached("UPDATE _logins SET ended = ? WHERE process = ? AND success")?;
    Ok(update.execute([occasion.micros, process]).map(drop)?)
}

fn bound(value: &Value) -> ValueRef<'_> {
    match value {
        Value::Absent | Value::Null => ValueRef::Null,
        Value::Number(number) => ValueRef::Integer(*number),
        Value::Text(text) => ValueRef::Text(text.as_bytes()),
    }
}
