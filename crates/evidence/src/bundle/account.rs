//! The running account of what a bundle proves. `fetch` and `verify` both keep one, so they cannot disagree.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::numbering::{Numbering, Step};
use super::{GapCause, InWindow, Inquiry};
use crate::attestation::{Attestation, Attested};
use crate::audit::{Head, Receipt};
use crate::block::VerifiedBlock;
use crate::dropped::Dropped;
use crate::finding::{Kind, Proven, source_rewritten, unclean_start};
use crate::header::{BlockId, Flags, Header};
use crate::replaced::Replaced;
use crate::retention::{Expiry, Retention};
use crate::roster::{Backend, Generation};
use crate::{Error, Fleet, Name, NodeId, Span, Timestamp};

/// Everything handed to it must already be verified. It checks how the pieces fit together.
#[derive(Debug, Default)]
pub struct Account {
    /// One for each key generation, in order.
    pub logs: Vec<LogAccount>,
    pub inquiry: Option<Inquiry>,
    /// How many generations the roster gives the node.
    generations: usize,
}

#[derive(Debug)]
pub struct LogAccount {
    pub node: NodeId,
    pub backend: Backend,
    /// What the quote says. Without it, `sgx` is the administrator's word only.
    pub attested: Option<Attested>,
    /// The fleet key has signed only the delegate that enrolled the node.
    pub is_by_delegate: bool,
    pub expiry: Option<Expiry>,
    /// The first block asked for.
    pub first: u64,
    pub blocks: u64,
    /// The earliest and latest arrival time, by the host's clock.
    pub times: Option<(Timestamp, Timestamp)>,
    pub sources: BTreeMap<Name, SourceAccount>,
    pub gaps: Vec<Gap>,
    /// Records known to be absent that could lie in any of several gaps: source, records, and the blocks around them.
    pub unplaced: Vec<(Name, Span, Span)>,
    pub findings: BTreeMap<(Span, Kind), Proven>,
    /// Blocks that hold records found unsigned after a crash.
    pub recovered: Vec<u64>,
    /// What the node says it never got to seal.
    pub drops: Vec<SealedDrop>,
    /// Each auditor with a receipt here.
    pub witnesses: BTreeMap<Name, Witness>,
    /// Each source's last record in the blocks that some auditor signed for before the time of compromise.
    pub before_compromise: BTreeMap<Name, u64>,
    pub in_window: InWindow,
    /// The window reaches past [`LogAccount::known_until`].
    pub has_open_end: bool,
    /// Present if the node signed that nothing follows.
    pub head: Option<ClosingHead>,
    /// The last header that the roster accepts, if it has closed the log.
    closed_at: Option<BlockId>,
    next: u64,
    last_header: Option<Header>,
    numbering: Numbering,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Witness {
    /// The highest block that it signed for.
    pub block: u64,
    /// The same, of what it signed before the inquiry's time of compromise, by its own clock.
    pub before_compromise: Option<u64>,
}

#[derive(Debug, Clone, Copy)]
pub struct SourceAccount {
    pub records: u64,
    /// From the lowest number present to the highest.
    pub numbers: Span,
}

#[derive(Debug, Clone)]
pub struct Gap {
    pub blocks: Span,
    pub cause: GapCause,
    /// The times of the surviving records on either side.
    pub after: Option<Timestamp>,
    pub before: Option<Timestamp>,
    /// Records known to lie in it, because records of their source survive on both sides.
    pub records: Vec<(Name, Span)>,
}

#[derive(Debug, Clone)]
pub struct SealedDrop {
    pub block: u64,
    pub time: Timestamp,
    /// `None` if the block is flagged and has no event that this release understands.
    pub event: Option<Dropped>,
}

#[derive(Debug, Clone, Copy)]
pub struct ClosingHead {
    pub time: Timestamp,
    pub pending: u64,
}

impl Account {
    pub fn begin_log(&mut self, node: NodeId, first: u64, fleet: &Fleet) -> Result<(), Error> {
        let Generation { backend, closed, .. } =
            *fleet.generation(&node).ok_or_else(|| Error::UnknownNode(node.clone()))?;
        let follows = |last: &LogAccount| last.node.name == node.name && last.node.generation < node.generation;
        if Span::single(first).is_none() || !self.logs.last().is_none_or(follows) {
            return Err(Error::invalid("its logs are not the generations of one node, in order"));
        }
        self.generations = fleet.node(&node.name).map_or(0, |listed| listed.generations.len());
        self.logs.push(LogAccount {
            is_by_delegate: fleet.is_by_delegate(&node.name),
            expiry: None,
            node,
            backend,
            attested: None,
            first,
            blocks: 0,
            times: None,
            sources: BTreeMap::new(),
            gaps: Vec::new(),
            unplaced: Vec::new(),
            findings: BTreeMap::new(),
            recovered: Vec::new(),
            drops: Vec::new(),
            witnesses: BTreeMap::new(),
            before_compromise: BTreeMap::new(),
            in_window: InWindow::default(),
            has_open_end: false,
            head: None,
            closed_at: closed,
            next: first,
            last_header: None,
            numbering: Numbering::new(first == 1),
        });
        Ok(())
    }

