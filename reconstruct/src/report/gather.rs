//! The second reading of a bundle: what the charts and the excerpts need.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use anyhow::Result;
use custos_evidence::block::VerifiedBlock;
use custos_evidence::bundle::{Account, Checked, LogAccount};
use custos_evidence::{Name, Timestamp, Window};

use crate::bundle_file::BundleFile;

pub(super) const COLUMNS: usize = 150;
/// The close-up shows so much before and after the first sign of trouble, or a tenth of the timeline if that is less.
const CLOSE_UP: Duration = Duration::from_secs(60);
const EXCERPT_RECORDS: usize = 8;
const MAX_EXCERPTS: usize = 10;
const MAX_RECORD_BYTES: usize = 600;
const MAX_NAMES_IN_A_COLUMN: usize = 4;

pub(super) struct Gathered {
    /// The whole time, and a close-up if anything calls for one. There are none without a block.
    pub(super) charts: Vec<Chart>,
    pub(super) excerpts: Vec<Excerpt>,
}

pub(super) struct Chart {
    pub(super) span: Window,
    pub(super) columns: Vec<Column>,
}

#[derive(Clone, Default)]
pub(super) struct Column {
    pub(super) records: u64,
    pub(super) receipts: u64,
    pub(super) auditors: BTreeSet<Name>,
}

pub(super) struct Excerpt {
    pub(super) title: String,
    pub(super) records: Vec<Record>,
}

#[derive(Clone)]
pub(super) struct Record {
    pub(super) source: Name,
    pub(super) number: u64,
    pub(super) time: Timestamp,
    pub(super) text: String,
}

pub(super) fn gather(mut bundle: BundleFile, account: &Account) -> Result<Gathered> {
    let charts = spans(account).into_iter().map(|span| Chart { span, columns: vec![Column::default(); COLUMNS] });
    let (mut gathered, mut recent) = (Gathered { charts: charts.collect(), excerpts: Vec::new() }, VecDeque::new());
    while let Some(checked) = bundle.next()? {
        match checked {
            Checked::Block(block) => {
                gathered.add_block(&block, &mut recent)?;
                let title = account
                    .logs
                    .iter()
                    .find(|log| log.node == block.header().node)
                    .and_then(|log| what_follows(log, block.header().number));
                if let Some(title) = title.filter(|_| !recent.is_empty() && gathered.excerpts.len() < MAX_EXCERPTS) {
                    gathered.excerpts.push(Excerpt { title, records: recent.drain(..).collect() });
                }
            }
            Checked::Receipt(receipt) => gathered.columns_at(receipt.unchecked().time).for_each(|column| {
                column.receipts += 1;
                column.auditors.extend(
                    (column.auditors.len() < MAX_NAMES_IN_A_COLUMN).then(|| receipt.unchecked().auditor.name.clone()),
                );
            }),
            Checked::Other => {}
        }
    }
    bundle.finish().map(|_| gathered)
}

impl Gathered {
    fn add_block(&mut self, block: &VerifiedBlock, recent: &mut VecDeque<Record>) -> Result<()> {
        block.for_each_run(|run| {
            let count = if run.source.is_own_source() { 0 } else { run.records().count() };
            self.columns_at(run.time).for_each(|column| column.records += count as u64);
            for (number, bytes) in
                (run.first_number..).zip(run.records()).take(count).skip(count.saturating_sub(EXCERPT_RECORDS))
            {
                let shown = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_RECORD_BYTES)]);
                let text = format!("{}{}", shown.trim_end(), if bytes.len() > MAX_RECORD_BYTES { " …" } else { "" });
                recent.push_back(Record { source: run.source.clone(), number, time: run.time, text });
                recent.drain(..recent.len().saturating_sub(EXCERPT_RECORDS));
            }
            Ok(())
        })
    }

    fn columns_at(&mut self, time: Timestamp) -> impl Iterator<Item = &mut Column> {
        let charts = self.charts.iter_mut().filter(move |chart| chart.span.contains(time));
        charts.filter_map(move |chart| {
            let place = (chart.share(time) * COLUMNS as f64) as usize;
            chart.columns.get_mut(place.min(COLUMNS - 1))
        })
    }
}

impl Chart {
    /// How far along the chart a time is, from 0 to 1.
    pub(super) fn share(&self, time: Timestamp) -> f64 {
        let Window { since, until } = self.span;
        (time.clamp(since, until).0 - since.0) as f64 / (until.0 - since.0).max(1) as f64
    }
}

fn what_follows(log: &LogAccount, block: u64) -> Option<String> {
    let gap =
        log.gaps.binary_search_by_key(&(block + 1), |gap| gap.blocks.first()).ok().map(|place| log.gaps[place].blocks);
    let is_last = log.last_header().is_some_and(|last| last.number == block);
    gap.map(|gap| format!("The last records before the gap at block {gap}"))
        .or(is_last.then(|| format!("The last records of {} here", log.node)))
}

fn spans(account: &Account) -> Vec<Window> {
    let inquiry = account.inquiry.unwrap_or_default();
    let misconduct = || {
        account.logs.iter().flat_map(|log| log.findings.values()).filter(|it| it.kind.is_misconduct()).map(|it| it.time)
    };
    let logged = || account.logs.iter().flat_map(|log| log.times).flat_map(<[Timestamp; 2]>::from);
    let (Some(first), Some(last)) = (logged().min(), logged().max()) else { return Vec::new() };
    // What lies far beyond the records is listed, but would squeeze them into one column.
    let length = Duration::from_micros(last.0 - first.0).max(Duration::from_secs(10));
    let near = Window { since: first.minus(length), until: last.plus(length) };
    let others = || misconduct().chain(inquiry.compromised_at).filter(|time| near.contains(*time));
    let open_until = inquiry
        .window
        .filter(|_| account.logs.iter().any(|log| log.has_open_end))
        .map(|it| it.until.min(last.plus(length / 4)));
    let (first, last) = (others().fold(first, Ord::min), others().chain(open_until).fold(last, Ord::max));
    let whole = Window { since: first.minus(length / 40), until: last.plus(length / 40) };

    let gaps = account.logs.iter().flat_map(|log| {
        log.gaps.iter().filter_map(|gap| gap.after).chain(log.known_until().filter(|_| log.has_open_end))
    });
    let trouble = inquiry.compromised_at.filter(|at| whole.contains(*at)).or(others().chain(gaps).min());
    let reach = CLOSE_UP.min(length / 10).max(Duration::from_secs(5));
    let close_up =
        trouble.filter(|_| length > reach * 4).map(|at| Window { since: at.minus(reach), until: at.plus(reach) });
    [whole].into_iter().chain(close_up).collect()
}
