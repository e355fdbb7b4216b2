//! The way from one input into the Logger: within the deadline, timed, and watched for vital signs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use custos_evidence::Name;
use custos_evidence::body::records;
use custos_protocol::node::Local;
use custos_sources::Batch;
use custos_sources::vitals::Watcher;

use crate::driver::running::RunningNode;
use crate::ingest::delays::Arrival;

pub(crate) struct Recorder {
    pub(crate) node: Arc<RunningNode>,
    /// When the next records arrived at the earliest, unless their batch has a time of its own.
    pub(crate) arrived: Instant,
    watcher: Watcher,
    /// Otherwise a VM or a sender on the network could keep this host's rules up.
    is_of_this_host: bool,
}

impl Recorder {
    pub(crate) fn new(node: Arc<RunningNode>, is_of_this_host: bool) -> Self {
        Self { node, is_of_this_host, arrived: Instant::now(), watcher: Watcher::default() }
    }

    /// Gives the last block that has any record, these included, or `None` if there was no room for all of `patience`.
    pub(crate) fn append(&mut self, source: &Name, batch: &Batch<'_>, patience: Duration) -> Result<Option<u64>> {
        let (logger, urgency) = (&self.node.logger, &self.node.urgency);
        let Some((block, numbers)) = logger.append(source, batch, patience)? else { return Ok(None) };
        let (Some(numbers), Some((lengths, data))) = (numbers, batch.records) else { return Ok(Some(block)) };
        let since =
            |time: custos_evidence::Timestamp| Duration::from_micros(custos_host::now().0.saturating_sub(time.0));
        let (to_enclave, hashed_at) = (batch.time.map_or_else(|| self.arrived.elapsed(), since), logger.clock());
        let arrival = Arrival { block, records: numbers.count(), to_enclave, hashed_at };
        logger.timing.lock().add(arrival, logger.deadline(), logger.clock());

        // Only now, so that no pattern can make a record late.
        let rules = urgency.rules();
        for sighted in self.watcher.scan(&rules, records(lengths, data), hashed_at) {
            logger.timing.lock().urgent.add(Arrival { records: sighted.records, ..arrival }, logger.clock());
            if sighted.is_suspect && self.is_of_this_host {
                urgency.adaptive.report(sighted.sign);
            }
            if let Some(urgent) = urgency.raise(logger, sighted, source, numbers.first() + sighted.index, block) {
                self.node.machine.tell(Local::Urgent(urgent));
            }
        }
        Ok(Some(block))
    }
}