    /// Unlike the other pieces, this one is verified here.
    pub fn add_attestation(&mut self, encoded: &[u8], fleet: &Fleet) -> Result<(), Error> {
        let log = self.current()?;
        let generation = fleet.generation_in(fleet.id(), &log.node)?;
        log.attested = Some(Attestation::recheck(encoded, fleet.id(), &log.node, generation)?);
        Ok(())
    }

    /// Which block has to come next.
    pub fn next_block(&mut self) -> Result<(&NodeId, u64), Error> {
        self.current().map(|log| (&log.node, log.next))
    }

    pub fn add_block(&mut self, block: &VerifiedBlock) -> Result<(), Error> {
        let (window, log, header) = (self.inquiry.and_then(|it| it.window), self.current()?, block.header());
        if (&header.node, header.number) != (&log.node, log.next) || log.head.is_some() {
            return Err(Error::Misplaced);
        }
        if let Some(last) = log.last_header.as_ref().filter(|last| last.conflicts_with(header)) {
            let detail = format!("it signed blocks {} and {}, which cannot belong to one log", last.number, log.next);
            let blocks = Span::new(last.number, header.number).ok_or(Error::Misplaced)?;
            log.add_finding(Proven {
                kind: Kind::Fork,
                node: log.node.clone(),
                blocks,
                detail,
                time: header.body.latest,
            });
        }
        for gap in log.gaps.iter_mut().rev().take_while(|gap| gap.before.is_none()) {
            gap.before = Some(header.body.earliest);
        }
        block.sources().iter().for_each(|(source, numbers)| log.add_records(header, source, *numbers));
        if let Some(finding) = source_rewritten(header) {
            log.add_rewriting(finding, block)?;
        }
        unclean_start(header).into_iter().for_each(|finding| log.add_finding(finding));
        if header.flags.has(Flags::RECOVERED) {
            log.recovered.push(header.number);
        }
        if header.flags.has(Flags::DROPPED) {
            log.add_drops(block)?;
        }
        let (earliest, latest) = log.times.unwrap_or((header.body.earliest, header.body.latest));
        log.times = Some((earliest.min(header.body.earliest), latest.max(header.body.latest)));
        window.into_iter().for_each(|window| log.in_window.add_block(window, log.last_header.as_ref(), block));
        log.blocks += 1;
        log.next += 1;
        log.last_header = Some(header.clone());
        Ok(())
    }

    pub fn add_gap(&mut self, blocks: Span, cause: GapCause) -> Result<(), Error> {
        let log = self.current()?;
        if blocks.first() != log.next || log.head.is_some() {
            return Err(Error::invalid("a gap does not begin where the blocks before it end"));
        }
        let needed = match cause {
            GapCause::Lost => Some(Kind::Missing),
            GapCause::Tampered => Some(Kind::Tampered),
            GapCause::Expired if log.expiry.as_ref().is_none_or(|expiry| expiry.last_block() < blocks.last()) => {
                return Err(Error::invalid("a gap is called expired without the dates to show for it"));
            }
            GapCause::HolderOffline | GapCause::NoCopy | GapCause::Expired | GapCause::Unreadable => None,
        };
        // From the nearest, since a host that encrypts nonsense gives a finding for every block.
        let is_proven = |needed| {
            let not_later = log.findings.range(..=(Span::new(blocks.first(), Span::MAX).unwrap_or(blocks), needed));
            not_later
                .rev()
                .map(|(key, _)| key)
                .any(|(proven, kind)| *kind == needed && proven.overlap(blocks) == Some(blocks))
        };
        if !needed.is_none_or(is_proven) {
            return Err(Error::invalid("a gap blames the node without a finding to show for it"));
        }
        log.next = blocks.last() + 1;
        match log.gaps.last_mut().filter(|gap| gap.before.is_none() && gap.cause == cause) {
            Some(open) => open.blocks = Span::new(open.blocks.first(), blocks.last()).ok_or(Error::Malformed)?,
            None => {
                let after = log.last_header.as_ref().map(|header| header.body.latest);
                log.gaps.push(Gap { blocks, cause, after, before: None, records: Vec::new() });
            }
        }
        Ok(())
    }

