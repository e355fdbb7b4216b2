//! The working database, with what the gateway keeps in it beside the module's tables.

use std::path::Path;

use anyhow::{Context, Result};
use custos_host::os::files::{self, Lock};
use custos_invariants::{Coverage, Ledger, Module, Row, Violation};
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};

pub(crate) const DATABASE_FILE: &str = "working.sqlite";
const TABLES: &str = "CREATE TABLE IF NOT EXISTS _offered (number INTEGER PRIMARY KEY, line TEXT);
    CREATE TABLE IF NOT EXISTS _gateway (id INTEGER PRIMARY KEY, findings TEXT);";
/// So many are sealed in full each time. `custos-reconstruct check` lists them all.
const MAX_VIOLATIONS_TOLD: usize = 20;
const MAX_VIOLATION_BYTES: usize = 4096;

pub(crate) struct Store {
    ledger: Ledger,
    pub(crate) findings: Findings,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Findings {
    pub(crate) violations: u64,
    pub(crate) latest_violation: u64,
    /// Those that the node has yet to hear of, and the first of them.
    pub(super) untold: u64,
    pub(super) first_untold: Vec<Violation>,
    /// The log has records that this database never had.
    pub(crate) lacks_records: bool,
}

pub(crate) fn lock(dir: &Path) -> Result<Lock> {
    files::create_private_dir(dir)?;
    Lock::try_take(&dir.join("lock"))?.with_context(|| format!("a gateway is using {}; stop it first", dir.display()))
}

impl Store {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let open = || {
            let ledger = Ledger::open(path)?;
            ledger.database().execute_batch(TABLES)?;
            let saved: Option<String> =
                ledger.database().query_one("SELECT findings FROM _gateway", [], |row| row.get(0)).optional()?;
            let findings = saved.map(|text| serde_json::from_str(&text)).transpose()?.unwrap_or_default();
            anyhow::Ok(Self { ledger, findings })
        };
        open().with_context(|| format!("cannot use {}; `custos-gateway rebuild` makes it anew", path.display()))
    }

    pub(crate) fn coverage(&self) -> &Coverage {
        self.ledger.coverage()
    }

    pub(crate) fn module(&self) -> Option<&Module> {
        self.ledger.module()
    }

    /// Before the node gets them, since this host cannot read them from its log after a crash.
    pub(super) fn note_offer(&mut self, first: u64, lines: &[String]) -> Result<()> {
        self.ledger.atomically(|ledger| {
            let mut insert = ledger.database().prepare_cached("INSERT OR REPLACE INTO _offered VALUES (?, ?)")?;
            (first.cast_signed()..).zip(lines).try_for_each(|offered| insert.execute(offered).map(drop))?;
            Ok(())
        })
    }

    /// The source has so many `records`. Of the last offer, that includes all that was sealed.
    pub(super) fn catch_up(&mut self, records: u64) -> Result<()> {
        let mut select =
            self.ledger.database().prepare("SELECT number, line FROM _offered WHERE number <= ? ORDER BY number")?;
        let sealed: Vec<(i64, String)> =
            select.query_map([records.cast_signed()], |row| row.try_into())?.collect::<Result<_, _>>()?;
        drop(select);
        if records < self.coverage().last {
            tracing::warn!("the working database is of a longer log than the node's, so it begins anew");
            self.ledger.atomically(Ledger::start_over)?;
        }
        self.apply(sealed.iter().map(|(number, line)| Ok((number.cast_unsigned(), line))))?;
        self.findings.lacks_records |= records > self.coverage().last;
        Ok(())
    }

    /// Takes committed records, each with its number.
    pub(crate) fn apply<T: AsRef<[u8]>>(&mut self, records: impl IntoIterator<Item = Result<(u64, T)>>) -> Result<()> {
        let findings = &mut self.findings;
        self.ledger.atomically(|ledger| {
            for record in records {
                let (number, line) = record?;
                ledger.apply(number, line.as_ref())?.into_iter().for_each(|violation| findings.add(violation));
            }
            ledger.database().prepare_cached("DELETE FROM _offered")?.execute([])?;
            let mut save = ledger.database().prepare_cached("INSERT OR REPLACE INTO _gateway VALUES (1, ?)")?;
            Ok(save.execute([serde_json::to_string(findings)?]).map(drop)?)
        })
    }
}

impl Findings {
    /// It is saved with the next records.
    pub(crate) fn mark_as_told(&mut self) {
        self.untold = 0;
        self.first_untold.clear();
    }

    /// Details that are too long for a record are left out.
    pub(super) fn briefly(&self) -> Vec<Violation> {
        let is_short = |it: &Violation| serde_json::to_string(it).is_ok_and(|text| text.len() <= MAX_VIOLATION_BYTES);
        let bare = |it: &Violation| Violation { details: Row::new(), evidence: Vec::new(), ..it.clone() };
        self.first_untold.iter().map(|it| if is_short(it) { it.clone() } else { bare(it) }).collect()
    }

    fn add(&mut self, violation: Violation) {
        self.violations += 1;
        self.untold += 1;
        self.latest_violation = violation.record;
        if self.first_untold.len() < MAX_VIOLATIONS_TOLD {
            self.first_untold.push(violation);
        }
    }
}
