//! `custos-admin run`: the collector.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::{Fleet, Member, NodeId, SecretKey};
use custos_host::enrol_file::ENROL_FILE;
use custos_host::files::read_key;
use custos_host::fleet_file::{FleetFile, SignedRoster};
use custos_host::service;
use custos_host::{control, http};
use custos_net::{Event, Link, Net, StopSignal};
use custos_protocol::timing;
use custos_protocol::wire::{Denial, Gossip, JoinReply, MAX_EVIDENCE_BYTES, NoteBatch, Request};
use custos_report::{Action, AlertState, Now, Report, VettedBatch};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use crate::admission::Admission;
use crate::caches::SharedCaches;
use crate::config::Config;
use crate::delivery::{self, Delivery};
use crate::desk;
use crate::folder::{COLLECTOR_KEY_FILE, Folder};
use crate::saved::Saved;

const INCOMING_BYTES: usize = 64 << 20;
const PROBES_AT_ONCE: usize = 256;
const SPOT_CHECKS_AT_ONCE: usize = 8;
/// Nodes call every few periods, and any of them has the roster.
const WAIT_FOR_ROSTER: Duration = Duration::from_secs(80);
const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// As the ledger grows it is saved less often, so that saving takes at most one part in this many of the time.
const SAVE_SHARE: u32 = 50;

pub(crate) struct Collector {
    pub(crate) folder: Folder,
    pub(crate) admission: Mutex<Admission>,
    pub(crate) delivery: Arc<Delivery>,
    pub(crate) can_save: AtomicBool,
    pub(crate) net: Net,
    pub(crate) key: SecretKey,
    pub(crate) report: Mutex<Report>,
    /// Also held while saving, so that an older state never overwrites a newer one. It says if a save is owed.
    saved_alerts: Mutex<(Saved, bool)>,
    /// The expiries, the watches and the ledger, in the order in which they are saved.
    saved_ledger: Mutex<[Saved; 3]>,
    caches: SharedCaches,
    incoming_bytes: Semaphore,
    pub(crate) probes: Semaphore,
    pub(crate) spot_checks: Semaphore,
    began: Instant,
}

