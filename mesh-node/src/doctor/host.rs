//! What this host gives its node: disk, descriptors, auditing and sources.

use std::path::Path;

use custos_evidence::terms::RequiredSource;
use custos_host::cli::terminal::count;
use custos_host::cli::text;
use custos_host::fleet::enrol_file::{ENROL_FILE, EnrolFile};
use custos_host::fleet::fleet_file::read_roster;
use custos_protocol::host::Disk;
use custos_protocol::replication::Storage;
use custos_sources::Remark;
use custos_sources::auditd::{KernelWatch, is_plugin_running, read_kernel_watch};

use super::Diagnosis;
use crate::config::Config;
use crate::config::folder::Folder;
use crate::status::Status;

const AUDITD_CONFIG: &str = "/etc/audit/auditd.conf";
/// Below these, a burst of audit records overflows before it reaches the plugin.
const LEAST_QUEUE_DEPTH: u32 = 10_000;
const LEAST_BACKLOG: u32 = 8192;
const LEAST_FILE_LIMIT: usize = 1024;

pub(super) fn auditd_queue_depth() -> Option<u32> {
    let settings = text::read(Path::new(AUDITD_CONFIG)).ok()?;
    let mut pairs = settings.lines().filter_map(|line| line.split_once('='));
    pairs.rfind(|(key, _)| key.trim().eq_ignore_ascii_case("q_depth"))?.1.trim().parse().ok()
}

pub(super) fn disk(folder: &Folder, config: Option<&Config>, status: Option<&Status>) -> Vec<Remark> {
    let disk = match rustix::fs::statvfs(&folder.0) {
        Ok(it) => Disk { size: it.f_blocks.saturating_mul(it.f_frsize), free: it.f_bavail.saturating_mul(it.f_frsize) },
        Err(error) => {
            return vec![Remark::Fault(format!("cannot look at the disk of {}: {error}", folder.0.display()))];
        }
    };
    let reserve = config.map(|config| Storage::from(config.storage)).unwrap_or_default().reserve_on(disk);
    let megabytes = |bytes: u64| count(bytes / 1_000_000, "megabyte");
    let own = status
        .map(|it| format!(", and the node has {}", megabytes(it.log_bytes + it.replica_bytes)))
        .unwrap_or_default();
    let (free, cure) = (
        format!("{} free{own}", megabytes(disk.free)),
        "make room, set a retention, or change [storage] in config.toml",
    );
    vec![match disk.free {
        left if left < reserve => {
            Remark::Fault(format!("the disk is below its reserve, so peers' blocks are declined: {free}; {cure}"))
        }
        left if left / 2 < reserve => Remark::Warning(format!("the disk is near its reserve: {free}; {cure}")),
        _ => Remark::Fact(free),
    }]
}

pub(super) fn descriptors(Diagnosis { open_files, file_limit, .. }: &Diagnosis) -> Remark {
    let text = format!("the daemon has {open_files} files open, and may have {file_limit}");
    match *file_limit < LEAST_FILE_LIMIT || *open_files > file_limit / 4 * 3 {
        true => {
            Remark::Fault(format!("{text}, which is too few descriptors; raise LimitNOFILE= in custos-node.service"))
        }
        false => Remark::Fact(text),
    }
}

