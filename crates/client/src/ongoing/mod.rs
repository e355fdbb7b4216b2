//! What readers that keep reading have in common: which logs there are, where they end, and getting blocks from holders.

mod census;
mod haul;
mod open_gaps;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
pub use census::HostSweep;
pub(crate) use census::logs_in;
use custos_evidence::NodeId;
use custos_evidence::audit::Sighting;
use custos_evidence::header::Flags;
use custos_protocol::wire::{MAX_MESSAGE_BYTES, MAX_TIPS, Request, Tip};
use futures::future::join_all;
pub(crate) use haul::{Absence, Haul};
pub use open_gaps::OpenGaps;

use crate::reader::Reader;
use crate::survey::Survey;

impl Reader {
    /// One whose roster knows this log, which may be a closed host's.
    pub(crate) async fn for_log(&self, log: &NodeId) -> Result<Self> {
        let mut reader = self.clone();
        if reader.fleet().generation(log).is_none() {
            reader.recall(&log.name).await?;
        }
        ensure!(reader.fleet().generation(log).is_some(), "no member gives the keys of {log}");
        Ok(reader)
    }

    /// The highest that any collector gives for each log. `None` if none of them answers.
    pub(crate) async fn tips(&self, checked: &[(NodeId, u64)]) -> Option<BTreeMap<NodeId, Tip>> {
        let ask = async |collector: &custos_evidence::roster::Party| {
            self.net.pull_register(collector.into()).await;
            let mut tips = Vec::new();
            for page in checked.chunks(MAX_TIPS).chain(checked.is_empty().then_some(checked)) {
                let request = Request::Tips { checked: page.to_vec() };
                let (answer, _) =
                    self.ask::<Vec<Option<Tip>>>(collector.into(), &request, MAX_MESSAGE_BYTES).await.ok()?;
                tips.extend(page.iter().zip(answer).filter_map(|((log, _), tip)| Some((log.clone(), tip?))));
            }
            Some(tips)
        };
        let in_time = async |collector| tokio::time::timeout(self.timeout * 2, ask(collector)).await.ok().flatten();
        let answers =
            Vec::from_iter(join_all(self.fleet().active_collectors().map(in_time)).await.into_iter().flatten());
        let mut best = BTreeMap::<NodeId, Tip>::new();
        for (log, tip) in answers.iter().flatten() {
            let known = best.entry(log.clone()).or_insert(*tip);
            let findings = known.findings.max(tip.findings);
            *known = Tip { findings, ..std::cmp::max_by_key(*known, *tip, |it| it.highest.number) };
        }
        (!answers.is_empty()).then_some(best)
    }

    /// Where a log that no longer grows ends, and its findings. `None` if that cannot be known now.
    pub(crate) async fn survey_of_ended(&self, log: &NodeId) -> Result<Option<Survey>> {
        let survey = self.survey_of_collectors(log).await;
        let highest = survey.sightings.values().map(Sighting::unchecked).max_by_key(|header| header.number);
        let is_pinned = self.fleet().generation(log).is_some_and(|generation| generation.closed.is_some());
        if self.has_collector(&survey) && (is_pinned || highest.is_some_and(|last| last.flags.has(Flags::CLOSED))) {
            return Ok(Some(survey));
        }
        let survey = self.survey(log, false).await?;
        Ok((survey.silent.is_empty() || self.has_collector(&survey)).then_some(survey))
    }
}
