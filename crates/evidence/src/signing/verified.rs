//! A signed statement that has been checked. Only the checks make one, so a function that takes it needs no other.

use core::ops::Deref;

use crate::audit::{Sighting, SignedHead};
use crate::header::{Header, SignedHeader};
use crate::lot::Lot;
use crate::{BlockSigned, BlockStatement, Signed, Statement};

/// It reads as the statement, and keeps the signature for whoever must be shown the proof.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verified<S>(pub(crate) S);

impl<S> Verified<S> {
    pub fn signed(&self) -> &S {
        &self.0
    }

    pub fn into_signed(self) -> S {
        self.0
    }
}

impl<T: Statement> Deref for Verified<Signed<T>> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.unchecked()
    }
}

impl<T: BlockStatement> Deref for Verified<BlockSigned<T>> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.unchecked()
    }
}

impl Deref for Verified<Lot> {
    type Target = Lot;

    fn deref(&self) -> &Lot {
        &self.0
    }
}

impl Deref for Verified<Sighting> {
    type Target = Header;

    fn deref(&self) -> &Header {
        self.0.unchecked()
    }
}

impl From<Verified<SignedHead>> for Verified<Sighting> {
    fn from(head: Verified<SignedHead>) -> Self {
        Self(Sighting::Head(head.0))
    }
}

impl From<Verified<SignedHeader>> for Verified<Sighting> {
    fn from(header: Verified<SignedHeader>) -> Self {
        Self(Sighting::Header(header.0))
    }
}
