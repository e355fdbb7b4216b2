//! Taking blocks from their holders: those that the node does not give, and those that fill gaps.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::Span;
use custos_evidence::reading::Reading;
use tokio::time::Instant;

use super::Tail;
use super::taking::Way;
use crate::download::{Form, Piece};
use crate::follow::Item;
use crate::ongoing::{Absence, Haul};
use crate::reader::Reader;

/// After this long, another log gets its turn.
const TURN: Duration = Duration::from_secs(10);

impl Tail {
    /// Says whether it has got further. It stops before absent blocks, unless it `accepts_gaps`.
    pub(super) async fn take_from_holders(&mut self, end: u64, accepts_gaps: bool) -> Result<bool> {
        let Some(wanted) = Span::new(self.cursor.next, end) else { return Ok(false) };
        let shared = Arc::clone(&self.shared);
        let _place = shared.lanes.hauls.acquire().await?;
        let reader = self.reader().await?;
        let (mut haul, mut turn_ends) = (Haul::begin(&reader, &self.log, wanted, Form::Plain).await, None);
        let asks_everyone = accepts_gaps || self.tips.borrow().is_none();
        while let Some(piece) = haul.next().await? {
            let Piece::Gap(gap) = piece else {
                self.take_piece(&reader, &haul, piece, Way::InOrder).await?;
                if Instant::now() >= *turn_ends.get_or_insert(Instant::now() + TURN) {
                    break;
                }
                continue;
            };
            let is_explained = haul.has_asked_everyone();
            // Only the block that has been waited for is overdue. A later one gets its own time.
            let is_accepted = accepts_gaps && (gap.first() == wanted.first() || self.awaited.is_none());
            if !is_accepted && (is_explained || !asks_everyone) {
                break;
            }
            for absence in self.explain(&mut haul, gap).await? {
                self.cursor.next = absence.blocks.last() + 1;
                if absence.may_fill() {
                    self.cursor.gaps.open(absence.blocks, custos_host::now());
                }
                let (blocks, cause) = (absence.blocks, absence.cause);
                self.send(Some(Item::Gap { blocks, cause, may_fill: absence.may_fill() })).await?;
            }
            if is_explained && self.cursor.next <= gap.last() {
                break;
            }
        }
        Ok(self.cursor.next > wanted.first())
    }

    /// Tries those that are due, or all.
    pub(super) async fn fill_gaps(&mut self, reader: &Reader, tries_all: bool) -> Result<()> {
        let now = custos_host::now();
        let can_read = self.cursor.can_read_withheld(reader.first_epoch());
        if let Some((blocks, _)) = self.cursor.withheld.take_if(|_| can_read) {
            self.cursor.gaps.open(blocks, Default::default());
        }
        for open in self.cursor.gaps.take_turns(now, tries_all) {
            let shared = Arc::clone(&self.shared);
            let _place = shared.lanes.hauls.acquire().await?;
            let mut haul = Haul::begin(reader, &self.log, open.blocks, Form::Plain).await;
            let turn_ends = Instant::now() + TURN;
            while let Some(piece) = haul.next().await? {
                let Piece::Gap(gap) = piece else {
                    self.take_piece(reader, &haul, piece, Way::Late).await?;
                    if Instant::now() >= turn_ends && !shared.is_once {
                        self.cursor.gaps.hurry(open.blocks);
                        break;
                    }
                    continue;
                };
                for absence in self.explain(&mut haul, gap).await? {
                    if !absence.may_fill() || (absence.has_everyone_answered && open.has_settled(now)) {
                        self.cursor.gaps.close(absence.blocks);
                        let (blocks, cause) = (absence.blocks, absence.cause);
                        self.send(Some(Item::Gap { blocks, cause, may_fill: false })).await?;
                    }
                }
            }
        }
        Ok(())
    }

    async fn explain(&mut self, haul: &mut Haul, gap: Span) -> Result<Vec<Absence>> {
        let absences = haul.explain(gap).await?;
        self.blindness = haul.is_cut_off().then_some("no node answers, so its blocks are gaps for now");
        Ok(absences)
    }

    async fn take_piece(&mut self, reader: &Reader, haul: &Haul, piece: Piece, way: Way) -> Result<()> {
        let witnessed = haul.download.witnessed(piece.last());
        haul.download.take_receipts(piece.last());
        let reading = match piece {
            Piece::Block(block) => Reading::Block(block),
            Piece::Unread(unread) => Reading::Unread(unread),
            Piece::Stored(_) | Piece::Gap(_) => return Ok(()),
        };
        if way == Way::InOrder
            && let Some(last) = self.report_conflict(reader, &reading).await?
        {
            self.take_from_holders_too(self.cursor.compared + 1, last.number);
        }
        self.take(reader, reading, way, witnessed).await
    }
}
