//! Takes each notice to each destination, in order, until it has arrived.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::encoding::encode;
use custos_evidence::{Digest, Name};
use custos_report::{Alert, AlertState, Alerts, Notices};
use parking_lot::{Condvar, Mutex};
use serde::Serialize;

use crate::destination::Destination;
use crate::saved::Saved;
use crate::show::AlertJson;

const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(60);

pub(crate) struct Delivery {
    pub(crate) notices: Mutex<Notices>,
    pub(crate) failing: Mutex<BTreeSet<Name>>,
    has_news: Condvar,
    /// It says if a save is owed.
    saved: Mutex<(Saved, bool)>,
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
        let mut notices: Notices = saved.load()?;
        notices.set_destinations(destinations.keys().cloned(), alerts);
        let delivery = Arc::new(Self {
            notices: Mutex::new(notices),
            failing: Mutex::default(),
            has_news: Condvar::new(),
            saved: Mutex::new((saved, false)),
        });
        for (name, destination) in destinations {
            let delivery = Arc::clone(&delivery);
            thread::Builder::new().name("delivery".into()).spawn(move || delivery.serve(&name, &destination, fleet))?;
        }
        Ok(delivery)
    }

    pub(crate) fn take_news(&self, news: &[Alert], alerts: &Alerts) {
        let given_up = self.notices.lock().take_news(news, alerts, custos_host::now());
        if given_up > 0 {
            log::warn!("a destination is so far behind that {given_up} of its notices are given up");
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

    fn serve(&self, name: &Name, destination: &Destination, fleet: Digest) {
        let mut pause = Duration::ZERO;
        loop {
            let mut notices = self.notices.lock();
            self.has_news.wait_while(&mut notices, |notices| notices.next_for(name).is_none());
            let Some((number, alert)) = notices.next_for(name).map(|(number, alert)| (number, alert.clone())) else {
                continue;
            };
            drop(notices);
            let (is_raised, text) = (alert.state == AlertState::Open, format!("Custos {}", headline(&alert)));
            let json = serde_json::to_string(&NoticeJson { version: 1, fleet, text, alert: alert.into() });
            match json.map_err(Into::into).and_then(|json| destination.send(&json, is_raised)) {
                Ok(()) => {
                    self.notices.lock().mark_delivered(name, number);
                    if !std::mem::take(&mut pause).is_zero() {
                        self.failing.lock().remove(name);
                        log::info!("notifying {name} again");
                    }
                }
                Err(error) => {
                    if pause.is_zero() {
                        self.failing.lock().insert(name.clone());
                        log::warn!("cannot notify {name}, and will keep trying: {error:#}");
                    }
                    pause = (pause * 2).clamp(FIRST_RETRY, LAST_RETRY);
                    thread::sleep(pause);
                }
            }
        }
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
