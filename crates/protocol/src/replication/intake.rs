//! Storing a page of a peer's blocks, and signing for it once it is durable.

use anyhow::{Context as _, Result};
use custos_evidence::audit::{Custody, Receipt, Sighting};
use custos_evidence::finding::Finding;
use custos_evidence::header::{Flags, Header, SignedHeader};
use custos_evidence::note::Note;
use custos_evidence::stored::IntactBlock;
use custos_evidence::{Signed, Span, Statement, Verified};

use super::{Chain, Held};
use crate::host::WriteTicket;
use crate::node::Work;

#[derive(Default)]
pub(crate) struct Intake {
    /// From before the first write.
    ticket: Option<WriteTicket>,
    /// The headers that are flagged rewritten.
    rewritten: Vec<Verified<SignedHeader>>,
    records: u64,
}

impl Intake {
    pub(crate) fn records(&self) -> u64 {
        self.records
    }

    /// Stores the block unless it is here already, and whatever it shows. It is not synced yet.
    pub(crate) fn keep(&mut self, work: &mut Work<'_>, block: &IntactBlock<'_>) -> Result<()> {
        let (replicas, header) = (work.host.replicas(), block.header());
        let signed = block.verified_header().signed();
        self.ticket.get_or_insert_with(|| replicas.ticket());
        self.records += header.body.records;
        if header.flags.has(Flags::REWRITTEN) {
            self.rewritten.push(block.verified_header().clone());
        }
        let stored = replicas.headers(&header.node, header.number)?;
        if stored.iter().any(|stored| stored.unchecked() == header) {
            return Ok(());
        }
        if let Some(rival) = stored.into_iter().next() {
            work.keep_finding(Finding::Conflict(Sighting::Header(rival), Sighting::Header(signed.clone())))?;
        }
        for finding in Finding::admitted_by(signed) {
            work.keep_note(&Note::Finding(finding))?;
        }
        work.watch_write(replicas.put(&block.as_stored()))
    }

    /// Syncs the blocks of `chain`, and only then signs for them. Gives the receipt and the header that it ends with.
    ///
    /// `head` came with the blocks in an audit. A repair has none, and the last block's header stands for it.
    pub(crate) fn sign_for(
        &self,
        work: &mut Work<'_>,
        chain: &Chain,
        head: Option<&Header>,
    ) -> Result<Option<(Signed<Receipt>, SignedHeader)>> {
        let Some((held, ticket)) = chain.held().zip(self.ticket.as_ref()) else { return Ok(None) };
        work.host.replicas().sync(ticket)?;
        // Collectors get the last header of each receipt with the notes. So a receipt of its own is how a header that
        // is flagged rewritten reaches them all, whatever their release, and again after a lost report.
        for last in self.rewritten.iter().filter(|header| *header != held.last) {
            let blocks = Span::single(last.number).context("there is no such block")?;
            let custody = Custody::Held { before: last.previous, last: last.digest() };
            keep_receipt(work, &Held { blocks, custody, last }, last)?;
        }
        let receipt = keep_receipt(work, &held, head.unwrap_or(held.last))?;
        Ok(Some((receipt, held.last.signed().clone())))
    }
}

fn keep_receipt(work: &mut Work<'_>, held: &Held<'_>, head: &Header) -> Result<Signed<Receipt>> {
    let receipt = work.host.enclave().sign_receipt(head.clone(), held.blocks, held.custody, work.host.wall_clock())?;
    work.keep_note(&Note::Receipt { receipt: receipt.clone(), last: held.last.signed().clone() })?;
    Ok(receipt)
}
