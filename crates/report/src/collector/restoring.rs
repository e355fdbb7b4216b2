//! What a collector makes of its saved report, some of whose files may be lost.

use custos_evidence::{Fleet, Timestamp};

use crate::{Alerts, Expiries, Ledger, Placements, Report, Watches};

/// A part is `None` if it is lost, or was never saved.
pub struct SavedReport {
    pub alerts: Option<Alerts>,
    pub expiries: Option<Expiries>,
    pub watches: Option<Watches>,
    pub placements: Option<Placements>,
    pub ledger: Option<Ledger>,
    /// That release wrote no watches, and no alerts before the first. Its ledger has the evidence of all its findings.
    pub is_of_release_0_1: bool,
}

impl SavedReport {
    /// The ledger says how far each node's notes have been read. So if what those notes gave is lost, they are read
    /// again.
    pub fn lacks_what_notes_gave(&self, fleet: &Fleet) -> bool {
        let needs_placements = fleet.pool().seats > 0 || fleet.keyring().is_some();
        (needs_placements && self.placements.is_none())
            || self.expiries.is_none()
            || (!self.is_of_release_0_1 && (self.alerts.is_none() || self.watches.is_none()))
    }

    pub fn restore(self, seed: u64, fleet: &Fleet, now: Timestamp) -> Report {
        let needs_notes = self.lacks_what_notes_gave(fleet);
        let has_lost_alerts = self.alerts.is_none();
        // They say which blocks have had their copies, which only the ledger's receipts bear out.
        let placements = self.placements.filter(|_| self.ledger.is_some());
        let mut report = Report::new(self.ledger.unwrap_or_default(), self.alerts.unwrap_or_default(), seed);
        report.placements = placements.unwrap_or_default();
        report.restore_expiries(self.expiries.unwrap_or_default(), self.watches.unwrap_or_default());
        report.read_hosts_again_that_lack_placements();
        if has_lost_alerts {
            report.raise_findings_again(fleet, now);
        }
        if needs_notes {
            report.ask_for_all_notes_again();
        }
        report
    }
}
