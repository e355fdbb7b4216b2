//! The lines of a source in a bundle, with what the node's own events say of them.

use std::collections::{HashMap, VecDeque};
use std::path::Path;

use anyhow::Result;
use custos_evidence::body::Run;
use custos_evidence::bundle::Checked;
use custos_evidence::header::Flags;
use custos_evidence::replaced::Replaced;
use custos_evidence::{Digest, Name, Timestamp};
use encoding_rs::Encoding;

use super::lines::{Line, LineSource, MAX_LINE_BYTES, read_line};
use super::utf16::Utf16Records;
use crate::bundle_file::BundleFile;

/// The lines of further files count as from no file.
const MAX_ORIGINS: usize = 100_000;

pub(super) struct SealedLines<'a> {
    pub(super) bundle: BundleFile,
    source: &'a Name,
    /// A syslog message is one line, whatever it has in it.
    are_messages: bool,
    utf16: Utf16Records,
    /// The source's text in the current block, and how much has been read.
    bytes: Vec<u8>,
    taken: usize,
    /// Where each of those records ends, and how many of them have been read whole.
    ends: Vec<u32>,
    passed: usize,
    /// The generation and the number of the first of them.
    first: Option<(u32, u64)>,
    /// What happened between them, and at which of those bytes.
    events: VecDeque<(usize, Event)>,
    batch_time: Option<Timestamp>,
    origin: u32,
    /// The files that lines came from, and their numbers from 1.
    pub(super) origins: HashMap<String, u32>,
    /// Those that came before the last line that was read. The reader takes them away.
    pub(super) replacements: Vec<Replaced>,
}

enum Event {
    Batch,
    Origin(u32),
    Replaced(Replaced),
}

impl<'a> SealedLines<'a> {
    /// `encoding` is that of the files, for a bundle that begins after the byte order mark.
    pub(super) fn open(
        path: &Path,
        fleet_id: Digest,
        source: &'a Name,
        are_messages: bool,
        encoding: Option<&'static Encoding>,
    ) -> Result<Self> {
        Ok(Self {
            bundle: BundleFile::open(path, Some(fleet_id))?,
            source,
            are_messages,
            utf16: Utf16Records::new(encoding),
            bytes: Vec::new(),
            taken: 0,
            ends: Vec::new(),
            passed: 0,
            first: None,
            events: VecDeque::new(),
            batch_time: None,
            origin: 0,
            origins: HashMap::new(),
            replacements: Vec::new(),
        })
    }

    /// Gives `false` at the end. The block may have no record of the source.
    fn load_block(&mut self, follows_a_gap: &mut bool) -> Result<bool> {
        let block = loop {
            match self.bundle.next()? {
                Some(Checked::Block(block)) => break block,
                Some(_) => {}
                None => return Ok(false),
            }
        };
        let header = block.header();
        *follows_a_gap |= header.flags.has(Flags::DROPPED) || header.flags.has(Flags::UNCLEAN);
        if let Some((_, numbers)) = block.sources().iter().find(|(name, _)| name == self.source) {
            let (first, count) = ((header.node.generation, numbers.first()), self.ends.len() as u64);
            *follows_a_gap |=
                self.first.replace(first).is_some_and(|(generation, number)| (generation, number + count) != first);
            (self.taken, self.passed) = (0, 0);
            self.bytes.clear();
            self.ends.clear();
            self.events.push_back((0, Event::Origin(0)));
        } else if !block.sources().iter().any(|(name, _)| name.is_own_source()) {
            return Ok(true);
        }
        block.for_each_run(|run| {
            if run.source == *self.source {
                self.add_records(&run);
            } else if run.source.is_own_source() {
                run.records().for_each(|record| self.add_event(record));
            }
            anyhow::Ok(())
        })?;
        Ok(true)
    }

    fn add_records(&mut self, run: &Run<'_>) {
        // A long batch is sealed in several runs, all with its time.
        if self.batch_time.replace(run.time) != Some(run.time) {
            self.events.push_back((self.bytes.len(), Event::Batch));
        }
        let has_zeros = memchr::memchr(0, run.data).is_some();
        for record in run.records() {
            self.utf16.append(record, has_zeros, &mut self.bytes);
            self.ends.push(self.bytes.len() as u32);
        }
    }

    fn add_event(&mut self, record: &[u8]) {
        let Ok(event) = serde_json::from_slice::<serde_json::Value>(record) else { return };
        if event["source"] != self.source.as_str() {
            return;
        }
        let event = if event["event"] == "origin" {
            let file = event["from"].as_str().filter(|from| from.starts_with('/'));
            Some(Event::Origin(file.map_or(0, |file| self.number_of(file))))
        } else {
            Replaced::parse(record).map(Event::Replaced)
        };
        self.events.extend(event.map(|event| (self.bytes.len(), event)));
    }

    fn number_of(&mut self, file: &str) -> u32 {
        let known = self.origins.len();
        if known < MAX_ORIGINS && !self.origins.contains_key(file) {
            self.origins.insert(file.into(), known as u32 + 1);
        }
        self.origins.get(file).copied().unwrap_or(0)
    }

    fn pass_events(&mut self, line: &mut Line) {
        while let Some((_, event)) = self.events.pop_front_if(|(at, _)| *at <= self.taken) {
            match event {
                Event::Batch => line.begins_a_batch |= line.text.is_empty(),
                Event::Origin(origin) => self.origin = origin,
                Event::Replaced(replaced) => self.replacements.push(replaced),
            }
        }
    }
}

impl LineSource for SealedLines<'_> {
    const IS_SEALED: bool = true;

    fn read_raw(&mut self, line: &mut Line) -> Result<()> {
        line.begins_a_batch = false;
        while !line.text.ends_with(b"\n") && (line.text.len() as u64) < MAX_LINE_BYTES {
            self.pass_events(line);
            if self.taken == self.bytes.len() {
                if self.load_block(&mut line.follows_a_gap)? {
                    continue;
                }
                break;
            }
            self.passed += self.ends[self.passed..].iter().take_while(|end| **end as usize <= self.taken).count();
            if let Some((generation, first)) = self.first.filter(|_| line.text.is_empty()) {
                (line.generation, line.number, line.origin) = (generation, first + self.passed as u64, self.origin);
            }
            if let Some(end) = self.ends.get(self.passed).filter(|_| self.are_messages) {
                line.text.extend_from_slice(&self.bytes[self.taken..*end as usize]);
                self.taken = *end as usize;
            } else {
                self.taken += read_line(&mut &self.bytes[self.taken..], &mut line.text)?;
            }
        }
        Ok(())
    }
}
