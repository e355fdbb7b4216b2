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

/// Bytes a second.
pub(crate) struct Cost {
    pub(crate) disk: f64,
    pub(crate) sent: f64,
}

impl Cost {
    pub(crate) fn of(setting: &Setting, placement: Placement, log_rate: f64) -> Self {
        // A block ends after a second or at an audit, which cuts half a second off it on average.
        let own = log_rate / COMPRESSION + HEADER_BYTES * (1.0 + setting.rate() / 2.0);
        let replicas = own * setting.replicas as f64;
        // On a busy host, lots are delivered in as many audits as the rounds make. Each tells the collector of its lot.
        let deliveries = if placement == Placement::Lot { setting.rate() } else { 0.0 };
        Self {
            disk: own + replicas + RECEIPT_BYTES * setting.rate() + LOT_BYTES * deliveries,
            sent: replicas + AUDIT_BYTES * setting.rate() + (AUDIT_BYTES + LOT_BYTES) * deliveries,
        }
    }
}