    pub fn add_receipt(&mut self, receipt: &Receipt) -> Result<(), Error> {
        let (Inquiry { compromised_at, window, .. }, log) = (self.inquiry.unwrap_or_default(), self.current()?);
        if !log.last_header.as_ref().is_some_and(|header| receipt.ends_with(header))
            || receipt.auditor.name == log.node.name
        {
            return Err(Error::invalid("a receipt is not for the block before it"));
        }
        window.into_iter().for_each(|window| log.in_window.add_receipt(window, receipt.time));
        let witness = log.witnesses.entry(receipt.auditor.name.clone()).or_default();
        witness.block = receipt.blocks.last();
        if compromised_at.is_some_and(|at| receipt.time < at) {
            witness.before_compromise = Some(witness.block);
            log.before_compromise =
                log.sources.iter().map(|(source, it)| (source.clone(), it.numbers.last())).collect();
        }
        Ok(())
    }

    pub fn add_finding(&mut self, finding: Proven) -> Result<(), Error> {
        let log = self.current()?;
        if finding.node != log.node {
            return Err(Error::invalid("a finding is about another log"));
        }
        log.add_finding(finding);
        Ok(())
    }

    pub fn set_inquiry(&mut self, inquiry: Inquiry) -> Result<(), Error> {
        if !self.logs.is_empty() || self.inquiry.replace(inquiry).is_some() {
            return Err(Error::invalid("its inquiry comes late, or twice"));
        }
        Ok(())
    }

    pub fn add_open_end(&mut self) -> Result<(), Error> {
        self.current().map(|log| log.has_open_end = true)
    }

    pub fn add_expiry(&mut self, expiry: Expiry) -> Result<(), Error> {
        let log = self.current()?;
        if expiry.last.unchecked().node != log.node || log.expiry.replace(expiry).is_some() {
            return Err(Error::invalid("an expiry is about another log, or is its second"));
        }
        Ok(())
    }

    pub fn add_head(&mut self, head: &Head) -> Result<(), Error> {
        let log = self.current()?;
        if log.last_header.as_ref() != Some(&head.header) || head.header.number + 1 != log.next {
            return Err(Error::invalid("its head is not the block before it"));
        }
        log.head = Some(ClosingHead { time: head.time, pending: head.pending });
        Ok(())
    }

    /// What follows a block that is still to be kept cannot have expired, whatever date a later block was given.
    pub fn doubt_expiries(&mut self, retention: &Retention, now: Timestamp) {
        for LogAccount { node, gaps, .. } in &mut self.logs {
            let follows_young =
                |gap: &&mut Gap| gap.after.is_some_and(|date| retention.is_young(&node.name, date, now));
            let doubted = gaps.iter_mut().filter(|gap| gap.cause == GapCause::Expired).filter(follows_young);
            doubted.for_each(|gap| gap.cause = GapCause::NoCopy);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.logs.iter().all(|log| log.blocks == 0)
    }

    /// Whether it leaves out a key generation, the beginning of one, or the end of a closed one.
    pub fn is_excerpt(&self) -> bool {
        self.inquiry.is_some_and(|it| it.is_partial)
            || self.logs.len() < self.generations
            || self.logs.iter().any(|log| log.first > 1 || (log.closed_at.is_some() && !log.is_closed()))
    }

    pub fn has_gaps(&self) -> bool {
        self.logs.iter().any(|log| !log.gaps.is_empty() || log.has_open_end)
    }

    /// Whether the node is proven to have altered, lost or forked its log. A crash does not count.
    pub fn has_misconduct(&self) -> bool {
        self.logs.iter().flat_map(|log| log.findings.values()).any(|finding| finding.kind.is_misconduct())
    }

    pub fn has_drops(&self) -> bool {
        self.logs.iter().any(|log| !log.drops.is_empty())
    }

    /// For an account that is about one source only.
    pub fn forget_drops_outside(&mut self, source: &Name) {
        for log in &mut self.logs {
            log.drops.retain(|drop| drop.event.as_ref().is_none_or(|event| event.source == *source));
        }
    }

    fn current(&mut self) -> Result<&mut LogAccount, Error> {
        self.logs.last_mut().ok_or_else(|| Error::invalid("it does not say whose log it holds"))
    }
}

impl LogAccount {
    /// The blocks accounted for, present or not.
    pub fn span(&self) -> Option<Span> {
        Span::new(self.first, self.next - 1)
    }

