//! `custos-sim paper`: the figures of Paccagnella and others (NDSS 2020), computed here.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use custos_host::cli::terminal;
use custos_host::monitoring::chart::{Chart, Point};

use crate::mesh::trial::{Measured, Trial};
use crate::odds::{Odds, all_collude};
use crate::output::{Progress, aligned, print_for_programs};
use crate::row::{Cell, Row};
use crate::setting::Setting;
use crate::statistics::Times;
use crate::world::keys::Keys;
use crate::world::seconds;

/// For each N: r = N/25 and then N/10, each with f = N/4 and N/2.
const TABLE_IV: [(u64, [f64; 4]); 3] = [
    (50, [5.38e-2, 2.449e-1, 3.74e-4, 2.51e-2]),
    (100, [3.23e-3, 5.87e-2, 1.89e-7, 5.93e-4]),
    (200, [9.74e-6, 3.38e-3, 2.92e-14, 3.32e-7]),
];
/// Section X-E: each w, with its cost in bytes.
const NETWORK_COST: [(u64, f64); 3] = [(1, 711e6), (2, 714e6), (4, 719e6)];
const LOG_BYTES: f64 = 700e6;
/// 1,920,000 events, each with a length of 4 bytes.
const LENGTH_BYTES: f64 = 1_920_000.0 * 4.0;
/// Table VII: a challenge, a result, a response's metadata and a block's.
const AUDIT_BYTES: f64 = 106.0 + 98.0 + 210.0 + 76.0;
const NODES: u64 = 100;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// For the runs of the real protocol
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Draw figure-5.svg and figure-6.svg in this folder
    #[arg(long, value_name = "DIR")]
    plots: Option<PathBuf>,
    /// Print one JSON object for each figure, a line each
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

/// Where in the paper, what, the published value and ours.
type Figure = (&'static str, String, Cell, Cell);

pub(crate) fn run(Options { seed, plots, json, csv }: &Options) -> Result<()> {
    plots
        .iter()
        .try_for_each(|dir| std::fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display())))?;
    let setting =
        Setting { peers: NODES - 1, replicas: 1, period: seconds(10), timeout: seconds(3), ..Setting::default() };
    let trials = NETWORK_COST.map(|(fanout, _)| Trial {
        seed: *seed,
        erasures: NODES,
        ..Trial::new(Setting { fanout, ..setting })
    });
    let (keys, progress) = (Keys::new(NODES as usize)?, Progress::new(trials.iter().map(Trial::steps).sum()));
    let [one, two, four] = trials.map(|trial| trial.run(&keys, &progress));
    let runs = [one?, two?, four?];

    let figures =
        [table_iv(), example(), gaps(&runs, setting.period), network_cost(&runs), case_study(&runs[2])].concat();
    for (index, (source, what, published, computed)) in figures.iter().cloned().enumerate() {
        let row = Row::default()
            .input("source", Cell::Text(source.into()))
            .input("what", Cell::Text(what))
            .input("seed", *seed);
        print_for_programs(&row.result("published", published).result("computed", computed), index == 0, *json, *csv)?;
    }
    if !json && !csv {
        let lines = figures
            .into_iter()
            .map(|(source, what, published, computed)| vec![source.into(), what, published.text(), computed.text()]);
        let headings = ["source", "what", "published", &format!("computed, with seed {seed}")].map(String::from).into();
        terminal::print(aligned([headings].into_iter().chain(lines).collect()))?;
    }
    plots.as_deref().map_or(Ok(()), |dir| draw(dir, &runs, *seed))
}

fn table_iv() -> Vec<Figure> {
    let cells = |(peers, published): (u64, [f64; 4])| {
        [(25, 4), (25, 2), (10, 4), (10, 2)].into_iter().zip(published).map(move |((r, f), published)| {
            let (replicas, colluders) = (peers / r, peers / f);
            let what = format!("Case A at N = {peers}, f = {colluders}, r = {replicas}");
            ("Table IV", what, Cell::odds(published), Cell::Odds(all_collude(peers, colluders, replicas)))
        })
    };
    TABLE_IV.into_iter().flat_map(cells).collect()
}

fn example() -> Vec<Figure> {
    let (period, timeout) = (seconds(60), seconds(15));
    let odds = Odds::of(&Setting {
        peers: 100,
        colluders: 50,
        replicas: 4,
        fanout: 10,
        period,
        timeout,
        colluding_share: None,
    });
    let terms = odds.case_b.iter().enumerate().map(|(before, term)| {
        let published = if before == 3 { Cell::odds(0.0443) } else { Cell::Nothing };
        ("Section IX", format!("the example's Case B at β = {before}"), published, Cell::Odds(*term))
    });
    terms
        .chain([("Section IX", "the example's Cases A and B together".into(), Cell::Nothing, Cell::Odds(odds.total()))])
        .collect()
}

