//! From rows of results to a chart.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use custos_host::monitoring::chart::{Chart, Point};

use crate::row::{Cell, Role, Row, label};

const MAX_LINES: usize = 12;

#[derive(Clone, Copy)]
pub(crate) struct Measure<'a> {
    pub(crate) column: &'a str,
    pub(crate) label: &'a str,
}

/// Which input goes across, and which tell the lines apart.
pub(crate) struct Axes {
    across: String,
    lines: Vec<String>,
}

pub(crate) fn ensure_writable(path: &Path) -> Result<()> {
    let has_folder = path.parent().is_some_and(|dir| dir.as_os_str().is_empty() || dir.is_dir());
    ensure!(has_folder && !path.is_dir(), "cannot write {}; name a file in a folder that exists", path.display());
    let is_svg = path.extension().is_none_or(|kind| kind.eq_ignore_ascii_case("svg"));
    ensure!(is_svg, "the plot is SVG; name it {}", path.with_extension("svg").display());
    Ok(())
}

impl Axes {
    pub(crate) fn choose(rows: &[Row]) -> Result<Self> {
        let inputs = rows.iter().take(1).flat_map(|row| &row.0).filter(|(_, role, _)| *role == Role::Input);
        let values = |name: &str| BTreeSet::from_iter(rows.iter().map(|row| format!("{:?}", row.get(name)))).len();
        let varied = Vec::from_iter(inputs.filter(|(name, ..)| values(name) > 1));
        let numeric = varied.iter().filter(|(.., cell)| cell.number().is_some()).rev();
        let (across, ..) = numeric
            .max_by_key(|(name, ..)| values(name))
            .context("--plot needs a list or a range of numbers, such as --replicas 1..8")?;
        let axes = Self {
            across: across.clone(),
            lines: varied.iter().map(|it| it.0.clone()).filter(|it| it != across).collect(),
        };
        let lines = BTreeSet::from_iter(rows.iter().map(|row| axes.line_of(row))).len();
        ensure!(lines <= MAX_LINES, "the plot would have {lines} lines, and can have {MAX_LINES}; shorten a list");
        Ok(axes)
    }

    pub(crate) fn chart(&self, rows: &[Row], measure: Measure<'_>) -> Chart {
        let mut chart = Chart { y_label: measure.label.into(), x_label: axis_label(&self.across), ..Chart::default() };
        for row in rows {
            let (name, cell) = (self.line_of(row), row.get(measure.column));
            let end = |which: &str| row.get(&format!("{}_{which}", measure.column)).number();
            let y = if let Cell::Below(bound) = cell { Some(*bound) } else { cell.number() };
            let (is_bound, x) = (cell.number().is_none(), row.get(&self.across).number());
            let interval = end("low").zip(end("high")).filter(|_| !is_bound);
            let point = x.zip(y).map(|(x, y)| Point { x, y, interval, is_bound });
            match chart.lines.iter_mut().find(|(known, _)| *known == name) {
                Some((_, points)) => points.extend(point),
                None => chart.lines.push((name, Vec::from_iter(point))),
            }
        }
        chart.lines.iter_mut().for_each(|(_, points)| points.sort_by(|a, b| a.x.total_cmp(&b.x)));
        let fixed = rows.iter().take(1).flat_map(|row| &row.0);
        let fixed =
            fixed.filter(|(name, role, _)| *role == Role::Input && *name != self.across && !self.lines.contains(name));
        chart.caption = Vec::from_iter(fixed.map(|(name, _, cell)| equation(name, cell))).join(", ");
        chart
    }

    fn line_of(&self, row: &Row) -> String {
        Vec::from_iter(self.lines.iter().map(|name| equation(name, row.get(name)))).join(", ")
    }
}

fn symbol(column: &str) -> Option<&'static str> {
    let columns = ["peers", "colluders", "colluding_share", "replicas", "fanout", "period_s", "timeout_s"];
    columns.into_iter().zip(["N", "f", "f/N", "r", "w", "T", "µ"]).find(|it| it.0 == column).map(|it| it.1)
}

fn equation(column: &str, cell: &Cell) -> String {
    match cell {
        Cell::Text(text) => text.clone(),
        _ => format!("{} = {}", symbol(column).map_or(label(column), Into::into), cell.text()),
    }
}

fn axis_label(column: &str) -> String {
    let (words, symbol) = (label(column), symbol(column).map_or(String::new(), |it| format!(" {it}")));
    format!("{}{}{symbol}{}", words[..1].to_uppercase(), &words[1..], if column.ends_with("_s") { " (s)" } else { "" })
}
