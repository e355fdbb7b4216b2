//! The Logger's phases after initialization: start-up, logging, commitment and shutdown.

use alloc::collections::BTreeMap;

use custos_evidence::audit::{Head, Offer, SignedHead};
use custos_evidence::block_key::Groundwork;
use custos_evidence::body::{Run, SaltKey, Summarizer};
use custos_evidence::envelope::{BodyKey, Envelope};
use custos_evidence::header::{Boot, Flags, Header};
use custos_evidence::keyring::Epoch;
use custos_evidence::{BlockSigned, Digest, Name, Signed, Span, Statement, Timestamp};
use zeroize::Zeroizing;

use crate::platform::random;
use crate::state::{Chain, State};
use crate::{Batch, ClosedLots, Committed, Keying, Platform, Progress, Refusal, Sealed, Started};

pub const MAX_SOURCES: usize = 1024;

pub(crate) struct Logger {
    /// As the host last confirmed it, but for receipts and rosters that came since.
    pub(crate) state: State,
    /// Committed and not yet confirmed. Until then the old key stays, so that a host with a full disk can still
    /// answer with its durable head.
    unconfirmed: Option<Chain>,
    /// That block is the last of its lot.
    closes_lot_at_confirm: bool,
    /// That block is encrypted to this epoch, and has no envelope yet.
    awaits_envelope: Option<Epoch>,
    groundwork: Groundwork,
    boot: Boot,
    unclean: bool,
    stopped: bool,
    heads_signed: u64,
    open: OpenBlock,
    /// Each source's records, those of the open block included.
    sources: BTreeMap<Name, u64>,
}

struct OpenBlock {
    salt_key: SaltKey,
    summarizer: Summarizer,
}

impl Logger {
    pub(crate) fn start(mut state: State, platform: &mut impl Platform) -> Result<(Self, Started), Refusal> {
        // Its holders may have been revealed since this state was sealed, so it must take in no further block.
        state.close_lot();
        let last = state.chain.last();
        if last.is_some_and(|last| last.flags.has(Flags::CLOSED)) {
            return Err(Refusal::Left);
        }
        let boot = Boot {
            number: last.map_or(0, |last| last.boot.number) + 1,
            first_block: state.chain.key.period(),
            nonce: random(platform)?,
        };
        let unclean = last.is_some_and(|last| !last.flags.has(Flags::STOP));
        let started = Started {
            fleet: state.fleet,
            node: state.node.clone(),
            boot: boot.number,
            unclean,
            last_header: state.chain.last_header.clone(),
        };
        let (open, sources) = (OpenBlock::new(platform)?, state.chain.sources.clone());
        Ok((
            Self {
                state,
                unconfirmed: None,
                closes_lot_at_confirm: false,
                awaits_envelope: None,
                groundwork: Groundwork::default(),
                boot,
                unclean,
                stopped: false,
                heads_signed: 0,
                open,
                sources,
            },
            started,
        ))
    }

    pub(crate) fn append(&mut self, batch: Batch<'_>) -> Result<Span, Refusal> {
        if self.stopped {
            return Err(Refusal::OutOfOrder);
        }
        let Batch { source, time, lengths, data } = batch;
        let so_far = self.sources.get(&source).copied();
        // The node's own source does not count, so that it can always record a stop.
        if so_far.is_none() && !source.is_own_source() && self.user_sources() >= MAX_SOURCES {
            return Err(Refusal::TooManySources);
        }
        let run = Run { source, first_number: so_far.unwrap_or(0) + 1, time, lengths, data };
        let numbers = self.open.summarizer.add(&run)?;
        self.sources.insert(run.source, numbers.last());
        Ok(numbers)
    }

    pub(crate) fn commit(&mut self, asked: Flags, platform: &mut impl Platform) -> Result<Committed, Refusal> {
        if self.unconfirmed.is_some() || self.open.summarizer.records() == 0 {
            return Err(Refusal::OutOfOrder);
        }
        let key = &self.state.chain.key;
        let is_start = key.period() == self.boot.first_block;
        let epoch = self.state.encryption.epoch;
        let header = Header {
            fleet: self.state.fleet,
            node: self.state.node.clone(),
            boot: self.boot,
            number: key.period(),
            flags: Flags::NONE
                .with(Flags::UNCLEAN, is_start && self.unclean)
                // In any later block, a host could use the flag to cast doubt on records that the enclave saw arrive.
                .with(Flags::RECOVERED, is_start && asked.has(Flags::RECOVERED))
                .with(Flags::STOP, asked.has(Flags::STOP))
                .with(Flags::CLOSED, asked.has(Flags::CLOSED) && asked.has(Flags::STOP))
                .with(Flags::DROPPED, asked.has(Flags::DROPPED))
                .with(Flags::REWRITTEN, asked.has(Flags::REWRITTEN))
                .with(Flags::ENCRYPTED, epoch.is_some()),
            previous: self.state.chain.last().map(Header::digest).unwrap_or_default(),
            body: self.open.summarizer.summary(),
        };
        let mut open_lot = self.state.chain.open_lot.clone();
        open_lot.take_in(&header, key, self.state.lots.pool, platform)?;
        let mut plain_blocks = self.state.chain.plain_blocks.clone();
        if let Some(block) = Span::single(header.number).filter(|_| epoch.is_none()) {
            plain_blocks.add(block);
        }
        let header = BlockSigned::new(header, key);
        let chain = Chain {
            key: key.next_with(&mut self.groundwork).ok_or(Refusal::KeyExhausted)?,
            last_header: Some(header.clone()),
            sources: self.sources.clone(),
            open_lot,
            body_key: BodyKey(Zeroizing::new(random(platform)?)),
            plain_blocks,
        };
        let mut next_state = self.state.clone();
        next_state.chain = chain;
        let (sealed, next_block) = (next_state.seal(platform)?, OpenBlock::new(platform)?);

        // Nothing below can fail, so a refusal above leaves the Logger as it was.
        let closed = core::mem::replace(&mut self.open, next_block);
        self.unconfirmed = Some(next_state.chain);
        self.awaits_envelope = epoch;
        self.stopped = asked.has(Flags::STOP);
        self.closes_lot_at_confirm = self.stopped;
        Ok(Committed { header, salt_key: closed.salt_key, sealed })
    }

