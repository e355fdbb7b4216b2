//! Which records a proof is to show.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::bundle::Checked;
use custos_evidence::{Digest, Name, NodeId, Span, Timestamp, Window};
use custos_host::cli::terminal;
use custos_host::cli::when::{Edge, precise};
use rusqlite::types::Value;

use super::Options;
use crate::bundle_file::BundleFile;
use crate::case::Case;
use crate::database::{Columns, Depth, Loaded};
use crate::sql::gateway::Replay;
use crate::sql::{self, Vetted};

/// No more fit in a proof.
const MAX_ROWS: usize = 2_000_000;

#[derive(Default)]
pub(super) struct Choice {
    pub(super) nodes: BTreeMap<Name, Chosen>,
    /// It is a range, whose proof is to show that nothing in it is left out.
    pub(super) is_unbroken: bool,
    pub(super) records: u64,
    pub(super) remarks: Vec<&'static str>,
}

/// For each generation and source of a node, the last number of each range and its first.
#[derive(Default)]
pub(super) struct Chosen(BTreeMap<(u32, Name), BTreeMap<u64, u64>>);

/// Where a source's records in a window lie among all its records in one generation.
#[derive(Default)]
struct Extent {
    inside: Option<Span>,
    last_before: Option<u64>,
    first_after: Option<u64>,
}

impl Choice {
    /// `bundle` is the named node's, if `case` is given too.
    pub(super) fn make(options: &Options, case: Option<&Case>, bundle: &Path, fleet_id: Digest) -> Result<Self> {
        let Some(source) = &options.source else {
            return Self::by_condition(
                options.condition.as_deref().unwrap_or_default(),
                case,
                &options.input,
                fleet_id,
            );
        };
        if let Some(record) = options.violation {
            return Self::by_violation(options, source, record, bundle, fleet_id);
        }
        let Some(number) = options.event else { return Self::by_range(options, source, bundle, fleet_id) };
        let node = options.node.as_ref().map_or("node".into(), |node| format!("'{node}'"));
        let generation = options.generation.map_or("generation".into(), |generation| generation.to_string());
        // Names have no quotes in them.
        let condition = format!(
            "id IN (SELECT id FROM audit_records WHERE event IN (SELECT event FROM _parts WHERE record IN (
                SELECT r.id FROM (SELECT * FROM _spans WHERE node = {node} AND generation = {generation} AND source = '{source}'
                    AND {number} BETWEEN first_number AND last_number) s
                CROSS JOIN _records r ON r.id BETWEEN s.first_id AND s.last_id WHERE r.source = s.source AND r.number = {number})))"
        );
        let choice = Self::by_rows(&condition, case, &options.input, fleet_id)?;
        let logs = choice.nodes.values().map(|chosen| chosen.0.len()).sum::<usize>();
        ensure!(logs > 0, "record {number} of {source} is not here, or is no part of an audit event");
        ensure!(logs == 1, "several generations have a record {number} of {source}; choose one with --generation");
        Ok(choice)
    }

    fn by_violation(options: &Options, source: &Name, record: u64, bundle: &Path, fleet_id: Digest) -> Result<Self> {
        let mut found = Replay::of(&Loaded::from(bundle, fleet_id, Columns::All, Depth::Records)?, source)?.violations;
        found.retain(|(log, it)| {
            it.record == record && options.generation.is_none_or(|wanted| wanted == log.generation)
        });
        ensure!(
            !found.is_empty(),
            "record {record} of {source} breaks no invariant; `check --gateway {source}` lists those that do"
        );
        let mut choice = Self::default();
        for (log, violation) in &found {
            terminal::note(format_args!("Record {record} shows that {}.", violation.invariant));
            violation.evidence.iter().chain([&record]).for_each(|number| choice.add(log, source, *number, *number));
        }
        choice
            .remarks
            .push("To show too that no request in between explains it, prove the whole range with --records.");
        Ok(choice)
    }

    fn by_condition(condition: &str, case: Option<&Case>, input: &Path, fleet_id: Digest) -> Result<Self> {
        let mut choice = Self::by_rows(condition.trim().trim_end_matches(';'), case, input, fleet_id)?;
        ensure!(!choice.nodes.is_empty(), "the condition holds for no record; try it with `query`");
        choice.remarks.push("The proof does not have the condition, and cannot show that no other record meets it.");
        Ok(choice)
    }

    fn by_rows(condition: &str, case: Option<&Case>, input: &Path, fleet_id: Digest) -> Result<Self> {
        let select = format!("SELECT node, generation, source, number FROM records WHERE (\n{condition}\n)");
        let Vetted { sql, columns, statements } = sql::vet(&select, input)?;
        ensure!(statements == 1, "give one condition, with no semicolon");
        let loaded = match case {
            Some(case) => Loaded::of_case(case, Depth::Meanings)?,
            None => Loaded::from(input, fleet_id, columns, sql::depth_for(&sql))?,
        };
        let (mut choice, mut rows) = (Self::default(), 0);
        for mut select in sql::prepare(&loaded.database, &sql)? {
            loaded.within_limit(|| {
                sql::for_each_row(&mut select.statement, |values| {
                    let [Value::Text(node), Value::Integer(generation), Value::Text(source), Value::Integer(number)] =
                        &values[..]
                    else {
                        bail!("the condition is no condition on the table `records`")
                    };
                    rows += 1;
                    ensure!(rows <= MAX_ROWS, super::excerpt::TOO_LARGE);
                    let (log, number) =
                        (NodeId { name: node.parse()?, generation: (*generation).try_into()? }, *number as u64);
                    choice.add(&log, &source.parse()?, number, number);
                    Ok(())
                })
            })?;
        }
        Ok(choice)
    }

    fn by_range(options: &Options, source: &Name, bundle: &Path, fleet_id: Digest) -> Result<Self> {
        let window = Window {
            since: options.time("--since", &options.since, Edge::Beginning)?.unwrap_or_default(),
            until: options.time("--until", &options.until, Edge::End)?.unwrap_or(Timestamp(u64::MAX)),
        };
        ensure!(window.since <= window.until, "--since is later than --until");
        let mut extents = survey(BundleFile::open(bundle, Some(fleet_id))?, source, window)?;
        extents.retain(|log, _| options.generation.is_none_or(|wanted| wanted == log.generation));
        ensure!(!extents.is_empty(), "{} has no record of {source}; `verify` lists what it has", bundle.display());
        let mut choice = Self { is_unbroken: true, ..Self::default() };
        if let Some(numbers) = options.records {
            let has_all = |extent: &Extent| {
                extent.inside.is_some_and(|it| it.contains(numbers.first()) && it.contains(numbers.last()))
            };
            let logs = Vec::from_iter(extents.iter().filter(|(_, extent)| has_all(extent)).map(|(log, _)| log));
            let has = BTreeSet::from_iter(extents.values().filter_map(|it| Some(it.inside?.to_string())));
            let log = logs
                .first()
                .with_context(|| format!("{source} has only record {} here", Vec::from_iter(has).join(" and ")))?;
            ensure!(
                logs.len() == 1,
                "several generations have those records of {source}; choose one with --generation"
            );
            choice.add(log, source, numbers.first(), numbers.last());
            return Ok(choice);
        }
        for (log, Extent { inside, last_before, first_after }) in &extents {
            let (before, after) =
                (last_before.filter(|_| options.with_neighbours), first_after.filter(|_| options.with_neighbours));
            let ends = match inside {
                Some(inside) => Some((before.unwrap_or(inside.first()), after.unwrap_or(inside.last()))),
                None => before.zip(after),
            };
            if let Some((first, last)) = ends {
                choice.add(log, source, first, last);
            }
        }
        let is_between = extents.values().any(|extent| extent.last_before.and(extent.first_after).is_some());
        let cure =
            if is_between { "--with-neighbours proves that" } else { "`verify` says which times the bundle has" };
        let until = options.until.as_ref().map_or("the end".into(), |_| precise(window.until));
        let since = options.since.as_ref().map_or("the beginning".into(), |_| precise(window.since));
        terminal::note(format_args!("The window is from {since} to {until}."));
        ensure!(!choice.nodes.is_empty(), "no record of {source} reached the node in that window; {cure}");
        choice.remarks.push(match options.with_neighbours {
            true => "It has the records just outside the window, where the bundle has those. Read them before you hand it on.",
            false => "It is complete from its first record to its last. Only --with-neighbours proves that for the window's edges too.",
        });
        Ok(choice)
    }

    fn add(&mut self, log: &NodeId, source: &Name, first: u64, last: u64) {
        self.records += last.saturating_sub(first) + 1;
        self.nodes
            .entry(log.name.clone())
            .or_default()
            .0
            .entry((log.generation, source.clone()))
            .or_default()
            .insert(last, first);
    }
}