    pub fn last_header(&self) -> Option<&Header> {
        self.last_header.as_ref()
    }

    /// By the node's clock. A head with records waiting says nothing of when those came.
    pub fn known_until(&self) -> Option<Timestamp> {
        let head = self.head.filter(|head| head.pending == 0).map(|head| head.time);
        head.or(self.last_header.as_ref().map(|header| header.body.latest))
    }

    /// Whether the node signed that it leaves with the last block here.
    pub fn has_left(&self) -> bool {
        self.last_header.as_ref().is_some_and(|last| last.flags.has(Flags::CLOSED))
    }

    /// Whether the roster accepts no block after those accounted for.
    pub fn is_closed(&self) -> bool {
        self.closed_at.is_some_and(|last| last.number + 1 == self.next)
    }

    fn add_finding(&mut self, finding: Proven) {
        self.findings.entry((finding.blocks, finding.kind)).or_insert(finding);
    }

    fn add_drops(&mut self, block: &VerifiedBlock) -> Result<(), Error> {
        let (header, before) = (block.header(), self.drops.len());
        block.for_each_run(|run| {
            let events = run.records().take_while(|_| run.source.is_own_source()).filter_map(Dropped::parse);
            self.drops.extend(events.map(|event| SealedDrop {
                block: header.number,
                time: run.time,
                event: Some(event),
            }));
            Ok::<_, Error>(())
        })?;
        if self.drops.len() == before {
            self.drops.push(SealedDrop { block: header.number, time: header.body.latest, event: None });
        }
        Ok(())
    }

    /// The finding names the files, as far as the block's events do.
    fn add_rewriting(&mut self, mut finding: Proven, block: &VerifiedBlock) -> Result<(), Error> {
        let mut files = Vec::new();
        block.for_each_run(|run| {
            let events = run.records().take_while(|_| run.source.is_own_source()).filter_map(Replaced::parse);
            files.extend(events.filter(|it| it.rewritten).map(|it| format!("{:?} ({})", it.file, it.source)));
            Ok::<_, Error>(())
        })?;
        if !files.is_empty() {
            finding.detail =
                format!("lines that it had sealed were changed in {}; `diff` shows which", files.join(", "));
        }
        self.add_finding(finding);
        Ok(())
    }

    fn add_records(&mut self, header: &Header, source: &Name, numbers: Span) {
        let known = self.sources.get(source).copied();
        match self.numbering.follow(source, numbers, self.gaps.len()) {
            Step::InOrder => {}
            Step::Absent { records, first_gap } => match self.gaps.get_mut(first_gap..) {
                Some([gap]) => gap.records.push((source.clone(), records)),
                Some([first, .., last]) => {
                    self.unplaced.push((source.clone(), records, first.blocks.hull(last.blocks)))
                }
                _ => {}
            },
            Step::Reused(records) => self.add_misnumbering(
                header,
                format!("it numbered {source} record {records} a second time; the earlier one counts"),
            ),
            Step::Skipped(records) => {
                self.add_misnumbering(header, format!("it left out the numbers of {source} record {records}"));
            }
        }
        let known = known.unwrap_or(SourceAccount { records: 0, numbers });
        let (first, last) = (known.numbers.first().min(numbers.first()), known.numbers.last().max(numbers.last()));
        let account = SourceAccount {
            records: known.records + numbers.count(),
            numbers: Span::new(first, last).unwrap_or(numbers),
        };
        self.sources.insert(source.clone(), account);
    }

    /// Two records with one number are two histories, as two such blocks are.
    fn add_misnumbering(&mut self, header: &Header, detail: String) {
        let Some(blocks) = Span::single(header.number) else { return };
        let finding = Proven { kind: Kind::Fork, node: self.node.clone(), blocks, detail, time: header.body.latest };
        self.findings
            .entry((blocks, Kind::Fork))
            .and_modify(|known| known.detail = format!("{}; {}", known.detail, finding.detail))
            .or_insert(finding);
    }
}
