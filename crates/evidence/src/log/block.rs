//! A block in plain, as bundles have it, and its verification.

use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::body::MAX_BODY_BYTES;
use crate::header::SignedHeader;

/// The most that an encoded block can take: a body that does not compress, zstd's framing and the header.
pub const MAX_BLOCK_BYTES: usize = MAX_BODY_BYTES + (64 << 10);
pub(crate) const TRANSFER_TAG: &str = "custos/block";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block<'a> {
    pub header: SignedHeader,
    #[serde(with = "serde_bytes")]
    pub compressed_body: &'a [u8],
}

/// What a Logger signs to vouch for the exact bytes that it sends as a block.
pub fn transfer_digest(encoded_block: &[u8]) -> Digest {
    Digest::tagged(TRANSFER_TAG, encoded_block)
}

#[cfg(feature = "verifier")]
pub use compressed::{VerifiedBlock, compress, decompress};
#[cfg(feature = "verifier")]
pub(crate) use compressed::{check_body, check_size, verify_header_at};

#[cfg(feature = "verifier")]
pub use crate::log::recent::RecentBlocks;

#[cfg(feature = "verifier")]
mod compressed {
    use alloc::format;
    use alloc::vec::Vec;

    use super::{Block, MAX_BLOCK_BYTES, MAX_BODY_BYTES, SignedHeader};
    use crate::block_key::ChainCache;
    use crate::body::{self, Run, Summarizer};
    use crate::encoding::{decode_versioned, encode};
    use crate::header::Header;
    use crate::log::scratch::{self, with_decompressed};
    use crate::{Error, Fleet, Name, NodeId, Span, Verified};

    /// A quiet host's block is a tenth smaller at a higher level, which takes it a fraction of a millisecond.
    const SMALL_BODY_BYTES: usize = 32 << 10;

    pub fn compress(body: &[u8]) -> Result<Vec<u8>, Error> {
        let level = if body.len() <= SMALL_BODY_BYTES { 5 } else { 1 };
        scratch::compress(body, level).map_err(|error| Error::invalid(format!("zstd failed: {error}")))
    }

    /// Stops at `limit` bytes, whatever size the input claims.
    pub fn decompress(compressed: &[u8], limit: usize) -> Result<Vec<u8>, Error> {
        let mut body = Vec::with_capacity(limit.min(MAX_BODY_BYTES));
        zstd::zstd_safe::decompress(&mut body, compressed).map_err(|_| Error::BodyMismatch)?;
        Ok(body)
    }

    /// A block whose header is signed by its node and whose every record matches that header.
    #[derive(Debug, Clone)]
    pub struct VerifiedBlock {
        header: SignedHeader,
        encoded: Vec<u8>,
        body_offset: usize,
        sources: Vec<(Name, Span)>,
    }

    impl VerifiedBlock {
        /// Checks that `encoded` is block `number` of `node`.
        pub fn verify(
            encoded: &[u8],
            node: &NodeId,
            number: u64,
            fleet: &Fleet,
            cache: &mut ChainCache,
        ) -> Result<Self, Error> {
            check_size(encoded)?;
            let block: Block<'_> = decode_versioned(encoded)?;
            Self::of(verify_header_at(block.header, node, number, fleet, cache)?, block.compressed_body)
        }

        /// `header` is the block's own.
        pub(crate) fn of(header: Verified<SignedHeader>, compressed_body: &[u8]) -> Result<Self, Error> {
            let sources = check_body(compressed_body, &header)?;
            let block = Block { header: header.into_signed(), compressed_body };
            let encoded = encode(&block);
            Ok(Self { header: block.header, body_offset: encoded.len() - compressed_body.len(), encoded, sources })
        }

        pub fn header(&self) -> &Header {
            self.header.unchecked()
        }

        pub fn signed_header(&self) -> &SignedHeader {
            &self.header
        }

        pub fn encoded(&self) -> &[u8] {
            &self.encoded
        }

        pub fn as_block(&self) -> Block<'_> {
            Block { header: self.header.clone(), compressed_body: &self.encoded[self.body_offset..] }
        }

        /// The record numbers of each source in the block.
        pub fn sources(&self) -> &[(Name, Span)] {
            &self.sources
        }

        /// Decompresses again, so that blocks which wait their turn stay small.
        pub fn for_each_run<E: From<Error>>(&self, mut visit: impl FnMut(Run<'_>) -> Result<(), E>) -> Result<(), E> {
            body::parse(&self.body()?)?.1.try_for_each(|run| visit(run?))
        }

        pub fn body(&self) -> Result<Vec<u8>, Error> {
            decompress(&self.encoded[self.body_offset..], self.header().body.length as usize)
        }
    }

    pub(crate) fn check_size(encoded: &[u8]) -> Result<(), Error> {
        if encoded.len() > MAX_BLOCK_BYTES { Err(Error::TooLarge(MAX_BLOCK_BYTES)) } else { Ok(()) }
    }

    /// Checks that it is the header of block `number` of `node`.
    pub(crate) fn verify_header_at(
        header: SignedHeader,
        node: &NodeId,
        number: u64,
        fleet: &Fleet,
        cache: &mut ChainCache,
    ) -> Result<Verified<SignedHeader>, Error> {
        let claimed = header.unchecked();
        if (&claimed.node, claimed.number) != (node, number) {
            return Err(Error::Misplaced);
        }
        header.verified(fleet, cache)
    }

    /// Gives the record numbers of each source.
    pub(crate) fn check_body(compressed: &[u8], header: &Header) -> Result<Vec<(Name, Span)>, Error> {
        let limit = usize::try_from(header.body.length).unwrap_or(0);
        with_decompressed(compressed, limit, |body| check_runs(body, header)).map_err(|_| Error::BodyMismatch)
    }

    fn check_runs(body: &[u8], header: &Header) -> Result<Vec<(Name, Span)>, Error> {
        let (salt_key, runs) = body::parse(body)?;
        let mut summarizer = Summarizer::new(salt_key);
        let mut sources = alloc::collections::BTreeMap::<Name, Span>::new();
        for run in runs {
            let run = run?;
            let mut numbers = summarizer.add(&run)?;
            if let Some(earlier) = sources.get(&run.source) {
                let follows = earlier.last() + 1 == numbers.first();
                numbers = Span::new(earlier.first(), numbers.last()).filter(|_| follows).ok_or(Error::Malformed)?;
            }
            sources.insert(run.source, numbers);
        }
        if summarizer.summary() != header.body {
            return Err(Error::BodyMismatch);
        }
        Ok(sources.into_iter().collect())
    }
}
