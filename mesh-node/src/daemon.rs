//! `custos-node run`: start-up, the event loop and shutdown.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use custos_enclave::Gate;
use custos_evidence::Fleet;
use custos_evidence::audit::Sighting;
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::Finding;
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::note::Note;
use custos_host::fleet_file::{FLEET_FILE, FleetFile, SignedRoster};
use custos_host::{control, files, http, service, terminal};
use custos_net::{Event, GossipTicket, Net, StopSignal};
use custos_protocol::wire::{Gossip, Observation, Request};
use custos_protocol::{Action, timing};
use custos_sources::Inherited;
use custos_store::Store;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::committer::{self, Running};
use crate::config::Config;
use crate::folder::{ControlRequest, Folder};
use crate::metrics::Monitor;
use crate::node::Node;
use crate::room::Room;
use crate::sources::Sources;
use crate::stuck_index::IndexWatch;
use crate::{
    adaptive, answering, auditing, courier, feed, housekeeping, leaving, machine, move_key, repairing, serving, status,
};

const LAST_COMMIT_WAIT: Duration = Duration::from_secs(20);

pub(crate) fn run(folder: &Folder) -> Result<()> {
    custos_host::process::prepare_daemon();
    let inherited = Inherited::from_systemd();
    custos_host::process::become_owner_of(&folder.0)?;
    folder.ensure_initialized()?;
    // The lock comes first, because systemd starts the daemon while `init` is writing its last file.
    let lock = control::lock_folder(&folder.0)?;
    machine::check(folder)?;
    let index_watch = Arc::new(IndexWatch::default());
    let ended = custos_net::run(async {
        let mut stop_signal = StopSignal::listen()?;
        let hangup = signal(SignalKind::hangup())?;
        let config = folder.config()?;
        let Config { listen, http, storage, .. } = config;
        let monitors = http::bind(http)?;
        let fleet_file = FleetFile::read(&folder.0.join(FLEET_FILE))?;
        let fleet_id = fleet_file.id();
        let roster = SignedRoster::read_if_there(&folder.0, &fleet_id);
        let roster = roster.inspect_err(|error| log::warn!("asking for a new roster: {error:#}")).unwrap_or_default();
        let key = files::read_key(&folder.transport_key())?;
        // The port comes first, so that a start which fails there commits nothing.
        let roster_dir = Some(folder.0.clone());
        let (net, events) =
            Net::start(custos_net::Config { key, listen: Some(listen), fleet_file, roster, roster_dir })?;
        let store = Arc::new(once_there_is_room(&mut stop_signal, || Store::open_for_writing(&folder.0)).await?);
        index_watch.start(&store)?;
        let Running { logger, started, start_header, thread } =
            once_there_is_room(&mut stop_signal, || committer::start(folder, &fleet_id, Arc::clone(&store))).await?;
        let node =
            Arc::new(Node::new(started.node, started.boot, logger, store, net, Room::new(folder.0.clone(), storage))?);

        let sources = Sources::start(folder, Arc::clone(&node), inherited, &config)?;

        let (for_commands, sources_for_commands) = (Arc::clone(&node), Arc::clone(&sources));
        let (runtime, (close, mut closings)) = (tokio::runtime::Handle::current(), mpsc::channel(1));
        let _listening = control::serve(&folder.0, &lock, move |request, connection| match request {
            ControlRequest::Status => connection.reply(&status::gather(&for_commands, &sources_for_commands)?),
            ControlRequest::KeyInUse => connection.reply(&move_key::KeyInUse::of_this_process()?),
            ControlRequest::Leave => leaving::serve(&for_commands, &runtime, &close, connection),
            ControlRequest::Reload => connection.reply(&sources_for_commands.reload()?),
            ControlRequest::Feed { source, wait } => feed::receive(&for_commands, &source, wait, connection),
        })?;
        monitors
            .into_iter()
            .for_each(|listener| http::serve(listener, Monitor(Arc::clone(&node), Arc::clone(&sources))));
        let backend = node.logger.enclave().backend()?.name();
        log::info!("{} is running on the {backend} back end: boot {}, listening on {listen}", node.id, node.boot);
        tokio::spawn(join_the_mesh(Arc::clone(&node), events));
        let agenda = tokio::spawn(follow_agenda(Arc::clone(&node), start_header));
        tokio::spawn(adaptive::keep_linked(Arc::clone(&node)));
        tokio::spawn(Arc::clone(&sources).reload_on(hangup));
        let (logger, runtime) = (Arc::clone(&node.logger), tokio::runtime::Handle::current());
        service::ready(move || drop((runtime.block_on(runtime.spawn(async {})), logger.enclave())));
        let closing = tokio::select! {
            () = stop_signal.wait() => None,
            closing = closings.recv() => closing,
            () = index_watch.wait_until_stuck() => None,
        };
        service::stopping();
        // Until the sources have handed over their last records, the node answers and audits as usual.
        tokio::task::block_in_place(|| sources.stop());
        agenda.abort();

        let stop_header = commit_stop_block(&node, closing.is_some()).await?;
        let last = stop_header.unchecked().number;
        // A closed log gets no next start in which to catch up.
        let mut unreplicated = hand_over(&node, &stop_header).await;
        while unreplicated > 0
            && closing.is_some()
            && timeout(Duration::from_secs(1), stop_signal.wait()).await.is_err()
        {
            unreplicated = hand_over(&node, &stop_header).await;
        }
        let when = if closing.is_some() {
            "`custos-node recover` and `custos-admin enrol --recover`"
        } else {
            "the next start"
        };
        match unreplicated {
            0 => log::info!("stopped"),
            blocks => log::warn!("stopped; {} will be replicated after {when}", terminal::count(blocks, "block")),
        }
        let mut state = thread.join().map_err(|_| anyhow!("the committer failed"))?;
        state.replace(&node.logger.enclave().reseal()?)?;
        if let Err(error) = node.store.close_index() {
            log::debug!("the index gets no checksum: {error:#}");
        }
        if let Some(closing) = closing.filter(|_| unreplicated == 0) {
            let (command, has_answered) = tokio::sync::oneshot::channel();
            let _ = closing.send((last, command));
            let _ = has_answered.await;
        }
        Ok(())
    });
    index_watch.start_again_if_needed();
    ended
}

