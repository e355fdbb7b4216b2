//! `custos-node doctor`. It changes nothing, and goes on after a fault, so that one run shows all of them.

mod daemon;
mod fleet;
mod host;

use anyhow::Result;
use custos_host::cli::terminal::{self, Outcome, count};
use custos_host::os::control;
use custos_sources::{Input, Remark};
use serde_json::json;

pub(crate) use self::daemon::Diagnosis;
use crate::commands::check::{self, Findings};
use crate::config::Config;
use crate::config::folder::Folder;
use crate::driver::requests::{ControlRequest, RUN_COMMAND};
use crate::status::{self, Status};

pub(crate) fn run(folder: &Folder, json: bool) -> Result<Outcome> {
    // Only root may read it.
    let queue_depth = host::auditd_queue_depth();
    custos_host::os::process::become_owner_of(&folder.0)?;
    custos_host::os::process::allow_many_files();
    folder.ensure_initialized()?;
    let is_running = control::is_daemon_running(&folder.0);
    let status = is_running.then(|| control::ask::<Status>(&folder.0, RUN_COMMAND, &ControlRequest::Status));
    let diagnosis =
        is_running.then(|| control::ask::<Diagnosis>(&folder.0, RUN_COMMAND, &ControlRequest::Diagnose).ok()).flatten();
    let config = Config::read(folder);

    let mut findings: Findings = vec![("Daemon".into(), of_daemon(folder, status.as_ref(), &config))];
    let (config, status) = (config.ok(), status.and_then(Result::ok));
    findings.extend(fleet::examine(folder, config.as_ref(), diagnosis.as_ref())?);
    findings.push(("Disk".into(), host::disk(folder, config.as_ref(), status.as_ref())));
    findings.extend(diagnosis.as_ref().map(|diagnosis| ("Descriptors".into(), vec![host::descriptors(diagnosis)])));
    if let Some(config) = &config {
        if config.sources.sources.values().flatten().any(|input| *input == Input::Auditd) {
            findings.push(("Auditing".into(), host::auditing(folder, queue_depth)));
        }
        findings.push(("Sources".into(), host::sources(folder, config, status.as_ref())));
        let running = status.as_ref().map_or(&[][..], |status| &status.inputs);
        // The plugin is dealt with above.
        let of_auditd = format!(": {}", Input::Auditd);
        findings.extend(
            check::examine(folder, config, running).into_iter().filter(|(heading, _)| !heading.ends_with(&of_auditd)),
        );
    }
    if json { print_json(&findings) } else { print(&findings) }.map(|()| check::outcome(&findings))
}

fn of_daemon(folder: &Folder, status: Option<&Result<Status>>, config: &Result<Config>) -> Vec<Remark> {
    let mut remarks = vec![match status {
        Some(Ok(_)) => Remark::Fact("it is running".into()),
        Some(Err(error)) => Remark::Fault(format!("it does not answer: {error:#}; restart it")),
        None if folder.left_mark().exists() => Remark::Fault(
            "this node has left the fleet, so it does not start; `custos-node recover` makes new keys".into(),
        ),
        None => Remark::Fault(
            "it is not running; run `systemctl start custos-node`, and if that fails, `journalctl -u custos-node`"
                .into(),
        ),
    }];
    remarks.extend(config.as_ref().err().map(|error| {
        Remark::Fault(format!(
            "{}; correct it, and run `custos-node reload`",
            terminal::one_line(&format!("{error:#}"))
        ))
    }));
    if let Some(Ok(status)) = status {
        let faults = [
            status.commit_error.as_ref().map(|error| format!("it cannot commit: {error}; make room, or mend the disk")),
            status
                .replica_error
                .as_ref()
                .map(|error| format!("it cannot keep replicas: {error}; make room, or mend the disk")),
            status
                .config_error
                .as_ref()
                .filter(|_| config.is_ok())
                .map(|_| "its last reload was refused; run `custos-node reload`".into()),
            status::describe_declined(status),
        ];
        remarks.extend(faults.into_iter().flatten().map(Remark::Fault));
    }
    remarks
}

fn print(findings: &Findings) -> Result<()> {
    check::print(findings)?;
    let all = || findings.iter().flat_map(|(_, remarks)| remarks);
    let faults = all().filter(|remark| matches!(remark, Remark::Fault(_))).count() as u64;
    let warnings = all().filter(|remark| matches!(remark, Remark::Warning(_))).count() as u64;
    terminal::print(format_args!("\n{} and {}.", count(faults, "fault"), count(warnings, "warning")))
}

fn print_json(findings: &Findings) -> Result<()> {
    for (check, remark) in findings.iter().flat_map(|(heading, remarks)| remarks.iter().map(move |it| (heading, it))) {
        let (result, text) = match remark {
            Remark::Fact(text) => ("ok", text),
            Remark::Warning(text) => ("warning", text),
            Remark::Fault(text) => ("fault", text),
        };
        terminal::print_json(&json!({"version": 1, "check": check, "result": result, "text": text}))?;
    }
    Ok(())
}
