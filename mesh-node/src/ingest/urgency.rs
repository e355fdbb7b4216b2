//! From a record that shows a vital sign to the machine, which has its block sent off.

use std::collections::BTreeMap;
use std::sync::Arc;

use custos_evidence::Name;
use custos_protocol::audit::{SignCounts, UrgentBlock, VitalSigns};
use custos_sources::vitals::{Rules, Sighted, Sign};
use parking_lot::Mutex;

use crate::adaptive;
use crate::ingest::logger::Logger;

#[derive(Default)]
pub(crate) struct Urgency {
    pub(crate) adaptive: Arc<adaptive::Link>,
    rules: Mutex<Arc<Rules>>,
    signs: Mutex<VitalSigns>,
}

impl Urgency {
    pub(crate) fn rules(&self) -> Arc<Rules> {
        Arc::clone(&self.rules.lock())
    }

    pub(crate) fn set_rules(&self, rules: Rules) {
        *self.rules.lock() = Arc::new(rules);
    }

    /// Of the signs that are looked for now, and of those that were seen before a reload.
    pub(crate) fn counts(&self) -> BTreeMap<Sign, SignCounts> {
        let mut counts = BTreeMap::from_iter(self.rules().signs().map(|sign| (sign, SignCounts::default())));
        let seen = self.signs.lock();
        counts.extend(Sign::ALL.into_iter().filter_map(|sign| Some((sign, seen.counts(sign.name())?))));
        counts
    }

    /// `record` is the number of the first record that shows the sign, and `block` holds it.
    pub(crate) fn raise(
        &self,
        logger: &Logger,
        sighted: Sighted,
        source: &Name,
        record: u64,
        block: u64,
    ) -> Option<UrgentBlock> {
        let per_second = self.rules().per_second;
        let urgent =
            self.signs.lock().raise(sighted.sign.name(), sighted.records, block, per_second, logger.clock())?;
        let event = serde_json::json!({"event": "urgent", "sign": sighted.sign, "source": source, "record": record});
        // It fails only at a stop, which commits and invites by itself.
        let _ = logger.note_event(&event);
        Some(urgent)
    }
}
