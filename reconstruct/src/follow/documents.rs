//! The documents for a block, a gap or a finding. `docs/following.md` describes their fields.

use anyhow::Result;
use custos_client::follow::Item;
use custos_evidence::block::VerifiedBlock;
use custos_evidence::body::Run;
use custos_evidence::bundle::GapCause;
use custos_evidence::dropped::Dropped;
use custos_evidence::header::Flags;
use custos_evidence::{NodeId, Timestamp};
use custos_host::cli::when::precise;
use serde_json::{Value, json};

use super::batch::Label;
use super::pipeline::Outlet;
use crate::ecs::{self, Event, OpenEvents};
use crate::provenance::Tracker;
use crate::summary::Bytes;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Format {
    /// One object for each record, as `fetch --format json` has it
    Json,
    /// The Elastic Common Schema, with one document for each audit event
    Ecs,
}

struct BlockWriter<'a> {
    log: &'a NodeId,
    block: &'a VerifiedBlock,
    witnessed: Option<Timestamp>,
    is_late: bool,
    tracker: Tracker,
}

pub(super) fn write(
    log: &NodeId,
    item: &Item,
    format: Format,
    events: &mut OpenEvents,
    out: &mut Outlet,
) -> Result<()> {
    let (name, generation) = (&log.name, log.generation);
    match item {
        Item::Block { block, witnessed, is_late } => {
            let tracker = Tracker::new(block.header());
            let mut writer = BlockWriter { log, block, witnessed: *witnessed, is_late: *is_late, tracker };
            block.for_each_run(|run| writer.write_run(&run, format, events, out))
        }
        Item::Gap { blocks, cause, may_fill } => {
            out.counts.gaps += 1;
            out.counts.has_bad_news |= *cause != GapCause::Expired;
            let (cause, outlook) = (json!(cause), if *may_fill { "open" } else { "final" });
            let word = cause.as_str().unwrap_or_default();
            let notice = Notice {
                kind: "gap",
                id: format!("{name}/{generation}/gap/{blocks}/{word}/{outlook}"),
                time: custos_host::now(),
                detail: format!("block {blocks} of {log} cannot be had: {word}"),
                fields: json!({"first_block": blocks.first(), "last_block": blocks.last(), "cause": cause, "may_fill": may_fill}),
            };
            notice.write(log, format, out)
        }
        Item::Finding(proven) => {
            out.counts.findings += 1;
            out.counts.has_bad_news |= proven.kind.is_misconduct();
            let notice = Notice {
                kind: "finding",
                id: format!("{name}/{generation}/finding/{}/{}", proven.kind.name(), proven.blocks),
                time: proven.time,
                detail: proven.detail.clone(),
                fields: json!({"kind": proven.kind, "first_block": proven.blocks.first(), "last_block": proven.blocks.last()}),
            };
            notice.write(log, format, out)
        }
    }
}

pub(super) fn write_event(log: &NodeId, event: &Event, out: &mut Outlet) -> Result<()> {
    let (document, label) =
        (event.document(log), Label { node: log.name.clone(), time: event.first.time, is_warning: false });
    out.batch.add(&event.id(), label, |line| Ok(serde_json::to_writer(line, &document)?))?;
    out.flush_if_full()
}

impl BlockWriter<'_> {
    fn write_run(&mut self, run: &Run<'_>, format: Format, events: &mut OpenEvents, out: &mut Outlet) -> Result<()> {
        // What all records of the run share is written once.
        let shared = if format == Format::Json { self.shared_fields(run)? } else { String::new() };
        let mut digits = itoa::Buffer::new();
        for (number, record) in (run.first_number..).zip(run.records()) {
            self.tracker.advance(&run.source, record);
            out.counts.records += 1;
            if format == Format::Ecs {
                for event in
                    events.add(record, || self.tracker.provenance(run, number, self.is_late), &run.source, run.time)
                {
                    write_event(self.log, &event, out)?;
                }
            } else {
                let label = Label { node: self.log.name.clone(), time: run.time, is_warning: false };
                let beginning =
                    ["{\"id\":\"", self.tracker.id(), "\",", &shared, ",\"number\":", digits.format(number)];
                out.batch.add(self.tracker.id(), label, |line| write_record(line, &beginning, record))?;
                out.flush_if_full()?;
            }
            if run.source.is_own_source() {
                self.write_drop(record, run.time, format, out)?;
            }
        }
        Ok(())
    }

    /// Without the braces.
    fn shared_fields(&self, run: &Run<'_>) -> Result<String> {
        let (NodeId { name, generation }, block) = (self.log, self.block.header().number);
        let (source, time, witnessed) = (&run.source, precise(run.time), json!(self.witnessed.map(precise)));
        let (from, late) = (json!(self.tracker.origin_of(source)), if self.is_late { ",\"late\":true" } else { "" });
        Ok(format!(
            r#""type":"record","node":"{name}","generation":{generation},"block":{block},"source":"{source}","from":{from},"time":"{time}","witnessed":{witnessed}{late}"#
        ))
    }

    fn write_drop(&mut self, record: &[u8], time: Timestamp, format: Format, out: &mut Outlet) -> Result<()> {
        let header = self.block.header();
        let Some(Dropped { source, records, cause, detail }) =
            header.flags.has(Flags::DROPPED).then(|| Dropped::parse(record)).flatten()
        else {
            return Ok(());
        };
        out.counts.drops += 1;
        out.counts.has_bad_news = true;
        let fields = json!({"block": header.number, "source": source, "records": records, "cause": cause});
        Notice { kind: "drop", id: format!("{}/drop", self.tracker.id()), time, detail, fields }
            .write(self.log, format, out)
    }
}

fn write_record(line: &mut Vec<u8>, beginning: &[&str], record: &[u8]) -> Result<()> {
    beginning.iter().for_each(|part| line.extend_from_slice(part.as_bytes()));
    let bytes = Bytes::of(record);
    let (name, text) = match &bytes {
        Bytes::Text(text) => (",\"text\":", *text),
        Bytes::Base64(text) => (",\"base64\":", text.as_str()),
    };
    line.extend_from_slice(name.as_bytes());
    serde_json::to_writer(&mut *line, text)?;
    line.push(b'}');
    Ok(())
}

/// A gap, a drop or a finding.
struct Notice {
    kind: &'static str,
    id: String,
    time: Timestamp,
    detail: String,
    fields: Value,
}

impl Notice {
    fn write(self, log: &NodeId, format: Format, out: &mut Outlet) -> Result<()> {
        let Self { kind, id, time, detail, mut fields } = self;
        fields["type"] = kind.into();
        fields["generation"] = log.generation.into();
        let document = match format {
            Format::Ecs => ecs::alert(log, &id, time, &detail, fields),
            Format::Json => {
                for (name, value) in
                    [("id", &id), ("node", &log.name.to_string()), ("time", &precise(time)), ("detail", &detail)]
                {
                    fields[name] = value.as_str().into();
                }
                fields
            }
        };
        let label = Label { node: log.name.clone(), time, is_warning: true };
        out.batch.add(&id, label, |line| Ok(serde_json::to_writer(line, &document)?))
    }
}
