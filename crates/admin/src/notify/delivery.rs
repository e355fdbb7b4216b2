//! Takes each notice to each destination, in order, until it has arrived or is refused for good.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::encoding::encode;
use custos_evidence::{Digest, Name};
use custos_report::{Alert, AlertState, Alerts, Notices};
use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use serde_json::json;

use crate::collector::saved::Saved;
use crate::commands::show::AlertJson;
use crate::history;
use crate::notify::destination::Destination;
use crate::notify::webhook::Refusal;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(60);

pub(crate) struct Delivery {
    pub(crate) notices: Mutex<Notices>,
    pub(crate) failing: Mutex<BTreeSet<Name>>,
    /// How many notices each destination has refused for good since the start.
    pub(crate) given_up: Mutex<BTreeMap<Name, u64>>,
    has_news: Condvar,
    /// It says if a save is owed.
    saved: Mutex<(Saved, bool)>,
}

/// Serves one destination.
struct Sender {
    delivery: Arc<Delivery>,
    name: Name,
    destination: Destination,
    fleet: Digest,
    admin_dir: PathBuf,
    /// Zero unless the last try failed.
    pause: Duration,
    /// How many later notices have been tried, to learn whether the destination refuses them all.
    tries_ahead: u64,
    /// A later notice that was taken while an earlier one was refused.
    taken_ahead: Option<u64>,
}

/// `docs/operations.md` describes the fields.
#[derive(Serialize)]
struct NoticeJson {
    version: u32,
    fleet: Digest,
    text: String,
    #[serde(flatten)]
    alert: AlertJson,
}

impl Delivery {
    pub(crate) fn start(
        dir: &Path,
        fleet: Digest,
        destinations: BTreeMap<Name, Destination>,
        alerts: &Alerts,
    ) -> Result<Arc<Self>> {
        let saved = Saved::new(dir, "notices");
        let mut notices: Notices = saved.load()?.unwrap_or_default();
        notices.set_destinations(destinations.keys().cloned(), alerts);
        let delivery = Arc::new(Self {
            notices: Mutex::new(notices),
            failing: Mutex::default(),
            given_up: Mutex::new(destinations.keys().map(|name| (name.clone(), 0)).collect()),
            has_news: Condvar::new(),
            saved: Mutex::new((saved, true)),
        });
        for (name, destination) in destinations {
            let sender = Sender {
                delivery: Arc::clone(&delivery),
                name,
                destination,
                fleet,
                admin_dir: dir.into(),
                pause: Duration::ZERO,
                tries_ahead: 0,
                taken_ahead: None,
            };
            thread::Builder::new().name("delivery".into()).spawn(move || sender.run())?;
        }
        Ok(delivery)
    }

    pub(crate) fn take_news(&self, news: &[Alert], alerts: &Alerts) {
        let given_up = self.notices.lock().take_news(news, alerts, custos_host::now());
        if given_up > 0 {
            tracing::warn!("a destination is so far behind that {given_up} of its notices are given up");
        }
        self.has_news.notify_all();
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
        loop {
            let mut notices = self.delivery.notices.lock();
            self.delivery.has_news.wait_while(&mut notices, |notices| notices.next_for(&self.name).is_none());
            let next = notices.next_for(&self.name).map(|(number, alert)| (number, alert.clone()));
            drop(notices);
            if let Some((number, alert)) = next {
                self.try_to_deliver(number, &alert);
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
        let text = format!("Custos {}", headline(alert));
        let json =
            serde_json::to_string(&NoticeJson { version: 1, fleet: self.fleet, text, alert: alert.clone().into() })?;
        self.destination.send(&json, alert.state == AlertState::Open)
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
        if let Err(error) = history::record(&self.admin_dir, "give-up", "collector", what) {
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
        thread::sleep(self.pause);
    }
}

pub(crate) fn headline(alert: &Alert) -> String {
    let news = match alert.state {
        AlertState::Open => &alert.detail,
        AlertState::Resolved(_) => "resolved",
        AlertState::Acknowledged(_) => "acknowledged",
    };
    format!("alert {}, {} on {}: {news}", alert.id, alert.kind.name(), alert.node)
}
