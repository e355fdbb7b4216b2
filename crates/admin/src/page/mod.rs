//! The collector's page: the whole fleet at a glance. It is read-only, and has no script.
//!
//! This chooses what is shown, and `templates/page.html` how.

mod node;
mod overview;
mod timeline;

use askama::Template;
use custos_host::cli::terminal::{count, list, rounded, time};
use custos_report::{Alert, AlertState, TIMELINE_CELLS};
pub(crate) use node::NodePage;
pub(crate) use overview::Overview;
use overview::Row;
use timeline::Timeline;

const NODES_PER_PAGE: usize = 200;
const ALERTS_SHOWN: usize = 10;
const MAX_SEARCH_CHARS: usize = 64;

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    overview: &'a Overview,
    query: Query,
    headline: String,
    headline_class: &'static str,
    tiles: [Tile; 5],
    open_alerts: AlertTable<'a>,
    closed_alerts: AlertTable<'a>,
    nodes: NodeTable<'a>,
}

struct Query {
    search: String,
    /// From 1.
    page: usize,
}

struct Tile {
    nodes: usize,
    label: &'static str,
    is_bad: bool,
}

struct AlertTable<'a> {
    shown: Vec<&'a Alert>,
    more: usize,
}

struct NodeTable<'a> {
    shown: Vec<&'a Row>,
    found: usize,
    skipped: usize,
    page: usize,
    last_page: usize,
}

pub(crate) fn render(overview: &Overview, query: &str) -> askama::Result<String> {
    let query = Query::parse(query);
    let (headline, headline_class) = headline(overview);
    let page = Page {
        overview,
        headline,
        headline_class,
        tiles: tiles(overview),
        open_alerts: alerts(overview, &query, true),
        closed_alerts: alerts(overview, &query, false),
        nodes: nodes(overview, &query),
        query,
    };
    page.render()
}

impl Query {
    fn parse(query: &str) -> Self {
        let mut parsed = Self { search: String::new(), page: 1 };
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            match &*key {
                "q" => parsed.search = value.trim().chars().take(MAX_SEARCH_CHARS).collect(),
                "page" => parsed.page = value.parse().unwrap_or(1),
                _ => {}
            }
        }
        parsed
    }

    fn finds<'a>(&self, words: impl IntoIterator<Item = &'a str>) -> bool {
        let search = self.search.to_lowercase();
        words.into_iter().any(|word| word.contains(&search))
    }

    fn encoded_search(&self) -> String {
        form_urlencoded::byte_serialize(self.search.as_bytes()).collect()
    }
}

/// It is green only if every node has been heard from, has a source, and has nothing wrong with it.
fn headline(overview: &Overview) -> (String, &'static str) {
    let open = overview.alerts.iter().filter(|alert| alert.state == AlertState::Open).count() as u64;
    let is_in_doubt = |row: &Row| !row.conditions.is_empty() || row.glance.blocks == 0 || row.has_no_sources();
    match open {
        1.. => (count(open, "open alert"), "bad"),
        0 if overview.rows.is_empty() => ("No node is being watched".into(), "bad"),
        0 => ("No open alerts".into(), if overview.rows.iter().any(is_in_doubt) { "" } else { "good" }),
    }
}

fn tiles(overview: &Overview) -> [Tile; 5] {
    let tile = |label, holds: fn(&Row) -> bool| Tile {
        nodes: overview.rows.iter().filter(|row| holds(row)).count(),
        label,
        is_bad: false,
    };
    let alerted = tile("with open alerts", |row| !row.open.is_empty());
    [
        tile("nodes", |_| true),
        Tile { is_bad: alerted.nodes > 0, ..alerted },
        tile("stopped cleanly", |row| row.glance.is_stopped),
        tile("not heard from yet", |row| row.glance.blocks == 0),
        tile("with no sources", Row::has_no_sources),
    ]
}

fn alerts<'a>(overview: &'a Overview, query: &Query, are_open: bool) -> AlertTable<'a> {
    let is_wanted = |alert: &&Alert| {
        (alert.state == AlertState::Open) == are_open && query.finds([alert.node.name.as_str(), alert.kind.name()])
    };
    let mut shown: Vec<_> = overview.alerts.iter().rev().filter(is_wanted).collect();
    // A thousand silent nodes must not hide one that was tampered with.
    shown.sort_by_key(|alert| are_open && !alert.kind.is_grave());
    let more = shown.len().saturating_sub(ALERTS_SHOWN);
    shown.truncate(ALERTS_SHOWN);
    AlertTable { shown, more }
}

fn nodes<'a>(overview: &'a Overview, query: &Query) -> NodeTable<'a> {
    let is_wanted = |row: &&Row| {
        let kinds = row.open.iter().map(|kind| kind.name());
        let site = row.site.as_ref().map(|site| site.as_str());
        query.finds([row.id.name.as_str(), row.role.name(), row.backend.name()].into_iter().chain(kinds).chain(site))
    };
    let rows: Vec<_> = overview.rows.iter().filter(is_wanted).collect();
    let found = rows.len();
    let last_page = found.div_ceil(NODES_PER_PAGE).max(1);
    let page = query.page.clamp(1, last_page);
    let skipped = (page - 1) * NODES_PER_PAGE;
    NodeTable { shown: rows.into_iter().skip(skipped).take(NODES_PER_PAGE).collect(), found, skipped, page, last_page }
}
