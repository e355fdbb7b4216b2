//! What the running collector's threads share: its machine, and the files that its report is saved to.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use custos_evidence::encoding::encode;
use custos_evidence::{Fleet, SignedRoster};
use custos_net::{Driver, Net};
use custos_report::{AlertState, Collector, Now, Report};
use parking_lot::Mutex;

use crate::collector::admission::Admission;
use crate::collector::history::HistoryFiles;
use crate::collector::saved::Saved;
use crate::folder::Folder;
use crate::notify::delivery::{self, Delivery};

pub(crate) struct RunningCollector {
    pub(crate) folder: Folder,
    pub(crate) admission: Arc<Mutex<Admission>>,
    pub(crate) delivery: Arc<Delivery>,
    pub(crate) can_save: AtomicBool,
    pub(crate) net: Net,
    pub(crate) history: HistoryFiles,
    pub(crate) machine: Driver<Collector>,
    /// Each is held while saving, so that an older state never overwrites a newer one.
    pub(crate) alerts_file: Mutex<AlertsFile>,
    pub(crate) ledger_files: Mutex<LedgerFiles>,
}

pub(crate) struct AlertsFile {
    pub(crate) saved: Saved,
    pub(crate) is_save_owed: bool,
}

/// In the order in which they are saved.
pub(crate) struct LedgerFiles {
    pub(crate) expiries: Saved,
    pub(crate) watches: Saved,
    pub(crate) placements: Saved,
    pub(crate) ledger: Saved,
}

impl RunningCollector {
    pub(crate) fn roster(&self) -> Result<Arc<SignedRoster>> {
        self.net.roster().context("there is no roster")
    }

    /// It blocks until the machine's task has run `work`.
    pub(crate) fn with_report<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Report, &Fleet, Now) -> T + Send + 'static,
    ) -> Result<T> {
        self.machine.call(|collector, now| {
            let roster = collector.roster();
            work(&mut collector.report, &roster.fleet, now)
        })
    }

    /// Notices are saved before alerts, and alerts before the ledger. So a crash loses neither an alert nor its notice.
    pub(crate) fn save_alerts(&self) -> Result<()> {
        let mut file = self.alerts_file.lock();
        let was_owed = file.is_save_owed;
        let delivery = Arc::clone(&self.delivery);
        let (news, encoded) = self.with_report(move |report, _, _| {
            let alerts = report.alerts();
            let is_owed = alerts.take_unsaved() || was_owed;
            let news = alerts.take_news();
            delivery.take_news(&news, alerts);
            (news, is_owed.then(|| encode(alerts)))
        })?;
        file.is_save_owed = encoded.is_some();
        for alert in news {
            match alert.state {
                AlertState::Open => tracing::warn!("{}", delivery::headline(&alert)),
                _ => tracing::info!("{}", delivery::headline(&alert)),
            }
        }
        self.delivery.save()?;
        if let Some(encoded) = encoded {
            file.saved.store(encoded)?;
            file.is_save_owed = false;
        }
        Ok(())
    }

    pub(crate) fn save_ledger(&self) -> Result<()> {
        let files = self.ledger_files.lock();
        let (writes, [expiries, watches, placements, ledger]) = self.with_report(|report, _, _| {
            let writes = report.seal_writes();
            (
                writes,
                [
                    encode(report.expiries()),
                    encode(report.watches()),
                    encode(report.placements()),
                    encode(report.ledger()),
                ],
            )
        })?;
        self.save_alerts()?;
        files.expiries.store(expiries)?;
        files.watches.store(watches)?;
        files.placements.store(placements)?;
        files.ledger.store(ledger)?;
        let Some(writes) = writes else { return Ok(()) };
        self.history.write(&writes)?;
        self.with_report(|report, _, _| report.handle_written())
    }
}
