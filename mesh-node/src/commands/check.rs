//! `custos-node check`.

use std::path::Path;

use anyhow::Result;
use custos_host::cli::terminal::{self, Outcome};
use custos_host::fleet::config::{self, CONFIG_FILE};
use custos_host::fleet::enrol_file::{ENROL_FILE, EnrolFile};
use custos_host::os::control;
use custos_sources::{Inherited, Input, Remark};

use crate::backend::machine_id;
use crate::config::Config;
use crate::config::folder::{DEFAULT_DIR, Folder};
use crate::driver::requests::{ControlRequest, RUN_COMMAND};
use crate::ingest::source_worker::InputStatus;
use crate::ingest::sources;
use crate::status::Status;

/// What the packaged unit keeps from the daemon's sight.
const HIDDEN_BY_THE_UNIT: [&str; 5] = ["/home/", "/root/", "/run/user/", "/tmp/", "/var/tmp/"];

pub(crate) fn run(folder: &Folder, file: Option<&Path>) -> Result<Outcome> {
    let candidate =
        file.map(|file| config::read_together::<Config>(file, &folder.drop_ins()?)?.checked()).transpose()?;
    // Root could read what the daemon cannot.
    custos_host::os::process::become_owner_of(&folder.0)?;
    let config = candidate.map_or_else(|| Config::read_before_init(folder), Ok)?;
    let sources = &config.sources.sources;
    let path = file.map_or(folder.0.join(CONFIG_FILE), Into::into);
    terminal::print(format_args!(
        "{} is valid, with {}.",
        path.display(),
        terminal::count(sources.len() as u64, "source")
    ))?;

    folder.drop_ins()?.iter().try_for_each(|file| terminal::print(format_args!("{} adds to it.", file.display())))?;

    let ask = || control::ask::<Status>(&folder.0, RUN_COMMAND, &ControlRequest::Status).ok();
    let running = control::is_daemon_running(&folder.0).then(ask).flatten().map_or(Vec::new(), |status| status.inputs);
    let findings = examine(folder, &config, &running);
    print(&findings).map(|()| outcome(&findings))
}

/// Remarks under headings.
pub(crate) type Findings = Vec<(String, Vec<Remark>)>;

pub(crate) fn print(findings: &Findings) -> Result<()> {
    for (heading, remarks) in findings {
        let lines = remarks.iter().map(|remark| match remark {
            Remark::Fact(text) => format!("  ok       {text}"),
            Remark::Warning(text) => format!("  warning  {text}"),
            Remark::Fault(text) => format!("  FAULT    {text}"),
        });
        [heading.clone()].into_iter().chain(lines).try_for_each(|line| terminal::print(line.replace('\n', "\\n")))?;
    }
    Ok(())
}

pub(crate) fn outcome(findings: &Findings) -> Outcome {
    Outcome::finding_if(findings.iter().flat_map(|(_, remarks)| remarks).any(|it| matches!(it, Remark::Fault(_))))
}

/// `running` are the daemon's inputs.
pub(crate) fn examine(folder: &Folder, config: &Config, running: &[InputStatus]) -> Findings {
    let (sources, around) = (&config.sources.sources, sources::surroundings(folder, Inherited::default()));
    let mut findings = Vec::new();
    for (name, input) in sources.iter().flat_map(|(name, inputs)| inputs.iter().map(move |input| (name, input))) {
        let is_open = running.iter().any(|it| it.reads == input.to_string() && it.error.is_none());
        let mut remarks = match input {
            Input::Syslog(_) if is_open => vec![Remark::Fact("the node is listening".into())],
            _ => input.check(&around).unwrap_or_else(|error| vec![Remark::Fault(format!("{error:#}"))]),
        };
        let is_hidden = |path: &&Path| HIDDEN_BY_THE_UNIT.iter().any(|hidden| path.starts_with(hidden));
        let hidden = input.paths().into_iter().filter(is_hidden).filter(|_| folder.0 == Path::new(DEFAULT_DIR));
        remarks.extend(hidden.map(|path| {
            Remark::Warning(format!(
                "custos-node.service hides {}; add its folder with BindReadOnlyPaths=",
                path.display()
            ))
        }));
        findings.push((format!("{name}: {input}"), remarks));
    }
    let reads_audit = sources.values().flatten().any(|input| *input == Input::Auditd);
    let mut remarks = check_node(folder, !sources.is_empty(), reads_audit);
    if config.adaptive.enabled && !config.adaptive.socket().exists() {
        remarks
            .push(Remark::Warning("[adaptive] needs its helper; run `systemctl enable --now custos-adaptive`".into()));
    }
    if config.adaptive.enabled && !config.vital_signs.signs().any(|sign| config.adaptive.signs.contains(&sign)) {
        remarks.push(Remark::Warning("[adaptive] waits for signs that are all off in [vital-signs]".into()));
    }
    if config.adaptive.enabled && !reads_audit {
        remarks.push(Remark::Warning("[adaptive] is on, but no source seals what the rules record".into()));
    }
    findings.extend((!remarks.is_empty()).then(|| ("The node:".into(), remarks)));
    findings
}

fn check_node(folder: &Folder, has_sources: bool, reads_audit: bool) -> Vec<Remark> {
    let enrolment = EnrolFile::read(&folder.0.join(ENROL_FILE));
    let is_auditor = enrolment.is_ok_and(|file| !file.request.unchecked().role.logs());
    let warnings = [
        (is_auditor && has_sources, "it is an auditor, so no peer keeps what these sources give"),
        (
            !reads_audit && custos_sources::auditd::is_plugin_running(&folder.spool()),
            "the auditd plugin is running, but no source reads its spool; add one, or set `active = no` for the plugin",
        ),
    ];
    let warnings = warnings.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| Remark::Warning(text.into()));
    machine_id::check(folder)
        .err()
        .map(|error| Remark::Fault(format!("{error:#}")))
        .into_iter()
        .chain(warnings)
        .collect()
}
