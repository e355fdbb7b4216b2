//! A reader that fetches with the real choice of holders, one transfer at a time.

use custos_evidence::audit::SignedHead;
use custos_evidence::block::VerifiedBlock;
use custos_evidence::block_key::ChainCache;
use custos_evidence::reading::{ReadKeys, Reading, Unread};
use custos_evidence::{Name, NodeId, Span, Timestamp, Window};
use custos_protocol::fetch::{Holders, Move, Search};
use custos_protocol::machine::StreamError;
use custos_protocol::wire::{Dates, Dossier, Holdings, Neighbours, Page, Request};

use super::{READER, World};

pub(crate) enum Piece {
    Block(Box<VerifiedBlock>),
    Unread(Box<Unread>),
    Gap(Span),
}

impl World {
    /// The pieces cover `blocks` in order.
    pub(crate) fn fetch(&mut self, origin: &NodeId, blocks: Span) -> Vec<Piece> {
        let mut holders = self.survey(origin, blocks);
        let keys = ReadKeys::of(&self.reader_key, &self.roster_of(READER).fleet).unwrap_or_default();
        let mut search = Search::of(blocks);
        let mut pieces = Vec::new();
        while let Some(next) = search.next(&mut holders) {
            match next {
                Move::Gap(gap) => pieces.push(Piece::Gap(gap)),
                Move::Ask { holder, run } => {
                    let Some(good) = self.transfer(origin, &holder, run, &mut holders, &keys) else { continue };
                    search.handle_transfer(holder, good.len() as u64);
                    pieces.extend(good.into_iter().map(|reading| match reading {
                        Reading::Block(block) => Piece::Block(block),
                        Reading::Unread(unread) => Piece::Unread(unread),
                    }));
                }
            }
        }
        pieces
    }

    /// The other questions that a reader has for a holder, about a window or a fork. Any answer will do.
    pub(crate) fn ask_around(&mut self, holder: usize, origin: &NodeId, blocks: Span) {
        let window = Window { since: Timestamp(0), until: self.true_time() };
        let _ = self.ask::<Dates>(READER, holder, Request::Dates { origin: origin.clone(), window });
        let _ = self.ask::<Neighbours>(READER, holder, Request::Neighbours { origin: origin.clone(), blocks });
        let _ = self.ask::<Page>(READER, holder, Request::Rivals { origin: origin.clone(), number: blocks.first() });
        let _ = self.ask::<Dossier>(READER, holder, Request::Dossier { origin: origin.clone() });
    }

    fn survey(&mut self, origin: &NodeId, blocks: Span) -> Holders {
        let roster = self.roster_of(READER);
        let itself = self.index_of(&origin.name).filter(|_| roster.fleet.active(origin).is_some());
        let head = itself.and_then(|host| self.ask::<SignedHead>(READER, host, Request::Head { nonce: [0; 16] }).ok());
        let head = head.map(|head| head.unchecked().header.number);
        let mut holders = Holders::new(origin.clone(), Holders::own_blocks(origin, head, blocks.last(), &roster.fleet));
        let mut pages: Vec<(Name, u64)> =
            roster.fleet.auditors_of(&origin.name).map(|name| (name.clone(), 1)).collect();
        while !pages.is_empty() {
            for (name, from) in pages {
                let request = Request::Holdings { origin: origin.clone(), from };
                match self.index_of(&name).map(|host| self.ask::<Holdings>(READER, host, request)) {
                    Some(Ok(holdings)) => holders.add(name, from, holdings, &roster.fleet),
                    _ => _ = holders.handle_failure(&name),
                }
            }
            pages = holders.pages_needed(blocks.last());
        }
        holders
    }

    /// The good blocks at the beginning of `run`. `None` if the holder failed, so that the choice is made again.
    fn transfer(
        &mut self,
        origin: &NodeId,
        holder: &Name,
        run: Span,
        holders: &mut Holders,
        keys: &ReadKeys,
    ) -> Option<Vec<Reading>> {
        self.count("fetch: holder chosen");
        let received = self.receive_page(origin, holder, run);
        holders.end_transfer(holder);
        let Ok((page, received)) = received else {
            self.count("fetch: holder passed over");
            holders.handle_failure(holder);
            return None;
        };
        holders.handle_page(holder, run.first(), &page);
        let roster = self.roster_of(READER);
        let mut cache = ChainCache::default();
        let verify =
            |(number, bytes): (u64, &Vec<u8>)| keys.read(bytes, origin, number, &roster.fleet, &mut cache).ok();
        let good: Vec<_> = run.numbers().zip(&received).map_while(verify).collect();
        if good.len() < received.len() {
            self.count("fetch: bad block");
            holders.handle_bad_block(holder);
        }
        Some(good)
    }

    fn receive_page(&mut self, origin: &NodeId, holder: &Name, run: Span) -> Result<(Page, Vec<Vec<u8>>), StreamError> {
        let host = self.index_of(holder).ok_or(StreamError::Closed)?;
        let (page, visit) =
            self.visit::<Page>(READER, host, Request::Blocks { origin: origin.clone(), blocks: run })?;
        let blocks: Result<_, _> = (0..run.count().min(page.count.into())).map(|_| self.receive(&visit)).collect();
        self.hang_up(visit);
        Ok((page, blocks?))
    }
}
