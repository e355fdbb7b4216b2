//! The lines of a log file, and what is done alike to those of a bundle.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail};
use custos_audit_log::Record;
use custos_packed::Packing;
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::syslog::{self, Gist, Message};
use super::utf16;

/// A longer line is compared in pieces.
pub(super) const MAX_LINE_BYTES: u64 = 4 << 20;
/// In one file, so that a short one cannot take hours.
const MAX_UNFOLDED: u64 = 1_000_000;
/// Programs whose lines were passed over.
const MAX_NAMED: usize = 100;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Line {
    /// Without its terminator.
    pub(super) text: Vec<u8>,
    /// In a file, the line's number. In a bundle, that of the record with which it begins.
    pub(super) number: u64,
    /// 0 in a file.
    pub(super) generation: u32,
    /// Records that the bundle lacks may lie before it.
    pub(super) follows_a_gap: bool,
    /// In a bundle, the number of the file that it came from, or 0.
    pub(super) origin: u32,
    /// In a bundle, it is the first of those that the node read at once.
    pub(super) begins_a_batch: bool,
    /// For `--syslog`: the program and the text, which is all that is compared.
    message: Option<Vec<u8>>,
}

impl Line {
    pub(super) fn compared(&self) -> &[u8] {
        self.message.as_ref().unwrap_or(&self.text)
    }

    /// Whether `found` is this line, as far as a syslog daemon keeps it.
    pub(super) fn was_written_as(&self, found: &Self) -> bool {
        let is_cut = found.message.is_some() && found.text.len() >= syslog::CUT_LINE_BYTES;
        self.compared() == found.compared() || (is_cut && self.compared().starts_with(found.compared()))
    }
}

/// With a filter, the lines are syslog messages, and those that it turns down are passed over.
pub(super) struct Filtered<'a, L> {
    pub(super) lines: L,
    filter: Option<Filter<'a>>,
    /// The first time in the lines, if it has a year and a zone.
    pub(super) began: Option<jiff::Timestamp>,
    /// By program.
    pub(super) passed_over: BTreeMap<String, u64>,
    /// A folded line, and how often it is still to be given.
    folded: (Line, u64),
    /// What is left of [`MAX_UNFOLDED`].
    unfoldable: u64,
    /// A folded line may have only the beginning of this one.
    last_message: Vec<u8>,
    /// Lines to leave out, by their places among those that pass the filter.
    left_out: &'a [Range<u64>],
    passed: u64,
}

pub(super) struct Filter<'a> {
    pub(super) admits: Box<dyn FnMut(&Gist) -> bool + 'a>,
    /// The files have `postfix` for `postfix/smtpd`, as in RFC 5424 form.
    pub(super) has_short_programs: bool,
}

impl<'a, L: LineSource> Filtered<'a, L> {
    pub(super) fn new(lines: L, filter: Option<Filter<'a>>) -> Self {
        Self {
            lines,
            filter,
            began: None,
            passed_over: BTreeMap::new(),
            folded: Default::default(),
            unfoldable: MAX_UNFOLDED,
            last_message: Vec::new(),
            left_out: &[],
            passed: 0,
        }
    }

    pub(super) fn without(self, left_out: &'a [Range<u64>]) -> Self {
        Self { left_out, ..self }
    }

    /// Gives `false` at the end.
    pub(super) fn read(&mut self, line: &mut Line) -> Result<bool> {
        while self.read_admitted(line)? {
            self.passed += 1;
            match self.left_out.split_first() {
                Some((range, _)) if self.passed <= range.start => return Ok(true),
                Some((range, later)) if self.passed == range.end => self.left_out = later,
                Some(_) => {}
                None => return Ok(true),
            }
        }
        Ok(false)
    }