pub(super) fn auditing(folder: &Folder, queue_depth: Option<u32>) -> Vec<Remark> {
    let mut remarks = vec![match is_plugin_running(&folder.spool()) {
        true => Remark::Fact("the plugin is running".into()),
        false => Remark::Fault(
            "auditd or its plugin is not running; start auditd, and check that /etc/audit/plugins.d/custos.conf is active".into(),
        ),
    }];
    remarks.extend(match read_kernel_watch(&folder.spool()) {
        _ if !is_plugin_running(&folder.spool()) => Vec::new(),
        KernelWatch::Unknown => {
            vec![Remark::Warning("nothing says whether the kernel is auditing; restart auditd".into())]
        }
        KernelWatch::Ended => {
            vec![Remark::Fault("the plugin's helper, which watches the kernel, has ended; restart auditd".into())]
        }
        KernelWatch::Starved => {
            vec![Remark::Fault("auditd does not pass its records on to the plugin; restart auditd".into())]
        }
        KernelWatch::Says(kernel) => {
            let remarks = [
                (!kernel.is_enabled, Remark::Fault("the kernel's auditing is off; run `auditctl -e 1`".into())),
                (
                    !kernel.has_auditd,
                    Remark::Fault("the kernel sends its audit records to nobody; restart auditd".into()),
                ),
                (
                    kernel.is_enabled && kernel.rules > 0,
                    Remark::Fact(format!("the kernel audits by {}", count(kernel.rules.into(), "rule"))),
                ),
                (kernel.rules == 0, Remark::Fault(NO_RULES.into())),
                (
                    kernel.lost > 0,
                    Remark::Warning(format!(
                        "the kernel has lost {} since the boot; raise -b in the audit rules",
                        count(kernel.lost.into(), "record")
                    )),
                ),
                (
                    kernel.backlog_limit < LEAST_BACKLOG,
                    Remark::Warning(format!(
                        "the kernel's backlog holds only {} records; add `-b {LEAST_BACKLOG}` to the audit rules",
                        kernel.backlog_limit
                    )),
                ),
            ];
            remarks.into_iter().filter(|(holds, _)| *holds).map(|(_, remark)| remark).collect()
        }
    });
    remarks.extend(queue_depth.map(|depth| match depth {
        ..LEAST_QUEUE_DEPTH => Remark::Warning(format!(
            "auditd's queue holds only {depth} records, and drops what a burst adds; raise q_depth in {AUDITD_CONFIG}, and restart auditd"
        )),
        _ => Remark::Fact(format!("auditd's queue holds {depth} records")),
    }));
    remarks
}

const NO_RULES: &str = "there are no audit rules, so little but logins is recorded; run `augenrules --load`, or first copy \
                        /usr/share/custos/audit/baseline.rules to /etc/audit/rules.d";

/// What `check` cannot know: what the daemon makes of them, and what the fleet asks for.
pub(super) fn sources(folder: &Folder, config: &Config, status: Option<&Status>) -> Vec<Remark> {
    let configured = &config.sources.sources;
    let mut remarks = Vec::new();
    let is_fed = |name| status.is_some_and(|status| status.sources.contains_key(name));
    let required = required_of(folder);
    for RequiredSource { source, .. } in
        required.iter().filter(|it| !configured.contains_key(&it.source) && !is_fed(&it.source))
    {
        remarks.push(Remark::Fault(format!(
            "the fleet requires the source {source}; add it to config.toml, and run `custos-node reload`"
        )));
    }
    for input in status.iter().flat_map(|status| &status.inputs) {
        remarks.extend(input.error.as_ref().map(|error| Remark::Fault(format!("{}: {error}", input.source))));
        let drops = count(input.drops, "time");
        remarks.extend((input.drops > 0).then(|| {
            Remark::Warning(format!("{} has lost records {drops}; `custos-admin alerts` gives the cause", input.source))
        }));
    }
    let mut wanted = Vec::from_iter(
        configured.iter().flat_map(|(name, inputs)| inputs.iter().map(move |it| (name, it.to_string()))),
    );
    let mut running =
        status.map(|status| Vec::from_iter(status.inputs.iter().map(|it| (&it.source, it.reads.clone()))));
    [Some(&mut wanted), running.as_mut()].into_iter().flatten().for_each(|inputs| inputs.sort());
    if running.is_some_and(|running| running != wanted) {
        remarks.push(Remark::Fault(
            "the daemon reads other sources than config.toml has; run `custos-node reload`".into(),
        ));
    }
    if remarks.is_empty() {
        remarks.push(match configured.is_empty() {
            true => Remark::Warning("there is no source, so only what is fed is sealed; add one to config.toml".into()),
            false => Remark::Fact(count(configured.len() as u64, "source")),
        });
    }
    remarks
}

fn required_of(folder: &Folder) -> Vec<RequiredSource> {
    let read = || {
        let file = EnrolFile::read(&folder.0.join(ENROL_FILE)).ok()?;
        let me = file.request.unchecked();
        let fleet = read_roster(&folder.0, &me.fleet).ok()?.fleet;
        let all = fleet.terms().filter(|_| me.role.logs())?.required_sources.iter();
        Some(all.filter(|it| it.nodes.matches(&me.node.name)).cloned().collect())
    };
    read().unwrap_or_default()
}
