//! What an auditor keeps beside its replicas, and what collectors build the report from.

use serde::{Deserialize, Serialize};

use crate::Signed;
use crate::audit::Receipt;
use crate::finding::Finding;
use crate::header::SignedHeader;
use crate::lot::Lot;
use crate::retention::Expiry;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "every kind holds large signatures")]
pub enum Note {
    /// The origin's own header comes along, so that an auditor cannot claim blocks that never existed.
    Receipt {
        receipt: Signed<Receipt>,
        last: SignedHeader,
    },
    Finding(Finding),
    /// The holder no longer keeps the blocks up to this one.
    Expiry(Expiry),
    /// It came with some of its blocks. Release 0.1 cannot read this, so a first-come fleet has none.
    Lot(Lot),
}

/// A place in a node's notes. Only that node reads meaning into it. The default is the beginning.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor(pub [u64; 3]);
