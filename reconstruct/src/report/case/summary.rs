//! The first page: what the case shows, in words that need no manual.

use std::collections::BTreeMap;

use custos_evidence::Timestamp;
use custos_evidence::bundle::Verdict;
use custos_host::cli::terminal::{self, count, list};

use super::examinations::{Checks, Compared};
use super::hosts::Host;
use crate::case::manifest::Manifest;
use crate::trace::graph::{Basis, Step, Trace, What};
use crate::trace::shortened;

/// Of hosts with trouble, and of logins.
const MAX_TOLD: usize = 10;
const MAX_FILES: usize = 6;

/// Also says whether the case is whole, as `verify` does.
pub(super) fn verdict(manifest: &Manifest, hosts: &[Host]) -> (bool, String) {
    let lacking =
        Vec::from_iter(hosts.iter().filter(|host| host.account.verdict().is_finding()).map(|host| &host.name));
    let is_whole = lacking.is_empty() && manifest.lacking.is_empty() && !hosts.is_empty();
    let mut text = String::from("Every record here is as its host sealed it.");
    if !lacking.is_empty() {
        text += &format!(" Some records of {} are absent, or were interfered with.", list(lacking, MAX_TOLD));
    }
    if !manifest.lacking.is_empty() {
        text += &format!(" No log could be had of {}.", list(&manifest.lacking, MAX_TOLD));
    }
    let open = Vec::from_iter(hosts.iter().filter(|host| host.account.has_unknown_end()).map(|host| &host.name));
    if !open.is_empty() {
        text += &format!(" Whether {} logged more after the last record here is unknown.", list(open, MAX_TOLD));
    }
    (is_whole, format!("{}: {text}", if is_whole { "VERIFIED" } else { "INCOMPLETE" }))
}

pub(super) fn paragraphs(
    hosts: &[Host],
    trace: Option<&Trace>,
    checks: &Checks,
    comparisons: &[Compared],
) -> Vec<String> {
    let mut paragraphs = vec![scope(hosts)];
    paragraphs.extend(trace.into_iter().flat_map(story));
    let troubled = Vec::from_iter(hosts.iter().filter(|host| host.has_trouble()));
    paragraphs.extend(troubled.iter().take(MAX_TOLD).map(|host| trouble(host)));
    if troubled.len() > MAX_TOLD {
        paragraphs.push(format!("The section on the hosts has the like for {} more.", troubled.len() - MAX_TOLD));
    }
    paragraphs.extend(comparisons.iter().map(comparison));
    let (rules, broken) =
        (count(checks.results.len() as u64, "rule"), Vec::from_iter(checks.broken().map(|it| &it.name)));
    paragraphs.push(match broken.len() {
        0 => format!("The records were searched with {rules} for signs of misuse, and none applies."),
        found => format!(
            "The records were searched with {rules} for signs of misuse, and {found} of them found something: {}.",
            list(broken, MAX_TOLD)
        ),
    });
    paragraphs
}

pub(super) fn comparison(Compared { node, files, comparison, .. }: &Compared) -> String {
    if comparison.has_nothing_in_common {
        return format!(
            "The file {files} has no line that {node} sealed, so it may be from another host or another time."
        );
    }
    let (result, caution) = match (comparison.differs, comparison.is_in_doubt) {
        (true, _) => ("differs from", " Lines that were sealed after the copy's last line count as deleted too."),
        (false, true) => ("agrees, as far as it can be compared, with", ""),
        (false, false) => ("agrees with", ""),
    };
    format!("The copy of {files} from {node} {result} what that host had sealed: {}{caution}", comparison.notes[0])
}

fn scope(hosts: &[Host]) -> String {
    let (records, names) =
        (count(hosts.iter().map(Host::records).sum(), "log record"), list(hosts.iter().map(|it| &it.name), MAX_TOLD));
    let times = || hosts.iter().flat_map(Host::times);
    let period =
        times().min().zip(times().max()).map(|(first, last)| format!(", from {} to {}", time(first), time(last)));
    format!(
        "This report covers {records} of {} ({names}){}. All times are in UTC.",
        count(hosts.len() as u64, "computer"),
        period.unwrap_or_default()
    )
}

