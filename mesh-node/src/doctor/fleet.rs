//! Whether this node is in its fleet, and whether each can reach the other.

use std::time::Duration;

use anyhow::Result;
use custos_evidence::enrolment::Enrolment;
use custos_evidence::roster::Node;
use custos_evidence::{Address, Fleet};
use custos_host::cli::terminal::{count, list, rounded};
use custos_host::fleet::enrol_file::{ENROL_FILE, EnrolFile};
use custos_host::fleet::fleet_file::{FLEET_FILE, FleetFile, read_roster_if_there};
use custos_net::{Error, Peer};
use custos_sources::Remark;
use futures::{StreamExt, stream};

use super::daemon::{Answer, Diagnosis};
use crate::commands::check::Findings;
use crate::config::Config;
use crate::config::folder::Folder;

const DIAL_WAIT: Duration = Duration::from_secs(3);
const DIALS_AT_ONCE: usize = 64;
const MAX_PEERS_DIALLED: usize = 1024;
const PEERS_NAMED: usize = 20;
/// A fetch by time takes a host's dates for wrong beyond this.
const CLOCK_TOLERANCE_SECONDS: u64 = 5;

pub(super) fn examine(folder: &Folder, config: Option<&Config>, diagnosis: Option<&Diagnosis>) -> Result<Findings> {
    let read =
        || anyhow::Ok((EnrolFile::read(&folder.0.join(ENROL_FILE))?, FleetFile::read(&folder.0.join(FLEET_FILE))?));
    let (enrol_file, fleet_file) = match read() {
        Ok(files) => files,
        Err(error) => {
            return Ok(vec![("Enrolment".into(), vec![Remark::Fault(format!("{error:#}; put that file back"))])]);
        }
    };
    let me = enrol_file.request.unchecked();
    let roster = read_roster_if_there(&folder.0, &me.fleet).ok().flatten();
    let fleet = roster.as_ref().map(|roster| &*roster.fleet);
    custos_net::run(async {
        let (collectors, peers, address) = futures::join!(
            collectors(fleet, &fleet_file, diagnosis),
            peers(me, fleet),
            address(me, fleet, config, diagnosis)
        );
        let findings = [
            ("Enrolment", vec![enrolment(folder, me, fleet, &fleet_file)]),
            ("Collectors", collectors),
            ("Address", address),
            ("Peers", peers),
            ("Clock", Vec::from_iter(diagnosis.and_then(clock))),
        ];
        Ok(findings.into_iter().filter(|(_, it)| !it.is_empty()).map(|(heading, it)| (heading.into(), it)).collect())
    })
}

fn enrolment(folder: &Folder, me: &Enrolment, fleet: Option<&Fleet>, fleet_file: &FleetFile) -> Remark {
    let (id, request) = (&me.node, folder.0.join(ENROL_FILE));
    let has_my_keys = |fleet: &Fleet| fleet.generation(id).is_some_and(|keys| keys.identity_key == me.identity_key);
    Remark::Fault(match fleet {
        _ if fleet_file.id() != me.fleet => format!(
            "its {FLEET_FILE} is that of the wrong fleet, {}; put back that of the fleet {}, which `init` used",
            fleet_file.id(),
            me.fleet
        ),
        Some(fleet) if has_my_keys(fleet) => match fleet.active(id) {
            Some(node) => {
                let version = fleet.roster().version;
                return Remark::Fact(format!(
                    "{id} is a {} in the fleet {}, by roster version {version}",
                    node.role.name(),
                    me.fleet
                ));
            }
            None => format!("{id} has been revoked or replaced; `custos-node recover` makes new keys"),
        },
        Some(fleet) if fleet.generation(id).is_some() => format!(
            "the roster has {id} with other keys, so the name is another host's; initialize this node under another --name"
        ),
        _ => format!(
            "{id} is not enrolled in the fleet {}, or has not heard so; give {} to `custos-admin enrol`, or repeat `init` with a \
             token. If either speaks of another fleet, this node was made with the wrong {FLEET_FILE}",
            me.fleet,
            request.display()
        ),
    })
}

async fn collectors(fleet: Option<&Fleet>, fleet_file: &FleetFile, diagnosis: Option<&Diagnosis>) -> Vec<Remark> {
    let known = match fleet {
        Some(fleet) => Vec::from_iter(fleet.active_collectors().map(|party| (party.name.as_str(), Peer::from(party)))),
        None => Vec::from_iter(fleet_file.contacts.iter().map(|contact| ("the collector", Peer::from(contact)))),
    };
    let remark = async |(name, peer): (&str, Peer<'_>)| {
        let place = format!("{name} at {}", list(peer.addresses, 8));
        let answer = diagnosis.and_then(|it| it.collectors.iter().find(|(other, _)| other.as_str() == name));
        match (custos_net::dial(peer, DIAL_WAIT).await, answer.map(|(_, answer)| answer)) {
            (Err(error), _) if is_another_member(&error) => Remark::Fault(format!(
                "{place} answers with another key; is this node's {FLEET_FILE} that of the wrong fleet, or has the collector moved?"
            )),
            (Err(error), _) => Remark::Fault(format!(
                "{place} does not answer: {error}; start custos-collector there, or open its port to this host"
            )),
            (Ok(()), Some(Answer::HungUp)) => Remark::Fault(format!(
                "{place} is up, and does not let this node in, so it has been revoked, replaced or closed; see `custos-admin \
                 history`. An ephemeral host comes back by repeating `init --token`, and any other by `custos-node recover`"
            )),
            (Ok(()), Some(Answer::Unanswered)) => {
                Remark::Fault(format!("{place} is up, and too slow to answer; look at its load"))
            }
            (Ok(()), _) => Remark::Fact(format!("{place} answers")),
        }
    };
    futures::future::join_all(known.into_iter().map(remark)).await
}

