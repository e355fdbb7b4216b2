//! Evidence against a node. All of it rests on that node's own signature, so nobody can be framed.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::audit::{Challenge, Loss, Offer, Response, Sighting, SignedHead};
use crate::block::{MAX_BLOCK_BYTES, check_size, transfer_digest};
use crate::block_key::ChainCache;
use crate::envelope::{BodyKey, EncryptedBody};
use crate::header::{Flags, Header, SignedHeader};
use crate::stored::{self, IntactBlock};
use crate::{Error, Fleet, NodeId, Span, Statement, Timestamp, reading};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finding {
    /// The response vouches for these bytes as block `number`, and they fail verification.
    BadBlock {
        response: Response,
        number: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// The response declares blocks lost.
    Loss(Response),
    /// Two headers that cannot belong to one log.
    Conflict(Sighting, Sighting),
    /// A head below the header that its challenge quoted.
    Regression { quoted: Sighting, challenge: Challenge, head: SignedHead },
    /// A start block flagged unclean.
    UncleanStart(SignedHeader),
    /// A block flagged as telling of dropped records.
    Dropped(SignedHeader),
    /// The envelope names this key, and with it the body is not the one that the header describes. The key opens no
    /// other block.
    BadBody {
        header: SignedHeader,
        #[serde(with = "serde_bytes")]
        body: Vec<u8>,
        key: BodyKey,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Tampered,
    Missing,
    Fork,
    UncleanRestart,
    RecordsDropped,
    SourceRewritten,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tampered => "tampered",
            Self::Missing => "missing",
            Self::Fork => "fork",
            Self::UncleanRestart => "unclean-restart",
            Self::RecordsDropped => "records-dropped",
            Self::SourceRewritten => "source-rewritten",
        }
    }

    /// The other kinds are what an honest node says of itself and its sources.
    pub fn is_misconduct(self) -> bool {
        matches!(self, Self::Tampered | Self::Missing | Self::Fork)
    }
}

/// What a verified [`Finding`] shows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proven {
    pub kind: Kind,
    pub node: NodeId,
    pub blocks: Span,
    pub detail: String,
    /// When the node signed what shows it, by its own clock.
    pub time: Timestamp,
}

impl Finding {
    /// What a header's own flags admit.
    pub fn admitted_by(header: &SignedHeader) -> impl Iterator<Item = Self> {
        let flags = header.unchecked().flags;
        let unclean = flags.has(Flags::UNCLEAN).then(|| Self::UncleanStart(header.clone()));
        unclean.into_iter().chain(flags.has(Flags::DROPPED).then(|| Self::Dropped(header.clone())))
    }

    /// The node that it is about, before any check.
    pub fn accused(&self) -> &NodeId {
        match self {
            Self::BadBlock { response, .. } | Self::Loss(response) => &response.head.unchecked().header.node,
            Self::Conflict(sighting, _) | Self::Regression { quoted: sighting, .. } => &sighting.unchecked().node,
            Self::UncleanStart(header) | Self::Dropped(header) | Self::BadBody { header, .. } => {
                &header.unchecked().node
            }
        }
    }

    /// Whether only a release that knows of encryption can check it.
    pub fn is_of_version_2(&self) -> bool {
        match self {
            Self::BadBlock { bytes, .. } => stored::is_encrypted(bytes),
            other => matches!(other, Self::BadBody { .. }),
        }
    }

    fn time(&self) -> Timestamp {
        match self {
            Self::BadBlock { response: Response { head, .. }, .. }
            | Self::Loss(Response { head, .. })
            | Self::Regression { head, .. } => head.unchecked().time,
            Self::Conflict(one, other) => one.unchecked().body.latest.max(other.unchecked().body.latest),
            Self::UncleanStart(header) | Self::Dropped(header) | Self::BadBody { header, .. } => {
                header.unchecked().body.latest
            }
        }
    }

    /// For a fork, the nonces of the two boots. They tell one fork from another, whichever headers show it.
    pub fn forked_boots(&self) -> Option<[[u8; 16]; 2]> {
        let (one, other) = match self {
            Self::Conflict(one, other) => (one.unchecked().boot.nonce, other.unchecked().boot.nonce),
            Self::Regression { quoted, head, .. } => {
                (quoted.unchecked().boot.nonce, head.unchecked().header.boot.nonce)
            }
            _ => return None,
        };
        Some([one.min(other), one.max(other)])
    }

