use std::time::Duration;

use custos_evidence::PublicKey;
use custos_evidence::encoding::{decode, encode};
use custos_protocol::timing;
use custos_protocol::wire::{Denial, Envelope};
use futures::{AsyncReadExt, AsyncWriteExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::Error;

/// Once a frame has begun, this much is allowed on top of the minimum rate.
const FRAME_SLACK: Duration = Duration::from_secs(3);

/// A stream to one peer, in frames: a length as four big-endian bytes, then that many bytes.
pub struct Link {
    stream: libp2p::Stream,
    peer: PublicKey,
    pub(crate) roster_revision: (u64, u64),
    /// Counts an incoming stream against its peer's limit for as long as it lives.
    pub(crate) permit: Option<OwnedSemaphorePermit>,
}

impl Link {
    pub(crate) fn new(stream: libp2p::Stream, peer: PublicKey, roster_revision: (u64, u64)) -> Self {
        Self { stream, peer, roster_revision, permit: None }
    }

    /// The transport key that the other end proved in the handshake.
    pub fn peer(&self) -> &PublicKey {
        &self.peer
    }

    /// The first answer to a request.
    pub async fn reply<T: Serialize>(&mut self, message: Result<T, Denial>) -> Result<(), Error> {
        self.send(&Envelope { roster_revision: self.roster_revision, message }).await
    }

    pub async fn deny(&mut self, denial: Denial) -> Result<(), Error> {
        self.reply::<()>(Err(denial)).await
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        self.send_bytes(&encode(message)).await
    }

    pub async fn send_bytes(&mut self, bytes: &[u8]) -> Result<(), Error> {
        // The length goes out with the first bytes, so that a short message is one packet.
        let (first, rest) = bytes.split_at(bytes.len().min(8 << 10));
        let opening = [&(bytes.len() as u32).to_be_bytes(), first].concat();
        let write = async {
            self.stream.write_all(&opening).await?;
            self.stream.write_all(rest).await?;
            self.stream.flush().await
        };
        within(timing::WORK + timing::transfer(bytes.len()), write).await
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
        match u32::from_be_bytes(size) as usize {
            size if size > limit => Err(Error::TooLarge { size, limit }),
            size => Ok(size),
        }
    }

    pub async fn receive_contents(&mut self, size: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; size];
        // Piece by piece, so that a peer that stalls is given up at once and not when the whole frame is due.
        for piece in bytes.chunks_mut(128 << 10) {
            within(FRAME_SLACK + timing::transfer(piece.len()), self.stream.read_exact(piece)).await?;
        }
        Ok(bytes)
    }

    /// Waits until the other end has read everything and closed too.
    pub async fn finish(mut self, wait: Duration) {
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
