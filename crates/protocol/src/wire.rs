//! The messages between members. `docs/protocol.md` shows the order in which they are sent.

use custos_evidence::audit::{Accusation, Challenge, Invitation, Receipt, Sighting, SignedHead};
use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::enrolment::Enrolment;
use custos_evidence::finding::Finding;
use custos_evidence::header::{BlockId, SignedHeader};
use custos_evidence::keyring::Epoch;
use custos_evidence::lot::Lot;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::reading::{Cause, Unread};
use custos_evidence::register::Edition;
use custos_evidence::repair::RepairOrder;
use custos_evidence::retention::Expiry;
use custos_evidence::{Name, NodeId, Signed, Span, Timestamp, Window, envelope};
use serde::{Deserialize, Serialize};

use crate::coverage::SourcesReport;

pub const PROTOCOL: &str = "/custos/1";
pub const GOSSIP_TOPIC: &str = "custos/1";

/// The limit on every message that holds no block, roster or finding.
pub const MAX_MESSAGE_BYTES: usize = 128 << 10;
/// The limit on a message of notes or findings, one of which may hold a block.
pub const MAX_EVIDENCE_BYTES: usize = MAX_BLOCK_BYTES + (2 << 20);
pub const MAX_GOSSIP_BYTES: usize = 4 << 10;
/// A page ends with the block that brings it to this size.
pub const PAGE_BYTES: usize = 2 << 20;
/// A batch ends with the note that brings it to this size.
pub const NOTES_BYTES: usize = 256 << 10;
pub const MAX_OBSERVATIONS: usize = 1024;
pub const MAX_HOLDINGS: usize = 256;
pub const MAX_RIVALS: usize = 8;
pub const MAX_CHANGES_PER_REPLY: usize = 64;
pub const MAX_TIPS: usize = 1024;
/// A page of hosts ends with the group that brings it to so many.
pub const HOSTS_PER_PAGE: usize = 128;

/// Wraps the first message in each direction, so that whoever has the older roster finds out.
#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<T> {
    pub roster_revision: (u64, u64),
    pub message: T,
}

