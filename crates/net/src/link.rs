use std::sync::Arc;
use std::time::Duration;

use custos_evidence::encoding::{decode, encode};
use custos_evidence::{PublicKey, spare};
use custos_protocol::timing;
use custos_protocol::wire::{Denial, Envelope};
use futures::{AsyncReadExt, AsyncWriteExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use crate::busy::{Busy, BusyPeers};
use crate::packing::{Memory, PACKED_SIZES};
use crate::{Error, Net};

/// Once a frame has begun, it may stall for as long as it was waited for, within these bounds. On a crowded link, TCP
/// can starve one stream for some seconds.
const STALLS: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(20));
/// Progress is counted in pieces of this size.
const PIECE_BYTES: usize = 64 << 10;

/// In a frame's length, this bit says that two more bytes of length follow, and then the frame in packed form.
const IS_PACKED: u32 = 1 << 31;

/// A stream to one peer, in frames: a length as four big-endian bytes, then that many bytes.
pub struct Link {
    stream: libp2p::Stream,
    peer: PublicKey,
    pub(crate) roster_revision: (u64, u64),
    /// Counts an incoming stream against its peer's limit for as long as it lives.
    pub(crate) permit: Option<OwnedSemaphorePermit>,
    sent: Memory,
    received: Memory,
    /// Of the frame whose size was received last.
    is_packed: bool,
    longest_stall: Duration,
    _keeps_the_connection: Busy,
    transfers: Arc<BusyPeers>,
    /// Once it has carried more than a piece. It lasts until the end, since some of that may still be in a buffer.
    transfer: Option<Busy>,
    /// Of all frames so far, in both directions, as they were packed.
    bytes: usize,
}

impl Link {
    pub(crate) fn new(stream: libp2p::Stream, peer: PublicKey, net: &Net) -> Self {
        let (sent, received) = Default::default();
        Self {
            stream,
            peer,
            roster_revision: net.roster_revision(),
            permit: None,
            sent,
            received,
            is_packed: false,
            longest_stall: STALLS.0,
            _keeps_the_connection: net.links.begin(peer),
            transfers: Arc::clone(&net.transfers),
            transfer: None,
            bytes: 0,
        }
    }

    /// The transport key that the other end proved in the handshake.
    pub fn peer(&self) -> &PublicKey {
        &self.peer
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The first answer to a request.
    pub async fn reply<T: Serialize>(&mut self, message: Result<T, Denial>) -> Result<(), Error> {
        self.send(&Envelope { roster_revision: self.roster_revision, message }).await
    }

    /// As [`Link::reply`], for a message that is encoded already.
    pub(crate) async fn reply_with_bytes(&mut self, reply: Result<Vec<u8>, Denial>) -> Result<(), Error> {
        let message = reply.as_ref().map(|_| ()).map_err(|denial| *denial);
        let mut frame = encode(&Envelope { roster_revision: self.roster_revision, message });
        frame.extend(reply.unwrap_or_default());
        self.send_bytes(&frame).await
    }

    pub async fn deny(&mut self, denial: Denial) -> Result<(), Error> {
        self.reply::<()>(Err(denial)).await
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        self.send_bytes(&encode(message)).await
    }

    pub async fn send_bytes(&mut self, bytes: &[u8]) -> Result<(), Error> {
        // The length goes out with the first bytes, so that a short message is one packet.
        let (size, (first, rest)) = (bytes.len() as u32, bytes.split_at(bytes.len().min(8 << 10)));
        let (opening, rest) = match self.sent.pack(bytes) {
            Some(it) => {
                ([&(size | IS_PACKED).to_be_bytes()[..], &(it.len() as u16).to_be_bytes(), &it].concat(), &[][..])
            }
            None => ([&size.to_be_bytes(), first].concat(), rest),
        };
        self.sent.remember(bytes);
        self.count(opening.len() + rest.len());
        let write = async {
            // So a peer that stops reading is given up long before a large frame is due.
            for piece in [opening.as_slice()].into_iter().chain(rest.chunks(4 * PIECE_BYTES)) {
                within(timing::WORK + timing::transfer(piece.len()), self.stream.write_all(piece)).await?;
            }
            self.stream.flush().await.map_err(|_| Error::Closed)
        };
        timeout(timing::WORK + timing::slowest_transfer(bytes.len()), write).await.map_err(|_| Error::Timeout)?
    }

    /// The frame must begin within `wait`, and then keep to the minimum rate.
    pub async fn receive<T: Serialize + DeserializeOwned>(&mut self, limit: usize, wait: Duration) -> Result<T, Error> {
        decode(&self.receive_bytes(limit, wait).await?).map_err(|_| Error::Malformed)
    }

    pub async fn receive_bytes(&mut self, limit: usize, wait: Duration) -> Result<Vec<u8>, Error> {
        let size = self.receive_size(limit, wait).await?;
        self.receive_contents(size).await
    }

    /// The first half of [`Link::receive_bytes`], for a caller that budgets its memory.
    pub async fn receive_size(&mut self, limit: usize, wait: Duration) -> Result<usize, Error> {
        let mut size = [0; 4];
        within(wait, self.stream.read_exact(&mut size)).await?;
        self.longest_stall = wait.clamp(STALLS.0, STALLS.1);
        self.is_packed = u32::from_be_bytes(size) & IS_PACKED != 0;
        match (u32::from_be_bytes(size) & !IS_PACKED) as usize {
            size if size > limit => Err(Error::TooLarge { size, limit }),
            size if self.is_packed && !PACKED_SIZES.contains(&size) => Err(Error::Malformed),
            size => Ok(size),
        }
    }

    pub async fn receive_contents(&mut self, size: usize) -> Result<Vec<u8>, Error> {
        let frame = if self.is_packed {
            let mut length = [0; 2];
            within(self.longest_stall, self.stream.read_exact(&mut length)).await?;
            let packed = self.read(u16::from_be_bytes(length).into()).await?;
            self.received.unpack(&packed, size).ok_or(Error::Malformed)?
        } else {
            self.read(size).await?
        };
        self.received.remember(&frame);
        Ok(frame)
    }

    async fn read(&mut self, size: usize) -> Result<Vec<u8>, Error> {
        self.count(size);
        let mut bytes = spare::zeroed(size);
        let due = Instant::now() + self.longest_stall + timing::slowest_transfer(size);
        // Piece by piece, so that a peer that stalls is given up at once and not when the whole frame is due.
        for piece in bytes.chunks_mut(PIECE_BYTES) {
            let wait = (self.longest_stall + timing::transfer(piece.len())).min(due - Instant::now());
            within(wait, self.stream.read_exact(piece)).await?;
        }
        Ok(bytes)
    }

    fn count(&mut self, bytes: usize) {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > PIECE_BYTES {
            self.transfer.get_or_insert_with(|| self.transfers.begin(self.peer));
        }
    }

    /// Waits until the other end has read everything and closed too.
    pub async fn finish(mut self, wait: Duration) {
        self.close(wait).await;
    }

    pub(crate) async fn close(&mut self, wait: Duration) {
        let close = async {
            self.stream.close().await?;
            self.stream.read(&mut [0]).await
        };
        let _ = within(wait, close).await;
    }
}

async fn within<T>(wait: Duration, io: impl Future<Output = std::io::Result<T>>) -> Result<T, Error> {
    timeout(wait, io).await.map_err(|_| Error::Timeout)?.map_err(|_| Error::Closed)
}
