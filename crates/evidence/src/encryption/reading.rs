//! What a reader makes of a stored block.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::block::{VerifiedBlock, verify_header_at};
use crate::block_key::ChainCache;
use crate::envelope::{BodyKey, EncryptedBody, Envelope};
use crate::finding::Finding;
use crate::header::{Header, SignedHeader};
use crate::keyring::Keyring;
use crate::stored::{self, StoredBlock};
use crate::wrap::UnwrapKey;
use crate::{Error, Fleet, NodeId, SecretKey, Signed, Verified};

/// The epochs that one reader can open.
#[derive(Default)]
pub struct ReadKeys {
    listed: BTreeMap<u32, UnwrapKey>,
    /// Of keyrings that the fleet has given up. Their numbers may have been used again.
    replaced: Vec<(u32, UnwrapKey)>,
}

/// A block that its node has signed.
#[derive(Debug)]
pub enum Reading {
    Block(Box<VerifiedBlock>),
    Unread(Box<Unread>),
}

/// No other holder's copy would do better.
#[derive(Debug)]
pub struct Unread {
    pub header: Verified<SignedHeader>,
    pub envelope: Signed<Envelope>,
    pub cause: Cause,
}

#[derive(Debug)]
pub enum Cause {
    /// The keyring has the epoch, but not for this reader. It says nothing against the node.
    NoKey,
    /// The keyring that this reader has does not list the epoch.
    UnknownEpoch,
    /// The envelope does not give the block's key. Only readers can confirm that.
    BadWrap,
    /// The key is the right one, and the text is not what the header says.
    BadBody(Box<Finding>),
}

impl ReadKeys {
    pub fn of(reader: &SecretKey, fleet: &Fleet) -> Result<Self, Error> {
        let listed = fleet.keyring().map(|keyring| keyring.keys_of(reader)).transpose()?.unwrap_or_default();
        Ok(Self { listed, replaced: Vec::new() })
    }

    pub fn add_replaced(&mut self, reader: &SecretKey, keyring: &Keyring) -> Result<(), Error> {
        self.replaced.extend(keyring.keys_of(reader)?);
        Ok(())
    }

    /// Fails unless `encoded` is block `number` of `node`, as that node signed it.
    pub fn read(
        &self,
        encoded: &[u8],
        node: &NodeId,
        number: u64,
        fleet: &Fleet,
        cache: &mut ChainCache,
    ) -> Result<Reading, Error> {
        if !stored::is_encrypted(encoded) {
            return Ok(Reading::Block(Box::new(VerifiedBlock::verify(encoded, node, number, fleet, cache)?)));
        }
        let StoredBlock { header, body: stored_body } = StoredBlock::decode(encoded)?;
        let header = verify_header_at(header, node, number, fleet, cache)?;
        let body = EncryptedBody::verify(stored_body, &header)?;
        let cause = match self.key_in(body.envelope.unchecked(), fleet) {
            Err(cause) => cause,
            Ok(key) => match decrypt(&header, &body, &key) {
                Some(block) => return Ok(Reading::Block(Box::new(block))),
                None => {
                    let finding = Finding::BadBody { header: header.signed().clone(), body: stored_body.into(), key };
                    Cause::BadBody(Box::new(finding))
                }
            },
        };
        Ok(Reading::Unread(Box::new(Unread { header, envelope: body.envelope, cause })))
    }

    fn key_in(&self, envelope: &Envelope, fleet: &Fleet) -> Result<BodyKey, Cause> {
        let mut replaced = self.replaced.iter().filter(|(epoch, _)| *epoch == envelope.epoch);
        if let Some(key) = replaced.find_map(|(_, epoch_key)| envelope.open(epoch_key)) {
            return Ok(key);
        }
        fleet.keyring().and_then(|keyring| keyring.epoch(envelope.epoch)).ok_or(Cause::UnknownEpoch)?;
        envelope.open(self.listed.get(&envelope.epoch).ok_or(Cause::NoKey)?).ok_or(Cause::BadWrap)
    }
}

impl Reading {
    pub fn header(&self) -> &Header {
        match self {
            Self::Block(block) => block.header(),
            Self::Unread(unread) => &unread.header,
        }
    }
}

/// `None` if the body is not the one that the header describes.
pub(crate) fn decrypt(
    header: &Verified<SignedHeader>,
    body: &EncryptedBody<'_>,
    key: &BodyKey,
) -> Option<VerifiedBlock> {
    VerifiedBlock::of(header.clone(), &key.decrypt(body.ciphertext)?).ok()
}