/// The node seals records meanwhile.
async fn join_the_mesh(node: Arc<Node>, events: mpsc::Receiver<Event>) {
    if let Err(error) = node.blocking(|node| node.store.open_index()).await {
        log::warn!("cannot open the index, and will keep trying: {error:#}");
    }
    let _ = node.index_tried.set(());
    tokio::spawn(handle_events(Arc::clone(&node), events));
    tokio::spawn(note_drops(Arc::clone(&node)));
    tokio::spawn(housekeeping::run(node));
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
            log::warn!("cannot start until there is room: {error:#}");
        }
        pause = (pause + Duration::from_secs(1)).min(Duration::from_secs(10));
        if timeout(pause, stop_signal.wait()).await.is_ok() {
            return Err(error);
        }
    }
}

async fn handle_events(node: Arc<Node>, mut events: mpsc::Receiver<Event>) {
    while let Some(event) = events.recv().await {
        let node = Arc::clone(&node);
        spawn_logged("a request", async move {
            match event {
                Event::Request { request: Request::Challenge(challenge), link } => {
                    answering::answer_challenge(&node, link, challenge).await
                }
                Event::Request { request: Request::Invite(invitation), link } => {
                    auditing::accept_invitation(&node, link, invitation).await
                }
                Event::Request { request: Request::Repair(order), link } => repairing::obey(&node, link, order).await,
                Event::Request { request, link } => serving::serve(&node, link, request).await,
                Event::Gossip { gossip, ticket } => node.blocking(|node| handle_gossip(node, gossip, ticket)).await,
            }
        });
    }
}

