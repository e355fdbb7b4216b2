//! Where documents go.

mod endpoint;
mod lines;
mod opensearch;
mod otlp;
mod syslog;

use std::fmt;

use anyhow::Result;
pub(super) use endpoint::Endpoint;
pub(super) use lines::Lines;
pub(super) use opensearch::OpenSearch;
pub(super) use otlp::Otlp;
pub(super) use syslog::{Syslog, SyslogAddress};

use super::batch::Document;

/// After an error, the same call comes again, unless the error is [`Fatal`].
pub(super) trait Destination: Send {
    /// It may take out of `unsent` what needs no further try. `lines` has the whole batch.
    fn send(&mut self, lines: &[u8], unsent: &mut Vec<Document<'_>>, refused: &mut Vec<Refused>) -> Result<()>;

    /// Makes sure of all that has been sent, as far as the destination allows. The cursor is saved next.
    fn confirm(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A document that the destination will never take.
pub(super) struct Refused {
    pub(super) document: Vec<u8>,
    pub(super) reason: String,
}

#[derive(Debug)]
pub(super) struct Fatal(pub(super) anyhow::Error);

impl fmt::Display for Fatal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for Fatal {}
