//! Fills `audit_paths`.
//!
//! A folder that a program has open is known only by its inode, and the event that names it may come before or after:
//! `mkdir -p` makes a folder before what is in it, and `rm -r` removes it last. So the events that need a folder wait
//! until all is loaded. They are then read forwards and backwards, each adding the folders that it names.

use std::collections::HashMap;

use anyhow::Result;
use custos_audit_log::Record;
use custos_audit_log::event::Event;
use custos_audit_log::paths::{Basis, Item, Resolved};
use rusqlite::{Connection, OptionalExtension, params};

/// The kernel's `PATH_MAX`. Without a limit, the paths of a deep tree would grow with the square of its depth.
const MAX_FOLDER_BYTES: usize = 4096;

struct Placed<'a> {
    id: i64,
    /// Inodes of one host say nothing of another's, nor a forged line's of the kernel's.
    trail: i64,
    event: &'a Event,
}

/// A record that gives a folder's path.
struct Naming {
    record: i64,
    nametype: Option<String>,
    path: String,
}

pub(super) fn add(database: &Connection, trail: i64, id: i64, event: &Event) -> Result<()> {
    if event.files.folders_sought().next().is_some() {
        return defer(database, id);
    }
    let placed = Placed { id, trail, event };
    placed.resolve(database, |item, paths| placed.add_paths(database, item, paths))
}

pub(super) fn defer(database: &Connection, event: i64) -> Result<()> {
    Ok(database.prepare_cached("INSERT OR IGNORE INTO _doubtful VALUES (?)")?.execute([event]).map(drop)?)
}

pub(super) fn resolve_doubtful(database: &Connection) -> Result<()> {
    // An event that came in parts has rows for its first.
    database.execute("DELETE FROM _paths WHERE event IN (SELECT event FROM _doubtful)", [])?;
    for_each_doubtful(database, "ASC", |placed| placed.resolve(database, |_, _| Ok(())))?;
    for_each_doubtful(database, "DESC", |placed| {
        placed.resolve(database, |item, paths| placed.add_paths(database, item, paths))
    })
}

fn for_each_doubtful(
    database: &Connection,
    order: &str,
    mut take: impl FnMut(&Placed<'_>) -> Result<()>,
) -> Result<()> {
    let mut events = database.prepare(&format!(
        "SELECT event, trail FROM _doubtful CROSS JOIN _events ON id = event ORDER BY event {order}"
    ))?;
    let mut records = database.prepare(
        "SELECT r.id, r.bytes FROM _parts a JOIN _records r ON r.id = a.record \
         WHERE a.event = ? ORDER BY a.record",
    )?;
    for ids in events.query_map([], |row| row.try_into())? {
        let ((id, trail), mut event): ((i64, i64), _) = (ids?, Event::default());
        let mut rows = records.query([id])?;
        while let Some(row) = rows.next()? {
            if let Some(record) = Record::find(row.get_ref(1)?.as_bytes()?) {
                event.add(row.get(0)?, &record);
            }
        }
        take(&Placed { id, trail, event: &event })?;
    }
    Ok(())
}

impl Placed<'_> {
    /// Gives each item's paths to `take`, and remembers those of folders.
    fn resolve(&self, database: &Connection, mut take: impl FnMut(&Item, &[Resolved]) -> Result<()>) -> Result<()> {
        let mut folders = HashMap::new();
        for folder in self.event.files.folders_sought() {
            folders.extend(self.nearest_path(database, folder)?.map(|path| (folder, path)));
        }
        for item in &self.event.files.items {
            let paths = self.event.files.resolve(item, &folders);
            take(item, &paths)?;
            if let (Some(folder), [Resolved { path, basis }]) = (&item.folder, &paths[..])
                && is_worth_remembering(item, path, *basis)
            {
                let mut insert = database.prepare_cached("INSERT OR REPLACE INTO _folders VALUES (?, ?, ?, ?, ?)")?;
                insert.execute(params![self.trail, folder, item.record, item.nametype, path])?;
            }
        }
        Ok(())
    }

    /// Inodes are used again, so a folder that was deleted before this event, or made after it, is another one.
    fn nearest_path(&self, database: &Connection, folder: &str) -> Result<Option<String>> {
        let (Some(first), Some(last)) = (self.event.files.items.first(), self.event.files.items.last()) else {
            return Ok(None);
        };
        let nearest = |side: &str, record: i64| {
            let sql = format!(
                "SELECT record, nametype, path FROM _folders WHERE trail = ? AND folder = ? AND {side} LIMIT 1"
            );
            let naming =
                |row: &rusqlite::Row<'_>| Ok(Naming { record: row.get(0)?, nametype: row.get(1)?, path: row.get(2)? });
            database.prepare_cached(&sql)?.query_one(params![self.trail, folder, record], naming).optional()
        };
        let before = nearest("record < ? ORDER BY record DESC", first.record)?;
        let after = nearest("record > ? ORDER BY record", last.record)?;
        let before = before.filter(|it| it.nametype.as_deref() != Some("DELETE"));
        let after = after.filter(|it| it.nametype.as_deref() != Some("CREATE"));
        Ok(before.into_iter().chain(after).min_by_key(|it| it.record.abs_diff(first.record)).map(|it| it.path))
    }

    fn add_paths(&self, database: &Connection, item: &Item, paths: &[Resolved]) -> Result<()> {
        let mut insert = database.prepare_cached("INSERT INTO _paths VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
        let action = self.event.action(item);
        let changes = matches!(action, Some("create" | "write" | "rename-to" | "rename-from" | "delete"));
        let uses = matches!(action, Some("execute" | "read" | "rename-from"));
        let mut add = |path: Option<&str>, basis: Option<&str>| {
            insert
                .execute(params![
                    item.record,
                    self.id,
                    item.nametype,
                    item.name,
                    path,
                    basis,
                    self.trail,
                    action,
                    changes,
                    uses
                ])
                .map(drop)
        };
        if paths.is_empty() {
            add(None, None)?;
        }
        Ok(paths.iter().try_for_each(|it| add(Some(&it.path), Some(it.basis.name())))?)
    }
}

fn is_worth_remembering(item: &Item, path: &str, basis: Basis) -> bool {
    // These only repeat what was remembered, and would make it seem nearer than it is.
    let is_echo = basis == Basis::Inode && (item.is("PARENT") || item.name.is_none());
    // Links such as /proc/self/fd/3 lead anywhere.
    !is_echo && basis != Basis::Guess && path.len() <= MAX_FOLDER_BYTES && !path.starts_with("/proc/")
}