fn handle_gossip(node: &Node, gossip: Gossip, ticket: GossipTicket) -> Result<()> {
    let Some(roster) = node.enrolled() else { return Ok(()) };
    match gossip {
        Gossip::Unanswered(accusation) => {
            if node.agenda.lock().handle_accusation(&accusation, &roster.fleet, node.clock()) {
                ticket.pass_on();
                node.agenda_changed.notify_one();
            }
        }
        Gossip::Milestone(signed) => {
            let header = signed.verify(&roster.fleet, &mut ChainCache::default())?;
            ensure!(header.is_milestone(), "it gossiped an ordinary header");
            let known = node.highest_known(&header.node)?;
            let known = known.as_ref().map(Sighting::unchecked);
            if known.is_none_or(|known| known.boot.number <= header.boot.number || known.conflicts_with(header)) {
                ticket.pass_on();
            }
            node.observe(Sighting::Header(signed))?;
        }
        Gossip::Roster { .. } => {}
    }
    Ok(())
}

async fn follow_agenda(node: Arc<Node>, start_header: SignedHeader) {
    // Until the node tells of its start, its last stop excuses its silence.
    node.index_tried.wait().await;
    let (mut rosters, mut marks) = (node.net.rosters(), node.logger.marks());
    let start = start_header.unchecked().number;
    let (mut unannounced, mut couriers, mut was_enrolled) = (Some(start_header), BTreeSet::new(), false);
    // The start block takes milliseconds. On a full disk, auditing begins without it.
    let _ = marks.wait_for(|marks| marks.head() >= start || marks.trouble.is_some()).await;
    loop {
        let mut wake_at = None;
        if let Some(roster) = node.enrolled() {
            if !std::mem::replace(&mut was_enrolled, true) {
                explain_parameters(&node, &roster.fleet);
            }
            courier::start_missing(&node, &mut couriers);
            if let Some(header) = unannounced.take_if(|_| node.logger.head() >= start) {
                announce_start(&node, header);
            }
            while let Some(action) = { node.agenda.lock().poll(&roster.fleet, node.clock()) } {
                act(&node, action);
            }
            wake_at = node.agenda.lock().wake_at(&roster.fleet);
        }
        tokio::select! {
            _ = rosters.changed() => {}
            () = node.agenda_changed.notified() => {}
            () = sleep(wake_at.unwrap_or_default().saturating_sub(node.clock())), if wake_at.is_some() => {}
        }
    }
}

fn explain_parameters(node: &Node, fleet: &Fleet) {
    let (name, parameters) = (&node.id.name, fleet.parameters(&node.id.name));
    log::info!("enrolled in a fleet of {}", terminal::count(fleet.active_nodes().count() as u64, "node"));
    if fleet.replicas_for(name) < parameters.replicas as usize {
        log::warn!(
            "r is {}, but only {} can audit this node",
            parameters.replicas,
            terminal::count(fleet.replicas_for(name) as u64, "node")
        );
    }
}

fn announce_start(node: &Arc<Node>, header: SignedHeader) {
    node.net.publish(&Gossip::Milestone(header.clone()));
    node.outbox.observe(Observation::Milestone(header.clone()));
    if header.unchecked().flags.has(Flags::UNCLEAN) {
        let (node, note) = (Arc::clone(node), Note::Finding(Finding::UncleanStart(header)));
        spawn_logged("noting an unclean start", async move { node.blocking(move |node| node.keep_note(&note)).await });
    }
}

/// Auditors report a drop when they get its block. This is for a node whose blocks wait, or that has no auditor.
async fn note_drops(node: Arc<Node>) {
    let (mut marks, mut noted) = (node.logger.marks(), None);
    while let Ok(last_drop) =
        marks.wait_for(|marks| marks.last_drop != noted).await.map(|marks| marks.last_drop.clone())
    {
        noted.clone_from(&last_drop);
        if let Some(header) = last_drop {
            let _ = node.blocking(|node| node.keep_note(&Note::Finding(Finding::Dropped(header)))).await;
        }
    }
}

