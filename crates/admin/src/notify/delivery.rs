//! Takes each notice to each destination, in order, until it has arrived or is refused for good.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use custos_evidence::encoding::encode;
use custos_evidence::{Digest, Name};
use custos_report::{Alert, Alerts, Notices};
use parking_lot::{Condvar, Mutex};
use serde_json::json;

use crate::collector::saved::Saved;
use crate::commands::watching::alerts::AlertJson;
use crate::history;
use crate::notify::destination::Destination;
use crate::notify::notice::{Notice, headline};
use crate::notify::webhook::Refusal;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(60);
const BETWEEN_REMINDERS: Duration = Duration::from_secs(60);
const ALERTS_PER_REMINDER: usize = 256;

pub(crate) struct Delivery {
    pub(crate) notices: Mutex<Notices>,
    pub(crate) failing: Mutex<BTreeSet<Name>>,
    /// How many notices each destination has refused for good since the start.
    pub(crate) given_up: Mutex<BTreeMap<Name, u64>>,
    fleet: Digest,
    admin_dir: PathBuf,
    /// Take it after `notices`. A name stays, with no destination, until its sender has ended.
    destinations: Mutex<BTreeMap<Name, Option<Arc<Destination>>>>,
    /// The open alerts, while any destination wants reminders.
    open: Mutex<Vec<Alert>>,
    has_news: Condvar,
    /// It says if a save is owed.
    saved: Mutex<(Saved, bool)>,
}

/// Serves one destination.
struct Sender {
    delivery: Arc<Delivery>,
    name: Name,
    destination: Arc<Destination>,
    remind_at: Instant,
    /// Zero unless the last try failed.
    pause: Duration,
    /// How many later notices have been tried, to learn whether the destination refuses them all.
    tries_ahead: u64,
    /// A later notice that was taken while an earlier one was refused.
    taken_ahead: Option<u64>,
}

impl Delivery {
    pub(crate) fn start(
        dir: &Path,
        fleet: Digest,
        destinations: BTreeMap<Name, Destination>,
        alerts: &Alerts,
    ) -> Result<Arc<Self>> {
        let saved = Saved::new(dir, "notices");
        let delivery = Arc::new(Self {
            notices: Mutex::new(saved.load()?.unwrap_or_default()),
            failing: Mutex::default(),
            given_up: Mutex::default(),
            fleet,
            admin_dir: dir.into(),
            destinations: Mutex::default(),
            open: Mutex::default(),
            has_news: Condvar::new(),
            saved: Mutex::new((saved, true)),
        });
        delivery.set_destinations(destinations, alerts).map(|()| delivery)
    }

    /// One that keeps its name keeps its place in the queue, and is tried again at once.
    pub(crate) fn set_destinations(
        self: &Arc<Self>,
        wanted: BTreeMap<Name, Destination>,
        alerts: &Alerts,
    ) -> Result<()> {
        let mut notices = self.notices.lock();
        notices.set_destinations(wanted.keys().cloned(), alerts);
        self.failing.lock().retain(|name| wanted.contains_key(name));
        self.given_up.lock().retain(|name, _| wanted.contains_key(name));
        let mut destinations = self.destinations.lock();
        destinations.values_mut().for_each(|destination| *destination = None);
        for (name, destination) in wanted {
            let destination = Arc::new(destination);
            self.given_up.lock().entry(name.clone()).or_default();
            if destinations.insert(name.clone(), Some(Arc::clone(&destination))).is_none() {
                let sender = Sender {
                    delivery: Arc::clone(self),
                    name,
                    destination,
                    remind_at: Instant::now() + BETWEEN_REMINDERS,
                    pause: Duration::ZERO,
                    tries_ahead: 0,
                    taken_ahead: None,
                };
                thread::Builder::new().name("delivery".into()).spawn(move || sender.run())?;
            }
        }
        self.has_news.notify_all();
        Ok(())
    }

    pub(crate) fn take_news(&self, news: &[Alert], alerts: &Alerts) {
        let mut notices = self.notices.lock();
        let given_up = notices.take_news(news, alerts, custos_host::now());
        if given_up > 0 {
            tracing::warn!("a destination is so far behind that {given_up} of its notices are given up");
        }
        if self.destinations.lock().values().flatten().any(|destination| destination.wants_reminders()) {
            *self.open.lock() = notices.told(alerts).cloned().collect();
        }
        self.has_news.notify_all();
    }

    /// It goes ahead of the queue, and is tried once.
    pub(crate) fn send_test(&self, name: &Name) -> Result<()> {
        let destination =
            self.destination(name).context("the collector does not have it yet; run `custos-admin reload`")?;
        destination.send(&Notice::test(&self.fleet))
    }

    fn destination(&self, name: &Name) -> Option<Arc<Destination>> {
        self.destinations.lock().get(name)?.clone()
    }

