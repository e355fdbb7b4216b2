//! Results as a table, CSV or JSON lines. Each row carries the parameters that made it.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use custos_host::chart::rounded;
use custos_host::terminal;
use serde_json::Value;

use crate::plot::{self, Measure};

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
    plot: Option<PathBuf>,
    /// Draw this result instead of the main one, by its name in --csv
    #[arg(long, value_name = "NAME", requires = "plot")]
    plot_of: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Cell {
    Nothing,
    Flag(bool),
    Count(u64),
    Number(f64),
    Seconds(f64),
    Bytes(f64),
    Share(f64),
    /// As a natural logarithm.
    Odds(f64),
    /// Odds of which only this bound is known.
    Below(f64),
    Text(String),
    List(Vec<Cell>),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Input,
    Result,
    /// An end of the interval of the result before it.
    Bound,
}

#[derive(Clone, Default)]
pub(crate) struct Row(pub(crate) Vec<(String, Role, Cell)>);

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
        let mut writer = csv::Writer::from_writer(Vec::new());
        is_first.then(|| writer.write_record(row.0.iter().map(|(name, ..)| name))).transpose()?;
        writer.write_record(row.0.iter().map(|(.., cell)| cell.csv()))?;
        terminal::print(String::from_utf8(writer.into_inner()?)?.trim_end())?;
    }
    Ok(())
}

/// What all rows share is said once, above what differs.
fn table(rows: &[Row]) -> String {
    let cells = Vec::from_iter(rows.iter().map(Row::for_people));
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

pub(crate) fn label(column: &str) -> String {
    column.strip_suffix("_s").unwrap_or(column).replace('_', " ")
}

impl Row {
    pub(crate) fn input(self, name: &str, cell: impl Into<Cell>) -> Self {
        self.with(name.into(), Role::Input, cell.into())
    }

    pub(crate) fn result(self, name: &str, cell: impl Into<Cell>) -> Self {
        self.with(name.into(), Role::Result, cell.into())
    }

    pub(crate) fn interval(self, name: &str, low: Cell, high: Cell) -> Self {
        self.with(format!("{name}_low"), Role::Bound, low).with(format!("{name}_high"), Role::Bound, high)
    }

    pub(crate) fn get(&self, name: &str) -> &Cell {
        self.0.iter().find(|(column, ..)| column == name).map_or(&Cell::Nothing, |(.., cell)| cell)
    }

    fn with(mut self, name: String, role: Role, cell: Cell) -> Self {
        self.0.push((name, role, cell));
        self
    }

    fn for_people(&self) -> Vec<(String, String)> {
        let text = |name: &str, cell: &Cell| match (self.get(&format!("{name}_low")), self.get(&format!("{name}_high")))
        {
            (low, high) if low.text() != high.text() && !matches!(cell, Cell::Below(_) | Cell::Nothing) => {
                // One cell keeps to one notation.
                let is_small = |it: &Cell| matches!(it, Cell::Odds(ln) if *ln < 1e-3f64.ln());
                let text =
                    |it: &Cell| it.number().filter(|_| is_small(low)).map_or(it.text(), |it| format!("{it:.3e}"));
                format!("{} ({} to {})", text(cell), text(low), text(high))
            }
            _ => cell.text(),
        };
        self.0
            .iter()
            .filter(|(_, role, _)| *role != Role::Bound)
            .map(|(name, _, cell)| (label(name), text(name, cell)))
            .collect()
    }
}

impl Cell {
    pub(crate) fn odds(probability: f64) -> Self {
        Self::Odds(probability.ln())
    }

    /// As its flag spells it.
    pub(crate) fn choice(choice: &impl clap::ValueEnum) -> Self {
        choice.to_possible_value().map_or(Self::Nothing, |value| Self::Text(value.get_name().into()))
    }

    pub(crate) fn seconds(seconds: Option<f64>) -> Self {
        seconds.map_or(Self::Nothing, Self::Seconds)
    }

    pub(crate) fn number(&self) -> Option<f64> {
        match *self {
            Self::Count(count) => Some(count as f64),
            Self::Number(it) | Self::Seconds(it) | Self::Bytes(it) | Self::Share(it) => Some(it),
            Self::Odds(ln) if ln.is_finite() && ln < f64::MIN_POSITIVE.ln() => None,
            // The last digits would be the logarithm's rounding.
            Self::Odds(ln) => format!("{:.12e}", ln.exp()).parse().ok(),
            _ => None,
        }
    }

    pub(crate) fn text(&self) -> String {
        match self {
            Self::Nothing => "-".into(),
            Self::Flag(flag) => (if *flag { "yes" } else { "no" }).into(),
            Self::Count(count) => count.to_string(),
            Self::Number(number) => rounded(*number),
            Self::Seconds(seconds) => format!("{} s", rounded(*seconds)),
            Self::Bytes(bytes) => {
                let thousands = (bytes.max(1.0).log10() / 3.0).min(4.0) as usize;
                format!(
                    "{} {}",
                    rounded(bytes / 1000f64.powi(thousands as i32)),
                    ["B", "KB", "MB", "GB", "TB"][thousands]
                )
            }
            Self::Share(share) => format!("{}%", rounded(share * 100.0)),
            Self::Odds(ln) if ln.is_infinite() => "0".into(),
            Self::Odds(ln) if *ln >= 1e-3f64.ln() => Self::Share(ln.exp()).text(),
            Self::Odds(ln) => {
                let power = ln / std::f64::consts::LN_10;
                let exponent = (power + 2e-5).floor();
                format!("{:.3}e{exponent}", 10f64.powf(power - exponent))
            }
            Self::Below(bound) => format!("< {}", Self::odds(*bound).text()),
            Self::Text(text) => text.clone(),
            Self::List(cells) => terminal::list(cells.iter().map(Self::text), 12),
        }
    }

    fn json(&self) -> Value {
        match self {
            Self::Flag(flag) => (*flag).into(),
            Self::Count(count) => (*count).into(),
            Self::Text(text) => text.as_str().into(),
            Self::List(cells) => cells.iter().map(Self::json).collect(),
            other => other.number().into(),
        }
    }

    fn csv(&self) -> String {
        match (self, self.json()) {
            (Self::List(cells), _) => Vec::from_iter(cells.iter().map(Self::csv)).join(" "),
            (_, Value::Null) => String::new(),
            (_, Value::String(text)) => text,
            (_, value) => value.to_string(),
        }
    }
}

impl From<u64> for Cell {
    fn from(count: u64) -> Self {
        Self::Count(count)
    }
}

impl From<Duration> for Cell {
    fn from(duration: Duration) -> Self {
        Self::Seconds(duration.as_secs_f64())
    }
}

impl From<Option<f64>> for Cell {
    fn from(number: Option<f64>) -> Self {
        number.map_or(Self::Nothing, Self::Number)
    }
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
