//! The lines of a log file, and of a source in a bundle, cut in the same way.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail};
use custos_evidence::bundle::Checked;
use custos_evidence::header::Flags;
use custos_evidence::{Digest, Name};

use super::syslog::Message;
use crate::audit_line::AuditLine;
use crate::bundle_file::BundleFile;

/// A longer line is compared in pieces.
const MAX_LINE_BYTES: u64 = 4 << 20;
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
    /// For `--syslog`: the program and the text, which is all that is compared.
    message: Option<Vec<u8>>,
}

impl Line {
    pub(super) fn compared(&self) -> &[u8] {
        self.message.as_ref().unwrap_or(&self.text)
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
}

pub(super) type Filter<'a> = Box<dyn FnMut(&Message<'_>) -> bool + 'a>;

impl<'a, L: LineSource> Filtered<'a, L> {
    pub(super) fn new(lines: L, filter: Option<Filter<'a>>) -> Self {
        Self {
            lines,
            filter,
            began: None,
            passed_over: BTreeMap::new(),
            folded: Default::default(),
            unfoldable: MAX_UNFOLDED,
        }
    }

    /// Gives `false` at the end.
    pub(super) fn read(&mut self, line: &mut Line) -> Result<bool> {
        if let Some(left) = self.folded.1.checked_sub(1) {
            (*line, self.folded.1) = (self.folded.0.clone(), left);
            return Ok(true);
        }
        let mut follows_a_gap = false;
        while self.lines.read(line)? {
            follows_a_gap |= line.follows_a_gap;
            let message = self.filter.as_ref().and_then(|_| Message::parse(&line.text));
            self.began = self.began.or_else(|| message.as_ref()?.time());
            if let Some(message) = &message
                && self.filter.as_mut().is_some_and(|filter| !filter(message))
            {
                let is_named = self.passed_over.len() < MAX_NAMED && message.program.len() < 64;
                let program = if is_named { String::from_utf8_lossy(message.program).into() } else { "others".into() };
                *self.passed_over.entry(program).or_default() += 1;
                continue;
            }
            let repeats = message.as_ref().map_or(0, |it| it.times.saturating_sub(1)).min(self.unfoldable);
            let message = message.map(|it| [it.program, b": ", &line.text[it.text]].concat());
            (line.message, line.follows_a_gap) = (message, follows_a_gap);
            if repeats > 0 {
                (self.folded, self.unfoldable) = ((line.clone(), repeats), self.unfoldable - repeats);
            }
            return Ok(true);
        }
        Ok(false)
    }
}

pub(super) trait LineSource {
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
            if line.number == 1 && line.text.starts_with(BYTE_ORDER_MARK) {
                line.text.drain(..BYTE_ORDER_MARK.len());
            }
            if !(line.text.len() < 400 && AuditLine::parse(&line.text).is_some_and(|it| it.is_end_of_event())) {
                return Ok(true);
            }
        }
    }
}

pub(super) struct FileLines<'a> {
    path: &'a Path,
    reader: Box<dyn BufRead + 'a>,
    newlines: u64,
}

impl<'a> FileLines<'a> {
    /// From the beginning. The packing is told by the contents, whatever the name.
    pub(super) fn open(path: &'a Path, mut file: &'a File) -> Result<Self> {
        file.rewind().with_context(|| format!("{} has to be read twice; save it to a file first", path.display()))?;
        let mut plain = BufReader::with_capacity(256 << 10, file);
        let mut reader: Box<dyn BufRead> = match plain
            .fill_buf()
            .with_context(|| format!("cannot read {}", path.display()))?
        {
            [0x1f, 0x8b, ..] => Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(plain))),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(BufReader::new(zstd::Decoder::with_buffer(plain)?)),
            [0xfd, b'7', b'z', b'X', b'Z', ..] | [b'B', b'Z', b'h', b'1'..=b'9', b'1', ..] | [b'P', b'K', 3, 4, ..] => {
                bail!("{} is packed with neither gzip nor zstd; unpack it first", path.display())
            }
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                bail!("{} was saved as UTF-16; give the log as the host wrote it", path.display())
            }
            _ => Box::new(plain),
        };
        if reader.fill_buf().is_ok_and(|start| start.get(257..262) == Some(b"ustar")) {
            bail!("{} is a tar archive; unpack it first", path.display());
        }
        Ok(Self { path, reader, newlines: 0 })
    }
}

impl LineSource for FileLines<'_> {
    fn read_raw(&mut self, line: &mut Line) -> Result<()> {
        let read = read_line(&mut self.reader, &mut line.text);
        read.with_context(|| format!("cannot read {} past line {}", self.path.display(), self.newlines))?;
        line.number = self.newlines + 1;
        self.newlines += u64::from(line.text.ends_with(b"\n"));
        Ok(())
    }
}

pub(super) struct SealedLines<'a> {
    pub(super) bundle: BundleFile,
    source: &'a Name,
    /// The source's bytes in the current block, and how many have been read.
    bytes: Vec<u8>,
    taken: usize,
    /// Where each of those records ends, and how many of them have been read whole.
    ends: Vec<u32>,
    passed: usize,
    /// The generation and the number of the first of them.
    first: Option<(u32, u64)>,
}

impl<'a> SealedLines<'a> {
    pub(super) fn open(path: &Path, fleet_id: Digest, source: &'a Name) -> Result<Self> {
        let (bytes, taken, ends, passed, first) = Default::default();
        Ok(Self { bundle: BundleFile::open(path, Some(fleet_id))?, source, bytes, taken, ends, passed, first })
    }

    /// Gives `false` at the end.
    fn load_block(&mut self, follows_a_gap: &mut bool) -> Result<bool> {
        while let Some(checked) = self.bundle.next()? {
            let Checked::Block(block) = checked else { continue };
            let header = block.header();
            *follows_a_gap |= header.flags.has(Flags::DROPPED) || header.flags.has(Flags::UNCLEAN);
            let Some((_, numbers)) = block.sources().iter().find(|(name, _)| name == self.source) else { continue };
            let (first, count) = ((header.node.generation, numbers.first()), self.ends.len() as u64);
            *follows_a_gap |=
                self.first.replace(first).is_some_and(|(generation, number)| (generation, number + count) != first);
            (self.taken, self.passed) = (0, 0);
            self.bytes.clear();
            self.ends.clear();
            block.for_each_run(|run| {
                for record in run.records().take_while(|_| run.source == *self.source) {
                    self.bytes.extend_from_slice(record);
                    self.ends.push(self.bytes.len() as u32);
                }
                anyhow::Ok(())
            })?;
            return Ok(true);
        }
        Ok(false)
    }
}

impl LineSource for SealedLines<'_> {
    fn read_raw(&mut self, line: &mut Line) -> Result<()> {
        while !line.text.ends_with(b"\n") && (line.text.len() as u64) < MAX_LINE_BYTES {
            if self.taken == self.bytes.len() && !self.load_block(&mut line.follows_a_gap)? {
                break;
            }
            if let Some((generation, first)) = self.first.filter(|_| line.text.is_empty()) {
                self.passed += self.ends[self.passed..].iter().take_while(|end| **end as usize <= self.taken).count();
                (line.generation, line.number) = (generation, first + self.passed as u64);
            }
            self.taken += read_line(&mut &self.bytes[self.taken..], &mut line.text)?;
        }
        Ok(())
    }
}

fn read_line(reader: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<usize> {
    reader.take(MAX_LINE_BYTES - line.len() as u64).read_until(b'\n', line)
}
