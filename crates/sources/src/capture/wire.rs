//! What `custos-capture` and a node say to each other, one message to a packet.
//!
//! The node begins with [`ToHelper::Hello`], and the helper answers with [`FromHelper::Welcome`].

use custos_evidence::Timestamp;
use custos_evidence::encoding::{Version, decode_versioned, encode};
use serde::{Deserialize, Serialize};

pub const DEFAULT_SOCKET: &str = "/run/custos-capture/socket";
pub const MAX_MESSAGE_BYTES: usize = 192 << 10;

/// How far the kernel's buffer has been read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// Random, and new with each buffer.
    pub buffer: u64,
    pub offset: u64,
    /// The events that found the buffer full, since it was made.
    pub dropped: u64,
    /// How often the hooks were away, since then.
    pub gaps: u64,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToHelper {
    /// With the place that the node has come to.
    Hello(Option<Place>),
    /// The buffer need not keep what lies before this.
    Committed(Place),
    /// The node has seen a vital sign.
    Sign,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromHelper<'a> {
    /// With the place from which the helper goes on.
    Welcome(Place),
    Records {
        /// After them.
        place: Place,
        /// When the kernel made the first.
        time: Timestamp,
        #[serde(with = "serde_bytes")]
        lines: &'a [u8],
    },
    /// Once a second.
    Pulse { place: Place, trouble: Option<&'a str> },
    /// Its last record has said that it stops.
    Goodbye,
}

pub fn pack(message: &impl Serialize) -> Vec<u8> {
    encode(&(Version::<1>, message))
}

pub fn unpack<'a, T: Serialize + Deserialize<'a>>(packet: &'a [u8]) -> Result<T, custos_evidence::Error> {
    decode_versioned::<(Version<1>, T)>(packet).map(|(_, message)| message)
}
