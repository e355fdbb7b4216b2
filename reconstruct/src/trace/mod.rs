//! `custos-reconstruct tree` and `trace`.

mod builder;
mod facts;
pub(crate) mod graph;
mod joining;
mod print;
mod routes;
mod ssh;
pub(crate) mod start;
mod steps;
mod walk;

use std::time::Duration;

use anyhow::{Context, Result};
pub(crate) use builder::RAN;
use custos_host::cli::terminal::{self, Outcome};
use custos_host::cli::text;
use custos_host::cli::when::{Calendar, Edge};
use facts::Facts;
use graph::Trace;
use print::Format;
pub(crate) use print::shortened;
use routes::Owner;
use start::Place;
use walk::Walk;

use crate::database::{Columns, Depth, Loaded, Source};

#[derive(clap::Args)]
pub(crate) struct TreeOptions {
    #[command(flatten)]
    input: Source,
    #[command(flatten)]
    place: Place,
    /// Begin at the process with this id, and not at a record's
    #[arg(long, conflicts_with = "record")]
    pid: Option<u32>,
    /// Of several processes with that id, take the last that began by this time. With no zone, it is UTC
    #[arg(long, value_name = "TIME", requires = "pid")]
    at: Option<String>,
    #[command(flatten)]
    limit: Limit,
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct TraceOptions {
    #[command(flatten)]
    input: Source,
    #[command(flatten)]
    place: Place,
    /// Which way to go from the record
    #[arg(long, value_enum, ignore_case = true, default_value = "both")]
    direction: Direction,
    #[command(flatten)]
    settings: Settings,
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// Say that a host has this address, as in db-1=10.0.0.13. Those in the roster are known already
    #[arg(long, value_name = "NODE=IP")]
    address: Vec<Owner>,
    /// How far apart the clocks of two hosts may be
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = text::parse_duration)]
    pub(crate) clock_skew: Duration,
    #[command(flatten)]
    limit: Limit,
}

#[derive(clap::Args)]
struct Limit {
    /// Stop after so many steps
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    max_steps: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Direction {
    /// What led to it
    Backward,
    /// What came of it
    Forward,
    /// Both of those
    Both,
    /// Both, and all else that each login on the way did
    Whole,
}

pub(crate) fn tree(TreeOptions { input, place, pid, at, limit, format }: &TreeOptions) -> Result<Outcome> {
    let read_time = |typed: &String| {
        Calendar::new(Some("UTC"))?.read(typed, Edge::End).with_context(|| format!("cannot use {typed:?} as --at"))
    };
    let at = at.as_ref().map(read_time).transpose()?.map(|(time, _)| time);
    let loaded = input.load(Columns::All, Depth::Meanings)?;
    let tree = loaded.within_limit(|| {
        let facts = Facts(&loaded.database);
        let process = match pid {
            Some(pid) => start::by_pid(facts, place, *pid, at)?,
            None => start::by_record(facts, place)?.process,
        };
        walk::tree(facts, process, limit.max_steps as usize)
    })?;
    terminal::print(print::tree(&tree, *format)).map(|()| Outcome::AllIsWell)
}

pub(crate) fn trace(TraceOptions { input, place, direction, settings, format }: &TraceOptions) -> Result<Outcome> {
    let trace = follow(&input.load(Columns::All, Depth::Meanings)?, place, *direction, settings)?;
    terminal::print(print::trace(&trace, *format)).map(|()| Outcome::AllIsWell)
}

pub(crate) fn follow(loaded: &Loaded, place: &Place, direction: Direction, settings: &Settings) -> Result<Trace> {
    loaded.within_limit(|| {
        let facts = Facts(&loaded.database);
        Walk::new(facts, settings)?.follow(start::by_record(facts, place)?, direction)
    })
}
