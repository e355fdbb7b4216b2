//! The flags and the set-up of the commands that ask the fleet.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use custos_client::survey::Reader;
use custos_evidence::{Name, NodeId};
use custos_host::cli::{terminal, text};
use custos_host::fleet::key_file;
use custos_host::{DEFAULT_ADMIN_DIR, READER_KEY_FILE};
use custos_net::StopSignal;

#[derive(clap::Args)]
pub(crate) struct Access {
    /// The administrator's folder, or a reader's own from `custos-reconstruct init`
    #[arg(long, default_value = DEFAULT_ADMIN_DIR)]
    dir: PathBuf,
    /// Whose log
    #[arg(long)]
    node: Name,
    /// How long to wait for a node before turning to another
    #[arg(long, default_value = "5s", value_parser = text::parse_duration)]
    timeout: Duration,
}

impl Access {
    /// Connects, and runs `work` until it is done or interrupted.
    pub(crate) fn run<T>(&self, work: impl AsyncFnOnce(&Reader) -> Result<T>) -> Result<T> {
        let Self { dir, timeout, .. } = self;
        ensure!(
            dir.join(READER_KEY_FILE).try_exists().unwrap_or(true),
            "{} has no {READER_KEY_FILE}; give --dir the administrator's folder, or your own from `custos-reconstruct init`",
            dir.display()
        );
        ensure!(
            (Duration::from_millis(10)..=Duration::from_secs(3600)).contains(timeout),
            "--timeout must be between 10ms and 1h"
        );
        let key = key_file::read_key(&dir.join(READER_KEY_FILE))?;
        custos_net::run(async {
            let (mut reader, mut stop_signal) = (Reader::connect(dir, key, *timeout).await?, StopSignal::listen()?);
            reader.name()?;
            reader.recall(&self.node).await;
            tokio::select! {
                outcome = work(&reader) => outcome,
                () = stop_signal.wait() => bail!("interrupted; no file was written. The same command goes on from here"),
            }
        })
    }

    /// The node's latest generation.
    pub(crate) fn node(&self, reader: &Reader) -> Result<NodeId> {
        reader.fleet().node(&self.node).map(|node| node.id()).with_context(|| {
            let names = terminal::list(reader.fleet().nodes().map(|node| &node.name), 20);
            format!("the roster has no node {}; it has {}", self.node, if names.is_empty() { "none" } else { &names })
        })
    }
}
