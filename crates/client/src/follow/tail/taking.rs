//! Passing a block on, or what is wrong with it.

use anyhow::{Result, ensure};
use custos_evidence::bundle::GapCause;
use custos_evidence::encoding::encode;
use custos_evidence::finding::{Finding, Proven, source_rewritten};
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::reading::{Cause, Reading, Unread};
use custos_evidence::{Digest, Span, Timestamp};
use custos_protocol::wire::Complaint;

use super::Tail;
use crate::follow::Item;
use crate::reader::Reader;
use crate::survey::Survey;
use crate::unread;

/// For each log and start. One is enough for the alert, and a taken host can spoil any number.
const MAX_COMPLAINTS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    InOrder,
    Late,
}

impl Tail {
    /// If it fails, the cursor has not moved.
    pub(super) async fn take(
        &mut self,
        reader: &Reader,
        reading: Reading,
        way: Way,
        witnessed: Option<Timestamp>,
    ) -> Result<()> {
        let header = signed_header(&reading).clone();
        let blocks = Span::single(header.unchecked().number).ok_or(custos_evidence::Error::Malformed)?;
        self.blindness = None;
        let item = match reading {
            Reading::Block(block) => {
                self.cursor.checked = self.cursor.checked.max(blocks.last());
                Item::Block { block, witnessed, is_late: way == Way::Late }
            }
            Reading::Unread(unread) => self.judge(reader, *unread, blocks).await?,
        };
        self.pass_on_admissions(reader, &header).await?;
        match way {
            Way::Late => self.cursor.gaps.close(blocks),
            Way::InOrder => self.advance_to(header),
        }
        self.send(Some(item)).await
    }

    pub(super) async fn pass_on_findings(&mut self, survey: Survey) -> Result<()> {
        // The others show in their own blocks.
        for (proven, finding) in survey.findings.into_values().filter(|(proven, _)| proven.kind.is_misconduct()) {
            self.pass_on(proven, finding.forked_boots()).await?;
        }
        Ok(())
    }

    /// Once. One fork is the same whichever blocks show it, so it goes by its `boots`.
    pub(super) async fn pass_on(&mut self, proven: Proven, boots: Option<[[u8; 16]; 2]>) -> Result<bool> {
        let Digest(hash) = Digest::of(&[&encode(&(proven.kind, boots, boots.is_none().then_some(proven.blocks)))]);
        let is_news = self.cursor.note_finding(hash.first_chunk().copied().map_or(0, u64::from_le_bytes));
        if is_news {
            self.send(Some(Item::Finding(proven))).await?;
        }
        Ok(is_news)
    }

    pub(super) async fn complain(&mut self, reader: &Reader, complaint: &Complaint) {
        if self.complaints < MAX_COMPLAINTS {
            self.complaints += 1;
            for collector in unread::complain(reader, complaint).await {
                tracing::warn!("could not tell {collector} what is wrong with the log of {}", self.log);
            }
        }
    }

    /// Drops have an event of their own in the block, which says more.
    async fn pass_on_admissions(&mut self, reader: &Reader, header: &SignedHeader) -> Result<()> {
        let unclean = header.unchecked().flags.has(Flags::UNCLEAN).then(|| Finding::UncleanStart(header.clone()));
        let unclean = unclean.and_then(|finding| finding.verify(reader.fleet(), &mut self.cache).ok());
        for proven in unclean.into_iter().chain(source_rewritten(header.unchecked())) {
            self.send(Some(Item::Finding(proven))).await?;
        }
        Ok(())
    }

    async fn judge(&mut self, reader: &Reader, unread: Unread, blocks: Span) -> Result<Item> {
        if matches!(unread.cause, Cause::UnknownEpoch) {
            unread::ensure_keyring_is_current(reader, &unread).await?;
        }
        let Some(complaint) = Complaint::about(&unread) else {
            let newest = self.reader().await?.first_epoch();
            ensure!(newest == reader.first_epoch(), "this reader has just been given other epochs");
            if self.cursor.withheld.is_none() {
                tracing::warn!("{}", unread::lack_of_key(reader, &unread));
            }
            self.blindness = reader.fleet().active(&self.log).map(|_| "this reader has no key for its latest blocks");
            self.cursor.withheld = Some((self.cursor.withheld.map_or(blocks, |(known, _)| known.hull(blocks)), newest));
            return Ok(Item::Gap { blocks, cause: GapCause::Unreadable, may_fill: true });
        };
        let cause = match unread.cause {
            Cause::BadBody(finding) => {
                let proven = finding.verify(reader.fleet(), &mut self.cache)?;
                self.pass_on(proven, None).await?;
                GapCause::Tampered
            }
            _ => unread::ensure_keyring_is_the_only_one(reader, &unread).map(|()| GapCause::Unreadable)?,
        };
        self.complain(reader, &complaint).await;
        self.cursor.checked = self.cursor.checked.max(blocks.last());
        Ok(Item::Gap { blocks, cause, may_fill: false })
    }
}

pub(super) fn signed_header(reading: &Reading) -> &SignedHeader {
    match reading {
        Reading::Block(block) => block.signed_header(),
        Reading::Unread(unread) => unread.header.signed(),
    }
}
