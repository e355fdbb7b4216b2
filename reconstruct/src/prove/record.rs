//! The proof of one record, in version 1, which every release can verify.

use std::path::Path;

use anyhow::{Context, Result, bail};
use custos_evidence::audit::Receipt;
use custos_evidence::bundle::{Checked, LogAccount};
use custos_evidence::header::Header;
use custos_evidence::key_list::Keys;
use custos_evidence::proof::{Inclusion, Proof};
use custos_evidence::{Digest, Name, NodeId, Signed, Statement, Timestamp};
use custos_host::cli::terminal::{self, Outcome, count, list, time};

use super::witnesses::{MAX_WITNESSES, reaches_further};
use crate::bundle_file::BundleFile;
use crate::output::Output;
use crate::verdict;

pub(super) struct Wanted<'a> {
    pub(super) source: &'a Name,
    pub(super) record: u64,
    pub(super) generation: Option<u32>,
}

struct Found {
    inclusion: Inclusion,
    later: Vec<Header>,
    receipts: Vec<Signed<Receipt>>,
    is_chain_open: bool,
    around: Surroundings,
}

/// What the bundle shows of the record, and its proof may not.
#[derive(Clone, Default)]
struct Surroundings {
    /// The earliest receipt for its block or a later one of that log.
    first_receipt: Option<Receipt>,
    /// A later block that has another record under its number.
    reused_in: Option<u64>,
}

pub(super) fn prove(
    path: &Path,
    fleet_id: Option<Digest>,
    wanted: &Wanted<'_>,
    compromised_at: Option<Timestamp>,
    output: &Path,
) -> Result<Outcome> {
    let Wanted { source, record, .. } = wanted;
    let (mut bundle, mut file) = (BundleFile::open(path, fleet_id)?, Output::create(output)?);
    let found = find(&mut bundle, wanted)?;
    let Surroundings { first_receipt, reused_in } = found.as_ref().map(|it| it.around.clone()).unwrap_or_default();
    let made = found.zip(bundle.verifier.roster()).map(|(found, (fleet, roster_file))| {
        let Found { inclusion, mut later, receipts, .. } = found;
        let (header, reach) =
            (inclusion.header.unchecked(), receipts.last().map(|receipt| receipt.unchecked().blocks.last()));
        later.retain(|later| Some(later.number) <= reach);
        let names: Vec<_> = receipts.iter().map(|it| &it.unchecked().auditor.name).chain([&header.node.name]).collect();
        let keys = Keys::select(fleet, roster_file, &names)?;
        anyhow::Ok((Proof::new(keys, inclusion, later, receipts).encode(), *fleet.id()))
    });
    let (account, _) = bundle.finish()?;
    let Some((bytes, fleet_id)) = made.transpose()? else {
        let sources =
            account.logs.iter().flat_map(|log| &log.sources).map(|(name, it)| format!("{name} {}", it.numbers));
        bail!("{} has no record {record} of {source}; outside its gaps it has {}", path.display(), list(sources, 20));
    };
    let (proof, provenance) = Proof::open(&bytes, &fleet_id).context("the proof would not verify")?;
    file.write(&bytes)?;
    let compromised_at = compromised_at.or(account.inquiry.and_then(|inquiry| inquiry.compromised_at));
    let takeover = compromised_at.map(|at| describe_takeover(at, first_receipt.as_ref()));
    terminal::note(verdict::describe_proof(&proof, provenance, &fleet_id, takeover.as_deref()));
    terminal::note(format_args!("The proof has {}, and shows no other record.", count(bytes.len() as u64, "byte")));
    if let Some(block) = reused_in {
        terminal::note(format_args!(
            "The node used this number again in block {block}, which is a finding. This is the record that came first."
        ));
    }
    let header = proof.inclusion.header.unchecked();
    let lacks_earlier_blocks = |log: &LogAccount| {
        log.node == header.node && (log.first > 1 || log.gaps.iter().any(|gap| gap.blocks.first() < header.number))
    };
    if account.logs.iter().any(lacks_earlier_blocks) {
        terminal::note("The bundle lacks some earlier blocks, so it cannot show that this number was not used before.");
    }
    if account.has_misconduct() {
        terminal::note("The bundle has findings against the node; `verify` lists them.");
    }
    // It may have a word on an earlier proof, and the verdict has to be the first line.
    file.finish(false).map(|()| Outcome::AllIsWell)
}

