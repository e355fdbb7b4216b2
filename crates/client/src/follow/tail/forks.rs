//! A node may be rolled back, or show the follower another log than its auditors. Then both branches are passed on.

use anyhow::Result;
use custos_evidence::Span;
use custos_evidence::audit::Sighting;
use custos_evidence::finding::{Finding, Kind, Proven};
use custos_evidence::header::{BlockId, Header, SignedHeader};
use custos_evidence::reading::Reading;
use custos_protocol::wire::Complaint;

use super::taking::signed_header;
use super::{SHORTEST_PAUSE, Tail};
use crate::reader::Reader;
use crate::survey::Survey;

/// Of a node that is far ahead of its collectors. Any later block that agrees vouches for those before it.
const MAX_UNCOMPARED: usize = 512;
const MAX_BOOTS_BACK: usize = 16;

impl Tail {
    pub(super) fn advance_to(&mut self, header: SignedHeader) {
        if self.uncompared.len() == MAX_UNCOMPARED {
            self.uncompared.pop_front();
        }
        self.uncompared.push_back(mark_of(header.unchecked().id()));
        self.cursor.next = header.unchecked().number + 1;
        self.cursor.last = Some(header.unchecked().clone());
        self.last_signed = Some(header);
    }

    /// Whether the follower has got another block under that number.
    pub(super) fn differs_from(&self, block: BlockId) -> bool {
        let (number, hash) = mark_of(block);
        self.uncompared.iter().any(|ours| ours.0 == number && ours.1 != hash)
    }

    /// `block` is the highest that the collectors know.
    pub(super) fn confirm(&mut self, block: BlockId) {
        let is_forgotten = self.uncompared.front().is_some_and(|(oldest, _)| block.number < *oldest)
            && self.cursor.next.saturating_sub(self.cursor.compared) > MAX_UNCOMPARED as u64;
        if is_forgotten {
            // Or a node could hide its real log by running far ahead of it.
            self.take_from_holders_too(self.cursor.compared + 1, block.number);
        }
        if is_forgotten || self.uncompared.contains(&mark_of(block)) {
            self.cursor.compared = self.cursor.compared.max(block.number);
            self.uncompared.retain(|(number, _)| *number > block.number);
        }
    }

    /// They may have other blocks under these numbers than the node has given.
    pub(super) fn take_from_holders_too(&mut self, first: u64, last: u64) {
        Span::new(first, last).into_iter().for_each(|blocks| self.cursor.gaps.open(blocks, Default::default()));
    }

    /// If the auditors have seen another branch, that is fetched from the holders too.
    pub(super) async fn compare_with(&mut self, survey: &Survey) -> Result<()> {
        for sighting in survey.sightings.values() {
            let theirs = sighting.unchecked();
            if !self.differs_from(theirs.id()) {
                self.confirm(theirs.id());
                continue;
            }
            if let Some(ours) = self.cursor.last.clone() {
                self.report_fork(&self.reader().await?, &ours, sighting.clone()).await?;
            }
            self.take_from_holders_too(self.cursor.compared + 1, theirs.number);
            self.cursor.compared = self.cursor.compared.max(theirs.number);
            self.uncompared.retain(|(number, _)| *number > theirs.number);
            self.send(None).await?;
        }
        Ok(())
    }

    /// `head` is the node's word on its last block. Says whether the cursor has gone back.
    pub(super) async fn look_for_rollback(&mut self, reader: &Reader, head: u64) -> Result<bool> {
        // A node that has been out of sight may have come just as far on another branch.
        let is_new_here = std::mem::take(&mut self.origin.was_out_of_sight);
        if self.cursor.last.as_ref().is_none_or(|last| head > last.number || (head == last.number && !is_new_here)) {
            return Ok(false);
        }
        let has_rewound = match self.block_of_origin(reader, head).await? {
            Some(block) => self.rewind_if_forked(reader, &block).await?,
            None => false,
        };
        if !has_rewound && head + 1 < self.cursor.next {
            self.origin.handle_failure();
        }
        Ok(has_rewound)
    }

    /// If the node's block does not fit the last one, the cursor goes back to where the node's new branch begins.
    pub(super) async fn rewind_if_forked(&mut self, reader: &Reader, block: &Reading) -> Result<bool> {
        let Some(old) = self.report_conflict(reader, block).await? else { return Ok(false) };
        let mut new = block.header().clone();
        for _ in 0..MAX_BOOTS_BACK {
            let before = if new.boot == old.boot {
                None
            } else {
                self.block_of_origin(reader, new.boot.first_block - 1).await?
            };
            let Some(before) = before.filter(|before| before.header().conflicts_with(&old)) else { break };
            new = before.header().clone();
        }
        // A snapshot with the daemon's memory in it gives both branches one boot, and nothing says where they part.
        let first = if new.boot == old.boot { self.cursor.compared + 1 } else { new.boot.first_block };
        self.cursor.next = first.min(block.header().number).min(self.cursor.next);
        self.cursor.compared = self.cursor.compared.min(self.cursor.next - 1);
        self.cursor.last = None;
        self.uncompared.clear();
        let told = self.tips.borrow().map_or(0, |tip| tip.highest.number);
        self.take_from_holders_too(old.number + 1, told);
        self.cursor.abandoned = self.cursor.abandoned.max(told).max(old.number);
        self.send(None).await?;
        // A taken node can fork as often as it likes.
        tokio::time::sleep(SHORTEST_PAUSE).await;
        Ok(true)
    }

    /// Gives the last header, if the block does not fit it.
    pub(super) async fn report_conflict(&mut self, reader: &Reader, block: &Reading) -> Result<Option<Header>> {
        let Some(last) = self.cursor.last.clone().filter(|last| last.conflicts_with(block.header())) else {
            return Ok(None);
        };
        self.report_fork(reader, &last, Sighting::Header(signed_header(block).clone())).await?;
        Ok(Some(last))
    }

    async fn report_fork(&mut self, reader: &Reader, ours: &Header, rival: Sighting) -> Result<()> {
        let theirs = rival.unchecked();
        let blocks = Span::new(ours.number.min(theirs.number), ours.number.max(theirs.number));
        let proven = Proven {
            kind: Kind::Fork,
            node: self.log.clone(),
            blocks: blocks.ok_or(custos_evidence::Error::Malformed)?,
            detail: "it signed blocks that cannot belong to one log; the follower passes on those of both branches"
                .into(),
            time: ours.body.latest.max(theirs.body.latest),
        };
        let boots = [ours.boot.nonce.min(theirs.boot.nonce), ours.boot.nonce.max(theirs.boot.nonce)];
        self.pass_on(proven, Some(boots)).await?;
        if let Some(signed) =
            self.last_signed.clone().filter(|signed| signed.unchecked().conflicts_with(rival.unchecked()))
        {
            let proof = Finding::Conflict(Sighting::Header(signed), rival);
            self.complain(reader, &Complaint::Proven(Box::new(proof))).await;
        }
        Ok(())
    }
}

pub(super) fn mark_of(block: BlockId) -> (u64, [u8; 16]) {
    (block.number, block.hash.0.first_chunk().copied().unwrap_or_default())
}