fn act(node: &Arc<Node>, action: Action) {
    let node = Arc::clone(node);
    match action {
        Action::DrawRound => spawn_logged("a round", async move {
            let targets = node.blocking(|node| Ok(node.logger.enclave().draw_round()?)).await?;
            node.agenda.lock().handle_round(targets);
            node.agenda_changed.notify_one();
            Ok(())
        }),
        Action::Audit { target, cause } => spawn_logged("an audit", async move {
            let result = auditing::audit(&node, &target).await;
            node.agenda.lock().handle_audit_end(&target, cause, result.as_ref().ok().cloned().flatten());
            node.agenda_changed.notify_one();
            result.map(drop).map_err(|error| error.context(target))
        }),
        Action::Invite => spawn_logged("an invitation", async move { answering::invite(&node, None).await }),
        Action::Gossip(accusation) => node.net.publish(&Gossip::Unanswered(accusation)),
        Action::ReportSilence(accusation) => node.outbox.observe(Observation::Silence(accusation)),
    }
}

async fn commit_stop_block(node: &Node, is_for_good: bool) -> Result<SignedHeader> {
    let event = serde_json::json!({"event": if is_for_good { "leave" } else { "stop" }, "boot": node.boot});
    let number = node.logger.record_event(&event, Flags::STOP.with(Flags::CLOSED, is_for_good))?;
    let mut marks = node.logger.marks();
    if marks.borrow().trouble.is_some() {
        log::warn!("stopping, but first waiting up to {LAST_COMMIT_WAIT:?} for a commit to succeed");
    }
    let _ = timeout(LAST_COMMIT_WAIT, marks.wait_for(|marks| marks.head() >= number)).await;
    let marks = marks.borrow().clone();
    match marks.durable {
        Some(header) if header.unchecked().number == number => Ok(header),
        _ => bail!(
            "stopping without a commit, which loses {} that nobody was promised: {}",
            terminal::count(node.logger.enclave().progress()?.pending, "record"),
            marks.trouble.as_deref().unwrap_or("the disk does not answer")
        ),
    }
}

/// Tells the fleet of the stop, and gets the last blocks to their holders if that can be done in time.
/// Gives the number that still lack copies.
async fn hand_over(node: &Arc<Node>, header: &SignedHeader) -> u64 {
    let Some(roster) = node.enrolled() else { return 0 };
    let (fleet, last, marks) = (&roster.fleet, header.unchecked().number, node.logger.marks());
    let parameters = fleet.parameters(&node.id.name);
    node.net.publish(&Gossip::Milestone(header.clone()));
    let needs_holders =
        fleet.active(&node.id).is_some_and(|me| me.role.logs()) && fleet.replicas_for(&node.id.name) > 0;
    let unreplicated = || if needs_holders { last - marks.borrow().watermark } else { 0 };
    let replicate = async {
        while unreplicated() > 0 && answering::invite(node, None).await.is_ok() && unreplicated() > 0 {
            sleep(timing::retry_interval(&parameters).min(Duration::from_millis(200))).await;
        }
    };
    let tell = fleet
        .active_collectors()
        .map(|party| courier::deliver(node, &party.key, vec![Observation::Milestone(header.clone())]));
    let _ =
        timeout(timing::handover(&parameters), futures::future::join(replicate, futures::future::join_all(tell))).await;
    unreplicated()
}

/// Peers come and go, so a task that fails is no news. What an operator must know is logged where it happens.
fn spawn_logged(what: &'static str, task: impl Future<Output = Result<()>> + Send + 'static) {
    tokio::spawn(async move { task.await.inspect_err(|error| log::debug!("{what} ended early: {error:#}")) });
}
