//! Takes chosen records out of a bundle, with the headers and receipts that vouch for them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::audit::Receipt;
use custos_evidence::block::VerifiedBlock;
use custos_evidence::bundle::{Account, Checked};
use custos_evidence::encoding::encode;
use custos_evidence::excerpt::{Link, MAX_EXCERPT_BYTES, Opened, Part, Stretch};
use custos_evidence::key_list::Keys;
use custos_evidence::{Name, Signed, Statement};

use super::choice::Chosen;
use super::witnesses::{MAX_WITNESSES, reaches_further};
use crate::bundle_file::BundleFile;

pub(super) const TOO_LARGE: &str = "a proof has at most 64 MiB; choose fewer records, or make several proofs";

struct Taker<'a> {
    chosen: &'a Chosen,
    is_unbroken: bool,
    /// Of the whole proof so far.
    size: &'a mut usize,
    stretches: Vec<Stretch>,
    /// The stretch that may still grow.
    open: Option<Open>,
    /// Each source's highest number so far. A number counts only where the log first passes it.
    reached: BTreeMap<(u32, Name), u64>,
}

struct Open {
    stretch: Stretch,
    /// How many of its links are vouched for: those up to the last opened block or the last receipt.
    kept: usize,
    /// Who has signed since the last opened block, and how many blocks have passed.
    witnesses: BTreeSet<Name>,
    passed: usize,
    /// The range goes on in a later block.
    awaits_more: bool,
}

pub(super) fn take(
    mut bundle: BundleFile,
    chosen: &Chosen,
    is_unbroken: bool,
    size: &mut usize,
) -> Result<(Part, Account)> {
    let mut taker = Taker { chosen, is_unbroken, size, stretches: Vec::new(), open: None, reached: BTreeMap::new() };
    while let Some(checked) = bundle.next()? {
        match checked {
            Checked::Block(block) => taker.add_block(&block)?,
            Checked::Receipt(receipt) => taker.open.iter_mut().for_each(|open| open.add_receipt(&receipt)),
            Checked::Other => {}
        }
    }
    taker.close();
    let stretches = taker.stretches;
    let witnesses = stretches.iter().flat_map(|it| &it.receipts).map(|it| &it.unchecked().auditor.name);
    let names = BTreeSet::from_iter(witnesses.chain(stretches.iter().map(|it| &it.links[0].header().node.name)));
    let keys = bundle.verifier.roster().map(|(fleet, file)| Keys::select(fleet, file, &Vec::from_iter(names)));
    let (account, _) = bundle.finish()?;
    ensure!(!stretches.is_empty(), "those records lie in the bundle's gaps; `verify` lists them");
    Ok((Part { keys: keys.context("the bundle has no roster")??, stretches }, account))
}

impl Taker<'_> {
    fn add_block(&mut self, block: &VerifiedBlock) -> Result<()> {
        let (header, chosen, mut has_chosen, mut awaits_more) = (block.header(), self.chosen, false, false);
        let generation = header.node.generation;
        for (source, numbers) in block.sources() {
            let reached = self.reached.entry((generation, source.clone())).or_default();
            let reused_until = numbers.last().min(*reached);
            if numbers.first() <= reused_until && chosen.has_any(generation, source, numbers.first(), reused_until) {
                bail!(
                    "block {} uses numbers of {source} again, which is a finding. Hand on the bundle, or prove single records with --record",
                    header.number
                );
            }
            *reached = numbers.last().max(*reached);
            let is_here = chosen.has_any(generation, source, numbers.first(), numbers.last());
            has_chosen |= is_here;
            awaits_more |=
                is_here && self.is_unbroken && chosen.has_any(generation, source, numbers.last() + 1, u64::MAX);
        }
        let follows =
            |open: &Open| open.stretch.links.last().is_some_and(|last| last.header().digest() == header.previous);
        if !self.open.as_ref().is_some_and(|open| follows(open) && (has_chosen || open.wants_more())) {
            self.close();
        }
        let is_chosen = |source: &Name, number| chosen.has_any(generation, source, number, number);
        let Some(opened) = has_chosen.then(|| Opened::choose(block, is_chosen)).transpose()?.flatten() else {
            if let Some(open) = &mut self.open {
                open.stretch.links.push(Link::Passed(header.clone()));
                open.passed += 1;
                *self.size += if open.awaits_more { encode(header).len() } else { 0 };
            }
            ensure!(*self.size <= MAX_EXCERPT_BYTES, TOO_LARGE);
            return Ok(());
        };
        *self.size += encode(&opened).len();
        ensure!(*self.size <= MAX_EXCERPT_BYTES, TOO_LARGE);
        let mut stretch =
            self.open.take().map_or(Stretch { links: Vec::new(), receipts: Vec::new() }, |open| open.stretch);
        stretch.links.push(Link::Opened(opened.into()));
        self.open =
            Some(Open { kept: stretch.links.len(), stretch, witnesses: BTreeSet::new(), passed: 0, awaits_more });
        Ok(())
    }

    fn close(&mut self) {
        if let Some(Open { mut stretch, kept, .. }) = self.open.take() {
            stretch.links.truncate(kept);
            self.stretches.push(stretch);
        }
    }
}

impl Open {
    fn wants_more(&self) -> bool {
        self.awaits_more || reaches_further(self.witnesses.len(), self.passed)
    }

    /// The bundle has checked that it ends with the last block.
    fn add_receipt(&mut self, receipt: &Signed<Receipt>) {
        // In the middle of a range one is enough, in case the range's end has none.
        let is_needed = self.witnesses.len() < if self.awaits_more { 1 } else { MAX_WITNESSES };
        if is_needed && self.witnesses.insert(receipt.unchecked().auditor.name.clone()) {
            self.stretch.receipts.push(receipt.clone());
            self.kept = self.stretch.links.len();
        }
    }
}
