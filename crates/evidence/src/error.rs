use alloc::string::String;

use crate::NodeId;

/// Why some bytes or a statement were not accepted.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Never held against the sender: it may simply run a later release.
    #[error("it is in format version {0}, which is newer than this release reads; upgrade Custos")]
    NewerFormat(u8),
    #[error("it is not validly encoded")]
    Malformed,
    #[error("it is larger than the limit of {0} bytes")]
    TooLarge(usize),
    #[error("its signature does not verify")]
    BadSignature,
    #[error("it belongs to another fleet")]
    OtherFleet,
    #[error("{0} is not in the roster")]
    UnknownNode(NodeId),
    #[error("it lies past the last block that the roster accepts from {0}")]
    PastClosing(NodeId),
    #[error("its records do not match its signed header")]
    BodyMismatch,
    #[error("another block stands in its place")]
    Misplaced,
    /// Never held against its node, since only a reader could have made it so.
    #[error("it has been decrypted, and holders keep it only as it was committed")]
    Decrypted,
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid(reason.into())
    }
}