/// Opens a stream. The reply is a `Result` of the type named here or a [`Denial`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Request {
    /// `Response`, then one frame for each block offered. The auditor answers with a [`Verdict`].
    Challenge(Signed<Challenge>),
    /// The invited auditor's `Signed<Challenge>`. The audit then goes on over the same stream.
    Invite(Signed<Invitation>),
    /// The signed roster, as bytes.
    Roster,
    /// The collector's [`Cursor`]. The node sends a [`NoteBatch`], and the collector its new cursor.
    Notes,
    /// `SignedHead`.
    Head { nonce: [u8; 16] },
    /// [`Holdings`], with receipts that end at block `from` or later.
    Holdings { origin: NodeId, from: u64 },
    /// [`Page`], then one frame for each block.
    Blocks { origin: NodeId, blocks: Span },
    /// [`Dossier`].
    Dossier { origin: NodeId },
    /// `()`. When it has copied what it could, the new holder sends its receipts as a list of `Note`.
    Repair(Signed<RepairOrder>),
    /// As [`Request::Blocks`], for the new holder that the order names.
    Copy { order: Signed<RepairOrder>, blocks: Span },
    /// The sender wants its replicas moved. The reply is the number of logs that still need some of them.
    Leaving,
    /// [`JoinReply`]. It comes from a host that connects with a join token's key.
    Join(Signed<Enrolment>),
    /// `Option<Expiry>`: how far the holder has let this log expire.
    Expiry { origin: NodeId },
    /// [`Page`], then one frame for each block that the holder has under this number. A fork gives several.
    Rivals { origin: NodeId, number: u64 },
    /// [`Dates`].
    Dates { origin: NodeId, window: Window },
    /// [`Neighbours`].
    Neighbours { origin: NodeId, blocks: Span },
    /// `()`. A collector asks a node to keep another holder's expiry as a note.
    KeepExpiry(Box<Expiry>),

    // A member of release 0.1 knows none of the following, and hangs up.
    /// The signed terms, as bytes. None if the member knows of none.
    Terms,
    /// As [`Request::Join`], from a host that can draw lots and encrypt. `epoch` is the one that it was made with.
    JoinAt { enrolment: Signed<Enrolment>, site: Option<Name>, epoch: Option<Epoch> },
    /// `()`. The sender can follow lots, and every block of its log after `head` is in one. To a node it only
    /// opens a connection.
    Greeting { head: u64 },
    /// As [`Request::Invite`], to a rank of the lot that these blocks are in.
    Deliver { lot: Option<Box<Lot>>, blocks: Span },
    /// A list of `Lot`, from the one that has block `from`, for the new holder that the order names.
    Lots { order: Signed<RepairOrder>, from: u64 },
    /// `Result<(), NoRoom>`: whether the node would take more blocks of this log.
    Room { origin: NodeId },
    /// As [`Request::Dossier`], to a collector, with the findings that release 0.1 could not decode.
    WholeDossier { origin: NodeId },
    /// `()`. The reader sends a [`Complaint`], and the collector says whether it has taken it.
    Complain,
    /// `()`, and then `EarlierNotes`: those just before this cursor, or the newest. A collector asks it of a node.
    EarlierNotes { before: Option<Cursor> },
    /// `Option<Vec<Name>>`: who holds these blocks and those next to them, if the collector can say.
    Holders { origin: NodeId, wanted: Wanted },
    /// The signed register, as bytes. None unless the member has a later one than this.
    Register { known: Edition },
    /// `Option<Signed<Pass>>`: the last one of this host, open or closed.
    Pass { name: Name },
    /// `Result<u32, String>`: the generation to make keys for. It comes with the key of a token for a pass.
    NextGeneration { name: Name },
    /// A list of bytes: the signed records that the member has of these versions of the roster, each with its version.
    Changes { versions: Vec<u64> },
    /// `()`. A node tells a collector how its sources are.
    Sources(SourcesReport),
    /// [`DialledBack`]. The member dials the sender anew, at its addresses in the roster.
    DialBack,
    /// `u64`: the node's last block, as soon as that is not `known`, or when the time is over. It is not signed.
    Await { known: u64, patience_ms: u32 },
    /// As [`Request::Blocks`], for a reader that keeps reading. The node records it once an hour, for all logs.
    OngoingRead { origin: NodeId, blocks: Span },
    /// An `Option<Tip>` for each log. Beside each, the reader says up to which block it has decrypted it.
    Tips { checked: Vec<(NodeId, u64)> },
    /// [`HostPage`]: the ephemeral hosts that the collector has heard of, from this group of names on.
    Hosts { enrolled_since: Timestamp, group: u16 },
    /// `()`. The archiver sends an `Archived`, and the holder a `()`.
    Archived,
}

