//! What `diff` prints, for people or as JSON lines.

use std::io::{self, BufWriter, Stdout, Write};
use std::path::Path;

use anyhow::Result;
use custos_host::terminal::{count, harmless, one_line};
use serde_json::json;

use super::lines::Line;
use crate::audit_line::AuditLine;
use crate::summary::Bytes;

pub(super) struct Listing<'a> {
    out: BufWriter<Stdout>,
    as_json: bool,
    /// Lines outside the bundle, which are listed as a range: the file, the first, the last and the count.
    outside: Option<(&'a Path, u64, u64, u64)>,
    pub(super) tally: Tally,
}

#[derive(Default)]
pub(super) struct Tally {
    pub(super) same: u64,
    edited: u64,
    inserted: u64,
    deleted: u64,
    rotated_away: u64,
    outside: u64,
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
    pub(super) fn new(as_json: bool) -> Self {
        Self { out: BufWriter::new(io::stdout()), as_json, outside: None, tally: Tally::default() }
    }

    pub(super) fn add(&mut self, spot: Spot<'a>, sealed: Option<&Line>, found: Option<&Line>) -> Result<()> {
        let (kind, counter) = match (sealed, found) {
            (Some(sealed), Some(found)) if sealed.compared() == found.compared() => (None, &mut self.tally.same),
            (Some(_), Some(_)) => (Some("edited"), &mut self.tally.edited),
            (Some(_), None) => (Some("deleted"), &mut self.tally.deleted),
            (None, Some(found)) if spot.is_at_a_gap => {
                return self.add_outside(spot.file.unwrap_or(Path::new("")), found.number, found.number, 1);
            }
            // auditd writes these to its file, and gives them to no plugin.
            (None, Some(found)) if AuditLine::parse(&found.text).is_some_and(|it| it.kind == "DAEMON_CONFIG") => {
                (Some("auditd-only"), &mut self.tally.only_in_file)
            }
            (None, _) => (Some("inserted"), &mut self.tally.inserted),
        };
        *counter += 1;
        let Some(kind) = kind else { return Ok(()) };
        self.end_outside()?;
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
        texts
            .into_iter()
            .try_for_each(|(sign, line)| self.print(format!("  {sign} {}", String::from_utf8_lossy(&line.text))))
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
        self.end_outside()?;
        self.print(match self.as_json {
            true => json!({"kind": "unmatched", "lines": lines, "file": file.to_string_lossy()}).to_string(),
            false => one_line(&format!(
                "unmatched {}: none of its lines was sealed, and nothing shows it to be from another time",
                file.display()
            )),
        })
    }

    pub(super) fn add_outside(&mut self, file: &'a Path, first: u64, last: u64, lines: u64) -> Result<()> {
        self.tally.outside += lines;
        match &mut self.outside {
            Some((open, _, end, so_far)) if *open == file && *end + 1 >= first => {
                (*end, *so_far) = (last, *so_far + lines)
            }
            _ => self.outside = self.end_outside().map(|()| Some((file, first, last, lines)))?,
        }
        Ok(())
    }

    /// Gives the sum in words, and whether anything was changed.
    pub(super) fn finish(mut self) -> Result<(String, bool)> {
        self.end_outside()?;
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

    fn end_outside(&mut self) -> Result<()> {
        let Some((file, first, last, lines)) = self.outside.take() else { return Ok(()) };
        self.print(match self.as_json {
            true => json!({"kind": "outside", "lines": lines, "file": file.to_string_lossy(), "line": first, "last_line": last}).to_string(),
            false => one_line(&format!("outside   {} line {first} to {last}: the bundle has nothing to compare them with", file.display())),
        })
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
