//! What the running collector's threads share: its machine, and the files that its report is saved to.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use custos_evidence::encoding::encode;
use custos_evidence::{Fleet, Name, SignedRoster, Timestamp};
use custos_host::cli::terminal::count;
use custos_net::{Driver, Net};
use custos_report::{AlertState, Collector, Now, Report, Retired, RetiredHosts};
use parking_lot::Mutex;

use crate::collector::admission::Admission;
use crate::collector::history::HistoryFiles;
use crate::collector::retired::RetiredFiles;
use crate::collector::saved::Saved;
use crate::config::Addresses;
use crate::folder::Folder;
use crate::notify::delivery::Delivery;
use crate::notify::notice::headline;

pub(crate) struct RunningCollector {
    pub(crate) folder: Folder,
    pub(crate) admission: Arc<Mutex<Admission>>,
    pub(crate) delivery: Arc<Delivery>,
    pub(crate) can_save: AtomicBool,
    pub(crate) net: Net,
    /// As the configuration had them at the start.
    pub(crate) addresses: Addresses,
    pub(crate) history: HistoryFiles,
    pub(crate) retired: RetiredFiles,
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

    /// Takes a closed host back into the report, if there has been one of this name.
    pub(crate) fn wake(&self, name: &Name) -> Result<()> {
        let pass = self.retired.pass_of(name, &self.roster()?.fleet)?;
        let Some(pass) = pass.filter(|pass| pass.unchecked().is_ephemeral()) else { return Ok(()) };
        let file = Retired::read(name, &self.retired)?;
        self.machine.call(|collector, _| collector.wake(pass, file))
    }

    /// The blocks under no hold that are dated by `cutoff` and have not expired, as far as their receipts show.
    pub(crate) fn count_blocks_older_than(&self, cutoff: Timestamp) -> Result<u64> {
        let unread = self.with_report(|report, _, _| report.nodes_still_to_read())?;
        anyhow::ensure!(unread == 0, "the report is being rebuilt");
        let (lookups, fleet) =
            self.with_report(move |report, fleet, _| (report.age_lookups(cutoff, fleet), fleet.clone()))?;
        let mut blocks = 0u64;
        for (expired, lookup) in lookups {
            blocks = blocks.saturating_add(lookup.last_before(&self.history)?.saturating_sub(expired));
        }
        let is_retired = |name: &Name| fleet.node(name).is_none() && fleet.roster().retention.hold_on(name).is_none();
        for group in 0..self.retired.groups() {
            for pass in self.retired.passes_in(group)?.iter().filter(|pass| is_retired(&pass.unchecked().name)) {
                let file = Retired::read(&pass.unchecked().name, &self.retired)?;
                blocks = blocks.saturating_add(file.map_or(0, |file| file.blocks_older_than(cutoff)));
            }
        }
        Ok(blocks)
    }

    /// Gives what to tell the administrator. A file that is not valid changes nothing.
    pub(crate) fn reload(&self) -> Result<Vec<String>> {
        let config = self.folder.config().context("the collector goes on as it was");
        let config = config.inspect_err(|error| tracing::warn!("{error:#}"))?;
        let mut remarks = vec![format!("Reloaded: {}.", count(config.notify.len() as u64, "destination"))];
        if config.addresses() != self.addresses {
            remarks.push("`listen` and `http` stay as they were until the next start".into());
        }
        let delivery = Arc::clone(&self.delivery);
        self.with_report(move |report, _, _| delivery.set_destinations(config.notify, report.alerts()))??;
        remarks.iter().for_each(|remark| tracing::info!("{remark}"));
        Ok(remarks)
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
                AlertState::Open => tracing::warn!("{}", headline(&alert)),
                _ => tracing::info!("{}", headline(&alert)),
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
