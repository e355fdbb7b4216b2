//! The connection to the node. `custos_sources::gateway` is its other end.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use custos_sources::gateway::{Answer, Offer, VERSION};

/// A node that takes longer, as on a full disk, counts as down.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: u64 = 1024;

pub(super) struct Node(BufReader<UnixStream>);

impl Node {
    pub(super) fn connect(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket).with_context(|| {
            format!("start the node, with a source of kind \"gateway\": nothing answers on {}", socket.display())
        })?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// After an error, only the next connection can tell whether they were sealed.
    pub(super) fn commit(&mut self, offer: Offer, lines: &[String]) -> Result<Answer> {
        let offer = Offer { version: VERSION, bytes: lines.iter().map(String::len).sum(), ..offer };
        let message = serde_json::to_string(&offer)? + "\n" + &lines.concat();
        let mut answer = Vec::new();
        let mut exchange = || {
            self.0.get_mut().write_all(message.as_bytes())?;
            self.0.by_ref().take(MAX_ANSWER_BYTES).read_until(b'\n', &mut answer)
        };
        let answer = exchange().ok().and_then(|_| serde_json::from_slice(&answer).ok());
        answer.context("the node has hung up or does not answer; `custos-node status` says why")
    }
}
