//! Line charts as SVG. Each line has its own marker and dashes too, so that it can be told apart in grey.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};

use crate::monitoring::html::Text;

const MAX_MARKERS: usize = 40;
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#000"];
const DASHES: [&str; 4] = ["none", "7 3", "2 2", "8 3 2 3"];
const MARKERS: [&str; 5] =
    ["m-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0", "m-3-3h6v6h-6z", "m0-4l4 7h-8z", "m0-4l4 4-4 4-4-4z", "m-3-3l6 6m0-6l-6 6"];
const BOUND_MARKER: &str = "m-4-3h8l-4 7z";
/// So many letters of a caption fit under the axes.
const CAPTION_LETTERS: usize = 76;
const LEFT: f64 = 66.0;
const RIGHT: f64 = 486.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = 284.0;

#[derive(Default)]
pub struct Chart {
    pub x_label: String,
    pub y_label: String,
    pub caption: String,
    pub lines: Vec<(String, Vec<Point>)>,
    pub is_linear: bool,
    /// Across, and only across.
    pub is_x_logarithmic: bool,
    /// Upright lines, with their names.
    pub rules: Vec<(f64, &'static str)>,
}

#[derive(Clone, Copy, Default)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    pub interval: Option<(f64, f64)>,
    /// The true value is somewhere below.
    pub is_bound: bool,
}

struct Scale {
    is_log: bool,
    ends: (f64, f64),
    step: f64,
    pixels: (f64, f64),
}

impl Chart {
    pub fn save(&self, path: &Path) -> Result<()> {
        std::fs::write(path, self.render()?).with_context(|| format!("cannot write {}", path.display()))
    }

    fn render(&self) -> Result<String> {
        let points = || self.lines.iter().flat_map(|(_, points)| points);
        let is_spread = |values: &[f64], factor: f64| {
            let positive = || values.iter().copied().filter(|it| *it > 0.0);
            !self.is_linear && positive().fold(0.0, f64::max) >= factor * positive().fold(f64::INFINITY, f64::min)
        };
        let xs = Vec::from_iter(points().map(|it| it.x).chain(self.rules.iter().map(|it| it.0)));
        let ys = Vec::from_iter(points().flat_map(|it| [it.y, it.interval.map_or(it.y, |(_, high)| high)]));
        let is_geometric =
            self.lines.iter().any(|(_, it)| it.len() > 2 && it[it.len() / 2].x * 4.0 < it[it.len() - 1].x);
        let is_x_log = self.is_x_logarithmic || (is_geometric && is_spread(&xs, 100.0) && !xs.contains(&0.0));
        let x = Scale::new(&xs, is_x_log, (LEFT, RIGHT));
        let is_log = is_spread(&ys, 100.0) && !self.is_x_logarithmic;
        let y = Scale::new(&[&ys[..], &[0.0]].concat(), is_log, (BOTTOM, TOP));

        let mut notes = caption_lines(&self.caption);
        notes.extend(
            points().any(|it| it.is_bound).then(|| "▽ No trial succeeded: the odds are below this bound.".into()),
        );
        notes.extend((is_log && ys.contains(&0.0)).then(|| "Values of zero are not drawn.".into()));
        let longest = self.lines.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        let width = RIGHT + 20.0 + if longest > 0 { 40.0 + 6.6 * longest as f64 } else { 0.0 };
        let height = BOTTOM + 52.0 + 14.0 * notes.len() as f64;
        let mut out = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{width:.0}' height='{height}' viewBox='0 0 {width:.0} {height}' \
             font-family='Helvetica, Arial, sans-serif' font-size='12'><title>{}</title><rect width='100%' height='100%' fill='#fff'/>\n",
            Text(&self.y_label)
        );
        self.draw_axes(&mut out, &x, &y)?;
        (0..self.lines.len()).try_for_each(|index| self.draw_line(&mut out, index, &x, &y))?;
        for (index, note) in notes.iter().enumerate() {
            let down = BOTTOM + 56.0 + 14.0 * index as f64;
            writeln!(out, "<text x='{LEFT}' y='{down}' font-size='10' fill='#555'>{}</text>", Text(note))?;
        }
        Ok(out + "</svg>\n")
    }

    fn draw_axes(&self, out: &mut String, x: &Scale, y: &Scale) -> Result<()> {
        for (at, text) in x.ticks() {
            writeln!(out, "<path d='M{at:.1} {TOP}V{}' stroke='#e2e2e2'/>", BOTTOM + 4.0)?;
            writeln!(out, "<text x='{at:.1}' y='{}' text-anchor='middle'>{text}</text>", BOTTOM + 18.0)?;
        }
        for (at, text) in y.ticks() {
            writeln!(out, "<path d='M{} {at:.1}H{RIGHT}' stroke='#e2e2e2'/>", LEFT - 4.0)?;
            writeln!(out, "<text x='{}' y='{:.1}' text-anchor='end'>{text}</text>", LEFT - 7.0, at + 4.0)?;
        }
        for (index, (value, name)) in self.rules.iter().enumerate() {
            let (at, (side, anchor)) = (x.place(*value), if index % 2 == 0 { (-4.0, "end") } else { (4.0, "start") });
            writeln!(out, "<path d='M{at:.1} {TOP}V{BOTTOM}' stroke='#444' stroke-dasharray='3 3'/>")?;
            writeln!(out, "<text x='{:.1}' y='{}' text-anchor='{anchor}'>{name}</text>", at + side, TOP + 72.0)?;
        }
        writeln!(out, "<path d='M{LEFT} {TOP}V{BOTTOM}H{RIGHT}' fill='none' stroke='#000'/>")?;
        let (across, down) = ((LEFT + RIGHT) / 2.0, (TOP + BOTTOM) / 2.0);
        writeln!(out, "<text x='{across}' y='{}' text-anchor='middle'>{}</text>", BOTTOM + 38.0, Text(&self.x_label))?;
        Ok(writeln!(
            out,
            "<text transform='translate(15 {down}) rotate(-90)' text-anchor='middle'>{}</text>",
            Text(&self.y_label)
        )?)
    }

    fn draw_line(&self, out: &mut String, index: usize, x: &Scale, y: &Scale) -> Result<()> {
        let ((name, points), colour) = (&self.lines[index], COLOURS[index % COLOURS.len()]);
        let (dashes, marker) = (
            DASHES[index % DASHES.len()],
            if points.len() <= MAX_MARKERS { MARKERS[index % MARKERS.len()] } else { "" },
        );
        let shown = || points.iter().filter(|it| it.y > 0.0 || !y.is_log);
        let place = |it: &Point| format!("{:.1} {:.1}", x.place(it.x), y.place(it.y));
        let mut line = Vec::from_iter(shown().filter(|it| !it.is_bound).map(place));
        line.dedup();
        writeln!(out, "<g stroke='{colour}' fill='{colour}' stroke-width='1.5'>")?;
        writeln!(out, "<polyline points='{}' fill='none' stroke-dasharray='{dashes}'/>", line.join(" "))?;
        for point in shown().filter(|it| it.is_bound || !marker.is_empty()) {
            let (shape, fill) = if point.is_bound { (BOUND_MARKER, "#fff") } else { (marker, colour) };
            writeln!(out, "<path d='M{}{shape}' fill='{fill}'/>", place(point))?;
            if let Some((low, high)) = point.interval {
                let (at, low, high) = (x.place(point.x), y.place(low).min(BOTTOM), y.place(high));
                writeln!(
                    out,
                    "<path d='M{at:.1} {low:.1}m-3 0h6m-3 0V{high:.1}m-3 0h6' fill='none' stroke-width='1'/>"
                )?;
            }
        }
        if !name.is_empty() {
            let (left, down) = (RIGHT + 16.0, TOP + 10.0 + 19.0 * index as f64);
            writeln!(
                out,
                "<path d='M{left} {down}h28' stroke-dasharray='{dashes}'/><path d='M{} {down}{marker}'/>",
                left + 14.0
            )?;
            writeln!(
                out,
                "<text x='{}' y='{}' stroke='none' fill='#000'>{}</text>",
                left + 34.0,
                down + 4.0,
                Text(name)
            )?;
        }
        Ok(writeln!(out, "</g>")?)
    }
}

