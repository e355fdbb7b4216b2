//! Whether auditd passes records to the plugin at all.
//!
//! Once its last plugin has been removed by a reload, auditd up to 4.0 reads its queue at another place than it writes
//! it. A plugin that a later reload adds then gets records only as the whole queue fills. Only a restart mends that.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use super::netlink;
use crate::auditd::spool::{TALLY_FILE, Tally};

const MESSAGE: &str = "custos: testing the way to the plugin";
const PATIENCE: Duration = Duration::from_secs(20);

/// One audit record, sent as the plugin starts.
pub struct Probe {
    sent_at: Instant,
    received_before: u64,
}

impl Probe {
    /// It takes `CAP_AUDIT_WRITE`. `None` if the kernel makes no record of it.
    pub fn send(spool: &Path) -> Option<Self> {
        let received_before = received(spool).unwrap_or(0);
        netlink::ask().ok().filter(|kernel| kernel.is_enabled)?;
        netlink::record(MESSAGE).ok()?;
        Some(Self { sent_at: Instant::now(), received_before })
    }

    /// Whether the plugin has still got no record, neither this one nor another. Once the whole queue has filled, records
    /// come late and out of order, and the gaps in their serials alert.
    pub(super) fn is_lost(&self, spool: &Path) -> bool {
        self.sent_at.elapsed() > PATIENCE && received(spool) == Some(self.received_before)
    }
}

fn received(spool: &Path) -> Option<u64> {
    let tally = File::open(spool.join(TALLY_FILE)).ok()?;
    Some(Tally::read(&tally).ok()??.received)
}
