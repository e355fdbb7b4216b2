//! Fetching one key generation: its blocks in order, and an account of each that is absent.

use anyhow::Result;
use custos_evidence::audit::Sighting;
use custos_evidence::block::VerifiedBlock;
use custos_evidence::bundle::{Entry, GapCause};
use custos_evidence::finding::{Finding, Kind};
use custos_evidence::header::Header;
use custos_evidence::{NodeId, Span};

use crate::branch::Branch;
use crate::download::{Download, Piece};
use crate::holders::Holders;
use crate::sink::Sink;
use crate::survey::{Reader, Survey};
use crate::{forks, output};

struct LogFetch<'a, 'b> {
    reader: &'a Reader,
    origin: NodeId,
    survey: Survey,
    download: Download,
    sink: &'a mut Sink<'b>,
    last: Option<Header>,
    /// The last expired block, once a gap has been reason to ask.
    expired: Option<u64>,
}

/// `branch` counts from 1. Gives the number of branches.
pub(crate) async fn run(
    reader: &Reader,
    origin: NodeId,
    mut survey: Survey,
    branch: usize,
    sink: &mut Sink<'_>,
) -> Result<usize> {
    sink.account.begin_log(origin.clone(), 1, reader.fleet())?;
    sink.add_to_bundle(&Entry::Log { node: origin.clone(), first: 1 })?;
    sink.add_attestation(&origin, reader.fleet())?;
    for (proven, finding) in survey.findings.values() {
        sink.account.add_finding(proven.clone())?;
        sink.add_to_bundle(&Entry::Finding(finding.clone()))?;
    }
    let starts = forks::starts(reader, &origin, &survey).await;
    let chosen = branch.min(starts.len()).saturating_sub(1);
    if !starts.is_empty() {
        forks::announce(&origin, &starts, chosen);
    }
    let in_findings = survey.findings.values().filter_map(|(_, finding)| forks::forked(finding)).flatten();
    let seen = survey.sightings.values().map(Sighting::unchecked).chain(in_findings).cloned().collect();
    let branch = Branch::new(&starts, chosen, seen);

    // A node that has recovered may still have its earlier generations on its disk.
    let has_recovered = reader.fleet().node(&origin.name).is_some_and(|node| node.is_active() && node.id() != origin);
    let own =
        survey.head.as_ref().map(|head| head.unchecked().header.number).or(has_recovered.then_some(survey.highest));
    let mut holders = Holders::new(origin.clone(), own.and_then(|last| Span::new(1, last)));
    for (name, holdings) in std::mem::take(&mut survey.holdings) {
        holders.add(name, 1, holdings, reader.fleet());
    }
    let download = Download::new(reader.clone(), origin.clone(), holders, Span::new(1, survey.highest));
    LogFetch { reader, origin, survey, download, sink, last: None, expired: None }.follow(branch).await?;
    Ok(starts.len().max(1))
}

impl LogFetch<'_, '_> {
    async fn follow(mut self, mut branch: Branch) -> Result<()> {
        let progress = output::progress_bar(self.survey.highest, "{bar:40} {human_pos}/{human_len} blocks, {eta} left");
        while let Some(piece) = self.download.next().await? {
            let (reached, block) = match piece {
                Piece::Block(block) => (block.header().number, self.on_branch(*block, &mut branch).await),
                Piece::Gap(gap) => (gap.last(), None),
            };
            let receipts = self.download.take_receipts(reached);
            progress.set_position(reached);
            let Some(block) = block else { continue };
            self.add_gap_up_to(reached - 1).await?;
            self.add_block(&block)?;
            for receipt in receipts.into_iter().filter(|receipt| receipt.unchecked().ends_with(block.header())) {
                self.sink.account.add_receipt(receipt.unchecked())?;
                self.sink.add_to_bundle(&Entry::Receipt(receipt))?;
            }
        }
        self.add_gap_up_to(branch.end().unwrap_or(self.survey.highest).min(self.survey.highest)).await?;
        let (_, next) = self.sink.account.next_block()?;
        let is_last = |header: &Header| self.last.as_ref() == Some(header) && header.number + 1 == next;
        if let Some(head) = self.survey.head.filter(|head| is_last(&head.unchecked().header)) {
            self.sink.account.add_head(head.unchecked())?;
            self.sink.add_to_bundle(&Entry::Head(head))?;
        }
        Ok(())
    }

    /// `block`, or else the branch's own block under that number.
    async fn on_branch(&self, block: VerifiedBlock, branch: &mut Branch) -> Option<VerifiedBlock> {
        let number = block.header().number;
        if branch.take(block.header()) {
            return Some(block);
        }
        let holders = branch.may_have(number).then(|| self.download.holders_of(number))?;
        let rivals = forks::rivals(self.reader, &self.origin, &holders, number).await;
        rivals.into_iter().find(|rival| branch.take(rival.header()))
    }

    fn add_block(&mut self, block: &VerifiedBlock) -> Result<()> {
        self.sink.add_block(block)?;
        // No auditor may have met the other branch yet.
        for (_, rival) in
            self.survey.sightings.extract_if(.., |_, seen| seen.unchecked().conflicts_with(block.header()))
        {
            let fork = Finding::Conflict(rival, Sighting::Header(block.signed_header().clone()));
            self.sink.account.add_finding(fork.verify(self.reader.fleet(), &mut Default::default())?)?;
            self.sink.add_to_bundle(&Entry::Finding(fork))?;
        }
        self.last = Some(block.header().clone());
        Ok(())
    }

    async fn add_gap_up_to(&mut self, last: u64) -> Result<()> {
        let Some(gap) = Span::new(self.sink.account.next_block()?.1, last) else { return Ok(()) };
        if self.expired.is_none() {
            let expiry = self.reader.expiry(&self.origin, &self.survey.answered).await;
            self.expired = Some(expiry.as_ref().map_or(0, |expiry| expiry.last_block()));
            if let Some(expiry) = expiry {
                self.sink.account.add_expiry(expiry.clone())?;
                self.sink.add_to_bundle(&Entry::Expiry(expiry))?;
            }
        }
        for (blocks, cause) in self.explain(gap) {
            self.sink.account.add_gap(blocks, cause)?;
            self.sink.add_to_bundle(&Entry::Gap { blocks, cause })?;
        }
        Ok(())
    }

    /// Cuts a gap where its cause changes.
    fn explain(&self, gap: Span) -> Vec<(Span, GapCause)> {
        let is_anyone_offline = !self.survey.silent.is_empty() || self.download.has_lost_a_holder();
        let (unproven, expired) =
            (if is_anyone_offline { GapCause::HolderOffline } else { GapCause::NoCopy }, self.expired.unwrap_or(0));
        let without_finding = |first: u64, last: u64| {
            let parts = [(first, last.min(expired), GapCause::Expired), (first.max(expired + 1), last, unproven)];
            parts.into_iter().filter_map(|(first, last, cause)| Some((Span::new(first, last)?, cause)))
        };
        let (mut parts, mut next) = (Vec::new(), gap.first());
        for (blocks, kind) in self.survey.findings.keys() {
            let cause = match kind {
                Kind::Tampered => GapCause::Tampered,
                Kind::Missing => GapCause::Lost,
                Kind::Fork | Kind::UncleanRestart | Kind::RecordsDropped => continue,
            };
            if let Some(proven) = Span::new(next, gap.last()).and_then(|rest| rest.overlap(*blocks)) {
                parts.extend(without_finding(next, proven.first() - 1).chain([(proven, cause)]));
                next = proven.last() + 1;
            }
        }
        parts.extend(without_finding(next, gap.last()));
        parts
    }
}
