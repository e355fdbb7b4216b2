//! What `diff` prints, for people or as JSON lines.

use std::collections::VecDeque;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use custos_audit_log::Record;
use custos_host::cli::terminal::{count, harmless, one_line};
use serde_json::json;

use super::lines::Line;
use crate::summary::Bytes;

/// Of a long range, so many lines are shown at each end.
const DELETED_SHOWN: usize = 3;
const OUTSIDE_SHOWN: usize = 10;

pub(super) struct Listing<'a> {
    out: BufWriter<&'a mut dyn Write>,
    as_json: bool,
    range: Option<LineRange<'a>>,
    pub(super) tally: Tally,
}

/// Neighbouring lines that are listed together.
struct LineRange<'a> {
    kind: RangeKind,
    spot: Spot<'a>,
    lines: u64,
    /// The first and the last of them.
    shown: VecDeque<Line>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RangeKind {
    Deleted,
    Outside,
}

#[derive(Default)]
pub(super) struct Tally {
    pub(super) same: u64,
    edited: u64,
    inserted: u64,
    deleted: u64,
    pub(super) rotated_away: u64,
    pub(super) outside: u64,
    only_in_file: u64,
    unmatched: u64,
}

/// Where in the files a change is. A deleted line lay after the line given.
#[derive(Clone, Copy)]
pub(super) struct Spot<'a> {
    pub(super) file: Option<&'a Path>,
    pub(super) after_line: u64,
    pub(super) is_at_a_gap: bool,
}

impl<'a> Listing<'a> {
    pub(super) fn new(out: &'a mut dyn Write, as_json: bool) -> Self {
        Self { out: BufWriter::new(out), as_json, range: None, tally: Tally::default() }
    }

    pub(super) fn add(&mut self, spot: Spot<'a>, sealed: Option<&Line>, found: Option<&Line>) -> Result<()> {
        let (kind, counter) = match (sealed, found) {
            (Some(sealed), Some(found)) if sealed.was_written_as(found) => (None, &mut self.tally.same),
            (Some(_), Some(_)) => (Some("edited"), &mut self.tally.edited),
            (Some(sealed), None) if !self.as_json => {
                self.tally.deleted += 1;
                return self.extend_range(RangeKind::Deleted, spot, sealed);
            }
            (Some(_), None) => (Some("deleted"), &mut self.tally.deleted),
            (None, Some(found)) if spot.is_at_a_gap => {
                self.tally.outside += 1;
                return self.extend_range(RangeKind::Outside, spot, found);
            }
            // auditd writes these to its file, and gives them to no plugin.
            (None, Some(found)) if Record::parse(&found.text).is_some_and(|it| it.kind == "DAEMON_CONFIG") => {
                (Some("auditd-only"), &mut self.tally.only_in_file)
            }
            (None, _) => (Some("inserted"), &mut self.tally.inserted),
        };
        *counter += 1;
        self.end_range()?;
        let Some(kind) = kind else { return Ok(()) };
        if self.as_json {
            return self.print(json!({
                "kind": kind,
                "file": spot.file.map(Path::to_string_lossy),
                "line": found.map(|it| it.number),
                "after_line": found.is_none().then_some(spot.after_line),
                "generation": sealed.map(|it| it.generation),
                "record": sealed.map(|it| it.number),
                "sealed": sealed.map(|it| Bytes::of(&it.text)),
                "found": found.map(|it| Bytes::of(&it.text)),
            }));
        }
        let place = spot.file.map(|file| match found {
            Some(found) => format!("{} line {}", file.display(), found.number),
            None => format!("{} after line {}", file.display(), spot.after_line),
        });
        let names: Vec<_> = place.into_iter().chain(sealed.map(name_of)).collect();
        self.print(one_line(&format!("{kind:<9} {}", names.join(", "))))?;
        let texts = [('-', sealed), ('+', found)].into_iter().filter_map(|(sign, line)| Some((sign, line?)));
        texts.into_iter().try_for_each(|(sign, line)| self.print_text(sign, line))
    }

    pub(super) fn add_rotated_away(&mut self, first: &Line, last: &Line, lines: u64) -> Result<()> {
        self.tally.rotated_away += lines;
        self.print(match self.as_json {
            true => json!({"kind": "rotated-away", "lines": lines, "record": first.number, "last_record": last.number})
                .to_string(),
            false => format!(
                "rotated   {} to {}: older than the oldest file, so rotated away, or cut off",
                name_of(first),
                name_of(last)
            ),
        })
    }