pub(crate) fn run(folder: &Folder) -> Result<()> {
    custos_host::process::prepare_daemon();
    custos_host::process::become_owner_of(&folder.0)?;
    let (config, dir) = (folder.config()?, &folder.0);
    let lock = control::lock_folder(dir)?;
    custos_net::run(async {
        let mut stop_signal = StopSignal::listen()?;
        let (key, fleet_file) = (read_key(&dir.join(COLLECTOR_KEY_FILE))?, folder.fleet_file()?);
        let (roster, roster_error) = match read_roster(folder, &fleet_file) {
            Ok(roster) => (roster, None),
            Err(error) => (None, Some(error)),
        };
        let (fleet_id, http, Config { listen, notify, .. }) = (fleet_file.id(), config.bind_http()?, config);
        let config = custos_net::Config {
            key: key.clone(),
            listen: Some(listen),
            fleet_file,
            roster,
            roster_dir: Some(dir.clone()),
        };
        let (net, events) = Net::start(config)?;
        if let Some(error) = roster_error {
            log::warn!("waiting for a node to bring the roster: {error:#}");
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
        let saved_ledger = ["expiries", "watches", "ledger"].map(|name| Saved::new(dir, name));
        let roster = net.roster().context("there is no roster")?;
        let mut report = restore_report(&saved_alerts, &saved_ledger, &roster.fleet)?;
        let collector = Arc::new(Collector {
            folder: Folder(dir.clone()),
            admission: Mutex::new(Admission::open(Folder(dir.clone()), net.clone(), key.clone())?),
            net,
            key,
            delivery: Delivery::start(dir, fleet_id, notify, report.alerts())?,
            can_save: AtomicBool::new(true),
            report: Mutex::new(report),
            saved_alerts: Mutex::new((saved_alerts, true)),
            saved_ledger: Mutex::new(saved_ledger),
            caches: SharedCaches::default(),
            incoming_bytes: Semaphore::new(INCOMING_BYTES),
            probes: Semaphore::new(PROBES_AT_ONCE),
            spot_checks: Semaphore::new(SPOT_CHECKS_AT_ONCE),
            began: Instant::now(),
        });
        let for_commands = Arc::clone(&collector);
        let _listening =
            control::serve(dir, &lock, move |request, connection| desk::obey(&for_commands, request, connection))?;
        log::info!("the collector is running, listening on {listen}");
        if let Some(listener) = http {
            log::info!("its page is at http://{}/", listener.local_addr()?);
            http::serve(listener, desk::Monitor(Arc::clone(&collector)));
        }
        tokio::spawn(Arc::clone(&collector).handle_events(events));
        tokio::spawn(Arc::clone(&collector).review_admissions());
        let (for_watchdog, runtime) = (Arc::clone(&collector), tokio::runtime::Handle::current());
        service::ready(move || {
            drop(runtime.block_on(runtime.spawn({
                let collector = Arc::clone(&for_watchdog);
                async move { collector.update(|_, _, _| ()).await }
            })))
        });
        tokio::select! {
            result = Arc::clone(&collector).keep_time() => result?,
            () = stop_signal.wait() => {}
        }
        service::stopping();
        collector.save_alerts().and(collector.save_ledger())
    })
}

fn read_roster(folder: &Folder, fleet_file: &FleetFile) -> Result<Option<SignedRoster>> {
    // A further collector gets its first roster from the others.
    let has_joined = folder.0.join(ENROL_FILE).exists();
    if has_joined { SignedRoster::read_if_there(&folder.0, &fleet_file.id()) } else { folder.roster().map(Some) }
}

/// The ledger says how far each node's notes have been read. So if what those notes gave is lost, they are read again.
fn restore_report(alerts: &Saved, [expiries, watches, saved_ledger]: &[Saved; 3], fleet: &Fleet) -> Result<Report> {
    let (alerts, expiries, watches, ledger) = (alerts.load()?, expiries.load()?, watches.load()?, saved_ledger.load()?);
    let mut report = Report::new(ledger.value, alerts.value, u64::from_le_bytes(custos_host::random()?));
    report.restore_expiries(expiries.value, watches.value);
    if alerts.is_lost {
        report.raise_findings_again(fleet, custos_host::now());
    }
    // Release 0.1 wrote no watches, and no alerts before the first. Its ledger has the evidence of all its findings.
    let has_lost_more = (alerts.is_lost || watches.is_lost) && saved_ledger.has_copy();
    if expiries.is_lost || has_lost_more {
        report.ask_for_all_notes_again();
        // Before the lost file is written anew, or after a crash nothing would show that notes are owed.
        if saved_ledger.store(encode(report.ledger())).is_err() {
            saved_ledger.remove();
        }
    }
    Ok(report)
}

impl Collector {
    async fn handle_events(self: Arc<Self>, mut events: mpsc::Receiver<Event>) {
        while let Some(event) = events.recv().await {
            let collector = Arc::clone(&self);
            tokio::spawn(async move {
                collector.handle(event).await.inspect_err(|error| log::debug!("a request ended early: {error:#}"))
            });
        }
    }

    async fn handle(self: Arc<Self>, event: Event) -> Result<()> {
        let roster = self.roster()?;
        match event {
            Event::Gossip { gossip: Gossip::Milestone(header), ticket } if header.unchecked().is_milestone() => {
                self.update(|report, fleet, now| report.handle_header(header, fleet, now)).await??;
                ticket.pass_on();
            }
            Event::Gossip { gossip: Gossip::Unanswered(accusation), ticket } => {
                accusation.verify(&roster.fleet)?;
                ticket.pass_on();
            }
            Event::Gossip { .. } => {}
            Event::Request { request, mut link } => match (roster.fleet.member(link.peer()), request) {
                (None, Request::Join(request)) => {
                    let token = *link.peer();
                    let joined =
                        tokio::task::spawn_blocking(move || self.admission.lock().join(&token, &request)).await?;
                    let reply: JoinReply = joined.map(Into::into).map_err(|error| format!("{error:#}"));
                    link.reply(Ok(reply)).await?;
                    link.finish(timing::WORK).await;
                }
                (Some(Member::Node(node)), Request::Notes) => self.take_notes(node.id(), link).await?,
                (Some(Member::Node(node)), Request::Leaving) => {
                    let node = node.id();
                    link.reply(Ok(self
                        .update(move |report, fleet, now| report.handle_leaving(&node, fleet, now))
                        .await?))
                        .await?;
                    link.finish(timing::WORK).await;
                }
                (Some(Member::Reader(_)), Request::Dossier { origin }) => {
                    link.reply(Ok(self.update(move |report, _, _| report.dossier(&origin)).await?)).await?;
                    link.finish(timing::WORK).await;
                }
                _ => link.deny(Denial::NotAllowed).await?,
            },
        }
        Ok(())
    }

    async fn take_notes(self: &Arc<Self>, sender: NodeId, mut link: Link) -> Result<()> {
        let asker = sender.clone();
        // Mostly the report is free, and the question is not worth a change of threads.
        let known = self.report.try_lock().map(|report| report.cursor(&sender));
        let cursor = match known {
            Some(cursor) => cursor,
            None => self.update(move |report, _, _| report.cursor(&asker)).await?,
        };
        link.reply(Ok(cursor)).await?;
        let size = link.receive_size(MAX_EVIDENCE_BYTES, timing::WORK).await?;
        let _turn = self.net.turn_of(link.peer()).await;
        let _room = self.incoming_bytes.acquire_many(size as u32).await?;
        let batch: NoteBatch = decode(&link.receive_contents(size).await?)?;
        let (collector, roster) = (Arc::clone(self), self.roster()?);
        let take = move || {
            let batch = VettedBatch::of(batch, &roster.fleet, &mut &collector.caches);
            let mut report = collector.report.lock();
            if let [first, ..] = report.handle_vetted(&sender, batch, &roster.fleet, collector.now()).as_slice() {
                log::warn!("refused a statement from {sender}: {first}");
            }
            report.cursor(&sender)
        };
        Ok(link.send(&tokio::task::spawn_blocking(take).await?).await?)
    }

    /// Apart from the report's own rounds, because it may wait for a command that holds the roster.
    async fn review_admissions(self: Arc<Self>) {
        loop {
            let collector = Arc::clone(&self);
            let reviewed = tokio::task::spawn_blocking(move || collector.admission.lock().review()).await;
            let mut pause = Duration::from_secs(1);
            if let Ok(Err(error)) = reviewed {
                log::warn!("{error:#}");
                pause = SAVE_INTERVAL;
            }
            tokio::time::sleep(pause).await;
        }
    }

    async fn keep_time(self: Arc<Self>) -> Result<()> {
        let mut save_at = Instant::now() + SAVE_INTERVAL;
        loop {
            for action in self.update(|report, fleet, now| report.poll(fleet, now)).await? {
                match action {
                    Action::Probe(node) => tokio::spawn(Arc::clone(&self).probe(node)),
                    Action::Repair(repair) => tokio::spawn(Arc::clone(&self).repair(repair)),
                    Action::HandOn(node, expiry) => tokio::spawn(Arc::clone(&self).hand_on(node, expiry)),
                    Action::SpotCheck(check) => tokio::spawn(Arc::clone(&self).spot_check(check)),
                };
            }
            let (collector, began) = (Arc::clone(&self), Instant::now());
            let save = move || {
                collector.save_alerts().and_then(|()| if began >= save_at { collector.save_ledger() } else { Ok(()) })
            };
            let saved = tokio::task::spawn_blocking(save).await?;
            if let (true, Err(error)) = (self.can_save.swap(saved.is_ok(), Ordering::Relaxed), saved) {
                log::warn!("cannot save the report, and will keep trying: {error:#}");
            }
            if began >= save_at {
                custos_evidence::release_scratch();
                save_at = Instant::now() + SAVE_INTERVAL.max(began.elapsed() * SAVE_SHARE);
            }
            tokio::time::sleep((self.roster()?.fleet.roster().parameters.period() / 5).min(Duration::from_secs(1)))
                .await;
        }
    }

    /// Signatures are checked in there, so it runs off the network's threads.
    pub(crate) async fn update<T: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Report, &Fleet, Now) -> T + Send + 'static,
    ) -> Result<T> {
        let (collector, roster) = (Arc::clone(self), self.roster()?);
        let run = move || {
            let mut report = collector.report.lock();
            change(&mut report, &roster.fleet, collector.now())
        };
        Ok(tokio::task::spawn_blocking(run).await?)
    }

    /// Notices are saved before alerts, and alerts before the ledger. So a crash loses neither an alert nor its notice.
    pub(crate) fn save_alerts(&self) -> Result<()> {
        let (saved, is_owed) = &mut *self.saved_alerts.lock();
        let mut report = self.report.lock();
        *is_owed |= report.alerts().take_unsaved();
        let (news, encoded) = (report.alerts().take_news(), is_owed.then(|| encode(report.alerts())));
        self.delivery.take_news(&news, report.alerts());
        drop(report);
        for alert in news {
            log::log!(
                if alert.state == AlertState::Open { log::Level::Warn } else { log::Level::Info },
                "{}",
                delivery::headline(&alert)
            );
        }
        self.delivery.save()?;
        encoded.map_or(Ok(()), |encoded| saved.store(encoded)).inspect(|()| *is_owed = false)
    }

    fn save_ledger(&self) -> Result<()> {
        let saved = self.saved_ledger.lock();
        let report = self.report.lock();
        let encoded = [encode(report.expiries()), encode(report.watches()), encode(report.ledger())];
        drop(report);
        self.save_alerts()?;
        saved.iter().zip(encoded).try_for_each(|(saved, encoded)| saved.store(encoded))
    }

    pub(crate) fn now(&self) -> Now {
        Now { wall: custos_host::now(), monotonic: self.began.elapsed() }
    }

    pub(crate) fn roster(&self) -> Result<Arc<SignedRoster>> {
        self.net.roster().context("there is no roster")
    }
}