impl Chosen {
    pub(super) fn has_any(&self, generation: u32, source: &Name, first: u64, last: u64) -> bool {
        let next = self.0.get(&(generation, source.clone())).and_then(|ranges| ranges.range(first..).next());
        next.is_some_and(|(_, begins)| *begins <= last)
    }
}

/// A clock may step, so a window's records are all those from the first that lies in it to the last.
fn survey(mut bundle: BundleFile, source: &Name, window: Window) -> Result<BTreeMap<NodeId, Extent>> {
    let mut extents = BTreeMap::<NodeId, Extent>::new();
    while let Some(checked) = bundle.next()? {
        let Checked::Block(block) = checked else { continue };
        block.for_each_run(|run| {
            if run.source == *source {
                extents.entry(block.header().node.clone()).or_default().add(run.numbers()?, run.time, window);
            }
            anyhow::Ok(())
        })?;
    }
    bundle.finish().map(|_| extents)
}

impl Extent {
    fn add(&mut self, numbers: Span, time: Timestamp, window: Window) {
        if window.contains(time) {
            self.inside = Span::new(self.inside.unwrap_or(numbers).first(), numbers.last()).or(self.inside);
            self.first_after = None;
        } else if self.inside.is_none() && time < window.since {
            self.last_before = Some(numbers.last());
            self.first_after = None;
        } else {
            self.first_after.get_or_insert(numbers.first());
        }
    }
}
