//! The second reading, which fetches the text of the lines that differ.

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};

use super::lines::{FileLines, Filtered, Line, LineSource};
use super::listing::{Listing, Spot};
use super::plan::Stretch;
use super::rewrites::Rewrites;
use super::sealed::SealedLines;
use super::syslog::{self, Programs};
use super::{Sides, pairing};

pub(super) struct Texts<'a> {
    sides: &'a Sides<'a>,
    rewrites: &'a Rewrites,
    programs: &'a Programs,
    /// For `--syslog`: the earliest time with which a file begins.
    began: Option<jiff::Timestamp>,
    sealed: Option<Cursor<'a, SealedLines<'a>>>,
    found: Option<(usize, Cursor<'a, FileLines<'a>>)>,
}

struct Cursor<'a, L> {
    lines: Filtered<'a, L>,
    next: u64,
    last: Line,
}

impl<'a> Texts<'a> {
    pub(super) fn new(
        sides: &'a Sides<'a>,
        programs: &'a Programs,
        rewrites: &'a Rewrites,
        began: Option<jiff::Timestamp>,
    ) -> Self {
        Self { sides, rewrites, programs, began, sealed: None, found: None }
    }

    pub(super) fn list(&mut self, stretch: Stretch, places: &[Range<u64>], listing: &mut Listing<'a>) -> Result<()> {
        let path = |file: usize| -> &'a Path { &self.sides.options.files[file] };
        let length = |file: usize| places[file].end - places[file].start;
        listing.end_range()?;
        let (sealed, file, found, is_at_a_gap) = match stretch {
            Stretch::Differs { sealed, file, found, is_at_a_gap } => (sealed, Some(file), found, is_at_a_gap),
            Stretch::InNoFile { sealed, after } => {
                (sealed, after, after.map_or(0..0, |file| length(file)..length(file)), false)
            }
            Stretch::Unrelated { file } => (0..0, Some(file), 0..length(file), true),
            Stretch::RotatedAway(lines) => {
                let end = self.first_since_the_files_began(&lines)?.min(self.first_of_a_rewritten_file(&lines));
                if end > lines.start {
                    let first = self.sealed_at(lines.start + 1)?.last.clone();
                    listing.add_rotated_away(&first, &self.sealed_at(end)?.last, end - lines.start)?;
                }
                (end..lines.end, None, 0..0, false)
            }
        };
        let mut spot = Spot { file: file.map(path), after_line: 0, is_at_a_gap };
        if !sealed.is_empty() {
            self.sealed_at(sealed.start)?;
        }
        if let Some(file) = file {
            spot.after_line = self.found_at(file, found.start)?.last.number;
        }
        let sealed = self.sealed.iter_mut().flat_map(|cursor| cursor.take(sealed.end - sealed.start));
        let found = self.found.iter_mut().flat_map(|(_, cursor)| cursor.take(found.end - found.start));
        pairing::pair(sealed, found, |sealed, found| {
            spot.after_line = found.as_ref().map_or(spot.after_line, |line| line.number);
            listing.add(spot, sealed.as_ref(), found.as_ref())
        })
    }

    /// If the oldest file is one that was rewritten, what it held before was not rotated away.
    fn first_of_a_rewritten_file(&self, lines: &Range<u64>) -> u64 {
        let place = |line| self.rewrites.place_of(line);
        let originals = self.rewrites.originals.iter().map(|original| place(original.start)..place(original.end));
        originals.filter(|original| original.contains(&lines.end)).map(|it| it.start).min().unwrap_or(lines.end)
    }

    /// Such a message was not rotated away, though no sealed line before it is in a file.
    fn first_since_the_files_began(&mut self, lines: &Range<u64>) -> Result<u64> {
        let Some(began) = self.began else { return Ok(lines.end) };
        for index in lines.clone() {
            let message = syslog::Message::parse(&self.sealed_at(index + 1)?.last.text);
            if message.and_then(|it| it.time()).is_some_and(|time| time > began) {
                return Ok(index);
            }
        }
        Ok(lines.end)
    }

    /// It has to begin anew only for files that overlap.
    fn sealed_at(&mut self, index: u64) -> Result<&mut Cursor<'a, SealedLines<'a>>> {
        let open = || self.sides.sealed_lines(|_| {}).map(|lines| Cursor::new(lines.without(&self.rewrites.repeats)));
        let cursor = self.sealed.take().filter(|cursor| cursor.next <= index).map_or_else(open, Ok)?;
        self.sealed.insert(cursor).skip_to(index)
    }

    fn found_at(&mut self, file: usize, index: u64) -> Result<&mut Cursor<'a, FileLines<'a>>> {
        let open = || self.sides.file_lines(file, self.programs).map(|lines| (file, Cursor::new(lines)));
        let cursor =
            self.found.take().filter(|(open, cursor)| *open == file && cursor.next <= index).map_or_else(open, Ok)?;
        self.found.insert(cursor).1.skip_to(index)
    }
}

impl<'a, L: LineSource> Cursor<'a, L> {
    fn new(lines: Filtered<'a, L>) -> Self {
        Self { lines, next: 0, last: Line::default() }
    }

    fn skip_to(&mut self, index: u64) -> Result<&mut Self> {
        while self.next < index {
            ensure!(self.lines.read(&mut self.last)?, "a file got shorter while it was being compared; compare a copy");
            self.next += 1;
        }
        Ok(self)
    }

    fn take(&mut self, count: u64) -> impl Iterator<Item = Result<Line>> {
        (0..count).map(|_| Ok(self.skip_to(self.next + 1)?.last.clone()))
    }
}
