//! The step that each kind of fact makes, in words.

use anyhow::Result;
use custos_audit_log::event::UNSET;
use custos_evidence::Timestamp;

use super::facts::{Connect, Facts, Login, Process, Touch};
use super::graph::{Step, What};

const HEARSAY: &str = " (in a line that any user of the host could have written)";

pub(super) fn of_process(facts: Facts<'_>, process: &Process) -> Result<Step> {
    let Process { pid, uid, exe, command, .. } = process.clone();
    let (program, user) =
        (exe.as_deref().unwrap_or("a program"), uid.map_or(String::new(), |uid| format!(" as uid {uid}")));
    let line = command.as_ref().map_or(String::new(), |command| format!(": {command}"));
    let text = match process.basis.as_str() {
        "exec" => format!("process {pid} ran {program}{user}{line}"),
        "fork" => format!("process {pid} began as a copy of {program}{user}"),
        "seen" => format!("process {pid} was running {program}{user}{line}"),
        _ => format!("process {pid} was running, and no record says what"),
    };
    let what = What::Process { pid, uid, session: process.session.filter(|it| *it != UNSET), exe, command };
    Ok(step(facts, process.record, process.micros, text, what)?.by_hearsay(facts.is_hearsay(process)?))
}

pub(super) fn of_login(facts: Facts<'_>, login: &Login) -> Result<Step> {
    let (Login { user, address, service, session, .. }, others) = (login.clone(), facts.retellings(login)?);
    let told = || [login].into_iter().chain(&others);
    let parts = [
        Some(format!("{} logged in", user.as_deref().unwrap_or("someone"))),
        service.as_ref().map(|service| format!("by {service}")),
        address.as_ref().map(|address| format!("from {address}")),
        told().find_map(|it| it.port).map(|port| format!("port {port}")),
        told().find_map(|it| it.method.as_ref()).map(|method| format!("({method})")),
    ];
    let text = Vec::from_iter(parts.into_iter().flatten()).join(" ");
    let mut step = step(facts, login.record, login.micros, text, What::Login { user, address, service, session })?
        .by_hearsay(login.is_hearsay);
    for other in &others {
        step.records.push(facts.cite(other.record)?);
    }
    Ok(step)
}

pub(super) fn of_connection(facts: Facts<'_>, Connect { record, micros, address, port, .. }: &Connect) -> Result<Step> {
    let what = What::Connection { address: address.clone(), port: *port };
    step(facts, *record, *micros, format!("connected to {address} port {port}"), what)
}

pub(super) fn of_change(
    facts: Facts<'_>,
    Touch { record, micros, path, action, is_guess, .. }: &Touch,
) -> Result<Step> {
    let verb = match action.as_str() {
        "create" => "created",
        "delete" => "deleted",
        "rename-to" => "moved a file to",
        "attributes" => "changed the mode, owner or times of",
        _ => "opened for writing",
    };
    let text = format!("{verb} {path}{}", if *is_guess { " (the folder is a guess)" } else { "" });
    step(facts, *record, *micros, text, What::File { path: path.clone(), action: action.clone() })
}

fn step(facts: Facts<'_>, record: i64, micros: i64, text: String, what: What) -> Result<Step> {
    Ok(Step {
        time: Timestamp(micros.cast_unsigned()),
        text,
        what,
        records: vec![facts.cite(record)?],
        is_hearsay: false,
        causes: Vec::new(),
    })
}

impl Step {
    fn by_hearsay(self, is_hearsay: bool) -> Self {
        Self { text: self.text + if is_hearsay { HEARSAY } else { "" }, is_hearsay, ..self }
    }
}
