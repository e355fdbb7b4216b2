//! One row of results: its inputs, and what was found.

use std::time::Duration;

use custos_host::cli::terminal;
use custos_host::monitoring::chart::rounded;
use serde_json::Value;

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

    pub(crate) fn json(&self) -> Value {
        match self {
            Self::Flag(flag) => (*flag).into(),
            Self::Count(count) => (*count).into(),
            Self::Text(text) => text.as_str().into(),
            Self::List(cells) => cells.iter().map(Self::json).collect(),
            other => other.number().into(),
        }
    }

    pub(crate) fn csv(&self) -> String {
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

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Input,
    Result,
    /// A count that people are shown only if some row has one.
    Detail,
    /// An end of the interval of the result before it.
    Bound,
}

#[derive(Clone, Default)]
pub(crate) struct Row(pub(crate) Vec<(String, Role, Cell)>);

impl Row {
    pub(crate) fn input(self, name: &str, cell: impl Into<Cell>) -> Self {
        self.with(name.into(), Role::Input, cell.into())
    }

    pub(crate) fn detail(self, name: &str, count: u64) -> Self {
        self.with(name.into(), Role::Detail, count.into())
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

    pub(crate) fn for_people(&self) -> Vec<(String, String)> {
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

pub(crate) fn label(column: &str) -> String {
    column.strip_suffix("_s").unwrap_or(column).replace('_', " ")
}