fn gaps(runs: &[Measured; 3], period: Duration) -> Vec<Figure> {
    let figures = runs.iter().zip(NETWORK_COST).flat_map(|(run, (fanout, _))| {
        let published = |cell| if fanout == 4 { cell } else { Cell::Nothing };
        let under = run.meter.share_of_gaps_under(period).map_or(Cell::Nothing, Cell::Share);
        [
            ("Figure 5", format!("gaps under T at w = {fanout}"), published(Cell::Share(0.984)), under),
            (
                "Figure 5",
                format!("the longest gap at w = {fanout}"),
                published(Cell::Seconds(27.96)),
                Cell::Seconds(run.meter.gaps().longest),
            ),
        ]
    });
    figures.collect()
}

fn network_cost(runs: &[Measured; 3]) -> Vec<Figure> {
    let figures = runs.iter().zip(NETWORK_COST).flat_map(|(run, (fanout, published))| {
        let theirs = LOG_BYTES + LENGTH_BYTES + AUDIT_BYTES * run.meter.audits() as f64;
        [
            (
                "Section X-E",
                format!("traffic at w = {fanout}, with the paper's messages"),
                Cell::Bytes(published),
                Cell::Bytes(theirs),
            ),
            (
                "Section X-E",
                format!("our messages at w = {fanout}, without the log"),
                Cell::Nothing,
                Cell::Bytes(run.meter.bytes as f64),
            ),
        ]
    });
    figures.collect()
}

fn case_study(run: &Measured) -> Vec<Figure> {
    let unreplicated = run.meter.erasures.iter().filter_map(|(host, erasure)| {
        run.meter.challenges[*host].iter().rfind(|at| **at < erasure.at).map(|audit| erasure.at - *audit)
    });
    let median = |what: &str, published, times: Times| {
        (
            "Figure 6",
            format!("{what}: their one attack, our median"),
            Cell::Seconds(published),
            Cell::seconds(times.quantile(0.5)),
        )
    };
    vec![median("log erased", 2.0, unreplicated.collect()), median("time to the alert", 3.0, run.alert_times())]
}

fn draw(dir: &Path, runs: &[Measured; 3], seed: u64) -> Result<()> {
    const SHOWN_S: f64 = 40.0;
    let point = |x, y| Point { x, y, ..Point::default() };
    let curve = |(run, (fanout, _)): (&Measured, (u64, f64))| {
        let (gaps, name) = (run.meter.gaps(), format!("w = {fanout}"));
        let (all, shown) = (gaps.count() as f64, gaps.cumulative().take_while(|(gap, _)| *gap <= SHOWN_S));
        (name, shown.map(|(gap, count)| point(gap, count as f64 / all)).collect())
    };
    let published = ("published, w = 4".to_owned(), vec![point(10.0, 0.984)]);
    let caption = format!("{NODES} nodes, T = 10 s, r = 1, ten minutes, seed = {seed}");
    let (x_label, y_label) = ("Time between two challenges (s)".into(), "Share of gaps up to that long".into());
    let lines = runs.iter().zip(NETWORK_COST).map(curve).chain([published]).collect();
    Chart { x_label, y_label, caption, lines, is_linear: true, rules: vec![(10.0, "T")], ..Chart::default() }
        .save(&dir.join("figure-5.svg"))?;

    let meter = &runs[2].meter;
    let shown =
        meter.erasures.iter().find_map(|(host, it)| Some((host, it.at, it.alerted?)).filter(|_| it.at > seconds(60)));
    let (host, erased, alerted) = shown.context("no erasure was found")?;
    let audits = meter.challenges[*host].iter().map(|at| at.as_secs_f64() - erased.as_secs_f64());
    let audits = Vec::from_iter(audits.filter(|at| *at > -30.0));
    let (good, failed) = audits.split_at(audits.partition_point(|at| *at < 0.0));
    let mut at_risk = Vec::from_iter(good.windows(2).flat_map(|it| [point(it[0], 0.0), point(it[1], it[1] - it[0])]));
    at_risk.extend(good.last().into_iter().flat_map(|last| [point(*last, 0.0), point(0.0, -last)]));
    let marks = |audits: &[f64]| Vec::from_iter(audits.iter().map(|at| point(*at, 0.0)));
    let lines = [
        ("log not yet replicated", at_risk),
        ("audit that finds the loss", marks(&failed[..failed.len().min(1)])),
        ("audit that passes", marks(good)),
    ];
    Chart {
        x_label: "Time from the erasure (s)".into(),
        y_label: "Seconds of log that only the host has".into(),
        caption: format!("One of {NODES} nodes, T = 10 s, w = 4, r = 1, seed = {seed}"),
        lines: lines.map(|(name, points)| (name.into(), points)).into(),
        is_linear: true,
        rules: vec![(0.0, "erased"), ((alerted - erased).as_secs_f64(), "alert")],
        ..Chart::default()
    }
    .save(&dir.join("figure-6.svg"))
}
