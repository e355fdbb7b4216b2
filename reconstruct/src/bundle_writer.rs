//! The account of a fetch, and the bundle that is written in step with it.

use std::path::Path;

use anyhow::Result;
use custos_client::reader::Reader;
use custos_evidence::attestation::MAX_ATTESTATION_BYTES;
use custos_evidence::audit::{Receipt, SignedHead};
use custos_evidence::block::VerifiedBlock;
use custos_evidence::bundle::{Account, Encoder, Entry, GapCause, Inquiry};
use custos_evidence::finding::Finding;
use custos_evidence::retention::Expiry;
use custos_evidence::{Name, NodeId, Signed, Span, Window};
use custos_host::cli::terminal;
use custos_host::fleet::enrol_file::attestation_path;
use custos_host::os::files;

use crate::output::Output;

/// Blocks, receipts, heads and expiries must have been verified.
pub(crate) struct BundleWriter<'a> {
    pub(crate) account: Account,
    reader: &'a Reader,
    bundle: Option<(Output<'a>, Encoder)>,
    is_of_version_2: bool,
}

impl<'a> BundleWriter<'a> {
    pub(crate) fn create(
        reader: &'a Reader,
        node: &Name,
        bundle: Option<Output<'a>>,
        inquiry: Inquiry,
    ) -> Result<Self> {
        let begin = |mut file: Output<'a>| {
            let (encoder, preamble) = Encoder::begin();
            file.write(&preamble).map(|()| (file, encoder))
        };
        let mut writer = Self {
            account: Account::default(),
            reader,
            bundle: bundle.map(begin).transpose()?,
            is_of_version_2: false,
        };
        writer.write(&Entry::Roster(&reader.roster.evidence_for(node)))?;
        if inquiry != Inquiry::default() {
            writer.account.set_inquiry(inquiry)?;
            writer.write(&Entry::Inquiry(inquiry))?;
        }
        Ok(writer)
    }

    pub(crate) fn is_partial(&self) -> bool {
        self.account.inquiry.is_some_and(|inquiry| inquiry.is_partial)
    }

    pub(crate) fn window(&self) -> Option<Window> {
        self.account.inquiry?.window
    }

    pub(crate) fn begin_log(&mut self, origin: &NodeId, first: u64) -> Result<()> {
        self.account.begin_log(origin.clone(), first, self.reader.fleet())?;
        self.write(&Entry::Log { node: origin.clone(), first })?;
        self.add_attestation(origin, &self.reader.dir)
    }

    pub(crate) fn add_block(&mut self, block: &VerifiedBlock) -> Result<()> {
        self.account.add_block(block)?;
        self.write(&Entry::Block(block.encoded()))
    }

    pub(crate) fn add_receipt(&mut self, receipt: Signed<Receipt>) -> Result<()> {
        self.account.add_receipt(receipt.unchecked())?;
        self.write(&Entry::Receipt(receipt))
    }

    pub(crate) fn add_gap(&mut self, blocks: Span, cause: GapCause) -> Result<()> {
        self.account.add_gap(blocks, cause)?;
        self.write(&Entry::Gap { blocks, cause })
    }

    pub(crate) fn add_finding(&mut self, finding: Finding) -> Result<()> {
        self.account.add_finding(finding.verify(self.reader.fleet(), &mut Default::default())?)?;
        self.write(&Entry::Finding(finding))
    }

    pub(crate) fn add_expiry(&mut self, expiry: Expiry) -> Result<()> {
        self.account.add_expiry(expiry.clone())?;
        self.write(&Entry::Expiry(expiry))
    }

    pub(crate) fn add_head(&mut self, head: SignedHead) -> Result<()> {
        self.account.add_head(head.unchecked())?;
        self.write(&Entry::Head(head))
    }

    pub(crate) fn add_open_end(&mut self) -> Result<()> {
        self.account.add_open_end()?;
        self.write(&Entry::OpenEnd)
    }

    /// Seals the bundle, which is then ready to be finished.
    pub(crate) fn seal(self) -> Result<(Account, Option<Output<'a>>)> {
        let Some((mut file, encoder)) = self.bundle else { return Ok((self.account, None)) };
        file.write(&encoder.seal(self.reader.name()?, custos_host::now(), &self.reader.key))?;
        Ok((self.account, Some(file)))
    }

    /// A log is worth having even if its quote has been mislaid. The verdict then says that the quote is absent.
    fn add_attestation(&mut self, origin: &NodeId, dir: &Path) -> Result<()> {
        let fleet = self.reader.fleet();
        let Some(digest) = fleet.generation(origin).and_then(|generation| generation.attestation) else {
            return Ok(());
        };
        let encoded = files::read_limited(&attestation_path(dir, &digest), MAX_ATTESTATION_BYTES);
        match encoded.and_then(|encoded| Ok(self.account.add_attestation(&encoded, fleet).map(|()| encoded)?)) {
            Ok(encoded) => self.write(&Entry::Attestation(&encoded))?,
            Err(error) => terminal::note(format_args!("Going on without the quote of {origin}: {error:#}.")),
        }
        Ok(())
    }

    fn write(&mut self, entry: &Entry<'_>) -> Result<()> {
        if entry.is_of_version_2() && !std::mem::replace(&mut self.is_of_version_2, true) {
            self.write(&Entry::VERSION_2)?;
        }
        self.bundle.as_mut().map_or(Ok(()), |(file, encoder)| file.write(&encoder.entry(entry)))
    }
}