impl Scale {
    fn new(values: &[f64], is_log: bool, pixels: (f64, f64)) -> Self {
        let values = || values.iter().map(|it| if is_log { it.log10() } else { *it }).filter(|it| it.is_finite());
        let low = values().reduce(f64::min).unwrap_or(0.0);
        let high = values().reduce(f64::max).filter(|high| *high > low).unwrap_or(low + 1.0);
        let power = 10f64.powf(((high - low) / 8.0).log10().floor());
        let step =
            [1.0, 2.0, 5.0].map(|it| it * power).into_iter().find(|it| it * 8.0 >= high - low).unwrap_or(power * 10.0);
        let step = if is_log || (low != 0.0 && values().all(|it| it.fract() == 0.0)) { step.max(1.0) } else { step };
        Self { is_log, ends: ((low / step + 1e-9).floor() * step, (high / step - 1e-9).ceil() * step), step, pixels }
    }

    fn place(&self, value: f64) -> f64 {
        self.pixel(if self.is_log { value.log10() } else { value })
    }

    fn pixel(&self, value: f64) -> f64 {
        self.pixels.0 + (value - self.ends.0) / (self.ends.1 - self.ends.0) * (self.pixels.1 - self.pixels.0)
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let (first, last) = ((self.ends.0 / self.step).round() as i64, (self.ends.1 / self.step).round() as i64);
        (first..=last).map(|tick| tick as f64 * self.step).map(|value| {
            let text = match self.is_log {
                true if value == 0.0 => "1".into(),
                true => format!("10<tspan dy='-5' font-size='9'>{}</tspan>", value.to_string().replace('-', "−")),
                false if value != 0.0 && value.abs() < 1e-3 => format!("{value:.1e}"),
                false => rounded(value).replace('-', "−"),
            };
            (self.pixel(value), text)
        })
    }
}

/// A line ends only after one of the caption's commas.
fn caption_lines(caption: &str) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for part in caption.split_inclusive(", ") {
        match lines.last_mut().filter(|line| line.chars().chain(part.chars()).count() <= CAPTION_LETTERS) {
            Some(line) => line.push_str(part),
            None => lines.push(part.into()),
        }
    }
    lines
}

/// To four digits, or to a whole number.
pub fn rounded(number: f64) -> String {
    let short = if number.abs() < 1000.0 { format!("{number:.3e}").parse().unwrap_or(number) } else { number.round() };
    short.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caption_of_long_parts_is_wrapped_to_the_axes() {
        let caption = ["a parameter with a long name = 1000"; 5].join(", ");
        let lines = caption_lines(&caption);
        assert!(lines.len() == 3 && lines.concat() == caption, "{lines:?}");
    }
}