    pub(super) fn add_unmatched(&mut self, file: &Path, lines: u64) -> Result<()> {
        self.tally.unmatched += lines;
        self.end_range()?;
        self.print(match self.as_json {
            true => json!({"kind": "unmatched", "lines": lines, "file": file.to_string_lossy()}).to_string(),
            false => one_line(&format!(
                "unmatched {}: none of its lines was sealed, and nothing shows it to be from another time",
                file.display()
            )),
        })
    }

    /// Gives the sum in words, and whether anything was changed.
    pub(super) fn finish(mut self) -> Result<(String, bool)> {
        self.end_range()?;
        self.out.flush()?;
        let Tally { same, edited, inserted, deleted, rotated_away, outside, only_in_file, unmatched } = self.tally;
        let by_auditd = (only_in_file > 0).then(|| {
            format!(" Left aside: {}, which auditd gives to no plugin.", count(only_in_file, "DAEMON_CONFIG record"))
        });
        let sum = format!(
            "{} the same, {edited} edited, {inserted} inserted, {deleted} deleted, {unmatched} unmatched, {rotated_away} rotated away, {outside} outside the bundle.{}",
            count(same, "line"),
            by_auditd.unwrap_or_default()
        );
        Ok((sum, edited + inserted + deleted + unmatched > 0))
    }

    /// The next line is no neighbour of the last.
    pub(super) fn end_range(&mut self) -> Result<()> {
        let Some(LineRange { kind, spot, lines, shown }) = self.range.take() else { return Ok(()) };
        let (Some(first), Some(last)) = (shown.front(), shown.back()) else { return Ok(()) };
        let file = spot.file.unwrap_or(Path::new(""));
        if self.as_json {
            let shown = Vec::from_iter(shown.iter().map(|it| json!({"line": it.number, "found": Bytes::of(&it.text)})));
            return self.print(json!({
                "kind": "outside",
                "lines": lines,
                "file": file.to_string_lossy(),
                "line": first.number,
                "last_line": last.number,
                "shown": shown,
            }));
        }
        let (sign, heading) = match kind {
            RangeKind::Outside => {
                let place = format!("{} line {} to {}", file.display(), first.number, last.number);
                ('+', format!("outside   {place}: the bundle has nothing to compare them with"))
            }
            RangeKind::Deleted => {
                let place = spot.file.map(|file| format!("{} after line {}, ", file.display(), spot.after_line));
                let more = (lines > 1).then(|| format!(" to {}: {}", name_of(last), count(lines, "line")));
                ('-', format!("deleted   {}{}{}", place.unwrap_or_default(), name_of(first), more.unwrap_or_default()))
            }
        };
        self.print(one_line(&heading))?;
        let left_out = lines - shown.len() as u64;
        for (index, line) in shown.iter().enumerate() {
            if left_out > 0 && index == shown.len() / 2 {
                self.print(format!("    and {}", count(left_out, "more line")))?;
            }
            self.print_text(sign, line)?;
        }
        Ok(())
    }

    fn extend_range(&mut self, kind: RangeKind, spot: Spot<'a>, line: &Line) -> Result<()> {
        if self.range.as_ref().is_some_and(|range| range.kind != kind) {
            self.end_range()?;
        }
        let range = self.range.get_or_insert(LineRange { kind, spot, lines: 0, shown: VecDeque::new() });
        let at_each_end = if kind == RangeKind::Deleted { DELETED_SHOWN } else { OUTSIDE_SHOWN };
        if range.shown.len() == 2 * at_each_end {
            range.shown.remove(at_each_end);
        }
        range.shown.push_back(line.clone());
        range.lines += 1;
        Ok(())
    }

    /// A syslog message may have newlines in it, which must not pass for lines of the listing.
    fn print_text(&mut self, sign: char, line: &Line) -> Result<()> {
        self.print(format!("  {sign} {}", String::from_utf8_lossy(&line.text).replace('\n', "\\n")))
    }

    fn print(&mut self, text: impl ToString) -> Result<()> {
        Ok(writeln!(self.out, "{}", harmless(&text.to_string()))?)
    }
}

fn name_of(sealed: &Line) -> String {
    match sealed.generation {
        1 => format!("record {}", sealed.number),
        generation => format!("record {} of generation {generation}", sealed.number),
    }
}