    pub(crate) fn body_key(&self, platform: &mut impl Platform) -> Result<Keying, Refusal> {
        Ok(Keying { key: self.state.chain.body_key.clone(), nonce: random(platform)? })
    }

    pub(crate) fn sign_envelope(
        &mut self,
        ciphertext_hash: Digest,
        platform: &mut impl Platform,
    ) -> Result<Signed<Envelope>, Refusal> {
        let header = self.unconfirmed.as_ref().and_then(Chain::last);
        let (header, epoch) = header.zip(self.awaits_envelope).ok_or(Refusal::OutOfOrder)?;
        let Chain { key, body_key, .. } = &self.state.chain;
        let envelope = Envelope::new(header, epoch, body_key, ciphertext_hash, &Zeroizing::new(random(platform)?))?;
        self.awaits_envelope = None;
        Ok(Signed::new(envelope, &key.period_key()))
    }

    pub(crate) fn confirm(&mut self) -> Result<(), Refusal> {
        if self.awaits_envelope.is_some() {
            return Err(Refusal::OutOfOrder);
        }
        // A move would leave the one-time key behind, where closing the lot does not reach it. A swap would keep the
        // unused bytes of the old chain, which may be an old key from the stack.
        self.state.chain = self.unconfirmed.clone().ok_or(Refusal::OutOfOrder)?;
        self.unconfirmed = None;
        self.state.chain.key.prepare(&mut self.groundwork);
        if self.closes_lot_at_confirm {
            self.state.close_lot();
        }
        Ok(())
    }

    /// Gives the block that has to be durable before the lot is closed.
    pub(crate) fn close_lot(&mut self, is_commit_stuck: bool) -> u64 {
        let Some(unconfirmed) = &self.unconfirmed else {
            self.state.close_lot();
            return self.head_number();
        };
        // That block is signed as part of this lot, and could get no opening of its own.
        self.closes_lot_at_confirm = true;
        if !is_commit_stuck {
            return unconfirmed.last().map_or(0, |last| last.number);
        }
        // Nothing can change that block any more, so it does no harm that its holders are known.
        self.state.reveal_lot();
        self.head_number()
    }

    pub(crate) fn closed_lots(&mut self, forget_up_to: u64) -> ClosedLots {
        self.state.lots.closed.retain(|lot| lot.last_block() > forget_up_to);
        ClosedLots { lots: self.state.lots.closed.clone(), up_to: self.revealed_up_to() }
    }

    /// No block up to this one has holders that are still secret.
    pub(crate) fn revealed_up_to(&self) -> u64 {
        let before_open = self.state.chain.open_lot.first_block().map_or(self.head_number(), |first| first - 1);
        before_open.max(self.state.lots.closed.last().map_or(0, |lot| lot.last_block()))
    }

    pub(crate) fn reseal(&self, platform: &mut impl Platform) -> Result<Sealed, Refusal> {
        if self.unconfirmed.is_some() {
            return Err(Refusal::OutOfOrder);
        }
        self.state.seal(platform)
    }

    pub(crate) fn head(&self) -> Option<&Header> {
        self.state.chain.last()
    }

    pub(crate) fn head_number(&self) -> u64 {
        self.head().map_or(0, |last| last.number)
    }

    pub(crate) fn sign_head(
        &mut self,
        challenge: Digest,
        offer: &Offer,
        time: Timestamp,
    ) -> Result<SignedHead, Refusal> {
        let header = self.state.chain.last().ok_or(Refusal::OutOfOrder)?.clone();
        self.heads_signed += 1;
        let head = Head {
            header,
            serial: (self.boot.number, self.heads_signed),
            time,
            watermark: self.state.watermark.level(),
            pending: self.pending(),
            challenge,
            offer: offer.digest(),
        };
        Ok(BlockSigned::new(head, &self.state.chain.key))
    }

    pub(crate) fn progress(&self) -> Progress {
        Progress {
            head: self.head_number(),
            watermark: self.state.watermark.level(),
            pending: self.pending(),
            sources: self.state.chain.sources.iter().map(|(source, records)| (source.clone(), *records)).collect(),
            epoch: self.state.encryption.epoch.map(|epoch| epoch.number),
            plain_blocks: self.state.chain.plain_blocks.0.clone(),
        }
    }

    /// At least 1 until the start block is durable, so that a host cannot hide a restart by never committing.
    fn pending(&self) -> u64 {
        let unconfirmed = self.unconfirmed.as_ref().and_then(Chain::last).map_or(0, |header| header.body.records);
        (unconfirmed + self.open.summarizer.records()).max(u64::from(self.head_number() < self.boot.first_block))
    }

    fn user_sources(&self) -> usize {
        self.sources.keys().filter(|source| !source.is_own_source()).count()
    }
}

impl OpenBlock {
    fn new(platform: &mut impl Platform) -> Result<Self, Refusal> {
        let salt_key = random(platform)?;
        Ok(Self { salt_key, summarizer: Summarizer::new(&salt_key) })
    }
}

impl Chain {
    fn last(&self) -> Option<&Header> {
        self.last_header.as_ref().map(BlockSigned::unchecked)
    }
}
