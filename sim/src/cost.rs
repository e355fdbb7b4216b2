//! What a node stores and sends. The constants are fitted to `cargo xtask measure sizing`.

use crate::placement::Placement;
use crate::setting::Setting;

/// Of audit text, in blocks of a second.
const COMPRESSION: f64 = 6.0;
const HEADER_BYTES: f64 = 900.0;
const RECEIPT_BYTES: f64 = 1100.0;
const LOT_BYTES: f64 = 900.0;
/// Both directions, with the collector's part.
const AUDIT_BYTES: f64 = 4300.0;

/// The others are from `measure year`. This is for a lot or an audit that a holder takes, with its notes.
const INDEX_BYTES_PER_RANGE: f64 = 90.0;
/// Of a node's own log, where a range has up to 16 blocks.
const INDEX_BYTES_PER_OWN_BLOCK: f64 = 2.0;
/// In the collector's history: for each range, and for each of its holders.
const HISTORY_BYTES: (f64, f64) = (8.0, 2.0);
/// In any fleet, and for each of its nodes. A node's includes the buffers of a hundred busy connections.
const NODE_MEMORY: (f64, f64) = (40e6, 1e3);
const COLLECTOR_MEMORY: (f64, f64) = (20e6, 105e3);

pub(crate) struct Cost {
    /// Bytes a second, with the index.
    pub(crate) disk: f64,
    pub(crate) sent: f64,
    pub(crate) index: f64,
    pub(crate) collector_disk: f64,
    /// Bytes.
    pub(crate) memory: f64,
    pub(crate) collector_memory: f64,
}

impl Cost {
    pub(crate) fn of(setting: &Setting, placement: Placement, log_rate: f64) -> Self {
        // A block ends after a second or at an audit, which cuts half a second off it on average.
        let own = log_rate / COMPRESSION + HEADER_BYTES * (1.0 + setting.rate() / 2.0);
        let replicas = own * setting.replicas as f64;
        // On a busy host, lots are delivered in as many audits as the rounds make. Each tells the collector of its lot.
        let deliveries = if placement == Placement::Lot { setting.rate() } else { 0.0 };
        let index = INDEX_BYTES_PER_RANGE * setting.rate() + INDEX_BYTES_PER_OWN_BLOCK;
        let (nodes, copies) = (setting.peers as f64 + 1.0, setting.replicas as f64);
        // Under first-come each receipt begins a range.
        let ranges = if placement == Placement::Lot { setting.rate() / copies } else { setting.rate() };
        Self {
            index,
            collector_disk: nodes * ranges * (HISTORY_BYTES.0 + HISTORY_BYTES.1 * copies),
            memory: NODE_MEMORY.0 + NODE_MEMORY.1 * nodes,
            collector_memory: COLLECTOR_MEMORY.0 + COLLECTOR_MEMORY.1 * nodes,
            disk: own + replicas + index + RECEIPT_BYTES * setting.rate() + LOT_BYTES * deliveries,
            sent: replicas + AUDIT_BYTES * setting.rate() + (AUDIT_BYTES + LOT_BYTES) * deliveries,
        }
    }
}
