//! `custos-admin run`: the collector.

pub(crate) mod admission;
pub(crate) mod control;
pub(crate) mod history;
pub(crate) mod jobs;
pub(crate) mod metrics;
pub(crate) mod retired;
pub(crate) mod running;
pub(crate) mod saved;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use custos_evidence::encoding::encode;
use custos_evidence::{Fleet, Member, SignedRoster};
use custos_host::fleet::enrol_file::ENROL_FILE;
use custos_host::fleet::fleet_file::{FleetFile, read_roster_if_there};
use custos_host::fleet::key_file::read_key;
use custos_host::monitoring::http;
use custos_host::os::control::{lock_folder, serve};
use custos_host::os::service;
use custos_net::{Driver, Net, StopSignal};
use custos_protocol::{Limits, Machine};
use custos_report::{Collector, Ledger, Report, SavedReport};
use parking_lot::Mutex;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::collector::admission::Admission;
use crate::collector::control::{Monitor, obey};
use crate::collector::history::HistoryFiles;
use crate::collector::jobs::ThisHost;
use crate::collector::retired::RetiredFiles;
use crate::collector::running::{AlertsFile, LedgerFiles, RunningCollector};
use crate::collector::saved::Saved;
use crate::config::Config;
use crate::folder::{COLLECTOR_KEY_FILE, Folder};
use crate::notify::delivery::Delivery;

/// Nodes call every few periods, and any of them has the roster.
const WAIT_FOR_ROSTER: Duration = Duration::from_secs(80);
const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// The ledger of a large fleet is saved less often, so that saving takes at most one part in this many of the time.
const SAVE_SHARE: u32 = 50;

pub(crate) fn run(folder: &Folder) -> Result<()> {
    custos_host::os::process::prepare_daemon();
    custos_host::os::process::become_owner_of(&folder.0)?;
    let (config, dir) = (folder.config()?, &folder.0);
    let lock = lock_folder(dir)?;
    custos_net::run(async {
        let mut stop_signal = StopSignal::listen()?;
        let hangup = signal(SignalKind::hangup())?;
        let (key, fleet_file) = (read_key(&dir.join(COLLECTOR_KEY_FILE))?, folder.fleet_file()?);
        let (roster, roster_error) = match read_roster(folder, &fleet_file) {
            Ok(roster) => (roster, None),
            Err(error) => (None, Some(error)),
        };
        let addresses = config.addresses();
        let (fleet_id, http, Config { listen, notify, .. }) = (fleet_file.id(), config.bind_http()?, config);
        let config = custos_net::Config {
            key: key.clone(),
            listen: Some(listen),
            fleet_file,
            roster,
            roster_dir: Some(dir.clone()),
        };
        let (net, incoming) = Net::start(config)?;
        if let Some(error) = roster_error {
            tracing::warn!("waiting for a node to bring the roster: {error:#}");
            let mut rosters = net.rosters();
            tokio::select! {
                _ = rosters.wait_for(Option::is_some) => {}
                () = tokio::time::sleep(WAIT_FOR_ROSTER) => return Err(error),
                () = stop_signal.wait() => return Ok(()),
            }
        }
        let is_listed =
            |roster: Arc<SignedRoster>| matches!(roster.fleet.member(&key.public()), Some(Member::Collector(_)));
        ensure!(
            net.roster().is_some_and(is_listed) || net.catch_up().await.is_some_and(is_listed),
            "no roster that can be had lists {} as a collector's key; is it enrolled, and is another collector running?",
            dir.join(COLLECTOR_KEY_FILE).display()
        );
        let saved_alerts = Saved::new(dir, "alerts");
        let ledger_files = LedgerFiles {
            expiries: Saved::new(dir, "expiries"),
            watches: Saved::new(dir, "watches"),
            placements: Saved::new(dir, "placements"),
            ledger: Saved::new(dir, "ledger"),
        };
        let roster = net.roster().context("there is no roster")?;
        let history = HistoryFiles::new(dir);
        let mut report = restore_report(&saved_alerts, &ledger_files, &history, &roster.fleet)?;
        let admission = Arc::new(Mutex::new(Admission::open(Folder(dir.clone()), net.clone(), key.clone())?));
        let delivery = Delivery::start(dir, fleet_id, notify, report.alerts())?;
        let retired = RetiredFiles::new(dir, &history, net.clone());
        let host = ThisHost::new(Arc::clone(&admission), history.clone(), retired.clone());
        let machine = Machine::new(Collector::new(report, roster, key), Limits::COLLECTOR);
        let (machine, task) = Driver::new(machine, net.clone(), incoming, move |job| job.run(&host));
        task.start_on_own_thread()?;
        let collector = Arc::new(RunningCollector {
            folder: Folder(dir.clone()),
            admission,
            delivery,
            can_save: AtomicBool::new(true),
            addresses,
            history,
            retired,
            machine,
            net,
            alerts_file: Mutex::new(AlertsFile { saved: saved_alerts, is_save_owed: true }),
            ledger_files: Mutex::new(ledger_files),
        });
        let for_commands = Arc::clone(&collector);
        let _listening = serve(dir, &lock, move |request, connection| obey(&for_commands, request, connection))?;
        tracing::info!("the collector is running, listening on {listen}");
        if let Some(listener) = http {
            tracing::info!("its page is at http://{}/", listener.local_addr()?);
            http::serve(listener, Monitor(Arc::clone(&collector)));
        }
        tokio::spawn(review_admissions(Arc::clone(&collector)));
        tokio::spawn(reload_on(hangup, Arc::clone(&collector)));
        let watched = collector.machine.clone();
        service::ready(move || _ = watched.call(|_, _| ()));
        tokio::select! {
            result = keep_saving(&collector) => result?,
            () = stop_signal.wait() => {}
        }
        service::stopping();
        collector.save_alerts().and(collector.save_ledger())
    })
}