    pub(crate) fn save(&self) -> Result<()> {
        let ((saved, is_owed), mut notices) = (&mut *self.saved.lock(), self.notices.lock());
        *is_owed |= notices.take_unsaved();
        let encoded = is_owed.then(|| encode(&*notices));
        drop(notices);
        encoded.map_or(Ok(()), |encoded| saved.store(encoded)).inspect(|()| *is_owed = false)
    }
}

impl Sender {
    fn run(mut self) {
        let delivery = Arc::clone(&self.delivery);
        loop {
            let mut notices = delivery.notices.lock();
            let is_idle = |notices: &mut Notices| notices.next_for(&self.name).is_none() && !self.is_reloaded();
            delivery.has_news.wait_while_until(&mut notices, is_idle, self.remind_at);
            let Some(destination) = delivery.destination(&self.name) else {
                delivery.destinations.lock().remove(&self.name);
                return;
            };
            self.destination = destination;
            let next = notices.next_for(&self.name).map(|(number, alert)| (number, alert.clone()));
            // Taken with nothing in the queue, so the end of any of these comes after the reminder.
            let open = (next.is_none() && Instant::now() >= self.remind_at).then(|| delivery.open.lock().clone());
            drop(notices);
            next.into_iter().for_each(|(number, alert)| self.try_to_deliver(number, &alert));
            open.into_iter().for_each(|open| self.remind_of(&open));
        }
    }

    fn is_reloaded(&self) -> bool {
        self.delivery.destination(&self.name).is_none_or(|it| !Arc::ptr_eq(&it, &self.destination))
    }

    fn remind_of(&mut self, open: &[Alert]) {
        self.remind_at = Instant::now() + BETWEEN_REMINDERS;
        for alerts in open.chunks(ALERTS_PER_REMINDER) {
            let notices = Vec::from_iter(alerts.iter().map(|alert| Notice::of(alert, &self.delivery.fleet)));
            if let Err(error) = self.destination.remind_of(&notices) {
                return tracing::warn!("cannot remind {} of the open alerts: {error:#}", self.name);
            }
        }
    }

    fn try_to_deliver(&mut self, number: u64, alert: &Alert) {
        let has_arrived = self.taken_ahead == Some(number);
        let sent = if has_arrived { Ok(()) } else { self.send(alert) };
        let Err(error) = sent else { return self.note_arrival(number) };
        match error.downcast_ref::<Refusal>() {
            Some(refusal) if !refusal.may_hold_for_every_notice() || self.taken_ahead > Some(number) => {
                self.give_up(number, alert, refusal);
            }
            Some(_) => {
                self.taken_ahead = self.try_a_later_one();
                if self.taken_ahead.is_none() {
                    self.wait_after(&error);
                }
            }
            None => self.wait_after(&error),
        }
    }

    fn send(&self, alert: &Alert) -> Result<()> {
        self.destination.send(&Notice::of(alert, &self.delivery.fleet))
    }

    /// Gives its number if the destination takes it.
    fn try_a_later_one(&mut self) -> Option<u64> {
        let notices = self.delivery.notices.lock();
        let (number, alert) =
            notices.later_for(&self.name, self.tries_ahead).map(|(number, it)| (number, it.clone()))?;
        drop(notices);
        self.tries_ahead += 1;
        self.send(&alert).is_ok().then_some(number)
    }

    fn note_arrival(&mut self, number: u64) {
        self.delivery.notices.lock().mark_delivered(&self.name, number);
        // If a notice that went ahead is still to come, it is sent again, so that the last word is the right one.
        self.taken_ahead = None;
        self.tries_ahead = 0;
        self.pause = Duration::ZERO;
        if self.delivery.failing.lock().remove(&self.name) {
            tracing::info!("notifying {} again", self.name);
        }
    }

    fn give_up(&mut self, number: u64, alert: &Alert, refusal: &Refusal) {
        tracing::warn!("{} is not told of {}: {refusal}", self.name, headline(alert));
        let what =
            json!({"destination": self.name, "reason": refusal.to_string(), "alert": AlertJson::from(alert.clone())});
        if let Err(error) = history::record(&self.delivery.admin_dir, "give-up", "collector", what) {
            tracing::warn!("the history lacks that notice: {}", error.root_cause());
        }
        *self.delivery.given_up.lock().entry(self.name.clone()).or_default() += 1;
        self.delivery.failing.lock().insert(self.name.clone());
        self.delivery.notices.lock().mark_delivered(&self.name, number);
        self.pause = Duration::ZERO;
    }

    fn wait_after(&mut self, error: &anyhow::Error) {
        if self.pause.is_zero() {
            self.delivery.failing.lock().insert(self.name.clone());
            tracing::warn!("cannot notify {}, and will keep trying: {error:#}", self.name);
        }
        self.pause = (self.pause * 2).clamp(FIRST_RETRY, LAST_RETRY);
        self.delivery.has_news.wait_while_for(&mut self.delivery.notices.lock(), |_| !self.is_reloaded(), self.pause);
    }
}
