//! What an exchange can do with its stream. It has one at most.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, bail};
use custos_evidence::PublicKey;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::spare::Recycled;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::exchanges::{Input, Wait};
use super::{Action, Budget, Context, Member, Next, Peer, Received, Step, StreamError, StreamId, StreamOp, Then};
use crate::timing;
use crate::wire::{Denial, MAX_MESSAGE_BYTES, Request};

impl<M: Member> Context<'_, M> {
    /// The transport key that the other end has proved.
    pub fn peer(&mut self) -> Option<PublicKey> {
        self.exchange()?.peer
    }

    /// Opens a stream in place of the last one, and sends the request. The reply must begin within `wait`.
    pub fn ask<T: Serialize + DeserializeOwned>(
        &mut self,
        peer: Peer,
        request: Request,
        wait: Duration,
        then: impl Then<M, Result<T, StreamError>>,
    ) -> Step<M> {
        self.open(peer, request, wait)?;
        Wait::new(|cx, input| then(cx, message_in(input))).begin()
    }

    /// As [`Context::ask`], but the whole reply must have come by `deadline`.
    pub fn ask_by<T: Serialize + DeserializeOwned>(
        &mut self,
        peer: Peer,
        request: Request,
        deadline: Duration,
        then: impl Then<M, Result<T, StreamError>>,
    ) -> Step<M> {
        self.open(peer, request, deadline.saturating_sub(self.now.monotonic))?;
        let wait = Wait::new(|cx, input| {
            if matches!(input, Input::TimedOut) {
                // Or a late reply would be taken for what the exchange waits for next.
                cx.close();
            }
            then(cx, message_in(input))
        });
        Wait { timeout: Some(deadline), ..wait }.begin()
    }

    /// Finds out whether the peer can be dialled. A stream would not show that, since it uses any open connection.
    pub fn dial(&mut self, peer: Peer, wait: Duration, then: impl Then<M, Result<(), StreamError>>) -> Step<M> {
        let exchange = self.own_id()?;
        self.exchanges.actions.push_back(Action::Dial { exchange, peer, wait });
        Wait::new(|cx, input| then(cx, received_in(input).map(drop))).begin()
    }

    /// The first answer to a request.
    pub fn reply(&mut self, message: &impl Serialize) {
        self.operate(StreamOp::Reply(Ok(encode(message))));
    }

    /// Replies, and ends the exchange.
    pub fn answer(&mut self, message: &impl Serialize) -> Step<M> {
        self.reply(message);
        self.finish(timing::WORK, |_| Next::end())
    }

    /// Refuses the request, and ends the exchange.
    pub fn deny(&mut self, denial: Denial) -> Step<M> {
        self.operate(StreamOp::Reply(Err(denial)));
        self.finish(timing::WORK, |_| Next::end())
    }

    pub fn send(&mut self, message: &impl Serialize) {
        self.send_bytes(encode(message));
    }

    pub fn send_bytes(&mut self, frame: Vec<u8>) {
        self.send_shared(Arc::new(Recycled(frame)));
    }

    pub(crate) fn send_shared(&mut self, frame: Arc<Recycled>) {
        self.operate(StreamOp::Send(frame));
    }

    /// Waits until all has been sent, so that its memory is free.
    pub fn flush(&mut self, then: impl FnOnce(&mut Context<'_, M>) -> Step<M> + Send + 'static) -> Step<M> {
        self.operate(StreamOp::Flush);
        Wait::new(|cx, input| {
            received_in(input)?;
            then(cx)
        })
        .begin()
    }

    /// A message that holds no block. It must begin within `wait`, or the exchange fails.
    pub fn receive<T: Serialize + DeserializeOwned>(&mut self, wait: Duration, then: impl Then<M, T>) -> Step<M> {
        self.operate(StreamOp::Receive { limit: MAX_MESSAGE_BYTES, wait });
        Wait::new(|cx, input| then(cx, message_in(input)?)).begin()
    }

    /// A frame that no budget counts.
    pub fn receive_frame(
        &mut self,
        limit: usize,
        wait: Duration,
        then: impl Then<M, Result<Vec<u8>, StreamError>>,
    ) -> Step<M> {
        self.operate(StreamOp::Receive { limit, wait });
        Wait::new(|cx, input| then(cx, frame_in(input))).begin()
    }

    /// A frame that is read only once there is room for it. It keeps that room until [`Context::release_frame`].
    pub fn receive_large(&mut self, limit: usize, then: impl Then<M, Recycled>) -> Step<M> {
        let sender = self.peer().context("the exchange has no stream")?;
        self.operate(StreamOp::ReceiveSize { limit, wait: timing::WORK });
        let wait = Wait::new(move |cx, input| {
            let Received::Size(size) = received_in(input)? else { bail!(StreamError::Malformed) };
            cx.acquire([(Budget::FrameFrom(sender), 1), (Budget::IncomingBytes, size)], None, move |cx, _| {
                cx.operate(StreamOp::ReceiveContents { size });
                Wait::new(|cx, input| then(cx, Recycled(frame_in(input)?))).begin()
            })
        });
        wait.begin()
    }

    pub fn release_frame(&mut self) {
        self.release(&Budget::IncomingBytes);
        if let Some(sender) = self.peer() {
            self.release(&Budget::FrameFrom(sender));
        }
    }

    /// Waits until the other end has read everything and closed too, or for `wait`.
    pub fn finish(
        &mut self,
        wait: Duration,
        then: impl FnOnce(&mut Context<'_, M>) -> Step<M> + Send + 'static,
    ) -> Step<M> {
        self.operate(StreamOp::Finish { wait });
        Wait::new(|cx, _| then(cx)).begin()
    }

    /// Lets the gossip that began this exchange travel on.
    pub fn pass_on(&mut self) {
        self.operate(StreamOp::PassOn);
    }

    pub fn close(&mut self) {
        if let Some(id) = self.id {
            self.exchanges.set_stream(id, None, None);
        }
    }

    fn open(&mut self, peer: Peer, request: Request, wait: Duration) -> anyhow::Result<()> {
        let id = self.own_id()?;
        let stream = StreamId::Outgoing(self.exchanges.next_number());
        self.exchanges.set_stream(id, Some(stream), Some(peer.key));
        let purpose = self.exchange().map_or("", |exchange| exchange.what);
        let request = Box::new(request);
        self.exchanges.actions.push_back(Action::Ask {
            stream,
            purpose,
            peer,
            request,
            limit: MAX_MESSAGE_BYTES,
            wait,
        });
        Ok(())
    }

    fn operate(&mut self, op: StreamOp) {
        if let Some(stream) = self.exchange().and_then(|exchange| exchange.stream) {
            self.exchanges.actions.push_back(Action::Stream { stream, op });
        }
    }
}

fn received_in(input: Input) -> Result<Received, StreamError> {
    match input {
        Input::Stream(result) => result,
        _ => Err(StreamError::Timeout),
    }
}

fn frame_in(input: Input) -> Result<Vec<u8>, StreamError> {
    match received_in(input)? {
        Received::Frame(frame) => Ok(frame),
        _ => Err(StreamError::Malformed),
    }
}

fn message_in<T: Serialize + DeserializeOwned>(input: Input) -> Result<T, StreamError> {
    decode(&frame_in(input)?).map_err(|_| StreamError::Malformed)
}