    fn read_admitted(&mut self, line: &mut Line) -> Result<bool> {
        if let Some(left) = self.folded.1.checked_sub(1) {
            (*line, self.folded.1) = (self.folded.0.clone(), left);
            return Ok(true);
        }
        let mut follows_a_gap = false;
        while self.lines.read(line)? {
            follows_a_gap |= line.follows_a_gap;
            (line.message, line.follows_a_gap) = (None, follows_a_gap);
            let Some(filter) = &mut self.filter else { return Ok(true) };
            let message = if L::IS_SEALED { Message::parse(&line.text) } else { Message::parse_written(&line.text) };
            let Some(message) = message else { return Ok(true) };
            self.began = self.began.or_else(|| message.time());
            let gist = message.gist(filter.has_short_programs);
            if gist.compared.is_empty() {
                continue;
            }
            if !(filter.admits)(&gist) {
                let is_named = self.passed_over.len() < MAX_NAMED && gist.program.len() < 64;
                let program = if is_named { String::from_utf8_lossy(&gist.program).into() } else { "others".into() };
                *self.passed_over.entry(program).or_default() += 1;
                continue;
            }
            let repeats = gist.times.saturating_sub(1).min(self.unfoldable);
            if !(gist.is_cut_by_folding && self.last_message.starts_with(&gist.compared)) {
                self.last_message = gist.compared;
            }
            line.message = Some(self.last_message.clone());
            if repeats > 0 {
                (self.folded, self.unfoldable) = ((line.clone(), repeats), self.unfoldable - repeats);
            }
            return Ok(true);
        }
        Ok(false)
    }
}

pub(super) trait LineSource {
    const IS_SEALED: bool;

    /// Reads the next line with its terminator into `line`, whose text is empty.
    fn read_raw(&mut self, line: &mut Line) -> Result<()>;

    /// Gives `false` at the end. What auditd gives only to its plugins is passed over.
    fn read(&mut self, line: &mut Line) -> Result<bool> {
        line.follows_a_gap = false;
        loop {
            line.text.clear();
            self.read_raw(line)?;
            if line.text.is_empty() {
                return Ok(false);
            }
            // `ausearch --raw` ends a record that has no enriched part with that part's separator.
            b"\n\r\x1d".iter().for_each(|ending| _ = line.text.pop_if(|last| last == ending));
            // Files that were joined, or sealed one after another, each bring their own.
            if line.text.starts_with(BYTE_ORDER_MARK) {
                line.text.drain(..BYTE_ORDER_MARK.len());
            }
            if !(line.text.len() < 400 && Record::parse(&line.text).is_some_and(|it| it.is_end_of_event())) {
                return Ok(true);
            }
        }
    }
}

pub(super) struct FileLines<'a> {
    path: &'a Path,
    reader: Box<dyn BufRead + 'a>,
    newlines: u64,
    pub(super) utf16: Option<&'static Encoding>,
}

impl<'a> FileLines<'a> {
    /// From the beginning. The packing is told by the contents, whatever the name.
    pub(super) fn open(path: &'a Path, mut file: &'a File) -> Result<Self> {
        file.rewind().with_context(|| format!("{} has to be read twice; save it to a file first", path.display()))?;
        let mut plain = BufReader::with_capacity(256 << 10, file);
        let cannot_read = || format!("cannot read {}", path.display());
        let mut bytes: Box<dyn BufRead> = match Packing::of(plain.fill_buf().with_context(cannot_read)?) {
            Some(packing) => {
                let text =
                    packing.unpack(plain).with_context(|| format!("{} has to be unpacked first", path.display()))?;
                Box::new(BufReader::new(text))
            }
            None => Box::new(plain),
        };
        let start = bytes.fill_buf().with_context(cannot_read)?;
        if start.get(257..262) == Some(b"ustar") {
            bail!("{} is a tar archive; unpack it first", path.display());
        }
        let utf16 = utf16::marked_in(start);
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(bytes);
        Ok(Self { path, reader: Box::new(BufReader::with_capacity(256 << 10, text)), newlines: 0, utf16 })
    }
}

impl LineSource for FileLines<'_> {
    const IS_SEALED: bool = false;

    fn read_raw(&mut self, line: &mut Line) -> Result<()> {
        let read = read_line(&mut self.reader, &mut line.text);
        read.with_context(|| format!("cannot read {} past line {}", self.path.display(), self.newlines))?;
        line.number = self.newlines + 1;
        self.newlines += u64::from(line.text.ends_with(b"\n"));
        Ok(())
    }
}

pub(super) fn read_line(reader: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<usize> {
    reader.take(MAX_LINE_BYTES - line.len() as u64).read_until(b'\n', line)
}
