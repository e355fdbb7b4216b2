//! Results as a table, CSV or JSON lines. Each row carries the parameters that made it.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::{Result, ensure};
use custos_host::cli::terminal;
use serde_json::Value;

use crate::plot::{self, Measure};
use crate::row::{Cell, Role, Row, label};

const PROGRESS_INTERVAL_S: u64 = 5;

#[derive(clap::Args)]
pub(crate) struct Format {
    /// Print one JSON object for each combination, a line each
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    /// Also draw a sweep as SVG: the flag with the most values across, and a line for each of the others' values
    #[arg(long, value_name = "FILE")]
    pub(crate) plot: Option<PathBuf>,
    /// Draw this result instead of the main one, by its name in --csv
    #[arg(long, value_name = "NAME", requires = "plot")]
    plot_of: Option<String>,
}

/// Tells stderr how far a long run is.
pub(crate) struct Progress {
    began: Instant,
    total: u64,
    done: AtomicU64,
    notes: AtomicU64,
}

impl Format {
    /// JSON and CSV are printed as they come, so that an interrupted sweep leaves what it has.
    pub(crate) fn write<S>(
        &self,
        all: &[S],
        inputs: impl Fn(&S) -> Row,
        measure: Measure<'_>,
        mut compute: impl FnMut(&S, Row) -> Result<Row>,
    ) -> Result<()> {
        let mut rows = Vec::from_iter(all.iter().map(inputs));
        let plot = self.plot.as_ref().map(|path| plot::Axes::choose(&rows).map(|axes| (path, axes))).transpose()?;
        plot.iter().try_for_each(|(path, _)| plot::ensure_writable(path))?;
        for (index, (item, row)) in all.iter().zip(&mut rows).enumerate() {
            *row = compute(item, std::mem::take(row))?;
            print_for_programs(row, index == 0, self.json, self.csv)?;
        }
        if !self.json && !self.csv {
            terminal::print(table(&rows))?;
        }
        let name = self.plot_of.as_deref().map(label);
        let measure =
            self.plot_of.as_deref().zip(name.as_deref()).map_or(measure, |(column, label)| Measure { column, label });
        let is_known = rows.iter().flat_map(|row| &row.0).any(|(name, ..)| name == measure.column);
        ensure!(is_known, "there is no result {} to draw; --csv shows their names", measure.column);
        plot.map_or(Ok(()), |(path, axes)| axes.chart(&rows, measure).save(path))
    }
}

pub(crate) fn print_for_programs(row: &Row, is_first: bool, as_json: bool, as_csv: bool) -> Result<()> {
    if as_json {
        let pairs = row.0.iter().map(|(name, _, cell)| format!("{}:{}", Value::from(name.as_str()), cell.json()));
        terminal::print(format_args!("{{{}}}", Vec::from_iter(pairs).join(",")))?;
    }
    if as_csv {
        // Release 0.1 had no such column, and the others keep their places.
        let mut columns = Vec::from_iter(&row.0);
        columns.sort_by_key(|(name, ..)| name == "placement");
        let mut writer = csv::Writer::from_writer(Vec::new());
        is_first.then(|| writer.write_record(columns.iter().map(|(name, ..)| name))).transpose()?;
        writer.write_record(columns.iter().map(|(.., cell)| cell.csv()))?;
        terminal::print(String::from_utf8(writer.into_inner()?)?.trim_end())?;
    }
    Ok(())
}

/// What all rows share is said once, above what differs.
fn table(rows: &[Row]) -> String {
    let is_shown = |(name, role, _): &(String, Role, Cell)| {
        *role != Role::Detail || rows.iter().any(|row| *row.get(name) != Cell::Count(0))
    };
    let shown = |row: &Row| Row(row.0.iter().filter(|column| is_shown(column)).cloned().collect());
    let cells = Vec::from_iter(rows.iter().map(|row| shown(row).for_people()));
    let Some(first) = cells.first() else { return String::new() };
    let (same, differing): (Vec<usize>, _) =
        (0..first.len()).partition(|at| cells.iter().all(|row| row[*at] == first[*at]));
    let shared = aligned(same.iter().map(|at| vec![first[*at].0.clone(), first[*at].1.clone()]).collect());
    let headings = differing.iter().map(|at| first[*at].0.clone()).collect();
    let lines = cells.iter().map(|row| differing.iter().map(|at| row[*at].1.clone()).collect());
    let varied = (!differing.is_empty()).then(|| aligned([headings].into_iter().chain(lines).collect()));
    Vec::from_iter([shared].into_iter().chain(varied)).join("\n\n")
}

pub(crate) fn aligned(lines: Vec<Vec<String>>) -> String {
    let width = |at: usize| lines.iter().map(|line| line[at].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..lines.first().map_or(0, Vec::len)).map(width));
    let pad = |line: &Vec<String>| {
        String::from_iter(line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")))
    };
    Vec::from_iter(lines.iter().map(|line| pad(line).trim_end().to_owned())).join("\n")
}

impl Progress {
    pub(crate) fn new(total: u64) -> Self {
        Self { began: Instant::now(), total, done: AtomicU64::new(0), notes: AtomicU64::new(0) }
    }

    pub(crate) fn advance(&self, steps: u64) {
        let (done, elapsed) = (self.done.fetch_add(steps, Ordering::Relaxed) + steps, self.began.elapsed());
        let due = elapsed.as_secs() / PROGRESS_INTERVAL_S;
        if self.notes.fetch_max(due, Ordering::Relaxed) < due {
            let share = done as f64 / self.total as f64;
            let left = elapsed.as_secs_f64() * (1.0 - share) / share;
            terminal::note(format_args!("{:.0}% done, about {left:.0} s left", share * 100.0));
        }
    }

    /// Says nothing after a short run.
    pub(crate) fn finish(&self, summary: impl Display) {
        if self.began.elapsed().as_secs() >= 1 {
            terminal::note(summary);
        }
    }
}