    pub fn verify(&self, fleet: &Fleet, cache: &mut ChainCache) -> Result<Proven, Error> {
        let shown = match self {
            Self::BadBlock { response, number, bytes } => bad_block(response, *number, bytes, fleet, cache)?,
            Self::BadBody { header, body, key } => bad_body(header, body, key, fleet, cache)?,
            Self::Loss(response) => {
                response.verify(fleet, cache)?;
                match response.offer {
                    Offer::Lost { blocks, loss } => Some((Kind::Missing, Some(blocks), describe_loss(loss).into())),
                    _ => None,
                }
            }
            Self::Conflict(one, other) => {
                let (one, other) = (one.verify(fleet, cache)?, other.verify(fleet, cache)?);
                let (low, high) = (one.number.min(other.number), one.number.max(other.number));
                let detail = if low == high {
                    format!("it signed two different blocks numbered {low}")
                } else {
                    format!("it signed blocks {low} and {high}, which cannot belong to one log")
                };
                one.conflicts_with(other).then_some((Kind::Fork, Span::new(low, high), detail))
            }
            Self::Regression { quoted, challenge, head } => {
                let (quoted, head) = (quoted.verify(fleet, cache)?, head.verify(fleet, cache)?);
                let (now, before) = (head.header.number, quoted.number);
                let regressed = quoted.node == head.header.node
                    && challenge.known == Some(quoted.id())
                    && head.challenge == challenge.digest()
                    && now < before;
                let detail = format!("it had signed block {before}, and later said that its log ends at block {now}");
                regressed.then_some((Kind::Fork, Span::new(now + 1, before), detail))
            }
            Self::UncleanStart(header) => {
                let header = header.verify(fleet, cache)?;
                return unclean_start(header).ok_or_else(does_not_show);
            }
            Self::Dropped(header) => {
                let header = header.verify(fleet, cache)?;
                let detail = "a source lost records before they could be sealed; `fetch` says which, how many and why";
                header
                    .flags
                    .has(Flags::DROPPED)
                    .then(|| (Kind::RecordsDropped, Span::single(header.number), detail.into()))
            }
        };
        match shown {
            Some((kind, Some(blocks), detail)) => {
                Ok(Proven { kind, node: self.accused().clone(), blocks, detail, time: self.time() })
            }
            _ => Err(does_not_show()),
        }
    }
}

/// Whether a block that fails in this way counts against the node that vouched for it.
pub fn is_tampering(error: &Error) -> bool {
    !matches!(error, Error::NewerFormat(_) | Error::UnknownNode(_) | Error::PastClosing(_) | Error::Decrypted)
}

/// `header` has been verified.
pub(crate) fn unclean_start(header: &Header) -> Option<Proven> {
    let blocks = Span::single(header.number).filter(|_| header.flags.has(Flags::UNCLEAN))?;
    let detail =
        format!("boot {} followed no clean stop; records that were not yet committed may be lost", header.boot.number);
    Some(Proven { kind: Kind::UncleanRestart, node: header.node.clone(), blocks, detail, time: header.body.latest })
}

/// What a verified header admits of a followed file. It is no [`Finding`], since members that cannot decode one of a new
/// kind would refuse all notes and evidence that came with it. The header itself is the proof.
pub fn source_rewritten(header: &Header) -> Option<Proven> {
    let blocks = Span::single(header.number).filter(|_| header.flags.has(Flags::REWRITTEN))?;
    let detail = "lines that it had sealed were changed in a file; `fetch` names the file, and `diff` the lines".into();
    Some(Proven { kind: Kind::SourceRewritten, node: header.node.clone(), blocks, detail, time: header.body.latest })
}

fn does_not_show() -> Error {
    Error::invalid("it does not show what it claims")
}

fn bad_block(
    response: &Response,
    number: u64,
    bytes: &[u8],
    fleet: &Fleet,
    cache: &mut ChainCache,
) -> Result<Option<(Kind, Option<Span>, String)>, Error> {
    let head = response.verify(fleet, cache)?;
    let Offer::Blocks { first, digests } = &response.offer else { return Ok(None) };
    let vouched = number.checked_sub(*first).and_then(|index| digests.get(usize::try_from(index).ok()?));
    if bytes.len() > MAX_BLOCK_BYTES || vouched != Some(&transfer_digest(bytes)) {
        return Ok(None);
    }
    let fault = IntactBlock::verify(bytes, &head.header.node, number, fleet, cache).err().filter(is_tampering);
    Ok(fault.map(|fault| (Kind::Tampered, Span::single(number), format!("it vouched for block {number}, but {fault}"))))
}

fn bad_body(
    header: &SignedHeader,
    body: &[u8],
    key: &BodyKey,
    fleet: &Fleet,
    cache: &mut ChainCache,
) -> Result<Option<(Kind, Option<Span>, String)>, Error> {
    check_size(body)?;
    let header = header.clone().verified(fleet, cache)?;
    let body = EncryptedBody::verify(body, &header)?;
    let is_bad = body.envelope.unchecked().key_hash == key.hash() && reading::decrypt(&header, &body, key).is_none();
    let detail = format!("what it encrypted as block {} is not what it signed", header.number);
    Ok(is_bad.then_some((Kind::Tampered, Span::single(header.number), detail)))
}

fn describe_loss(loss: Loss) -> &'static str {
    match loss {
        Loss::Gone => "it declared committed blocks gone from its disk before they were replicated",
        Loss::Damaged => "it declared committed blocks changed on its disk before they were replicated",
    }
}
