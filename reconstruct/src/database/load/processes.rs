//! The rows of `_processes`.

use anyhow::Result;
use custos_audit_log::event::Event;
use custos_audit_log::processes::{Change, Run};
use rusqlite::{Connection, params};

/// The event that has shown a change.
pub(super) struct Occasion<'a> {
    pub(super) id: i64,
    pub(super) trail: i64,
    pub(super) boot: u32,
    pub(super) micros: i64,
    pub(super) event: &'a Event,
}

pub(super) fn apply(database: &Connection, occasion: &Occasion<'_>, change: &Change) -> Result<()> {
    let (update, id, value) = match change {
        Change::Run(run) => return add(database, occasion, run),
        Change::Forked { id, at } => (
            "UPDATE _processes SET forked = ?, basis = iif(basis = 'seen', 'fork', basis) WHERE id = ?",
            id,
            at.cast_signed(),
        ),
        Change::Session { id, session } => {
            let mut update = database.prepare_cached("UPDATE _processes SET session = ?, auid = ? WHERE id = ?")?;
            return Ok(update.execute(params![session, occasion.event.main.auid.id(), id]).map(drop)?);
        }
        Change::Ended { id } => ("UPDATE _processes SET ended = ? WHERE id = ?", id, occasion.micros),
    };
    Ok(database.prepare_cached(update)?.execute([value, *id]).map(drop)?)
}

fn add(database: &Connection, occasion: &Occasion<'_>, run: &Run) -> Result<()> {
    let mut upsert = database.prepare_cached(
        "INSERT INTO _processes VALUES (?, ?, ?, ?, ?, ?, NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET \
         (event, micros, basis, ppid, parent, exe, auid, uid, euid, command, cwd) = \
         (iif(?7 = 'exec', ?4, event), iif(?7 = 'exec', ?5, micros), ?7, ?9, coalesce(?10, parent), ?12, ?13, ?14, ?15, ?16, ?17)",
    )?;
    let own = Some(occasion.event).filter(|_| run.is_actor);
    let [auid, uid, euid] =
        own.map(|it| [&it.main.auid, &it.main.uid, &it.main.euid].map(|id| id.id())).unwrap_or_default();
    upsert.execute(params![
        run.id,
        occasion.trail,
        occasion.boot,
        occasion.id,
        occasion.micros,
        run.forked_at.map(u64::cast_signed),
        run.basis.name(),
        run.pid,
        run.ppid,
        run.parent,
        run.session,
        own.and_then(|it| it.main.exe.text()).or(run.exe.as_deref()),
        auid,
        uid,
        euid,
        own.and_then(Event::command),
        own.and_then(|it| it.files.cwd.as_deref()),
    ])?;
    Ok(())
}
