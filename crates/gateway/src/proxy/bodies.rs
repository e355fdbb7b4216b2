//! Reading a body's beginning, and passing a body on in bounded memory.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::channel::{Channel, Sender};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::{Body as _, Incoming};
use ring::digest::{Context, SHA256};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::modules::{Content, Refusal};

pub(super) type Body = BoxBody<Bytes, io::Error>;

/// Of one body that a module reads, and of all such bodies at one time.
const MAX_KEPT_BYTES: usize = 64 << 20;
static ROOM: Semaphore = Semaphore::const_new(256 << 20);
pub(super) const PIECE_BYTES: usize = 64 << 10;

/// A body, of which the beginning may have been read.
pub(super) struct Reading {
    pub(super) kept: Vec<u8>,
    /// `None` once it has ended.
    rest: Option<Incoming>,
    room: Option<SemaphorePermit<'static>>,
    patience: Duration,
    /// What its sender is to blame with.
    status_if_broken: StatusCode,
}

impl Reading {
    pub(super) fn new(body: Incoming, patience: Duration, status_if_broken: StatusCode) -> Self {
        Self { kept: Vec::new(), rest: (!body.is_end_stream()).then_some(body), room: None, patience, status_if_broken }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.rest.is_none()
    }

    /// Until it has so many bytes, or all.
    pub(super) async fn keep(&mut self, at_least: usize) -> Result<(), Refusal> {
        let status = self.status_if_broken;
        while self.kept.len() < at_least
            && let Some(piece) =
                self.next_piece().await.map_err(|error| Refusal::new(status, format!("a body broke off: {error}")))?
        {
            if self.kept.len() + piece.len() > MAX_KEPT_BYTES {
                return Err(Refusal::new(status, "a body that has to be read before it is passed on may have 64 MiB"));
            }
            let more = ROOM.try_acquire_many(piece.len() as u32);
            let mut room = more.map_err(|_| {
                Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the gateway is short of memory; try again")
            })?;
            self.room.take().into_iter().for_each(|earlier| room.merge(earlier));
            self.room = Some(room);
            self.kept.extend_from_slice(&piece);
        }
        Ok(())
    }

    pub(super) fn pass_on(self) -> Body {
        if self.is_whole() && self.kept.len() <= PIECE_BYTES {
            return whole(self.kept);
        }
        self.relay(None, async |_| true)
    }

    /// The last piece is held back until `before_end` has had the whole body's hash, and says yes.
    pub(super) fn pass_on_hashed<F>(self, before_end: impl FnOnce(Content) -> F + Send + 'static) -> Body
    where
        F: Future<Output = bool> + Send,
    {
        self.relay(Some(Context::new(&SHA256)), move |content| {
            let verdict = content.map(before_end);
            async move { if let Some(verdict) = verdict { verdict.await } else { true } }
        })
    }

    fn relay<F>(mut self, hash: Option<Context>, before_end: impl FnOnce(Option<Content>) -> F + Send + 'static) -> Body
    where
        F: Future<Output = bool> + Send,
    {
        let (mut sender, body) = Channel::new(1);
        tokio::spawn(async move {
            let relayed = async {
                let (content, last) = self.send_all_but_last(&mut sender, hash).await?;
                if !before_end(content).await {
                    return Err(io::Error::other("it could not be sealed"));
                }
                send(&mut sender, last, self.patience).await
            };
            if let Err(error) = relayed.await {
                sender.abort(error);
            }
        });
        body.boxed()
    }

    /// Without a hash, nothing is held back.
    async fn send_all_but_last(
        &mut self,
        sender: &mut Sender<Bytes, io::Error>,
        mut hash: Option<Context>,
    ) -> io::Result<(Option<Content>, Bytes)> {
        let (mut kept, mut held, mut size) = (Bytes::from(std::mem::take(&mut self.kept)), Bytes::new(), 0);
        loop {
            let piece = if kept.is_empty() {
                self.next_piece().await?
            } else {
                Some(kept.split_to(kept.len().min(PIECE_BYTES)))
            };
            let Some(mut piece) = piece else { break };
            if let Some(hash) = &mut hash {
                hash.update(&piece);
                size += piece.len() as u64;
                piece = std::mem::replace(&mut held, piece);
            }
            send(sender, piece, self.patience).await?;
        }
        Ok((hash.map(|hash| Content { size, hash: hex::encode(hash.finish()) }), held))
    }

    /// None is empty. Trailers are left out.
    async fn next_piece(&mut self) -> io::Result<Option<Bytes>> {
        while let Some(rest) = &mut self.rest {
            let frame = timeout(self.patience, rest.frame()).await?.transpose().map_err(io::Error::other)?;
            if frame.is_none() || rest.is_end_stream() {
                self.rest = None;
            }
            if let Some(piece) = frame.and_then(|frame| frame.into_data().ok()).filter(|piece| !piece.is_empty()) {
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }
}

pub(super) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed()
}

pub(super) fn content_of(bytes: &[u8]) -> Content {
    Content { size: bytes.len() as u64, hash: hex::encode(ring::digest::digest(&SHA256, bytes)) }
}

async fn send(sender: &mut Sender<Bytes, io::Error>, piece: Bytes, patience: Duration) -> io::Result<()> {
    if piece.is_empty() { Ok(()) } else { timeout(patience, sender.send_data(piece)).await?.map_err(io::Error::other) }
}
