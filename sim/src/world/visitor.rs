//! Talking to a machine by hand, with any member's key. Each call lets the world run until its answer has come.
//!
//! So these are for a scenario's script, and not for what the script has scheduled.

use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::spare::Recycled;
use custos_protocol::machine::{Received, StreamError, StreamOp};
use custos_protocol::wire::{MAX_EVIDENCE_BYTES, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::streams::{EndId, Opening};
use super::{World, seconds};

const PATIENCE_S: u64 = 5;

/// An open stream. [`World::hang_up`] closes it.
#[derive(Debug)]
pub(crate) struct Visit(EndId);

impl World {
    /// Sends one request, and hangs up after the reply.
    pub(crate) fn ask<T: Serialize + DeserializeOwned>(
        &mut self,
        from: usize,
        to: usize,
        request: Request,
    ) -> Result<T, StreamError> {
        let (reply, visit) = self.visit(from, to, request)?;
        self.hang_up(visit);
        Ok(reply)
    }

    pub(crate) fn visit<T: Serialize + DeserializeOwned>(
        &mut self,
        from: usize,
        to: usize,
        request: Request,
    ) -> Result<(T, Visit), StreamError> {
        let visit = Visit(self.open_stream(Opening {
            from,
            to,
            stream: None,
            request: Box::new(request),
            is_of_a_round: false,
            limit: MAX_EVIDENCE_BYTES,
            wait: seconds(PATIENCE_S),
        }));
        match self.next_frame().and_then(|frame| decode(&frame).map_err(|_| StreamError::Malformed)) {
            Ok(reply) => Ok((reply, visit)),
            Err(error) => {
                self.hang_up(visit);
                Err(error)
            }
        }
    }

    pub(crate) fn receive(&mut self, visit: &Visit) -> Result<Vec<u8>, StreamError> {
        self.operate(visit.0, StreamOp::Receive { limit: MAX_BLOCK_BYTES, wait: seconds(PATIENCE_S) });
        self.next_frame()
    }

    pub(crate) fn send(&mut self, visit: &Visit, message: &impl Serialize) {
        self.operate(visit.0, StreamOp::Send(Recycled(encode(message)).into()));
    }

    pub(crate) fn hang_up(&mut self, visit: Visit) {
        self.operate(visit.0, StreamOp::Close);
    }

    fn next_frame(&mut self) -> Result<Vec<u8>, StreamError> {
        while self.streams.visitor_result.is_none() && self.step() {}
        match self.streams.visitor_result.take().ok_or(StreamError::Timeout)?? {
            Received::Frame(frame) => Ok(frame),
            _ => Err(StreamError::Malformed),
        }
    }
}