fn read_roster(folder: &Folder, fleet_file: &FleetFile) -> Result<Option<SignedRoster>> {
    // A further collector gets its first roster from the others.
    let has_joined = folder.0.join(ENROL_FILE).exists();
    if has_joined { read_roster_if_there(&folder.0, &fleet_file.id()) } else { folder.roster().map(Some) }
}

fn restore_report(alerts: &Saved, files: &LedgerFiles, history: &HistoryFiles, fleet: &Fleet) -> Result<Report> {
    let mut ledger = files.ledger.load_with(Ledger::decode)?;
    if ledger.take_if(|ledger| !ledger.goes_with(history.written())).is_some() {
        tracing::warn!("report/history is not the one that report/ledger was saved with, so both are rebuilt");
    }
    match ledger {
        Some(_) => history.finish_discarding(),
        None => history.discard()?,
    }
    let saved = SavedReport {
        alerts: alerts.load()?,
        expiries: files.expiries.load()?,
        watches: files.watches.load()?,
        placements: files.placements.load()?,
        ledger,
        is_of_release_0_1: !files.ledger.has_copy(),
    };
    let must_save_ledger = saved.lacks_what_notes_gave(fleet);
    let report = saved.restore(u64::from_le_bytes(custos_host::random()?), fleet, custos_host::now());
    // Before the lost file is written anew, or after a crash nothing would show that notes are owed.
    if must_save_ledger && files.ledger.store(encode(report.ledger())).is_err() {
        files.ledger.remove();
    }
    Ok(report)
}

async fn reload_on(mut hangup: Signal, collector: Arc<RunningCollector>) {
    while hangup.recv().await.is_some() {
        let collector = Arc::clone(&collector);
        let _ = tokio::task::spawn_blocking(move || collector.reload()).await;
    }
}

/// Apart from the machine, because it may wait for a command that holds the roster.
async fn review_admissions(collector: Arc<RunningCollector>) {
    loop {
        let admission = Arc::clone(&collector.admission);
        let reviewed = tokio::task::spawn_blocking(move || admission.lock().review()).await;
        let mut pause = Duration::from_secs(1);
        if let Ok(Err(error)) = reviewed {
            tracing::warn!("{error:#}");
            pause = SAVE_INTERVAL;
        }
        tokio::time::sleep(pause).await;
    }
}

/// Saves the alerts after each of the machine's reviews, and the ledger now and then.
async fn keep_saving(collector: &Arc<RunningCollector>) -> Result<()> {
    let mut save_ledger_at = Instant::now() + SAVE_INTERVAL;
    loop {
        let so_far = collector.machine.until(|machine| Some(machine.reviews())).await?;
        let is_waiting =
            move |machine: &Collector| (machine.reviews() > so_far).then(|| machine.report.has_much_unwritten());
        let is_waiting = collector.machine.until(is_waiting).await? && collector.can_save.load(Ordering::Relaxed);
        let began = Instant::now();
        let is_ledger_due = is_waiting || began >= save_ledger_at;
        let saver = Arc::clone(collector);
        let save = move || if is_ledger_due { saver.save_ledger() } else { saver.save_alerts() };
        let saved = tokio::task::spawn_blocking(save).await?;
        let could_save = collector.can_save.swap(saved.is_ok(), Ordering::Relaxed);
        if let Some(error) = saved.err().filter(|_| could_save) {
            tracing::warn!("cannot save the report, and will keep trying: {error:#}");
        }
        if is_ledger_due {
            custos_evidence::release_scratch();
            save_ledger_at = Instant::now() + SAVE_INTERVAL.max(began.elapsed() * SAVE_SHARE);
        }
    }
}
