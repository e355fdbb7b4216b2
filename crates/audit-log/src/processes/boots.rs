//! When a host has booted again, so that its process ids and session numbers begin anew.
//!
//! The kernel's serial shows that at once. SYSTEM_BOOT comes only after some hundred events, and not on every host.

use crate::Stamp;

/// Events of one boot may be out of order in their times or their serials, but not by these in both.
const DISORDER_MICROS: u64 = 1_000_000;
const SWAPPED_SERIALS: u32 = 16;
/// Nor ever by this.
const DISORDER_SERIALS: u32 = 1000;

#[derive(Default)]
pub(super) struct Boots {
    /// The highest serial and the latest time of this boot.
    latest: Option<Stamp>,
    has_boot_record: bool,
}

impl Boots {
    /// Whether this event is the first of a new boot.
    pub(super) fn advance(&mut self, stamp: Stamp, is_boot_record: bool) -> bool {
        let latest = self.latest.get_or_insert(stamp);
        // Serials wrap.
        let behind = u32::try_from(latest.serial.wrapping_sub(stamp.serial).cast_signed()).unwrap_or(0);
        let is_later = stamp.micros > latest.micros.saturating_add(DISORDER_MICROS);
        // A host without a clock of its own boots into the past.
        let is_from_the_start = stamp.serial < DISORDER_SERIALS && behind > DISORDER_SERIALS;
        let is_new =
            (behind > SWAPPED_SERIALS && is_later) || is_from_the_start || (is_boot_record && self.has_boot_record);
        if is_new {
            *latest = stamp;
        } else {
            latest.micros = latest.micros.max(stamp.micros);
            latest.serial = if behind > 0 { latest.serial } else { stamp.serial };
        }
        self.has_boot_record = is_boot_record || (self.has_boot_record && !is_new);
        is_new
    }
}
