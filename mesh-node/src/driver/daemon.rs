//! `custos-node run`: starts the enclave, the store, the network, the machine and the sources, and stops them again.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use custos_enclave::Gate;
use custos_host::cli::terminal;
use custos_host::fleet::fleet_file::{FLEET_FILE, FleetFile, read_roster_if_there};
use custos_host::fleet::key_file;
use custos_host::monitoring::http;
use custos_host::os::{control, service};
use custos_net::{Driver, MachineTask, Net, StopSignal};
use custos_protocol::lifecycle::{Start, Stopped};
use custos_protocol::node::{Local, Setup};
use custos_protocol::{Limits, Machine, Node};
use custos_sources::Inherited;
use custos_store::{StateFile, Store};
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::backend::machine_id;
use crate::commands::leave::Closing;
use crate::commands::{feed, leave, move_key};
use crate::config::Config;
use crate::config::folder::Folder;
use crate::doctor;
use crate::driver::jobs::ThisHost;
use crate::driver::requests::ControlRequest;
use crate::driver::running::RunningNode;
use crate::driver::stuck_index::IndexWatch;
use crate::ingest::committer::{self, Running};
use crate::ingest::sources::Sources;
use crate::ingest::urgency::Urgency;
use crate::status;
use crate::status::metrics::Monitor;

type Committer = std::thread::JoinHandle<StateFile>;

pub(crate) fn run(folder: &Folder) -> Result<()> {
    custos_host::os::process::prepare_daemon();
    let inherited = Inherited::from_systemd();
    custos_host::os::process::become_owner_of(&folder.0)?;
    folder.ensure_initialized()?;
    // The lock comes first, because systemd starts the daemon while `init` is writing its last file.
    let lock = control::lock_folder(&folder.0)?;
    machine_id::check(folder)?;
    let index_watch = Arc::new(IndexWatch::default());
    let ended = custos_net::run_on_one_thread(async {
        let mut stop_signal = StopSignal::listen()?;
        let hangup = signal(SignalKind::hangup())?;
        let config = Config::read(folder)?;
        let monitors = http::bind(config.http)?;
        let Prepared { node, machine, committer } = prepare(folder, &config, &index_watch, &mut stop_signal).await?;
        let sources = Sources::start(folder, Arc::clone(&node), inherited, &config)?;

        let (close, mut closings) = mpsc::channel(1);
        let commands =
            Commands { node: Arc::clone(&node), sources: Arc::clone(&sources), close, runtime: Handle::current() };
        let _listening =
            control::serve(&folder.0, &lock, move |request, connection| commands.obey(request, connection))?;
        if let Some(listener) = monitors {
            http::serve(listener, Monitor { node: Arc::clone(&node), sources: Arc::clone(&sources) });
        }
        let backend = node.logger.enclave().backend()?.name();
        let listen = config.listen;
        tracing::info!("{} is running on the {backend} back end: boot {}, listening on {listen}", node.id, node.boot);
        // Only now, since word of the start ends the excuse of the last stop, and a start that fails must not.
        machine.start();
        tokio::spawn(Arc::clone(&node.urgency.adaptive).keep_linked(Arc::clone(&node.logger)));
        tokio::spawn(Arc::clone(&sources).reload_on(hangup));
        status::coverage::start(Arc::clone(&node), Arc::clone(&sources))?;
        let watched = Arc::clone(&node);
        service::ready(move || {
            let _ = watched.enrolled();
            drop(watched.logger.enclave());
        });

        let closing = tokio::select! {
            () = stop_signal.wait() => None,
            closing = closings.recv() => closing,
            () = index_watch.wait_until_stuck() => None,
        };
        service::stopping();
        // Until the sources have handed over their last records, the node answers and audits as usual.
        tokio::task::block_in_place(|| sources.stop());
        stop(folder, &node, committer, closing, &mut stop_signal).await
    });
    index_watch.start_again_if_needed();
    ended
}

struct Prepared {
    node: Arc<RunningNode>,
    machine: MachineTask<Node>,
    committer: Committer,
}

