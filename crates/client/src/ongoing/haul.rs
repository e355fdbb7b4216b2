//! Some blocks of one log from their holders: first from those that a collector names, and from anyone if need be.

use anyhow::{Result, ensure};
use custos_evidence::bundle::GapCause;
use custos_evidence::roster::Node;
use custos_evidence::{NodeId, Span};
use custos_protocol::fetch::Holders;
use custos_protocol::wire::Wanted;
use futures::{StreamExt, stream};

use crate::download::{Download, Form, Piece};
use crate::gaps;
use crate::reader::Reader;
use crate::survey::{NODES_AT_ONCE, Survey};

pub(crate) struct Haul {
    reader: Reader,
    origin: NodeId,
    last: u64,
    pub(crate) download: Download,
    /// Once everyone has been asked.
    survey: Option<Survey>,
    expired: Option<u64>,
    after_gap: Option<Piece>,
}

/// Blocks that the node is proven to have signed, and that nobody gives.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Absence {
    pub(crate) blocks: Span,
    pub(crate) cause: GapCause,
    /// So nobody has them who could be waited for.
    pub(crate) has_everyone_answered: bool,
}

impl Haul {
    pub(crate) async fn begin(reader: &Reader, origin: &NodeId, blocks: Span, form: Form) -> Self {
        let named = reader.named_holders(origin, Wanted::Blocks(blocks)).await.unwrap_or_default();
        let nodes =
            Vec::from_iter(named.iter().filter_map(|name| reader.fleet().node(name)).filter(|it| it.is_active()));
        let mut holders = Holders::new(origin.clone(), None);
        let ask = async |node: &Node| (node.name.clone(), reader.holdings(node.into(), origin, blocks.first()).await);
        let mut answers = stream::iter(Vec::from_iter(nodes.into_iter().map(ask))).buffer_unordered(NODES_AT_ONCE);
        while let Some((name, answer)) = answers.next().await {
            answer.into_iter().for_each(|holdings| holders.add(name.clone(), blocks.first(), holdings, reader.fleet()));
        }
        let download = Download::new(reader.clone(), origin.clone(), form, holders, Some(blocks), None);
        Self {
            reader: reader.clone(),
            origin: origin.clone(),
            last: blocks.last(),
            download,
            survey: None,
            expired: None,
            after_gap: None,
        }
    }

    /// Until [`Haul::explain`] has been called, a gap is only what the named holders lack.
    pub(crate) async fn next(&mut self) -> Result<Option<Piece>> {
        let first = match self.after_gap.take() {
            None => self.download.next().await?,
            piece => piece,
        };
        let Some(Piece::Gap(mut gap)) = first else { return Ok(first) };
        // A download gives one gap in many pieces.
        loop {
            match self.download.next().await? {
                Some(Piece::Gap(more)) => gap = gap.hull(more),
                piece => {
                    self.after_gap = piece;
                    return Ok(Some(Piece::Gap(gap)));
                }
            }
        }
    }

    /// The first time, it asks everyone and gives nothing, and the pieces begin again with that gap.
    pub(crate) async fn explain(&mut self, gap: Span) -> Result<Vec<Absence>> {
        let Some(survey) = &mut self.survey else {
            let mut survey = self.reader.survey(&self.origin, true).await?;
            let has_an_answer = survey.has_any_answer() || self.reader.has_collector(&survey);
            ensure!(has_an_answer, "no member answers for the log of {}", self.origin);
            let holders = survey.take_holders(&self.origin, gap.first(), self.reader.fleet());
            self.download.start_over(holders, Span::new(gap.first(), self.last).unwrap_or(gap));
            self.after_gap = None;
            self.survey = Some(survey);
            return Ok(Vec::new());
        };
        // Nobody's mere word makes a gap.
        let Some(gap) = Span::new(gap.first(), gap.last().min(survey.highest)) else { return Ok(Vec::new()) };
        if self.expired.is_none() {
            self.expired = Some(self.reader.expiry(&self.origin, survey).await.map_or(0, |expiry| expiry.last_block()));
        }
        let is_anyone_offline = !survey.silent.is_empty() || self.download.has_lost_a_holder();
        let parts = gaps::explain(gap, survey.findings.keys().copied(), self.expired.unwrap_or(0), is_anyone_offline);
        let absence = |(blocks, cause)| Absence { blocks, cause, has_everyone_answered: !is_anyone_offline };
        Ok(parts.into_iter().map(absence).collect())
    }

    /// Whether everyone has been asked, and no node has answered.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.survey.as_ref().is_some_and(|survey| !survey.has_any_answer() && !survey.silent.is_empty())
    }

    pub(crate) fn has_asked_everyone(&self) -> bool {
        self.survey.is_some()
    }
}

impl Absence {
    pub(crate) fn may_fill(&self) -> bool {
        self.cause != GapCause::Expired
    }
}