impl Request {
    /// The log that it is about, if that may be a closed host's.
    pub fn origin(&self) -> Option<&NodeId> {
        match self {
            Self::Holdings { origin, .. }
            | Self::Blocks { origin, .. }
            | Self::OngoingRead { origin, .. }
            | Self::Dossier { origin }
            | Self::WholeDossier { origin }
            | Self::Holders { origin, .. }
            | Self::Rivals { origin, .. } => Some(origin),
            Self::Repair(order) | Self::Copy { order, .. } | Self::Lots { order, .. } => {
                Some(&order.unchecked().repair.origin)
            }
            Self::KeepExpiry(expiry) => Some(&expiry.last.unchecked().node),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DialledBack {
    pub result: Result<(), String>,
    /// When the request came, by that member's clock.
    pub time: Timestamp,
}

/// A collector's word on where a log ends. It only tells a reader when to look.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tip {
    pub highest: BlockId,
    /// No block up to this one is still waiting for copies.
    pub settled: u64,
    /// How many findings of misconduct the log's dossier has.
    pub findings: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HostPage {
    /// The latest generation of each, and when that was enrolled.
    pub hosts: Vec<(NodeId, Timestamp)>,
    /// `None` after the last group.
    pub next_group: Option<u16>,
    /// By the collector's clock, before it looked.
    pub time: Timestamp,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Wanted {
    Blocks(Span),
    Window(Window),
}

/// What a reader has found in decrypting a block.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Complaint {
    Proven(Box<Finding>),
    /// The envelope does not give the block's key. That is the reader's word.
    Unreadable {
        header: Box<SignedHeader>,
        envelope: Box<Signed<envelope::Envelope>>,
    },
}

impl Complaint {
    /// `None` if there is nothing to hold against the block.
    pub fn about(unread: &Unread) -> Option<Self> {
        match &unread.cause {
            Cause::NoKey => None,
            Cause::BadBody(finding) => Some(Self::Proven(finding.clone())),
            Cause::BadWrap | Cause::UnknownEpoch => Some(Self::Unreadable {
                header: Box::new(unread.header.signed().clone()),
                envelope: Box::new(unread.envelope.clone()),
            }),
        }
    }
}

/// The roster that lists the new host, or why there is none.
pub type JoinReply = Result<serde_bytes::ByteBuf, String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Denial {
    /// The roster does not give the sender this right.
    NotAllowed,
    Busy,
    /// The receiver cannot do it now, for a reason of its own.
    Unable,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum NoRoom {
    OverQuota,
    DiskFull,
    WritesFail,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub receipts: Receipts,
    /// Asks for another page.
    pub next: Option<Signed<Challenge>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Receipts {
    /// For the blocks that were stored.
    pub held: Option<Signed<Receipt>>,
    /// For blocks that are lost or bad.
    pub lost: Option<Signed<Receipt>>,
}

impl Receipts {
    pub fn iter(&self) -> impl Iterator<Item = &Signed<Receipt>> {
        self.held.iter().chain(&self.lost)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct NoteBatch {
    /// The notes count only if this is where the collector stands.
    pub from: Cursor,
    pub to: Cursor,
    pub notes: Vec<Note>,
    pub observations: Vec<Observation>,
}

/// News that is not worth keeping: if it is lost, the next audit brings it again.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Observation {
    /// The sender audited this node just now.
    Head(SignedHead),
    /// A start or stop header, or one that is flagged rewritten.
    Milestone(SignedHeader),
    /// The sender, as accuser or witness, got no answer.
    Silence(Accusation),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Holdings {
    /// In the order of their last blocks.
    pub receipts: Vec<Signed<Receipt>>,
    /// Where to ask next, if there are more.
    pub more_from: Option<u64>,
    /// The transfers that the holder is serving now.
    pub load: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Page {
    /// How many blocks follow, from the first one asked for. Zero if the holder lacks that one.
    pub count: u32,
    /// With a count of zero: the next block that the holder may have.
    pub next_held: Option<u64>,
}

impl Page {
    /// With a count of zero: the run that the holder lacks, given the block that was asked for.
    pub fn lack_from(&self, asked: u64) -> Option<Span> {
        Span::new(asked, self.next_held.map_or(Span::MAX, |next| next.saturating_sub(1).min(Span::MAX)).max(asked))
    }
}

/// Where a window lies in one log, going by what one holder has.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Dates {
    /// From the first block that the origin dates in the window to the last.
    pub dated_within: Option<Span>,
    /// The highest block that the holder had signed for when the window began, or 0.
    pub signed_before: u64,
    /// The same, when it ended.
    pub signed_by_the_end: u64,
}

/// What a holder has on either side of some blocks.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Neighbours {
    pub below: Option<u64>,
    pub above: Option<u64>,
    /// Where its first receipt for a later block ends.
    pub next_receipt: Option<u64>,
}

/// What a collector or an auditor knows about one log.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Dossier {
    pub highest: Option<Sighting>,
    pub findings: Vec<Finding>,
    /// Findings left out to keep to [`MAX_EVIDENCE_BYTES`].
    pub omitted: u64,
}

impl Dossier {
    /// Keeps as many findings as fit in one message, in the order given.
    pub fn new(highest: Option<Sighting>, all: impl IntoIterator<Item = Finding>) -> Self {
        let mut dossier = Self { highest, ..Self::default() };
        let mut room = MAX_EVIDENCE_BYTES - MAX_MESSAGE_BYTES;
        for finding in all {
            match room.checked_sub(custos_evidence::encoding::encoded_size(&finding)) {
                Some(left) => {
                    room = left;
                    dossier.findings.push(finding);
                }
                None => dossier.omitted += 1,
            }
        }
        dossier
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "gossip is rare")]
pub enum Gossip {
    Unanswered(Accusation),
    /// A start or stop header.
    Milestone(SignedHeader),
    /// Whoever passes this on has that roster, and can be asked for it.
    Roster {
        revision: (u64, u64),
    },
    /// The same for a register.
    Register(Edition),
}