fn describe_takeover(at: Timestamp, first_receipt: Option<&Receipt>) -> String {
    match first_receipt.filter(|receipt| receipt.time < at) {
        Some(Receipt { auditor, time: signed, .. }) => format!(
            "{} had signed for it at {} by its own clock, before the compromise at {}.",
            auditor.name,
            time(*signed),
            time(at)
        ),
        None => format!(
            "It counts as after the compromise at {}: no peer had signed for it by then, so an intruder may have \
             shaped it.",
            time(at)
        ),
    }
}

/// Reads to the end of the bundle. A number counts only where the log first passes it.
fn find(bundle: &mut BundleFile, Wanted { source, record, generation }: &Wanted<'_>) -> Result<Option<Found>> {
    let mut found = None::<Found>;
    // The generation and the source's highest number in it so far.
    let mut reached = None::<(u32, u64)>;
    while let Some(checked) = bundle.next()? {
        found.iter_mut().for_each(|found| found.follow(&checked));
        let Checked::Block(block) = &checked else { continue };
        let (header, its_generation) = (block.header(), block.header().node.generation);
        let numbers = block.sources().iter().find(|(name, _)| name == *source).map(|(_, numbers)| numbers);
        let Some(numbers) = numbers else { continue };
        let before = reached.filter(|(generation, _)| *generation == its_generation).map(|(_, highest)| highest);
        reached = Some((its_generation, before.unwrap_or(0).max(numbers.last())));
        if !numbers.contains(*record) || generation.is_some_and(|wanted| wanted != its_generation) {
            continue;
        }
        match &mut found {
            Some(first) if first.node() == &header.node => _ = first.around.reused_in.get_or_insert(header.number),
            _ if before >= Some(*record) => bail!(
                "record {record} of {source} in block {} comes after higher numbers, so it is forged. The real one is \
                 in an earlier block, which this bundle lacks; fetch more of the log",
                header.number
            ),
            Some(_) => bail!("several generations have a record {record} of {source}; choose one with --generation"),
            None => found = Inclusion::find(block, source, *record)?.map(Found::new),
        }
    }
    Ok(found)
}

impl Found {
    fn new(inclusion: Inclusion) -> Self {
        Self {
            inclusion,
            later: Vec::new(),
            receipts: Vec::new(),
            is_chain_open: true,
            around: Surroundings::default(),
        }
    }

    fn node(&self) -> &NodeId {
        &self.inclusion.header.unchecked().node
    }

    fn follow(&mut self, checked: &Checked) {
        if let Checked::Receipt(receipt) = checked
            && receipt.unchecked().origin == *self.node()
            && self.around.first_receipt.as_ref().is_none_or(|first| receipt.unchecked().time < first.time)
        {
            self.around.first_receipt = Some(receipt.unchecked().clone());
        }
        let last = self.later.last().unwrap_or(self.inclusion.header.unchecked());
        self.is_chain_open &= self.receipts.len() < MAX_WITNESSES;
        let has_room = reaches_further(self.receipts.len(), self.later.len());
        match checked {
            _ if !self.is_chain_open => {}
            Checked::Block(block) if block.header().previous == last.digest() && has_room => {
                self.later.push(block.header().clone());
            }
            Checked::Block(_) => self.is_chain_open = false,
            Checked::Receipt(receipt) => {
                let is_new =
                    self.receipts.iter().all(|it| it.unchecked().auditor.name != receipt.unchecked().auditor.name);
                self.receipts.extend(is_new.then(|| Signed::clone(receipt)));
            }
            Checked::Other => {}
        }
    }
}
