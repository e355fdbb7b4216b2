//! Documents on their way to the destination.

use std::ops::Range;

use anyhow::Result;
use custos_evidence::{Name, Timestamp};
use custos_host::cli::terminal::harmless;

/// Each document is one line of JSON.
#[derive(Default)]
pub(super) struct Batch {
    lines: Vec<u8>,
    ids: String,
    entries: Vec<Entry>,
}

struct Entry {
    line: Range<usize>,
    id: Range<usize>,
    label: Label,
}

/// What a destination needs beside the document itself.
#[derive(Clone)]
pub(super) struct Label {
    pub(super) node: Name,
    pub(super) time: Timestamp,
    /// A gap, a drop or a finding.
    pub(super) is_warning: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Document<'a> {
    /// It needs no escaping in JSON.
    pub(super) id: &'a str,
    /// Without its line's end.
    pub(super) json: &'a [u8],
    pub(super) label: &'a Label,
}

impl Batch {
    /// `write` appends the JSON. Whatever a terminal would act on is then spelled out.
    pub(super) fn add(&mut self, id: &str, label: Label, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        let (start, id_start) = (self.lines.len(), self.ids.len());
        write(&mut self.lines)?;
        if self.lines[start..].iter().fold(0, |highest, byte| highest.max(*byte)) >= 0x7f {
            let json = String::from_utf8(self.lines.split_off(start))?;
            self.lines.extend(harmless(&json).as_bytes());
        }
        self.ids.push_str(id);
        self.entries.push(Entry { line: start..self.lines.len(), id: id_start..self.ids.len(), label });
        self.lines.push(b'\n');
        Ok(())
    }

    pub(super) fn lines(&self) -> &[u8] {
        &self.lines
    }

    pub(super) fn documents(&self) -> impl Iterator<Item = Document<'_>> {
        self.entries.iter().map(|Entry { line, id, label }| Document {
            id: &self.ids[id.clone()],
            json: &self.lines[line.clone()],
            label,
        })
    }

    pub(super) fn clear(&mut self) {
        self.lines.clear();
        self.ids.clear();
        self.entries.clear();
    }
}
