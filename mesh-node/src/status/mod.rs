//! `custos-node status`.

pub(crate) mod coverage;
pub(crate) mod metrics;
pub(crate) mod protection;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_enclave::Gate;
use custos_evidence::roster::{Backend, Role};
use custos_evidence::{Name, SignedRoster, Span};
use custos_host::cli::terminal::{self, count};
use custos_host::os::control;
use custos_protocol::machine::Member;
use custos_protocol::node::AuditCounts;
use custos_protocol::replication::Room;
use serde::{Deserialize, Serialize};

use crate::config::folder::Folder;
use crate::driver::requests::{ControlRequest, RUN_COMMAND};
use crate::driver::running::RunningNode;
use crate::ingest::source_worker::InputStatus;
use crate::ingest::sources::Sources;
use crate::status::protection::Protection;

pub(crate) const CUT_OFF: &str =
    "no member has answered for six periods; is this node cut off, or revoked? `custos-node doctor` finds out";

/// `docs/commands.md` describes each field. They may be added to, but never renamed or removed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Status {
    name: Name,
    generation: u32,
    boot: u64,
    pub(crate) enrolled: bool,
    pub(crate) roster_version: Option<u64>,
    role: Option<Role>,
    site: Option<Name>,
    backend: Backend,
    replicas: Option<u32>,
    replicas_possible: Option<u32>,
    records: u64,
    pub(crate) sources: BTreeMap<Name, u64>,
    pub(crate) inputs: Vec<InputStatus>,
    pub(crate) pending_records: u64,
    pub(crate) blocks: u64,
    pub(crate) unreplicated_blocks: u64,
    epoch: Option<u32>,
    /// A daemon of release 0.1 does not say.
    plain_blocks: Option<Vec<Span>>,
    pub(crate) config_error: Option<String>,
    pub(crate) commit_error: Option<String>,
    pub(crate) replica_error: Option<String>,
    pub(crate) declined: Vec<Name>,
    pub(crate) cut_off: bool,
    /// When a collector last took its notes, since this start.
    #[serde(default)]
    last_collector_contact: Option<String>,
    #[serde(default)]
    pub(crate) seconds_since_collector_contact: Option<u64>,
    #[serde(default)]
    opening_index: bool,
    pub(crate) audits_answered: u64,
    pub(crate) audits_made: u64,
    pub(crate) audits_unanswered: u64,
    pub(crate) log_bytes: u64,
    pub(crate) replica_bytes: u64,
    pub(crate) bytes_sent: u64,
    pub(crate) bytes_received: u64,
    /// A daemon of an earlier release has none of these.
    #[serde(flatten)]
    pub(crate) protection: Option<Protection>,
}

/// What only the machine knows.
struct OfTheMachine {
    roster: Option<Arc<SignedRoster>>,
    replica_error: Option<String>,
    room: Room,
    is_listening: bool,
    audits: AuditCounts,
    since_last_visit: Option<Duration>,
}

pub(crate) fn gather(node: &RunningNode, running: &Sources) -> Result<Status> {
    let machine = node.machine.call(|node, now| OfTheMachine {
        since_last_visit: node.last_visit().map(|at| now.monotonic.saturating_sub(at)),
        roster: node.enrolled(),
        replica_error: node.replica_error().map(Into::into),
        room: node.room().clone(),
        is_listening: node.is_listening(),
        audits: node.audit_counts(),
    })?;
    let fleet = machine.roster.as_ref().map(|roster| &roster.fleet);
    let backend = node.logger.enclave().backend()?;
    let progress = node.logger.enclave().progress()?;
    let sources: BTreeMap<Name, u64> = progress.sources.into_iter().filter(|(name, _)| !name.is_own_source()).collect();
    let role = fleet.and_then(|fleet| fleet.active(&node.id)).map(|me| me.role);
    let (bytes_sent, bytes_received) = node.net.bytes_sent_and_received();
    Ok(Status {
        name: node.id.name.clone(),
        generation: node.id.generation,
        boot: node.boot,
        enrolled: fleet.is_some(),
        roster_version: fleet.map(|fleet| fleet.roster().version),
        role,
        site: fleet.and_then(|fleet| fleet.site_of(&node.id.name)).cloned(),
        backend,
        replicas: fleet.map(|fleet| fleet.parameters(&node.id.name).replicas),
        replicas_possible: fleet.map(|fleet| fleet.replicas_for(&node.id.name) as u32),
        records: sources.values().sum(),
        sources,
        inputs: running.status(),
        config_error: running.config_error(),
        pending_records: progress.pending,
        blocks: progress.head,
        unreplicated_blocks: if role.is_none_or(Role::logs) { progress.head - progress.watermark } else { 0 },
        epoch: progress.epoch,
        plain_blocks: Some(progress.plain_blocks),
        commit_error: node.logger.state().trouble,
        replica_error: machine.replica_error,
        declined: machine.room.still_declined(&node.store.replicas),
        // It visits each collector at least every third period.
        cut_off: fleet.is_some_and(|fleet| node.net.unanswered_for() > fleet.parameters(&node.id.name).period() * 6),
        last_collector_contact: machine.since_last_visit.map(|since| terminal::time(custos_host::now().minus(since))),
        seconds_since_collector_contact: machine.since_last_visit.map(|since| since.as_secs()),
        opening_index: !machine.is_listening,
        audits_answered: machine.audits.answered,
        audits_made: machine.audits.made,
        audits_unanswered: machine.audits.unanswered,
        log_bytes: node.store.log.bytes()?,
        replica_bytes: node.store.replicas.bytes()?,
        bytes_sent,
        bytes_received,
        protection: Some(Protection::of(node)),
    })
}

