//! What goes into a machine, and what comes out.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::roster::{Node, Party};
use custos_evidence::spare::Recycled;
use custos_evidence::{Address, PublicKey, SignedRoster};

use super::{ExchangeId, Member};
use crate::wire::{Denial, Gossip, Request};

/// What a job or an exchange gives to the exchange that waits for it, which knows the type.
pub(super) type Value = Box<dyn Any + Send>;

pub enum Event<M: Member> {
    /// `from` is the transport key that the other end proved. The driver numbers the stream.
    Request {
        stream: StreamId,
        from: PublicKey,
        request: Box<Request>,
    },
    /// It counts as a stream, which takes [`StreamOp::PassOn`] or is closed.
    Gossip {
        stream: StreamId,
        gossip: Box<Gossip>,
    },
    /// The end of an [`Action::Ask`], or of a [`StreamOp`] that has a result.
    Stream {
        stream: StreamId,
        result: Result<Received, StreamError>,
    },
    /// It supersedes the one before.
    Roster(Arc<SignedRoster>),
    /// The end of an [`Action::CatchUp`]. A roster that it brought has been passed in before.
    CaughtUp(ExchangeId),
    /// The end of an [`Action::Dial`].
    Dialled(ExchangeId, Result<(), StreamError>),
    JobDone(JobResult<M>),
    Local(M::Local),
    Tick,
}

pub enum Action<M: Member> {
    /// Open a stream and send the request. The reply must begin within `wait`, and gives [`Received::Frame`].
    Ask {
        stream: StreamId,
        purpose: &'static str,
        peer: Peer,
        request: Box<Request>,
        limit: usize,
        wait: Duration,
    },
    /// A stream's operations are carried out in order.
    Stream {
        stream: StreamId,
        op: StreamOp,
    },
    Publish(Box<Gossip>),
    /// Ask some members whether they have a newer roster.
    CatchUp(ExchangeId),
    /// Make a connection of its own to the peer, as a reader would have to, and close it again.
    Dial {
        exchange: ExchangeId,
        peer: Peer,
        wait: Duration,
    },
    Job(Job<M>),
    /// Peers come and go, so this is no news to an operator. The simulator asks whether a fault explains it.
    Failed {
        what: &'static str,
        /// Who was at the other end of the exchange's last stream.
        peer: Option<PublicKey>,
        error: anyhow::Error,
    },
    /// A rule has come into play that most runs never meet. The simulator counts these.
    Exercised(&'static str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum StreamId {
    Incoming(u64),
    Outgoing(u64),
}

/// If a frame cannot be sent, the next operation that has a result gives the error.
#[derive(Debug)]
pub enum StreamOp {
    /// The first answer to a request, encoded.
    Reply(Result<Vec<u8>, Denial>),
    /// Several streams may share a frame.
    Send(Arc<Recycled>),
    /// Gives [`Received::Nothing`] once all has been sent.
    Flush,
    /// Gives [`Received::Frame`]. The frame must begin within `wait`.
    Receive { limit: usize, wait: Duration },
    /// Gives [`Received::Size`], and leaves the frame unread.
    ReceiveSize { limit: usize, wait: Duration },
    /// Gives that frame.
    ReceiveContents { size: usize },
    /// Gives [`Received::Nothing`] once the other end has read all and closed too, or after `wait`.
    Finish { wait: Duration },
    /// Let this gossip travel on.
    PassOn,
    /// The last operation of every stream.
    Close,
}

#[derive(Debug)]
pub enum Received {
    Frame(Vec<u8>),
    Size(usize),
    Nothing,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StreamError {
    #[error("it cannot be reached: {0}")]
    Unreachable(String),
    #[error("it did not answer in time")]
    Timeout,
    #[error("it closed the connection")]
    Closed,
    #[error("it speaks another version of the protocol")]
    Incompatible,
    #[error("it sent {size} bytes, over the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("it sent a malformed message")]
    Malformed,
    #[error("it refused: {0:?}")]
    Denied(Denial),
}

/// A mistake in the code of an exchange, which nothing from outside can cause.
#[derive(Debug, thiserror::Error)]
#[error("a bug: {0}")]
pub struct Bug(pub(super) &'static str);

/// What an exchange gets in place of its child's error, which has been told as [`Action::Failed`] already.
#[derive(Debug, thiserror::Error)]
#[error("{0} failed")]
pub(super) struct ChildFailed(pub(super) &'static str);

/// Someone to dial.
#[derive(Debug, Clone)]
pub struct Peer {
    pub key: PublicKey,
    pub addresses: Vec<Address>,
}

impl From<&Node> for Peer {
    fn from(node: &Node) -> Self {
        Self { key: node.transport_key, addresses: node.addresses.clone() }
    }
}

impl From<&Party> for Peer {
    fn from(party: &Party) -> Self {
        Self { key: party.key, addresses: party.addresses.clone() }
    }
}

/// Work for the enclave, the disk or a spare core. Jobs may run at once, and end in any order.
pub struct Job<M: Member> {
    /// It touches no disk and no block, and takes a few signatures at most. So the driver runs it before it passes in
    /// another event, which spares two wakings of a thread.
    pub is_quick: bool,
    pub(super) exchange: ExchangeId,
    pub(super) brief: M::Brief,
    pub(super) work: JobWork<M>,
}

type JobWork<M> = Box<dyn FnOnce(&mut Work<'_, M>) -> Result<Value> + Send>;

/// What a running job has.
pub struct Work<'a, M: Member> {
    pub host: &'a M::Host,
    pub brief: M::Brief,
}

pub struct JobResult<M: Member> {
    pub(super) exchange: ExchangeId,
    pub(super) brief: M::Brief,
    pub(super) value: Result<Value>,
}

impl<M: Member> Job<M> {
    pub fn run(self, host: &M::Host) -> JobResult<M> {
        let mut work = Work { host, brief: self.brief };
        let value = (self.work)(&mut work);
        JobResult { exchange: self.exchange, brief: work.brief, value }
    }
}
