//! Both sides of the byte interface. The SGX shell and its loader add only the ecall between them.

use alloc::vec;
use alloc::vec::Vec;

use custos_evidence::encoding::{decode, encode, encode_secret};
use custos_evidence::roster::MAX_ROSTER_BYTES;
use custos_evidence::{Name, Timestamp};
use serde_bytes::Bytes;
use zeroize::Zeroizing;

use crate::{Batch, Enclave, Gate, Platform, Refusal, Reply, Request};

/// The fixed heap of an SGX enclave. It has room to replace a roster of 10,000 nodes with another.
pub const HEAP_BYTES: usize = 64 << 20;
const MAX_REQUEST_BYTES: usize = MAX_ROSTER_BYTES + 1024;
const MAX_OWNED_REQUEST_BYTES: usize = 64 << 10;
/// The bridge zeroes and copies the whole reply buffer in every call, so the first try is small. It fits the reply to
/// every call but a commit and a large round.
const USUAL_REPLY_BYTES: usize = 2 << 10;
const MAX_REPLY_BYTES: usize = 4 << 20;

/// The enclave's side.
pub struct Boundary<P> {
    enclave: Enclave<P>,
    /// The last reply, if it did not fit.
    undelivered: Zeroizing<Vec<u8>>,
}

impl<P: Platform> Boundary<P> {
    pub fn new(enclave: Enclave<P>) -> Self {
        Self { enclave, undelivered: Zeroizing::default() }
    }

    /// Runs an encoded [`Request`], and gives the size of the encoded result. If that is more than `reply` holds,
    /// nothing is written, and an empty request gets the result without running anything twice.
    pub fn exchange(&mut self, request: &[u8], reply: &mut [u8]) -> usize {
        let mut result = core::mem::take(&mut self.undelivered);
        if !request.is_empty() {
            result = match check_size(request).and_then(|()| Ok(decode(request)?)) {
                Ok(request) => self.enclave.call_without_trace(request),
                Err(refusal) => encode_secret(&Err::<Reply, _>(refusal)),
            };
        }
        let size = result.len();
        match reply.get_mut(..size) {
            Some(room) => room.copy_from_slice(&result),
            None => self.undelivered = result,
        }
        size
    }
}

/// The host's side: a [`Gate`] over any function that reaches [`Boundary::exchange`].
pub struct Remote<F>(pub F);

impl<F: FnMut(&[u8], &mut [u8]) -> Result<usize, Refusal>> Gate for Remote<F> {
    fn call(&mut self, request: Request<'_>) -> Result<Reply, Refusal> {
        if request.is_free_of_secrets() {
            return self.exchange(&encode(&request), &mut Vec::new());
        }
        // A sealed state may go in or come out.
        self.exchange(&encode_secret(&request), &mut Zeroizing::default())
    }
}

impl<F: FnMut(&[u8], &mut [u8]) -> Result<usize, Refusal>> Remote<F> {
    /// The encoded reply is left in `room`, and nowhere else.
    fn exchange(&mut self, request: &[u8], room: &mut Vec<u8>) -> Result<Reply, Refusal> {
        // The bridge copies a request into the enclave's heap before the core can refuse it.
        check_size(request)?;
        *room = vec![0; USUAL_REPLY_BYTES];
        let mut size = self.0(request, room)?;
        if (USUAL_REPLY_BYTES + 1..=MAX_REPLY_BYTES).contains(&size) {
            *room = vec![0; size];
            size = self.0(&[], room)?;
        }
        Reply::decode(room.get(..size).unwrap_or_default())
    }
}

impl Reply {
    /// Reads what [`Enclave::call_without_trace`] gives.
    pub fn decode(encoded: &[u8]) -> Result<Self, Refusal> {
        decode(encoded).unwrap_or_else(|_| Err(Refusal::Platform("the enclave's reply cannot be read".into())))
    }
}

/// Decoding a list of short names takes many times its size, so only the calls that borrow their bytes may be large.
fn check_size(request: &[u8]) -> Result<(), Refusal> {
    let no_bytes = Bytes::new(&[]);
    let batch = Batch { source: Name::own_source(), time: Timestamp(0), lengths: &[], data: &[] };
    let borrowing = [
        Request::Start { sealed: no_bytes },
        Request::SetRoster { roster: no_bytes },
        Request::SetTerms { terms: no_bytes },
        Request::SetRegister { register: no_bytes },
        Request::Append { batch },
    ];
    let is_small = request.len() <= MAX_OWNED_REQUEST_BYTES;
    let limit = if is_small || borrowing.iter().any(|call| encode(call).first() == request.first()) {
        MAX_REQUEST_BYTES
    } else {
        MAX_OWNED_REQUEST_BYTES
    };
    if request.len() > limit { Err(custos_evidence::Error::TooLarge(limit).into()) } else { Ok(()) }
}