async fn prepare(
    folder: &Folder,
    config: &Config,
    index_watch: &Arc<IndexWatch>,
    stop_signal: &mut StopSignal,
) -> Result<Prepared> {
    let fleet_file = FleetFile::read(&folder.0.join(FLEET_FILE))?;
    let fleet_id = fleet_file.id();
    let roster = read_roster_if_there(&folder.0, &fleet_id);
    let roster = roster.inspect_err(|error| tracing::warn!("asking for a new roster: {error:#}")).unwrap_or_default();
    let key = key_file::read_key(&folder.transport_key())?;
    let transport_key = key.public();
    // The port comes first, so that a start which fails there commits nothing.
    let roster_dir = Some(folder.0.clone());
    let (net, incoming) =
        Net::start(custos_net::Config { key, listen: Some(config.listen), fleet_file, roster, roster_dir })?;
    let store = Arc::new(once_there_is_room(stop_signal, || Store::open_for_writing(&folder.0)).await?);
    index_watch.start(&store)?;
    let for_its_index = Arc::clone(&store);
    std::thread::Builder::new().name("index".into()).spawn(move || for_its_index.keep_index_small())?;
    let Running { logger, started, start_header, thread } =
        once_there_is_room(stop_signal, || committer::start(folder, &fleet_id, Arc::clone(&store))).await?;

    let node = Node::new(Setup {
        id: started.node.clone(),
        transport_key,
        start: Start { boot: started.boot, header: start_header },
        log: logger.state(),
        storage: config.storage.into(),
        random: u32::from_le_bytes(custos_host::random()?),
    });
    let host = ThisHost { logger: Arc::clone(&logger), store: Arc::clone(&store), recent_blocks: Default::default() };
    let (machine, task) =
        Driver::new(Machine::new(node, Limits::NODE), net.clone(), incoming, move |job| job.run(&host));
    let told = machine.clone();
    logger.tell_changes_to(move |state| told.tell(Local::Log(Box::new(state.clone()))));
    let urgency = Urgency::default();
    let node = Arc::new(RunningNode { id: started.node, boot: started.boot, logger, store, net, machine, urgency });
    Ok(Prepared { node, machine: task, committer: thread })
}

/// A start may have to repair the last block. On a full disk it waits, so that logging resumes with no supervisor.
async fn once_there_is_room<T>(stop_signal: &mut StopSignal, mut step: impl FnMut() -> Result<T>) -> Result<T> {
    let is_full = |cause: &io::Error| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    let mut pause = Duration::ZERO;
    loop {
        let error = match step() {
            Err(error) if error.downcast_ref().is_some_and(is_full) => error,
            result => return result,
        };
        if pause.is_zero() {
            tracing::warn!("cannot start until there is room: {error:#}");
        }
        pause = (pause + Duration::from_secs(1)).min(Duration::from_secs(10));
        if timeout(pause, stop_signal.wait()).await.is_ok() {
            return Err(error);
        }
    }
}

struct Commands {
    node: Arc<RunningNode>,
    sources: Arc<Sources>,
    close: mpsc::Sender<Closing>,
    runtime: Handle,
}

impl Commands {
    fn obey(&self, request: ControlRequest, connection: &mut control::Connection) -> Result<()> {
        match request {
            ControlRequest::Status => connection.reply(&status::gather(&self.node, &self.sources)?),
            ControlRequest::Diagnose => connection.reply(&self.runtime.block_on(doctor::Diagnosis::of(&self.node))),
            ControlRequest::KeyInUse => connection.reply(&move_key::KeyInUse::of_this_process()?),
            ControlRequest::Leave => leave::serve(&self.node, &self.close, connection),
            ControlRequest::Reload => connection.reply(&self.sources.reload()?),
            ControlRequest::Feed { source, wait } => feed::receive(&self.node, &source, wait, connection),
        }
    }
}

async fn stop(
    folder: &Folder,
    node: &RunningNode,
    committer: Committer,
    closing: Option<Closing>,
    stop_signal: &mut StopSignal,
) -> Result<()> {
    node.machine.tell(Local::Stop { closes_the_log: closing.is_some() });
    let stopped = loop {
        tokio::select! {
            stopped = node.machine.until(|node| node.stopped().cloned()) => break stopped?,
            () = stop_signal.wait() => node.machine.tell(Local::StopWaiting),
        }
    };
    let (last_block, unreplicated) = match stopped {
        Stopped::Cleanly { last_block, unreplicated } => (last_block, unreplicated),
        Stopped::WithoutCommit { why } => {
            let lost = terminal::count(node.logger.enclave().progress()?.pending, "record");
            bail!("stopping without a commit, which loses {lost} that nobody was promised: {why}")
        }
    };
    let when =
        if closing.is_some() { "`custos-node recover` and `custos-admin enrol --recover`" } else { "the next start" };
    match unreplicated {
        0 => tracing::info!("stopped"),
        blocks => tracing::warn!("stopped; {} will be replicated after {when}", terminal::count(blocks, "block")),
    }
    closing.iter().for_each(|_| folder.mark_as_left());
    let mut state = committer.join().map_err(|_| anyhow!("the committer failed"))?;
    state.replace(&node.logger.enclave().reseal()?)?;
    if let Err(error) = node.store.close_index() {
        tracing::debug!("the index gets no checksum: {error:#}");
    }
    if let Some(closing) = closing.filter(|_| unreplicated == 0) {
        let (keeps_the_daemon, has_answered) = oneshot::channel();
        let _ = closing.send(leave::Closed { last_block, _keeps_the_daemon: keeps_the_daemon });
        let _ = has_answered.await;
    }
    Ok(())
}