async fn address(
    me: &Enrolment,
    fleet: Option<&Fleet>,
    config: Option<&Config>,
    diagnosis: Option<&Diagnosis>,
) -> Vec<Remark> {
    let listed = fleet.and_then(|fleet| fleet.active(&me.node));
    let addresses: &[Address] = listed.map_or(&me.addresses, |node| &node.addresses);
    let Some(diagnosis) = diagnosis else { return Vec::new() };
    let dialled = diagnosis.collectors.iter().chain(&diagnosis.nodes).filter_map(|(name, answer)| match answer {
        Answer::DialledBack { result, .. } => Some((name.to_string(), result.clone())),
        _ => None,
    });
    let mut dialled = Vec::from_iter(dialled);
    if dialled.is_empty() {
        let own = custos_net::dial(Peer { key: &me.transport_key, addresses }, DIAL_WAIT).await;
        dialled.push(("this host itself".into(), own.map_err(|error| error.to_string())));
    }
    let (place, name) = (list(addresses, 8), &me.node.name);
    let failed = Vec::from_iter(dialled.iter().filter_map(|(who, result)| Some((who, result.as_ref().err()?))));
    let Some((_, why)) = failed.first() else {
        return vec![Remark::Fact(format!("{} can dial {place}", list(dialled.iter().map(|(who, _)| who), 8)))];
    };
    let listens = config.map(|config| format!("The daemon listens on {}. ", config.listen)).unwrap_or_default();
    let cure = if why.contains("resolve") { "Put that name into DNS" } else { "Open that port to the fleet" };
    let text = format!(
        "{} cannot dial this node at {place}: {why}. {listens}{cure}, or run `custos-admin set --node {name} --address HOST:PORT`",
        list(failed.iter().map(|(who, _)| who), 8)
    );
    // Nobody needs to dial a logger, but its audits then come only by invitation.
    vec![if listed.map_or(me.role, |node| node.role).audits() { Remark::Fault(text) } else { Remark::Warning(text) }]
}

async fn peers(me: &Enrolment, fleet: Option<&Fleet>) -> Vec<Remark> {
    let Some(fleet) = fleet else { return Vec::new() };
    let all = Vec::from_iter(fleet.auditors_of(&me.node.name).filter_map(|name| fleet.node(name)));
    let chosen = Vec::from_iter(all.iter().copied().step_by(all.len().div_ceil(MAX_PEERS_DIALLED).max(1)));
    let dial = async |node: &Node| {
        let error = custos_net::dial(node.into(), DIAL_WAIT).await.err()?;
        let cure = if is_another_member(&error) {
            "correct its address"
        } else {
            "run `custos-node doctor` there, or revoke it if it is gone"
        };
        Some(format!("{} at {} does not answer: {error}; {cure}", node.name, list(&node.addresses, 8)))
    };
    let results: Vec<_> = stream::iter(chosen.iter().copied()).map(dial).buffered(DIALS_AT_ONCE).collect().await;
    let failures = Vec::from_iter(results.into_iter().flatten());
    let answering = (chosen.len() - failures.len()) as u64;
    let more = failures.len().saturating_sub(PEERS_NAMED);
    let mut remarks = Vec::from_iter(failures.into_iter().take(PEERS_NAMED).map(Remark::Fault));
    remarks
        .extend((more > 0).then(|| Remark::Fault(format!("nor do {more} more; is this host's firewall the cause?"))));
    let sample = if chosen.len() < all.len() { format!(", a sample of {}", all.len()) } else { String::new() };
    remarks.extend(
        (answering > 0).then(|| {
            Remark::Fact(format!("it can dial {answering} of {}{sample}", count(chosen.len() as u64, "holder")))
        }),
    );
    let wanted = fleet.parameters(&me.node.name).replicas;
    if me.role.logs() && all.len() < wanted as usize {
        remarks.push(Remark::Warning(format!(
            "r is {wanted}, and only {} can hold its blocks; enrol more peers",
            count(all.len() as u64, "node")
        )));
    }
    remarks
}

fn clock(diagnosis: &Diagnosis) -> Option<Remark> {
    let mut leads =
        Vec::from_iter(diagnosis.collectors.iter().chain(&diagnosis.nodes).filter_map(|(_, answer)| match answer {
            Answer::DialledBack { lead_seconds, .. } => Some(*lead_seconds),
            _ => None,
        }));
    // Of two in the middle the nearer one, since one other member's wrong clock is not this host's fault.
    leads.sort_unstable_by_key(|lead| lead.unsigned_abs());
    let (lead, others) = (*leads.get(leads.len().checked_sub(1)? / 2)?, count(leads.len() as u64, "other member"));
    Some(match lead.unsigned_abs() {
        ..=CLOCK_TOLERANCE_SECONDS => {
            Remark::Fact(format!("it is within {CLOCK_TOLERANCE_SECONDS} s, going by {others}"))
        }
        seconds => Remark::Fault(format!(
            "the clock is {} {}, going by {others}, so its records are misdated; run `timedatectl set-ntp true`",
            rounded(Duration::from_secs(seconds)),
            if lead > 0 { "ahead" } else { "behind" }
        )),
    })
}

fn is_another_member(error: &Error) -> bool {
    matches!(error, Error::Unreachable(why) if why.contains("another key"))
}
