//! `mesh --samples`: every value that the results were computed from, as CSV.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

pub(super) struct Samples {
    writer: csv::Writer<File>,
    path: PathBuf,
    /// Of the results, from 1.
    row: u64,
}

impl Samples {
    /// Before the run, so that a slip in the path costs no time.
    pub(super) fn create(path: &Path) -> Result<Self> {
        let mut writer = csv::Writer::from_path(path).with_context(|| format!("cannot write {}", path.display()))?;
        writer.write_record(["row", "sample", "seconds"])?;
        Ok(Self { writer, path: path.into(), row: 0 })
    }

    pub(super) fn add_row(
        &mut self,
        samples: impl IntoIterator<Item = (&'static str, Option<Duration>)>,
    ) -> Result<()> {
        self.row += 1;
        let row = self.row.to_string();
        let write = || {
            for (name, time) in samples {
                let seconds = time.map(|time| time.as_secs_f64().to_string()).unwrap_or_default();
                self.writer.write_record([&row, name, &seconds])?;
            }
            anyhow::Ok(self.writer.flush()?)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
