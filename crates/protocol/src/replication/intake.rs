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

    /// Syncs the blocks of `chain`, and only then signs for them. `head` came with them in an audit.
    pub(crate) fn sign_for(
        &self,
        work: &mut Work<'_>,
        chain: &Chain,
        head: &Header,
    ) -> Result<Option<Signed<Receipt>>> {
        self.sync(work)?;
        let notes = self.sign_synced(work, chain, Some(head))?;
        work.keep_notes(&notes)?;
        Ok(notes.into_iter().next_back().and_then(|note| match note {
            Note::Receipt { receipt, .. } => Some(receipt),
            _ => None,
        }))
    }

    /// It vouches for all that has been stored since this intake's first block.
    pub(crate) fn sync(&self, work: &Work<'_>) -> Result<()> {
        self.ticket.as_ref().map_or(Ok(()), |ticket| work.host.replicas().sync(ticket))
    }

    /// Gives the receipts that are to be kept. The last is for all of `chain`.
    ///
    /// A repair has no `head`, and the last block's header stands for it.
    pub(crate) fn sign_synced(&self, work: &Work<'_>, chain: &Chain, head: Option<&Header>) -> Result<Vec<Note>> {
        let Some(held) = chain.held().filter(|_| self.ticket.is_some()) else { return Ok(Vec::new()) };
        let mut notes = Vec::new();
        // Collectors get the last header of each receipt with the notes. So a receipt of its own is how a header that
        // is flagged rewritten reaches them all, whatever their release, and again after a lost report.
        for last in self.rewritten.iter().filter(|header| *header != held.last) {
            let blocks = Span::single(last.number).context("there is no such block")?;
            let custody = Custody::Held { before: last.previous, last: last.digest() };
            notes.push(sign_receipt(work, &Held { blocks, custody, last }, last)?);
        }
        notes.push(sign_receipt(work, &held, head.unwrap_or(held.last))?);
        Ok(notes)
    }
}

fn sign_receipt(work: &Work<'_>, held: &Held<'_>, head: &Header) -> Result<Note> {
    let receipt = work.host.enclave().sign_receipt(head.clone(), held.blocks, held.custody, work.host.wall_clock())?;
    Ok(Note::Receipt { receipt, last: held.last.signed().clone() })
}
