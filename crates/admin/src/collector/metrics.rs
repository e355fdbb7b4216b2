//! The collector's Prometheus metrics.

use std::collections::BTreeMap;

use custos_evidence::Fleet;
use custos_evidence::roster::Node;
use custos_host::monitoring::metrics::Exposition;
use custos_report::{AlertKind, AlertState, Now, Report, SourceView};

use crate::notify::delivery::Delivery;

pub(crate) fn render(
    report: &mut Report,
    delivery: &Delivery,
    fleet: &Fleet,
    now: Now,
    can_save: bool,
    (sent, received): (u64, u64),
) -> anyhow::Result<String> {
    let mut out = Exposition::new("custos_collector");
    out.gauge("roster_version", "The version of the roster in use.", [("", fleet.roster().version)]);
    out.gauge("saving", "1 while the report can be saved.", [("", u64::from(can_save))]);
    out.counter("sent_bytes", "Bytes sent to other members.", [("", sent)]);
    out.counter("received_bytes", "Bytes received from other members.", [("", received)]);
    let open_hosts = fleet.hosts().filter(|host| host.node.is_active() && host.pass.unchecked().is_ephemeral());
    out.gauge("nodes", "Nodes and hosts that are in the fleet now.", [("", fleet.active_nodes().count() as u64)]);
    out.gauge("ephemeral_hosts", "Ephemeral hosts that are in the fleet now.", [("", open_hosts.count() as u64)]);
    let closed = report.closed_hosts_in_memory(fleet) as u64;
    out.gauge("closed_hosts_in_memory", "Closed hosts whose logs are being checked or repaired.", [("", closed)]);
    let repair = report.repair_progress(now.monotonic);
    let (blocks, seconds) = repair.map_or((0, Some(0)), |repair| (repair.remaining_blocks, repair.remaining_seconds));
    out.gauge("repair_remaining_blocks", "About how many old blocks are still to be copied.", [("", blocks)]);
    out.gauge(
        "repair_remaining_seconds",
        "About how long that will take. Absent until that is known.",
        seconds.map(|it| ("", it)),
    );
    let unread = report.nodes_still_to_read() as u64;
    out.gauge("rebuild_remaining_nodes", "Nodes whose old notes are still to be read into the report.", [("", unread)]);
    let mut open: BTreeMap<_, u64> = AlertKind::ALL.map(|kind| (kind.name(), 0)).into();
    report
        .alerts()
        .all()
        .filter(|it| it.state == AlertState::Open)
        .for_each(|it| *open.entry(it.kind.name()).or_default() += 1);
    out.labelled_by("kind").gauge("open_alerts", "Alerts that are neither resolved nor acknowledged.", open);
    let notices = delivery.notices.lock();
    let backlogs = notices.backlogs().map(|(name, count)| (name.as_str(), count));
    out.labelled_by("destination").gauge("undelivered_notices", "Notices that a destination has yet to get.", backlogs);
    let given_up = delivery.given_up.lock().clone();
    let given_up = given_up.iter().map(|(name, count)| (name.as_str(), *count));
    out.counter("refused_notices", "Notices that were given up, because a destination refused them.", given_up);

    let nodes: Vec<_> = fleet.active_nodes().map(|node| (node.name.as_str(), report.glance(node, fleet))).collect();
    out.labelled_by("node");
    out.gauge("node_blocks", "The highest block known of the node.", nodes.iter().map(|(name, it)| (*name, it.blocks)));
    out.gauge(
        "node_lag_blocks",
        "Blocks from the oldest that is short of copies to the highest.",
        nodes.iter().map(|(name, it)| (*name, it.lag)),
    );
    out.gauge(
        "node_too_few_sites",
        "1 while some of the node's blocks lie in too few sites.",
        nodes.iter().map(|(name, it)| (*name, u64::from(it.first_in_too_few_sites.is_some()))),
    );
    let checked = fleet.active_nodes().filter_map(|it| Some((it.name.as_str(), report.checked_up_to(&it.id())?)));
    out.gauge("node_checked_blocks", "The highest block that a follower has decrypted. Absent without one.", checked);
    let audits = nodes.iter().filter_map(|(name, it)| Some((*name, it.last_audit?.0 / 1_000_000)));
    out.gauge("node_last_audit_timestamp_seconds", "When the collector last heard of an answered audit.", audits);

    let of_node = |node: &Node| report.sources_of(&node.id(), fleet).unwrap_or_default();
    let sources =
        Vec::from_iter(fleet.active_nodes().flat_map(|node| of_node(node).into_iter().map(move |it| (node, it))));
    let each = |value: fn(&SourceView) -> Option<u64>| {
        sources
            .iter()
            .filter_map(move |(node, source)| Some(([node.name.as_str(), source.name.as_str()], value(source)?)))
    };
    let labels = ["node", "source"];
    out.gauge_by(
        labels,
        "source_failing",
        "1 while the source is not being sealed.",
        each(|it| Some(it.failure.is_some().into())),
    );
    out.gauge_by(
        labels,
        "source_last_record_timestamp_seconds",
        "When the source last had a record. Absent until it has had one.",
        each(|it| Some(it.last_record?.0 / 1_000_000)),
    );
    out.finish()
}
