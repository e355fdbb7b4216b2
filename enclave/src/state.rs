//! The sealed state: all that a Logger remembers between boots.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use custos_evidence::block_key::BlockKey;
use custos_evidence::encoding::{Version, decode_versioned, encode_secret};
use custos_evidence::enrolment::Enrolment;
use custos_evidence::envelope::BodyKey;
use custos_evidence::header::SignedHeader;
use custos_evidence::roster::MAX_ADDRESSES;
use custos_evidence::{Digest, Name, NodeId, SecretKey, Signed, Span};
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};
use zeroize::Zeroizing;

use crate::encryption::{Encryption, PlainBlocks};
use crate::lots::{Lots, OpenLot};
use crate::platform::random;
use crate::{Created, Identity, Platform, Refusal, Sealed, Watermark};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct State {
    version: Version<2>,
    pub(crate) fleet: Digest,
    pub(crate) node: NodeId,
    pub(crate) identity_seed: Zeroizing<[u8; 32]>,
    pub(crate) roster_revision: (u64, u64),
    pub(crate) watermark: Watermark,
    pub(crate) chain: Chain,
    pub(crate) lots: Lots,
    pub(crate) encryption: Encryption,
}

/// The part that changes with each commit.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Chain {
    /// At the period of the block after `last_header`.
    pub(crate) key: BlockKey,
    pub(crate) last_header: Option<SignedHeader>,
    /// Each source's records up to and including that block.
    pub(crate) sources: BTreeMap<Name, u64>,
    pub(crate) open_lot: OpenLot,
    /// Of the block after `last_header`. It is sealed before it is used, so that a crash leaves no unsigned body unreadable.
    pub(crate) body_key: BodyKey,
    pub(crate) plain_blocks: PlainBlocks,
}

/// As release 0.1 sealed it, without lots and encryption.
#[derive(Serialize, Deserialize)]
struct FirstState {
    version: Version<1>,
    fleet: Digest,
    node: NodeId,
    identity_seed: Zeroizing<[u8; 32]>,
    roster_revision: (u64, u64),
    watermark: Watermark,
    key: BlockKey,
    last_header: Option<SignedHeader>,
    sources: BTreeMap<Name, u64>,
}

impl FirstState {
    fn migrate(self, platform: &mut impl Platform) -> Result<State, Refusal> {
        let Self { fleet, node, identity_seed, roster_revision, watermark, key, last_header, sources, .. } = self;
        let so_far = last_header.as_ref().and_then(|last| Span::new(1, last.unchecked().number));
        let chain = Chain {
            last_header,
            sources,
            plain_blocks: PlainBlocks(Vec::from_iter(so_far)),
            ..Chain::begin(key, platform)?
        };
        let (lots, encryption) = Default::default();
        Ok(State { version: Version, fleet, node, identity_seed, roster_revision, watermark, chain, lots, encryption })
    }
}

impl Chain {
    fn begin(key: BlockKey, platform: &mut impl Platform) -> Result<Self, Refusal> {
        Ok(Self {
            key,
            last_header: None,
            sources: BTreeMap::new(),
            open_lot: OpenLot::default(),
            body_key: BodyKey(Zeroizing::new(random(platform)?)),
            plain_blocks: PlainBlocks::default(),
        })
    }
}

impl State {
    /// The certificates stay outside the seal, so that a host need not write them anew with each block.
    pub(crate) fn seal(&self, platform: &mut impl Platform) -> Result<Sealed, Refusal> {
        let mut secret = self.clone();
        let certificates = secret.chain.key.detach_certificates();
        let public = Sealed::public_part(&certificates);
        let secret = Sealed(platform.seal(&encode_secret(&(&secret, Digest::of(&[&public]))))?);
        Ok(Sealed([&secret[..], &public].concat()))
    }

    pub(crate) fn unseal(sealed: &[u8], platform: &mut impl Platform) -> Result<Self, Refusal> {
        let (secret, public) = Sealed::split(sealed);
        let plain = platform.unseal(secret)?;
        if public.is_empty() {
            return Ok(match plain.first() {
                Some(1) => decode_versioned::<FirstState>(&plain)?.migrate(platform)?,
                _ => decode_versioned(&plain)?,
            });
        }
        let (mut state, digest) = decode_versioned::<(Self, Digest)>(&plain)?;
        if digest != Digest::of(&[public]) {
            return Err(Refusal::CannotUnseal);
        }
        state.chain.key.attach_certificates(public)?;
        Ok(state)
    }

    /// At the last durable block.
    pub(crate) fn close_lot(&mut self) {
        self.reveal_lot();
        self.chain.open_lot.erase();
    }

    /// Signs a closing at the last durable block, and keeps the key.
    pub(crate) fn reveal_lot(&mut self) {
        let last = self.chain.last_header.as_ref().map(SignedHeader::unchecked);
        self.lots.add(last.and_then(|last| self.chain.open_lot.ending_with(last)));
    }
}

/// The Logger's initialization phase.
pub(crate) fn create(
    identity: Identity,
    quoting_target: Option<&Bytes>,
    platform: &mut impl Platform,
) -> Result<Created, Refusal> {
    if identity.addresses.len() > MAX_ADDRESSES {
        return Err(Refusal::Invalid("a node has too many addresses".into()));
    }
    let identity_seed = Zeroizing::new(random(platform)?);
    let identity_key = SecretKey::from_seed(&identity_seed);
    let (period_zero, block_key) = BlockKey::generate(&Zeroizing::new(random(platform)?));
    let key = period_zero.next().ok_or(Refusal::KeyExhausted)?;
    let chain = Chain::begin(key, platform)?;
    let Identity { fleet, node, role, addresses, transport_key, epoch } = identity;
    // With a key that nothing can be wrapped to, the node could commit nothing.
    epoch.map(|epoch| epoch.key.wrap(&Zeroizing::default(), &[], &Zeroizing::default())).transpose()?;
    let state = State {
        version: Version,
        fleet,
        node: node.clone(),
        identity_seed,
        roster_revision: (0, 0),
        watermark: Watermark::default(),
        chain,
        lots: Lots::default(),
        encryption: Encryption::until_enrolled(epoch),
    };
    let enrolment = Enrolment {
        fleet,
        node,
        role,
        backend: platform.backend(),
        addresses,
        transport_key,
        identity_key: identity_key.public(),
        block_key,
    };
    let report = quoting_target.map(|target| platform.report(target, &enrolment.report_data())).transpose()?;
    Ok(Created {
        enrolment: Signed::new(enrolment, &identity_key),
        report: report.map(ByteBuf::from),
        sealed: state.seal(platform)?,
    })
}
