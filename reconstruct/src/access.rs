//! The flags and the set-up of the commands that ask the fleet.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use custos_archive::{Archive, Store};
use custos_client::archived;
use custos_client::reader::{Manner, Reader};
use custos_evidence::{Name, NodeId, SecretKey};
use custos_host::cli::{terminal, text};
use custos_host::fleet::key_file;
use custos_host::{DEFAULT_ADMIN_DIR, READER_KEY_FILE};
use custos_net::StopSignal;

#[derive(clap::Args)]
pub(crate) struct ReaderOptions {
    /// The administrator's folder, or a reader's own from `custos-reconstruct init`
    #[arg(long, default_value = DEFAULT_ADMIN_DIR)]
    pub(crate) dir: PathBuf,
    /// How long to wait for a node before turning to another
    #[arg(long, default_value = "5s", value_parser = text::parse_duration)]
    timeout: Duration,
}

impl ReaderOptions {
    pub(crate) fn key(&self) -> Result<SecretKey> {
        let Self { dir, timeout } = self;
        ensure!(
            dir.join(READER_KEY_FILE).try_exists().unwrap_or(true),
            "{} has no {READER_KEY_FILE}; give --dir the administrator's folder, or your own from `custos-reconstruct init`",
            dir.display()
        );
        ensure!(
            (Duration::from_millis(10)..=Duration::from_secs(3600)).contains(timeout),
            "--timeout must be between 10ms and 1h"
        );
        key_file::read_key(&dir.join(READER_KEY_FILE))
    }

    /// For a command that keeps reading every log.
    pub(crate) async fn connect_for_long(&self, key: SecretKey) -> Result<Reader> {
        let mut reader = Reader::connect(&self.dir, key, self.timeout).await?;
        reader.manner = Manner::Ongoing;
        reader.name().map(|_| reader)
    }

    /// Connects, and runs `work` until it is done or interrupted.
    pub(crate) fn run<T>(
        &self,
        archive: Option<(Store, Manner)>,
        work: impl AsyncFnOnce(&Access) -> Result<T>,
    ) -> Result<T> {
        let (Self { dir, timeout }, key) = (self, self.key()?);
        let archive =
            archive.map(|(store, manner)| archived::open(store, dir, &key).map(|it| (it, manner))).transpose()?;
        custos_net::run(async {
            let (reader, archive) = match archive {
                Some((archive, manner)) => archived::connect(archive, dir, key, *timeout, manner)
                    .await
                    .map(|(reader, it)| (reader, Some(it)))?,
                None => (Reader::connect(dir, key, *timeout).await?, None),
            };
            let mut stop_signal = StopSignal::listen()?;
            reader.name()?;
            let access = Access { reader, archive };
            tokio::select! {
                outcome = work(&access) => outcome,
                () = stop_signal.wait() => bail!("interrupted; no unfinished file was written. The same command goes on from here"),
            }
        })
    }
}

/// The fleet, and perhaps an archive.
pub(crate) struct Access {
    pub(crate) reader: Reader,
    archive: Option<Arc<Archive>>,
}

impl Access {
    /// A reader that knows this node, even if it is a closed host, and the node's latest generation.
    pub(crate) async fn to(&self, name: &Name) -> Result<(Reader, NodeId)> {
        let mut reader = self.reader.clone();
        reader.recall(name).await?;
        if let Some(archive) = &self.archive {
            archived::attach(&mut reader, Arc::clone(archive), name).await?;
        }
        let latest = reader.fleet().node(name).map(|node| node.id()).with_context(|| {
            let names = terminal::list(reader.fleet().nodes().map(|node| &node.name), 20);
            format!("the roster has no node {name}; it has {}", if names.is_empty() { "none" } else { &names })
        })?;
        Ok((reader, latest))
    }
}
