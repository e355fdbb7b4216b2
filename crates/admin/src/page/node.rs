//! One node's page. This chooses what is shown, and `templates/node.html` how.

use askama::Template;
use custos_evidence::roster::Node;
use custos_evidence::{Fleet, Name, Timestamp};
use custos_host::cli::terminal::{count, list, rounded, time};
use custos_report::{Alert, AlertKind, AlertState, NodeView, Now, Report, SourceView};

use super::overview;
use crate::commands::terms::set;
use crate::commands::watching::report::describe_source;

const ALERTS_SHOWN: usize = 50;
const EXACT_RANGES: usize = 8;
const RANGES_SHOWN: usize = 24;
const GENERATIONS_SHOWN: usize = 8;

#[derive(Template)]
#[template(path = "node.html")]
pub(crate) struct NodePage {
    now: Timestamp,
    name: Name,
    state: String,
    state_class: &'static str,
    facts: Vec<(&'static str, String)>,
    /// `None` until the node has said, and once it is gone.
    sources: Option<Vec<SourceView>>,
    /// The open ones first, and then the newest.
    alerts: Vec<Alert>,
    /// The newest first, and so are their ranges.
    generations: Vec<NodeView>,
}

impl NodePage {
    /// `None` if there is no such node.
    pub(crate) fn gather(name: &Name, report: &mut Report, fleet: &Fleet, now: Now) -> Option<Self> {
        let node = fleet.node(name)?;
        let mut alerts = Vec::from_iter(report.alerts().all().filter(|alert| alert.node.name == *name).cloned());
        alerts.sort_by_key(|alert| (alert.state != AlertState::Open, std::cmp::Reverse(alert.id)));
        let open = alerts.iter().filter(|alert| alert.state == AlertState::Open).count();
        alerts.truncate(ALERTS_SHOWN);
        let mut generations =
            Vec::from_iter(report.view(node, EXACT_RANGES, fleet).into_iter().rev().take(GENERATIONS_SHOWN));
        for ranges in generations.iter_mut().map(|view| &mut view.ranges) {
            ranges.reverse();
            ranges.truncate(RANGES_SHOWN);
        }
        let (latest, sources) = (generations.first()?, report.sources_of(&node.id(), fleet));
        let (state, state_class) = match open {
            1.. => (count(open as u64, "open alert"), "bad"),
            0 if !node.is_active() => (if fleet.is_ephemeral(name) { "closed" } else { "revoked" }.into(), ""),
            0 if !latest.conditions.is_empty() => {
                (format!("{}, acknowledged", list(latest.conditions.iter().copied().map(AlertKind::name), 4)), "")
            }
            0 if latest.stopped => ("stopped cleanly".into(), ""),
            0 if latest.blocks == 0 => ("not heard from yet".into(), ""),
            0 if sources.as_ref().is_some_and(Vec::is_empty) => ("no sources".into(), ""),
            0 => ("ok".into(), "good"),
        };
        let facts = facts(node, latest, report.checked_up_to(&node.id()), fleet);
        Some(Self { now: now.wall, name: name.clone(), state, state_class, facts, sources, alerts, generations })
    }

    fn ago(&self, time: Timestamp) -> String {
        format!("{} ago", rounded(overview::age(self.now, time)))
    }
}

fn facts(node: &Node, latest: &NodeView, checked: Option<u64>, fleet: &Fleet) -> Vec<(&'static str, String)> {
    let origin = match fleet.host(&node.name).map(|host| host.pass.unchecked().is_ephemeral()) {
        Some(true) => ", ephemeral",
        Some(false) => ", replaced with a token",
        None => "",
    };
    let (passed, others) = latest.spot_checks;
    let facts = [
        ("Role", Some(format!("{}{origin}", node.role.name()))),
        ("Site", latest.site.as_ref().map(Name::to_string)),
        ("Address", Some(list(&node.addresses, 8))),
        ("Back end", Some(latest.backend.name().into())),
        ("Enrolled", node.generations.last().map(|keys| time(keys.enrolled))),
        ("Parameters", Some(set::describe(&fleet.parameters(&node.name)))),
        ("Placement", Some(latest.placement.name().into())),
        ("Plain blocks", Some(list(&latest.plain_blocks, 8)).filter(|blocks| !blocks.is_empty())),
        ("Last audit", latest.last_audit.map(time)),
        ("Checked by a follower", checked.map(|block| format!("up to block {block} of {}", latest.blocks))),
        ("Legal hold since", fleet.roster().retention.hold_on(&node.name).map(|hold| time(hold.since))),
        ("Spot checks of its copies", node.role.audits().then(|| format!("{passed} passed, {others} not"))),
    ];
    facts.into_iter().filter_map(|(label, fact)| Some((label, fact?))).collect()
}