fn story(trace: &Trace) -> Vec<String> {
    let on_the_way =
        || (1..).zip(&trace.steps).zip(trace.leads_to_start()).filter_map(|(step, leads)| leads.then_some(step));
    let mut sentences =
        Vec::from_iter(on_the_way().filter_map(|(number, step)| milestone(trace, number, step)).take(MAX_TOLD));
    let start = &trace.steps[trace.start];
    let lead = if sentences.is_empty() {
        "No recorded login leads to the record that was traced:"
    } else {
        "This led to the record that was traced:"
    };
    sentences.push(format!(
        "{lead} on {} at {}, {} (step {}).",
        start.node(),
        time(start.time),
        in_short(start),
        trace.start + 1
    ));
    let links = Vec::from_iter(on_the_way().flat_map(|(_, step): (usize, _)| &step.causes));
    let inferred = links.iter().filter(|cause| cause.link.basis == Basis::Inferred).count();
    let certainty = format!(
        "That chain has {}. The records state {} of them, and {inferred} had to be inferred, for reasons that the trace gives. \
         A login shows which account was used, and not which person used it.",
        count(links.len() as u64, "link"),
        links.len() - inferred
    );
    [Some(sentences.join(" ")), deeds(trace), Some(certainty)].into_iter().flatten().collect()
}

/// A command line says little to this reader, and the trace has it.
fn in_short(step: &Step) -> String {
    match &step.what {
        What::Process { exe: Some(exe), uid: Some(0), .. } => {
            format!("the program {} ran with full rights", shortened(exe, 120))
        }
        What::Process { exe: Some(exe), .. } => format!("the program {} ran", shortened(exe, 120)),
        _ => shortened(&step.text, 160),
    }
}

/// The files that the whole trace touches, by host.
fn deeds(trace: &Trace) -> Option<String> {
    let mut files = BTreeMap::<_, Vec<_>>::new();
    for step in &trace.steps {
        if let What::File { path, action } = &step.what {
            let (paths, path) = (files.entry((step.node(), action == "delete")).or_default(), shortened(path, 120));
            paths.extend((!paths.contains(&path)).then_some(path));
        }
    }
    let sentences = files.iter().take(2 * MAX_TOLD).map(|((node, is_deleted), paths)| {
        format!(" {} on {node}: {}.", if *is_deleted { "Deleted" } else { "Made or changed" }, list(paths, MAX_FILES))
    });
    (!files.is_empty()).then(|| format!("The trace also shows what was done to files.{}", String::from_iter(sentences)))
}

fn milestone(trace: &Trace, number: usize, step: &Step) -> Option<String> {
    let (node, at) = (step.node(), time(step.time));
    match &step.what {
        What::Login { user, address, .. } => {
            let caller = step
                .causes
                .first()
                .map(|cause| format!(", inferred to be a connection from {}", trace.steps[cause.step].node()));
            let from = address.as_deref().map(|address| format!(" from {}", shortened(address, 60)));
            let hearsay = step.is_hearsay.then(|| ", by a line that any user of that host could have written".into());
            let from = String::from_iter(from.into_iter().chain(caller).chain(hearsay));
            let account =
                user.as_deref().map_or("an account".into(), |user| format!("the account \"{}\"", shortened(user, 60)));
            Some(format!("At {at}, {account} logged in to {node}{from} (step {number})."))
        }
        What::File { path, .. } => {
            let causes = trace.steps.iter().flat_map(|it| &it.causes);
            let was_run =
                causes.filter(|cause| cause.step + 1 == number).any(|cause| cause.link.relation == crate::trace::RAN);
            was_run.then(|| {
                format!(
                    "At {at}, the file {} on {node} was changed, and a file of that name was later run (step {number}).",
                    shortened(path, 120)
                )
            })
        }
        _ => None,
    }
}

fn trouble(host: &Host) -> String {
    let Host { name, account, rewrites, .. } = host;
    let mut sentences = Vec::new();
    match account.verdict() {
        Verdict::Findings => sentences.push(format!(
            "The signatures of {name} itself show that a part of its log was altered, lost or written twice."
        )),
        Verdict::Empty => sentences.push(format!("No record of {name} could be had.")),
        verdict if verdict.is_finding() => sentences.push(format!("Some records of {name} are absent.")),
        _ => {}
    }
    if host.has_crashed() {
        sentences.push(format!(
            "The sealing on {name} crashed or was killed at least once, and nothing was sealed while it was down."
        ));
    }
    if let Some((at, file)) = rewrites.first() {
        sentences.push(format!("At {}, {name} noticed that its log file {file} had been edited. The lines that it had sealed before are here.", time(*at)));
    }
    if let Some(last) = host.times().max().filter(|_| account.has_unknown_end()) {
        sentences.push(format!("The last record of {name} is from {}. The host did not confirm that its log ends there, so it may have logged more.", time(last)));
    }
    sentences.join(" ")
}

/// The summary says once that all times are in UTC.
fn time(time: Timestamp) -> String {
    terminal::time(time).trim_end_matches('Z').replace('T', " ")
}
