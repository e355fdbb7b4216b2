//! `custos-reconstruct prove`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::audit::{MAX_PAGE_BLOCKS, Receipt};
use custos_evidence::bundle::Checked;
use custos_evidence::header::Header;
use custos_evidence::key_list::Keys;
use custos_evidence::proof::{Inclusion, Proof};
use custos_evidence::{Name, Signed, Statement};
use custos_host::fleet_file::FleetFile;
use custos_host::terminal::{self, Outcome, count, list};

use crate::bundle_file::BundleFile;
use crate::output::{self, Output};
use crate::verdict;

/// Each witness and each header on the way to its receipt adds some hundred bytes.
const MAX_WITNESSES: usize = 3;
const MAX_LATER_HEADERS: usize = 16;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A file that `fetch --bundle` wrote
    bundle: PathBuf,
    /// The record's source, such as audit
    #[arg(long)]
    source: Name,
    /// Its number in that source, from 1, as `query`, `check` and `diff` show it
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    record: u64,
    /// Its key generation, if several have a record with that number
    #[arg(long, value_name = "N")]
    generation: Option<u32>,
    /// The fleet's public file. Without it, the bundle's word is taken for its fleet
    #[arg(long, value_name = "FILE")]
    fleet: Option<PathBuf>,
    /// Where to write the proof
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
}

struct Found {
    inclusion: Inclusion,
    later: Vec<Header>,
    receipts: Vec<Signed<Receipt>>,
    is_chain_open: bool,
}

pub(crate) fn run(Options { bundle: path, source, record, generation, fleet, output }: &Options) -> Result<Outcome> {
    output::ensure_distinct([path.as_path(), output])?;
    let fleet_id = fleet.as_deref().map(FleetFile::read).transpose()?.map(|file| file.id());
    let (mut bundle, mut file, mut found) = (BundleFile::open(path, fleet_id)?, Output::create(output)?, None::<Found>);
    while let Some(checked) = bundle.next()? {
        let Checked::Block(block) = &checked else {
            found.iter_mut().for_each(|found| found.follow(&checked));
            continue;
        };
        let has_it = block.sources().iter().any(|(name, numbers)| name == source && numbers.contains(*record));
        if has_it && generation.is_none_or(|wanted| wanted == block.header().node.generation) {
            ensure!(
                found.is_none(),
                "several generations have a record {record} of {source}; choose one with --generation"
            );
            let inclusion = Inclusion::find(block, source, *record)?;
            found = inclusion.map(|inclusion| Found {
                inclusion,
                later: Vec::new(),
                receipts: Vec::new(),
                is_chain_open: true,
            });
        } else {
            found.iter_mut().for_each(|found| found.follow(&checked));
        }
    }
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
    file.write(&bytes).and_then(|()| file.finish(false))?;
    terminal::note(verdict::describe_proof(&proof, provenance, &fleet_id));
    terminal::note(format_args!("The proof has {}, and shows no other record.", count(bytes.len() as u64, "byte")));
    Ok(Outcome::AllIsWell)
}

impl Found {
    fn follow(&mut self, checked: &Checked) {
        let last = self.later.last().unwrap_or(self.inclusion.header.unchecked());
        self.is_chain_open &= self.receipts.len() < MAX_WITNESSES;
        // The first witness is worth a larger proof, and no receipt covers more than a page.
        let reach = if self.receipts.is_empty() { MAX_PAGE_BLOCKS } else { MAX_LATER_HEADERS };
        match checked {
            _ if !self.is_chain_open => {}
            Checked::Block(block) if block.header().previous == last.digest() && self.later.len() < reach => {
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
