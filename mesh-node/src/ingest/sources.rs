//! Keeps one worker running for each input that `config.toml` names.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use custos_host::cli::terminal;
use custos_host::fleet::config::CONFIG_FILE;
use custos_host::os::control;
use custos_protocol::node::Local;
use custos_sources::{Inherited, Input, Surroundings};
use parking_lot::Mutex;
use tokio::signal::unix::Signal;

use crate::backend::sealing_key;
use crate::config::Config;
use crate::config::folder::Folder;
use crate::driver::requests::{ControlRequest, RUN_COMMAND};
use crate::driver::running::RunningNode;
use crate::ingest::source_worker::{InputStatus, Worker};

/// At a stop, how long an input may go on with what it has waiting.
const LAST_RECORDS: Duration = Duration::from_secs(2);
/// After this, a worker is taken to be stuck on a disk.
const WORKER_PATIENCE: Duration = Duration::from_secs(6);

pub(crate) struct Sources {
    folder: Folder,
    /// `listen` and `http`, which only a restart changes.
    addresses: (SocketAddr, Option<SocketAddr>),
    node: Arc<RunningNode>,
    around: Arc<Surroundings>,
    workers: Mutex<BTreeMap<Input, Worker>>,
    /// Held for a whole reload or stop. It says whether the stop has come.
    has_stopped: Mutex<bool>,
    config_error: Mutex<Option<String>>,
}

pub(crate) fn surroundings(folder: &Folder, inherited: Inherited) -> Surroundings {
    let private = [Some(folder.0.clone()), sealing_key::credentials_dir()].into_iter().flatten();
    Surroundings {
        spool: folder.spool(),
        private: private.filter_map(|dir| dir.canonicalize().ok()).collect(),
        inherited,
    }
}

/// `custos-node reload`.
pub(crate) fn ask_to_reload(folder: &Folder) -> Result<()> {
    folder.ensure_initialized()?;
    let remarks: Vec<String> = control::ask(&folder.0, RUN_COMMAND, &ControlRequest::Reload)?;
    remarks.iter().for_each(terminal::note);
    Ok(())
}

impl Sources {
    pub(crate) fn start(
        folder: &Folder,
        node: Arc<RunningNode>,
        inherited: Inherited,
        config: &Config,
    ) -> Result<Arc<Self>> {
        let (settings, addresses) = (&config.sources, (config.listen, config.http));
        let is_read = |endpoint| {
            settings.sources.values().flatten().any(|input| matches!(input, Input::Syslog(it) if it == endpoint))
        };
        for endpoint in inherited.endpoints().filter(|endpoint| !is_read(*endpoint)) {
            tracing::warn!(
                "systemd passed a socket on {endpoint}, but no source in {CONFIG_FILE} has that very address"
            );
        }
        let (around, (workers, has_stopped, config_error)) =
            (Arc::new(surroundings(folder, inherited)), Default::default());
        let sources = Self { folder: folder.clone(), addresses, node, around, workers, has_stopped, config_error };
        sources.apply(config).map(|()| Arc::new(sources))
    }

    pub(crate) async fn reload_on(self: Arc<Self>, mut hangup: Signal) {
        while hangup.recv().await.is_some() {
            let sources = Arc::clone(&self);
            let _ = tokio::task::spawn_blocking(move || sources.reload()).await;
        }
    }

    /// Gives what to tell the operator. A file that is not valid changes nothing.
    pub(crate) fn reload(&self) -> Result<Vec<String>> {
        let has_stopped = self.has_stopped.lock();
        anyhow::ensure!(!*has_stopped, "the node is shutting down");
        let config = Config::read(&self.folder).and_then(|config| self.apply(&config).map(|()| config));
        *self.config_error.lock() = config.as_ref().err().map(|error| format!("{error:#}"));
        let config = config.context("the node goes on as it was").inspect_err(|error| tracing::warn!("{error:#}"))?;
        self.node.machine.tell(Local::Storage(config.storage.into()));
        let mut remarks =
            vec![format!("Reloaded: {}.", terminal::count(config.sources.sources.len() as u64, "source"))];
        tracing::info!("reloaded {CONFIG_FILE}");
        if (config.listen, config.http) != self.addresses {
            let remark = "`listen` and `http` stay as they were until the next start".to_owned();
            tracing::warn!("{remark}");
            remarks.push(remark);
        }
        remarks
            .extend(self.status().into_iter().filter_map(|input| Some(format!("{}: {}", input.source, input.error?))));
        Ok(remarks)
    }

    /// Returns when every input has handed over its last records, or is stuck.
    pub(crate) fn stop(&self) {
        let mut has_stopped = self.has_stopped.lock();
        *has_stopped = true;
        let workers = std::mem::take(&mut *self.workers.lock());
        retire(workers.into_values().collect(), LAST_RECORDS);
    }

    pub(crate) fn status(&self) -> Vec<InputStatus> {
        let mut inputs: Vec<_> = self.workers.lock().values().map(Worker::status).collect();
        inputs.sort_by(|one, other| one.source.cmp(&other.source));
        inputs
    }

    /// `None` during a reload, and from the stop on.
    pub(crate) fn inputs(&self) -> Option<Vec<(Input, InputStatus)>> {
        let _at_rest = self.has_stopped.try_lock().filter(|has_stopped| !**has_stopped)?;
        Some(self.workers.lock().iter().map(|(input, worker)| (input.clone(), worker.status())).collect())
    }

    pub(crate) fn spool(&self) -> &std::path::Path {
        &self.around.spool
    }

    pub(crate) fn config_error(&self) -> Option<String> {
        self.config_error.lock().clone()
    }

    /// An input that stays is not disturbed. A socket stays open even if its source gets another name.
    fn apply(&self, config: &Config) -> Result<()> {
        let (settings, urgency) = (&config.sources, &self.node.urgency);
        self.node.logger.set_deadline(config.deadline);
        custos_host::os::priority::switch(config.realtime != Some(false));
        urgency.set_rules(config.vital_signs.clone());
        urgency.adaptive.configure(config.adaptive.clone());
        let wanted = settings.sources.iter().flat_map(|(name, inputs)| inputs.iter().map(move |input| (input, name)));
        let wanted: BTreeMap<_, _> = wanted.collect();
        let must_go = |input: &Input, worker: &mut Worker| {
            wanted.get(input).is_none_or(|name| input.is_replayable() && worker.source() != **name)
        };
        let going = self.workers.lock().extract_if(.., must_go).map(|(_, worker)| worker).collect();
        retire(going, Duration::ZERO);

        let mut opened = Vec::new();
        for (input, name) in wanted.iter().filter(|(input, _)| !self.workers.lock().contains_key(input)) {
            opened.push(Worker::open(name, input, &self.node, &self.around)?);
        }
        let declared_in = self.node.logger.declare(&settings.sources)?;
        let mut workers = self.workers.lock();
        workers
            .iter()
            .filter_map(|(input, worker)| Some((worker, wanted.get(input)?)))
            .for_each(|(it, name)| it.rename(name));
        opened
            .into_iter()
            .try_for_each(|opened| opened.run_after(declared_in).map(|(input, it)| _ = workers.insert(input, it)))
    }
}

fn retire(workers: Vec<Worker>, last_records: Duration) {
    workers.iter().for_each(|worker| worker.ask_to_stop(last_records));
    let deadline = Instant::now() + WORKER_PATIENCE;
    workers.into_iter().for_each(|worker| worker.wait_until(deadline));
}
