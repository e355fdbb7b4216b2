//! The call interface: everything that crosses between host and enclave.

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use custos_evidence::audit::{Challenge, Custody, Invitation, Offer, Receipt, Response, SignedHead};
use custos_evidence::body::SaltKey;
use custos_evidence::enrolment::Enrolment;
use custos_evidence::envelope::{BodyKey, Envelope, Nonce};
use custos_evidence::header::{BlockId, Flags, Header, SignedHeader};
use custos_evidence::keyring::Epoch;
use custos_evidence::lot::Lot;
use custos_evidence::pass::Pass;
use custos_evidence::roster::{Backend, Role};
use custos_evidence::{Address, Digest, Name, NodeId, PublicKey, Signed, SignedRoster, Span, Timestamp};
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};

use crate::Sealed;

/// Declares each call once, and derives its [`Request`], its [`Reply`] and its typed method of [`Gate`].
macro_rules! calls {
    ($($(#[$doc:meta])* $variant:ident = $method:ident($($argument:ident: $type:ty),*) -> $reply:ty;)*) => {
        #[derive(Debug, Clone, Serialize, Deserialize)]
        #[serde(bound(deserialize = "'de: 'a"))]
        pub enum Request<'a> {
            $($variant { $($argument: $type),* },)*
        }

        #[derive(Debug, Clone, Serialize, Deserialize)]
        pub enum Reply {
            $($variant($reply),)*
        }

        /// The host's way into an enclave.
        ///
        /// `create` runs once in a node's life. Each run then begins with `start`, and repeats `append`, `commit`
        /// and `confirm`. If the commit's header is flagged encrypted, `body_key` and `sign_envelope` come before
        /// `confirm`. The calls for audits may come between any two of these, once `set_roster` has succeeded.
        pub trait Gate {
            fn call(&mut self, request: Request<'_>) -> Result<Reply, Refusal>;

            /// As `set_roster`, for a roster that the host has checked already. Behind a boundary it is checked again.
            fn take_roster(&mut self, roster: &SignedRoster) -> Result<(), Refusal> {
                self.set_roster(Bytes::new(&roster.encoded))?;
                if !roster.encoded_terms.is_empty() {
                    self.set_terms(Bytes::new(&roster.encoded_terms))?;
                }
                if !roster.encoded_register.is_empty() {
                    self.set_register(Bytes::new(&roster.encoded_register))?;
                }
                let mut closed = roster.fleet.hosts().filter(|host| !host.node.is_active());
                closed.try_for_each(|host| self.recall(host.pass.clone()))
            }

            $(
                $(#[$doc])*
                #[allow(clippy::extra_unused_lifetimes, reason = "only some calls borrow")]
                fn $method<'a>(&mut self, $($argument: $type),*) -> Result<$reply, Refusal> {
                    match self.call(Request::$variant { $($argument),* })? {
                        Reply::$variant(reply) => Ok(reply),
                        _ => Err(Refusal::Platform("the enclave answered another call".into())),
                    }
                }
            )*
        }
    };
}

calls! {
    Backend = backend() -> Backend;
    /// Makes a node's keys and gives them back sealed, with a report on them if a quoting enclave is described. No
    /// other call makes a report, so a quote shows that the keys were born here.
    Create = create(identity: Identity, quoting_target: Option<&'a Bytes>) -> Created;
    /// Opens sealed state and begins a boot. The first block that follows is its start block.
    Start = start(sealed: &'a Bytes) -> Started;
    /// Checks the roster's signature, and refuses one older than any seen before.
    SetRoster = set_roster(roster: &'a Bytes) -> ();
    /// Hashes records into the open block, and gives the numbers that they got.
    Append = append(batch: Batch<'a>) -> Span;
    /// Signs the open block, and opens the next. The host may ask for `STOP`, `CLOSED`, `DROPPED` and `REWRITTEN`, and
    /// in a start block for `RECOVERED`.
    Commit = commit(flags: Flags) -> Committed;
    /// Says that the committed block and its state are durable. Its keys are erased, and it becomes the head.
    Confirm = confirm() -> ();
    /// Seals the state again, to keep the receipts that came since the last commit.
    Reseal = reseal() -> Sealed;
    Progress = progress() -> Progress;
    /// The blocks that this challenge's auditor should get.
    Due = due(challenge: Signed<Challenge>) -> Option<Span>;
    /// Signs a response. The offer may hold fewer blocks than are due, but it cannot skip any. Under lots, a node with
    /// a seat may be offered any blocks of closed lots.
    Respond = respond(challenge: Signed<Challenge>, offer: Offer, time: Timestamp) -> Response;
    /// Signs the head for a reader or a collector.
    SignHead = sign_head(nonce: [u8; 16], time: Timestamp) -> SignedHead;
    /// Counts an auditor's receipt towards the watermark, if that auditor was offered the blocks.
    TakeReceipt = take_receipt(receipt: Signed<Receipt>) -> ();
    /// Draws as many auditors as the head still needs, and invites them.
    Invite = invite() -> Signed<Invitation>;
    /// Draws the targets of one round.
    DrawRound = draw_round() -> Vec<NodeId>;
    SignChallenge = sign_challenge(target: NodeId, known: Option<BlockId>) -> Signed<Challenge>;
    /// Signs for blocks that came with `head`, and that the host has verified and stored.
    SignReceipt = sign_receipt(head: Header, blocks: Span, custody: Custody, time: Timestamp) -> Signed<Receipt>;
    /// As `invite`, for an urgent block that may lie below the head.
    InviteFor = invite_for(block: u64) -> Signed<Invitation>;
    /// Checks the terms that go with the last roster.
    SetTerms = set_terms(terms: &'a Bytes) -> ();
    /// Closes the open lot, and gives the block that has to be durable first. If that block's commit is stuck, the
    /// blocks before it are revealed at once.
    CloseLot = close_lot(is_commit_stuck: bool) -> u64;
    /// Forgets the lots that end at this block or before, and gives the others.
    ClosedLots = closed_lots(forget_up_to: u64) -> ClosedLots;
    /// What `holder` is still to sign for of these blocks.
    Lacked = lacked_by(holder: NodeId, blocks: Span) -> Option<Span>;
    /// For the block after the last durable one. After a crash it opens what was written of that block.
    BodyKey = body_key() -> Keying;
    /// Wraps the committed block's key, and signs for this ciphertext. It does so once.
    SignEnvelope = sign_envelope(ciphertext_hash: Digest) -> Signed<Envelope>;
    /// Checks the register that goes with the last roster and terms.
    SetRegister = set_register(register: &'a Bytes) -> ();
    /// Checks the pass of a closed host, so that its blocks can be signed for in a repair.
    Recall = recall(pass: Signed<Pass>) -> ();
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Keying {
    pub key: BodyKey,
    /// Fresh in each call.
    pub nonce: Nonce,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ClosedLots {
    /// Oldest first.
    pub lots: Vec<Lot>,
    /// No block up to this one is in the open lot.
    pub up_to: u64,
}

/// What the operator chooses for a new node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Identity {
    pub fleet: Digest,
    pub node: NodeId,
    pub role: Role,
    pub addresses: Vec<Address>,
    pub transport_key: PublicKey,
    /// What it encrypts to until it has the fleet's terms.
    pub epoch: Option<Epoch>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Created {
    pub enrolment: Signed<Enrolment>,
    pub report: Option<ByteBuf>,
    pub sealed: Sealed,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Started {
    pub fleet: Digest,
    pub node: NodeId,
    pub boot: u64,
    /// No shutdown sealed this state.
    pub unclean: bool,
    pub last_header: Option<SignedHeader>,
}

/// Records from one source, laid out as in a run of the body.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Batch<'a> {
    pub source: Name,
    pub time: Timestamp,
    #[serde(with = "serde_bytes")]
    pub lengths: &'a [u8],
    #[serde(with = "serde_bytes")]
    pub data: &'a [u8],
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Committed {
    /// Must not leave the host before `sealed` is durable.
    pub header: SignedHeader,
    pub salt_key: SaltKey,
    pub sealed: Sealed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The number of the last durable block.
    pub head: u64,
    pub watermark: u64,
    pub pending: u64,
    /// Each source's durable records.
    pub sources: Vec<(Name, u64)>,
    /// The epoch that the next block is encrypted to.
    pub epoch: Option<u32>,
    /// The durable blocks that were not encrypted.
    pub plain_blocks: Vec<Span>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the enclave cannot take this call now")]
    OutOfOrder,
    #[error("the state was sealed by a newer enclave, by another signer's or on another host, or it is damaged")]
    CannotUnseal,
    #[error("this node is not in the roster")]
    NotEnrolled,
    #[error("the roster is older than one that this node has already seen")]
    StaleRoster,
    #[error("this node already has {} sources, which is the limit; use one of them", crate::MAX_SOURCES)]
    TooManySources,
    #[error("the block key has no period left; the node needs a new key generation")]
    KeyExhausted,
    #[error("the enclave is gone, with all that it held")]
    Lost,
    #[error("the enclave crashed")]
    Crashed,
    #[error("{0}")]
    Invalid(String),
    #[error("the platform failed: {0}")]
    Platform(String),
    #[error("this node has left the fleet, and its log is closed; `custos-node recover` begins a new one")]
    Left,
}

impl From<custos_evidence::Error> for Refusal {
    fn from(error: custos_evidence::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}
