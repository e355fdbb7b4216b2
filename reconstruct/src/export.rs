//! `custos-reconstruct export`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use custos_evidence::NodeId;
use custos_evidence::bundle::{Account, Checked};
use custos_host::cli::terminal::{Outcome, count, harmless, note};
use serde_json::{Map, Value, json};

use crate::bundle_file::{self, BundleFile, Trust};
use crate::case::Case;
use crate::ecs::{Event, OpenEvents};
use crate::output::Output;
use crate::provenance::Tracker;

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    trust: Trust,
    /// The folder of a case, or a bundle
    #[arg(value_name = "CASE")]
    input: PathBuf,
    /// Both are JSON lines, with one for each audit event and one for each other record
    #[arg(long, value_enum, ignore_case = true)]
    format: Format,
    /// Where to write them [default: standard output]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// Flat fields, with the three that Timesketch needs
    Timesketch,
    /// The Elastic Common Schema, as `follow --format ecs` has it
    Ecs,
}

struct Exporter<'a> {
    format: Format,
    output: Output<'a>,
    written: u64,
}

pub(crate) fn run(Options { trust, input, format, output }: &Options) -> Result<Outcome> {
    let (fleet_id, path) = (trust.fleet_id()?, output.as_deref().unwrap_or(Path::new("-")));
    crate::case::ensure_spared(input, path)?;
    let (mut exporter, mut has_finding) =
        (Exporter { format: *format, output: Output::create(path)?, written: 0 }, false);
    let mut judge = |account: &Account| {
        let node = account.logs.first().map_or(String::new(), |log| format!("{}: ", log.node.name));
        bundle_file::warning(account).iter().for_each(|warning| note(format_args!("{node}{warning}")));
        has_finding |= account.verdict().is_finding();
    };
    // Each bundle is read twice, so that nothing is written of one that fails at its end.
    if input.is_dir() {
        let case = Case::open(input, fleet_id)?;
        for (node, _) in case.bundles() {
            judge(&case.read(node, |_| Ok(()))?.0);
            case.read(node, |bundle| exporter.add_bundle(bundle))?;
        }
    } else {
        judge(&BundleFile::open(input, Some(fleet_id))?.finish()?.0);
        exporter.add_bundle(&mut BundleFile::open(input, Some(fleet_id))?)?;
    }
    exporter.output.finish(false)?;
    note(format_args!("Wrote {}.", count(exporter.written, "document")));
    Ok(Outcome::finding_if(has_finding))
}

impl Exporter<'_> {
    fn add_bundle(&mut self, bundle: &mut BundleFile) -> Result<()> {
        let (mut log, mut events) = (None::<NodeId>, OpenEvents::default());
        while let Some(checked) = bundle.next()? {
            let Checked::Block(block) = checked else { continue };
            let (node, mut tracker) = (&block.header().node, Tracker::new(block.header()));
            if let Some(ended) = log.replace(node.clone()).filter(|last| last != node) {
                self.write(&ended, std::mem::take(&mut events).close_all())?;
            }
            block.for_each_run(|run| {
                (run.first_number..).zip(run.records()).try_for_each(|(number, record)| {
                    tracker.advance(&run.source, record);
                    self.write(
                        node,
                        events.add(record, || tracker.provenance(&run, number, false), &run.source, run.time),
                    )
                })
            })?;
        }
        log.map_or(Ok(()), |log| self.write(&log, events.close_all()))
    }

    fn write(&mut self, log: &NodeId, events: Vec<Event>) -> Result<()> {
        for event in events {
            let document = event.document(log);
            let document = if self.format == Format::Timesketch { for_timesketch(document, &event) } else { document };
            self.output.write((harmless(&document.to_string()) + "\n").as_bytes())?;
            self.written += 1;
        }
        Ok(())
    }
}

fn for_timesketch(mut ecs: Value, event: &Event) -> Value {
    let is_audit = ecs["event"]["module"] == "auditd";
    let mut flat = json!({
        "datetime": ecs["@timestamp"].take(),
        "timestamp": event.time().0,
        "timestamp_desc": if is_audit { "Audit event time" } else { "Time of arrival at the node" },
        "data_type": if is_audit { "custos:audit" } else { "custos:record" },
    });
    flat.as_object_mut().into_iter().for_each(|fields| flatten("", ecs.take(), fields));
    flat
}

/// `process.pid` becomes `process_pid`.
fn flatten(name: &str, value: Value, fields: &mut Map<String, Value>) {
    match value {
        Value::Object(inner) => {
            let separator = if name.is_empty() { "" } else { "_" };
            inner.into_iter().for_each(|(part, value)| flatten(&format!("{name}{separator}{part}"), value, fields));
        }
        Value::Null => {}
        value => drop(fields.insert(name.into(), value)),
    }
}