pub(crate) fn show(folder: &Folder, json: bool) -> Result<()> {
    folder.ensure_initialized()?;
    let status: Status = control::ask(&folder.0, RUN_COMMAND, &ControlRequest::Status)?;
    if json { terminal::print_json(&status) } else { terminal::print(describe(&status)) }
}

fn describe(status: &Status) -> String {
    let site = status.site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default();
    let membership = match (status.role, status.roster_version) {
        (Some(role), Some(version)) => format!("{}{site}, roster version {version}", role.name()),
        _ => "not enrolled yet: it logs, but nobody audits it. Give its enrol.json to `custos-admin enrol`".into(),
    };
    let copies = match status.replicas.zip(status.replicas_possible) {
        Some((wanted, possible)) if possible < wanted => {
            format!(" (r = {wanted}, but the fleet allows only {possible})")
        }
        Some((wanted, _)) => format!(" (r = {wanted})"),
        None => String::new(),
    };
    let sources = status.sources.iter().map(|(name, records)| format!("{name} ({})", count(*records, "record")));
    let sources = Some(terminal::list(sources, 10)).filter(|list| !list.is_empty()).unwrap_or("none yet".into());
    let mut lines = vec![
        format!("{}, {} back end, boot {}: {membership}", status.name, status.backend.name(), status.boot),
        format!("Sources     {sources}"),
        format!(
            "Log         {}, {} not yet replicated{copies}",
            count(status.blocks, "block"),
            status.unreplicated_blocks
        ),
        format!("Encryption  {}", describe_encryption(status)),
        format!("Pending     {} not yet committed", count(status.pending_records, "record")),
        format!(
            "Audits      {} answered; {} made, of which {} got no answer",
            status.audits_answered, status.audits_made, status.audits_unanswered
        ),
        format!("Collector   {}", describe_contact(status)),
        format!(
            "Disk        {} of its own, {} of replicas",
            count(status.log_bytes, "byte"),
            count(status.replica_bytes, "byte")
        ),
        format!(
            "Network     {} sent, {} received",
            count(status.bytes_sent, "byte"),
            count(status.bytes_received, "byte")
        ),
    ];
    lines.splice(2..2, status.inputs.iter().map(describe_input));
    lines.extend(status.protection.iter().flat_map(Protection::describe));
    lines.extend(status.config_error.as_ref().map(|error| format!("The last reload was refused: {error}")));
    lines.extend(status.commit_error.as_ref().map(|error| format!("Cannot commit: {error}")));
    lines.extend(status.replica_error.as_ref().map(|error| format!("Cannot keep replicas: {error}")));
    lines.extend(status.opening_index.then(|| "Index       being opened: records are sealed, and audits wait".into()));
    lines.extend(status.cut_off.then(|| format!("Fleet       {CUT_OFF}")));
    lines.extend(describe_declined(status).map(|text| format!("Storage     {text}")));
    lines.join("\n")
}

fn describe_contact(status: &Status) -> String {
    match status.last_collector_contact.as_ref().zip(status.seconds_since_collector_contact) {
        Some((time, seconds)) => {
            format!("last contact {} ago, at {time}", terminal::rounded(Duration::from_secs(seconds)))
        }
        None => "no contact since this start; if that lasts, run `custos-node doctor`".into(),
    }
}

fn describe_encryption(status: &Status) -> String {
    let plain = terminal::list(status.plain_blocks.iter().flatten(), 8);
    match status.epoch {
        Some(epoch) if plain.is_empty() => format!("on, to epoch {epoch}; no block is plain"),
        Some(epoch) => format!("on, to epoch {epoch}; still plain: block {plain}"),
        None if plain.is_empty() => "off: its holders can read its next blocks".into(),
        None => format!("off: its holders can read block {plain}, and the next ones"),
    }
}

pub(crate) fn describe_declined(status: &Status) -> Option<String> {
    let names = terminal::list(&status.declined, 10);
    (!names.is_empty())
        .then(|| format!("no room for more of {names}; free the disk, or change [storage] in config.toml"))
}

fn describe_input(input: &InputStatus) -> String {
    let drops = (input.drops > 0).then(|| {
        let records =
            (input.dropped_records > 0).then(|| format!(", at least {}", count(input.dropped_records, "record")));
        format!("\n            Dropped since this start: {}{}", count(input.drops, "time"), records.unwrap_or_default())
    });
    let error = input.error.as_ref().map(|error| format!("\n            Trouble: {}", error.replace('\n', " ")));
    format!("Reading     {}: {}{}{}", input.source, input.reads, drops.unwrap_or_default(), error.unwrap_or_default())
}
