//! The parsing half of a load. It gathers audit records into events, and hands all on in parcels.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use custos_audit_log::event::Event;
use custos_audit_log::{Carrier, Record, Stamp, looks_like_audit};
use custos_evidence::audit::Receipt;
use custos_evidence::block::VerifiedBlock;
use custos_evidence::body::{self, Run};
use custos_evidence::bundle::Checked;
use custos_evidence::{Name, NodeId, Span, Timestamp};
use custos_host::cli::when::precise;

use super::speech::LoginRow;
use crate::database::Depth;

/// Small blocks travel together, or waking the writer would cost more than their rows.
const PARCEL_BYTES: usize = 512 << 10;
/// The records of several events may be mixed, so the latest events stay open. A later record still joins its event,
/// but by a slower way.
const MAX_OPEN_EVENTS: usize = 2048;
const MAX_OPEN_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Parcel {
    pub(super) blocks: Vec<PlainBlock>,
    pub(super) receipts: Vec<Receipt>,
    pub(super) unparsed: Vec<i64>,
    pub(super) logins: Vec<LoginRow>,
    pub(super) events: Vec<Gathered>,
    /// Where the roster says that the node listens.
    pub(super) addresses: Vec<(Name, IpAddr)>,
    /// With whether it is a finding.
    pub(super) warning: Option<(String, bool)>,
    pub(super) ends_bundle: bool,
    bytes: usize,
}

pub(super) struct PlainBlock {
    pub(super) node: NodeId,
    pub(super) number: u64,
    pub(super) sources: Vec<(Name, Span)>,
    /// The `id` of its first record.
    pub(super) first_record: i64,
    pub(super) body: Vec<u8>,
}

/// The events that came one way from one kernel. Ids and inodes of one trail say nothing of another's.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Trail {
    pub(super) log: NodeId,
    pub(super) source: Name,
    pub(super) host: Vec<u8>,
    pub(super) carrier: Carrier,
}

pub(super) struct Gathered {
    pub(super) trail: Arc<Trail>,
    pub(super) stamp: Stamp,
    /// The stamp's, as the tables have it.
    pub(super) time: String,
    /// Each one's `id` and type. There is at least one.
    pub(super) records: Vec<(i64, Box<str>)>,
    pub(super) event: Event,
    bytes: usize,
}

pub(super) struct Packer {
    /// How many there are so far, which is the `id` of the last.
    records: i64,
    depth: Depth,
    parcel: Parcel,
    open: VecDeque<Gathered>,
    /// The place of each open event among all that were opened.
    places: HashMap<(Stamp, Arc<Trail>), usize>,
    closed: usize,
    open_bytes: usize,
}

impl Packer {
    pub(super) fn new(depth: Depth) -> Self {
        let (parcel, open, places) = Default::default();
        Self { records: 0, depth, parcel, open, places, closed: 0, open_bytes: 0 }
    }

    /// Gives a parcel when one is full.
    pub(super) fn add(&mut self, checked: Checked) -> Result<Option<Parcel>> {
        match checked {
            Checked::Block(block) => self.add_block(&block)?,
            Checked::Receipt(receipt) => {
                self.parcel.bytes += size_of::<Receipt>();
                self.parcel.receipts.push(receipt.unchecked().clone());
            }
            Checked::Other => {}
        }
        Ok((self.parcel.bytes >= PARCEL_BYTES).then(|| std::mem::take(&mut self.parcel)))
    }

    pub(super) fn finish(&mut self) -> Parcel {
        while !self.open.is_empty() {
            self.close_oldest();
        }
        std::mem::take(&mut self.parcel)
    }

    fn add_block(&mut self, block: &VerifiedBlock) -> Result<()> {
        let (header, body, first_record) = (block.header(), block.body()?, self.records + 1);
        for run in body::parse(&body)?.1 {
            let run = run?;
            for line in run.records() {
                self.records += 1;
                if self.depth == Depth::Meanings && !run.source.is_own_source() {
                    self.add_line(&header.node, &run, line);
                }
            }
        }
        self.parcel.bytes += body.len() + size_of::<PlainBlock>();
        let (node, number, sources) = (header.node.clone(), header.number, block.sources().into());
        self.parcel.blocks.push(PlainBlock { node, number, sources, first_record, body });
        Ok(())
    }

    fn add_line(&mut self, log: &NodeId, run: &Run<'_>, line: &[u8]) {
        let record = Record::find(line);
        if record.map_or_else(|| looks_like_audit(line), |record| record.hides_another()) {
            self.parcel.unparsed.push(self.records);
        }
        match record {
            None => self.parcel.logins.extend(LoginRow::in_line(self.records, &log.name, line, run.time)),
            Some(record) if record.is_end_of_event() => {}
            Some(record) => {
                let (id, place) = (self.records, self.place_of(log, &run.source, &record));
                let gathered = &mut self.open[place];
                gathered.records.push((id, record.kind.into()));
                gathered.event.add(id, &record);
                gathered.bytes += line.len();
                self.open_bytes += line.len();
                while self.open.len() > MAX_OPEN_EVENTS || self.open_bytes > MAX_OPEN_BYTES {
                    self.close_oldest();
                }
            }
        }
    }

    /// Where the record's event is in `open`. It is opened if need be.
    fn place_of(&mut self, log: &NodeId, source: &Name, record: &Record<'_>) -> usize {
        let (host, carrier, stamp) = (record.host(), record.carrier, record.stamp);
        let is_its_trail = |it: &Trail| (&it.source, &it.host[..], it.carrier, &it.log) == (source, host, carrier, log);
        let trail = match self.open.back().filter(|last| is_its_trail(&last.trail)) {
            Some(last) if last.stamp == stamp => return self.open.len() - 1,
            Some(last) => last.trail.clone(),
            None => Arc::new(Trail { log: log.clone(), source: source.clone(), host: host.into(), carrier }),
        };
        let place = self.places.entry((stamp, trail.clone())).or_insert_with(|| {
            self.open.push_back(Gathered {
                trail,
                stamp,
                time: precise(Timestamp(stamp.micros)),
                records: Vec::new(),
                event: Event::default(),
                bytes: 0,
            });
            self.closed + self.open.len() - 1
        });
        *place - self.closed
    }

    fn close_oldest(&mut self) {
        let Some(oldest) = self.open.pop_front() else { return };
        self.places.remove(&(oldest.stamp, oldest.trail.clone()));
        self.closed += 1;
        self.open_bytes -= oldest.bytes;
        self.parcel.events.push(oldest);
    }
}
