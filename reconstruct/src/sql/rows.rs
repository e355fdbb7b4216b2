//! Rows as a table, JSON lines or CSV. In each, log text stays text.

use std::io::{self, BufWriter, Stdout, Write};

use anyhow::Result;
use custos_host::cli::terminal::{harmless, one_line};
use rusqlite::types::Value;

/// A table's columns are as wide as so many rows need, and the rest are printed as they come.
const ROWS_MEASURED: usize = 1000;
const BYTES_MEASURED: usize = 16 << 20;
const MAX_PADDING: usize = 80;

#[derive(clap::Args)]
#[group(multiple = false)]
pub(super) struct Format {
    /// Print one JSON object for each row, a line each
    #[arg(long)]
    pub(super) json: bool,
    /// Print CSV. A text that a spreadsheet would take for a formula gets a ' before it
    #[arg(long)]
    pub(super) csv: bool,
}

pub(super) struct Printer<'a> {
    format: &'a Format,
    out: BufWriter<Stdout>,
    columns: Vec<String>,
    /// Rows of a table that wait until the widths are known, and their size.
    waiting: (Vec<Vec<String>>, usize),
    widths: Option<Vec<usize>>,
}

impl<'a> Printer<'a> {
    pub(super) fn new(format: &'a Format) -> Self {
        Self {
            format,
            out: BufWriter::new(io::stdout()),
            columns: Vec::new(),
            waiting: Default::default(),
            widths: None,
        }
    }

    /// Begins a table, under `title` if it has one. CSV goes on under its last heading if that is the same.
    pub(super) fn begin(&mut self, title: Option<&str>, mut columns: Vec<String>) -> Result<()> {
        self.flush()?;
        for index in 0..columns.len() {
            // JSON would lose one of two columns with one name.
            if columns[..index].contains(&columns[index]) {
                columns[index] += &format!(":{}", index + 1);
            }
        }
        let (is_same, heading) =
            (columns == self.columns, columns.iter().cloned().map(Value::Text).collect::<Vec<_>>());
        if let Some(title) = title {
            writeln!(self.out, "{}{}:", if self.columns.is_empty() { "" } else { "\n" }, one_line(title))?;
        }
        (self.columns, self.widths) = (columns, None);
        if self.format.json || (self.format.csv && is_same) { Ok(()) } else { self.row(&heading) }
    }

    pub(super) fn row(&mut self, values: &[Value]) -> Result<()> {
        if self.format.json {
            let pair =
                |(name, value): (&String, _)| format!("{}:{}", serde_json::Value::from(name.as_str()), as_json(value));
            let pairs: Vec<_> = self.columns.iter().zip(values).map(pair).collect();
            return Ok(writeln!(self.out, "{{{}}}", harmless(&pairs.join(",")))?);
        }
        if self.format.csv {
            let mut line = csv::Writer::from_writer(Vec::new());
            line.write_record(values.iter().map(as_cell))?;
            return Ok(self.out.write_all(&line.into_inner()?)?);
        }
        let cells: Vec<_> = values.iter().map(|value| one_line(&as_text(value))).collect();
        self.waiting.1 += cells.iter().map(String::len).sum::<usize>();
        self.waiting.0.push(cells);
        let is_measured =
            self.widths.is_some() || self.waiting.0.len() >= ROWS_MEASURED || self.waiting.1 >= BYTES_MEASURED;
        if is_measured { self.print_waiting() } else { Ok(()) }
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.print_waiting()?;
        Ok(self.out.flush()?)
    }

    fn print_waiting(&mut self) -> Result<()> {
        let (rows, _) = std::mem::take(&mut self.waiting);
        let width =
            |column: usize| rows.iter().map(|row| row[column].chars().count().min(MAX_PADDING)).max().unwrap_or(0);
        let widths = self.widths.get_or_insert_with(|| (0..self.columns.len()).map(width).collect());
        for row in &rows {
            let line: String = row.iter().zip(&*widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
            writeln!(self.out, "{}", line.trim_end_matches(' '))?;
        }
        Ok(())
    }
}

pub(crate) fn as_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Integer(number) => number.to_string(),
        Value::Real(number) => number.to_string(),
        Value::Text(text) => text.clone(),
        Value::Blob(bytes) => hex::encode(bytes),
    }
}

fn as_json(value: &Value) -> serde_json::Value {
    match value {
        Value::Null => serde_json::Value::Null,
        Value::Integer(number) => (*number).into(),
        Value::Real(number) => (*number).into(),
        text => as_text(text).into(),
    }
}

/// Some spreadsheets split at a semicolon whatever the quotes say, so what follows one is guarded too.
fn as_cell(value: &Value) -> String {
    let Value::Text(text) = value else { return as_text(value) };
    let guarded = |part: &str| {
        let is_formula =
            part.trim_start_matches(|it: char| it.is_whitespace() || it == '"').starts_with(['=', '+', '-', '@']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    one_line(text).split(';').map(guarded).collect::<Vec<_>>().join(";")
}
