//! A module's SQL, in its sections.

use anyhow::{Context, Result, bail, ensure};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::{Batch, Connection};

use crate::Module;

const STATES: &str = include_str!("../sql/states.sql");
const HEADINGS: [&str; 4] = ["schema", "invariants", "trimming", "after a gap"];

pub(crate) struct Sections {
    pub(crate) schema: String,
    invariants: String,
    pub(crate) trimming: String,
    pub(crate) after_a_gap: String,
}

pub(crate) struct Invariant {
    pub(crate) name: String,
    pub(crate) select: String,
}

impl Sections {
    pub(crate) fn of(module: &Module) -> Result<Self> {
        let files = match module {
            Module::Git => vec![STATES, include_str!("../sql/git.sql")],
            Module::Webdav => vec![STATES, include_str!("../sql/webdav.sql")],
            Module::Json { sql } => vec![sql.as_str()],
        };
        let mut texts = HEADINGS.map(|_| String::new());
        for file in files {
            let mut section = 0;
            for line in file.split_inclusive('\n') {
                let Some(heading) = line.trim().strip_prefix("--").and_then(|rest| rest.trim().strip_prefix("== "))
                else {
                    texts[section] += line;
                    continue;
                };
                let known = HEADINGS.iter().position(|it| it.eq_ignore_ascii_case(heading.trim_matches(['=', ' '])));
                section =
                    known.with_context(|| format!("{heading:?} is no section; there are: {}", HEADINGS.join(", ")))?;
            }
        }
        let [schema, invariants, trimming, after_a_gap] = texts;
        Ok(Self { schema, invariants, trimming, after_a_gap })
    }

    /// The last comment before each is its name. `database` has the schema.
    pub(crate) fn invariants(&self, database: &Connection) -> Result<Vec<Invariant>> {
        let (mut batch, mut invariants) = (Batch::new(database, &self.invariants), Vec::new());
        while let Some(statement) = batch.next().context("an invariant is not valid")? {
            let select = statement.expanded_sql().unwrap_or_default();
            let comments = select.lines().map(str::trim).take_while(|line| line.is_empty() || line.starts_with("--"));
            let Some(name) = comments.filter_map(|line| line.strip_prefix("--")).last().map(str::trim) else {
                bail!("invariant {} has no name; put that in a comment above it", invariants.len() + 1)
            };
            let has_time = statement.column_names().any(|name| name == "time");
            ensure!(statement.readonly() && has_time, "{name:?} must be a SELECT with a column `time`");
            invariants.push(Invariant { name: name.into(), select });
        }
        ensure!(!invariants.is_empty(), "there is no invariant; put a SELECT under the line `-- == invariants`");
        Ok(invariants)
    }
}
