//! The collector's page: the whole fleet at a glance. It is read-only, and has no script.

mod overview;
mod timeline;

use std::fmt::Write;

use custos_host::html::Text;
use custos_host::terminal::{count, list, time};
use custos_report::{Alert, AlertState};

pub(crate) use overview::Overview;
use overview::Row;

const NODES_PER_PAGE: usize = 200;
const ALERTS_SHOWN: usize = 10;
const MAX_SEARCH_CHARS: usize = 64;
const REFRESH_SECONDS: u32 = 30;

#[derive(Default)]
struct Query {
    search: String,
    page: usize,
}

pub(crate) fn render(overview: &Overview, query: &str) -> Result<String, std::fmt::Error> {
    let (query, mut out) = (Query::parse(query), String::new());
    let open = overview.alerts.iter().filter(|alert| alert.state == AlertState::Open).count() as u64;
    let headline = if open == 0 { "No open alerts".into() } else { count(open, "open alert") };
    write!(
        out,
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>\
         <meta http-equiv=refresh content={REFRESH_SECONDS}><title>{headline} · Custos</title><style>{}</style>\
         <header><h1>Custos <span class={}>{headline}</span></h1><p>{} · as of {}</p></header><main>",
        include_str!("style.css"),
        if open == 0 { "good" } else { "bad" },
        Text(&overview.settings),
        time(overview.now),
    )?;
    write_tiles(&mut out, overview)?;
    write!(
        out,
        "<form><input type=search name=q value=\"{}\" placeholder='Node, alert kind, role or back end' \
         aria-label=Search maxlength={MAX_SEARCH_CHARS}> <button>Search</button></form>",
        Text(&query.search)
    )?;
    write_alerts(&mut out, overview, &query, true)?;
    write_nodes(&mut out, overview, &query)?;
    write_alerts(&mut out, overview, &query, false)?;
    Ok(out + "</main></html>\n")
}

impl Query {
    fn parse(query: &str) -> Self {
        let mut parsed = Self::default();
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            match &*key {
                "q" => parsed.search = value.trim().chars().take(MAX_SEARCH_CHARS).collect(),
                "page" => parsed.page = value.parse::<usize>().map_or(0, |page| page.saturating_sub(1)),
                _ => {}
            }
        }
        parsed
    }

    fn finds<'a>(&self, words: impl IntoIterator<Item = &'a str>) -> bool {
        let search = self.search.to_lowercase();
        words.into_iter().any(|word| word.contains(&search))
    }

    fn link(&self, page: usize, label: &str) -> String {
        let search: String = form_urlencoded::byte_serialize(self.search.as_bytes()).collect();
        format!(" <a href=\"?q={search}&amp;page={}#nodes\">{label}</a>", page + 1)
    }
}

fn write_tiles(out: &mut String, overview: &Overview) -> std::fmt::Result {
    let rows = |holds: fn(&Row) -> bool| overview.rows.iter().filter(|row| holds(row)).count();
    let tiles = [
        (rows(|_| true), "nodes", ""),
        (rows(|row| !row.open.is_empty()), "with open alerts", "bad"),
        (rows(|row| row.glance.is_stopped), "stopped cleanly", ""),
        (rows(|row| row.glance.blocks == 0), "not heard from yet", ""),
    ];
    out.push_str("<ul class=tiles>");
    for (number, label, class) in tiles {
        write!(out, "<li><b class='{}'>{number}</b>{label}</li>", if number > 0 { class } else { "" })?;
    }
    write!(out, "</ul>")
}

fn write_alerts(out: &mut String, overview: &Overview, query: &Query, are_open: bool) -> std::fmt::Result {
    let is_wanted = |alert: &&Alert| {
        (alert.state == AlertState::Open) == are_open && query.finds([alert.node.name.as_str(), alert.kind.name()])
    };
    let mut alerts: Vec<_> = overview.alerts.iter().rev().filter(is_wanted).collect();
    if alerts.is_empty() {
        return Ok(());
    }
    // A thousand silent nodes must not hide one that was tampered with.
    alerts.sort_by_key(|alert| are_open && !overview::is_grave(alert.kind));
    let (id, title, last) =
        if are_open { ("open", "Open alerts", "Raised") } else { ("closed", "Closed lately", "Closed") };
    write!(
        out,
        "<h2>{title}</h2><div class=wide><table id={id}><tr><th class=number>Id<th>Kind<th>Node<th>{last}<th>Detail"
    )?;
    for alert in alerts.iter().take(ALERTS_SHOWN) {
        let (when, state) = match alert.state {
            AlertState::Open => (alert.raised, ""),
            AlertState::Resolved(at) => (at, ", resolved"),
            AlertState::Acknowledged(at) => (at, ", acknowledged"),
        };
        let blocks = (!alert.blocks.is_empty()).then(|| format!(" (block {})", list(&alert.blocks, 4)));
        write!(
            out,
            "<tr><td class=number>{}<td>{}<td class=name>{}<td title={}>{}{state}<td class=detail>{}{}",
            alert.id,
            badge(alert.kind, are_open),
            Text(&alert.node),
            time(when),
            overview.ago(when),
            Text(&alert.detail),
            blocks.unwrap_or_default()
        )?;
    }
    out.push_str("</table></div>");
    match alerts.len().saturating_sub(ALERTS_SHOWN) {
        0 => Ok(()),
        more => write!(
            out,
            "<p>And {more} more. Search, or run <code>custos-admin alerts{}</code>.</p>",
            if are_open { "" } else { " --all" }
        ),
    }
}

fn write_nodes(out: &mut String, overview: &Overview, query: &Query) -> std::fmt::Result {
    let is_wanted = |row: &&Row| {
        let kinds = row.open.iter().map(|kind| kind.name());
        query.finds([row.id.name.as_str(), row.role.name(), row.backend.name()].into_iter().chain(kinds))
    };
    let rows: Vec<_> = overview.rows.iter().filter(is_wanted).collect();
    out.push_str("<h2 id=nodes>Nodes</h2>");
    if rows.is_empty() {
        return write!(
            out,
            "<p>{}</p>",
            if overview.rows.is_empty() { "No node is enrolled yet." } else { "No node matches." }
        );
    }
    let last_page = (rows.len() - 1) / NODES_PER_PAGE;
    let page = query.page.min(last_page);
    let (first, shown) = (page * NODES_PER_PAGE, rows.iter().skip(page * NODES_PER_PAGE).take(NODES_PER_PAGE));
    let previous = page.checked_sub(1).map(|page| query.link(page, "Previous")).unwrap_or_default();
    let next = if page < last_page { query.link(page + 1, "Next") } else { String::new() };
    let pager = format!(
        "<p>{} to {} of {}, those with alerts first.{previous}{next}</p>",
        first + 1,
        first + shown.len(),
        rows.len()
    );
    let pager = if last_page > 0 { &pager } else { "" };
    write!(
        out,
        "{pager}{}<div class=wide><table id=fleet><tr><th>Node<th>State<th>Last audit\
         <th class=number title='Blocks from the oldest that is short of copies on'>Lag, blocks\
         <th class=number>Blocks<th>Role<th>Back end<th class=timeline>{}",
        timeline::LEGEND,
        timeline::axis(overview)
    )?;
    for row in shown {
        let last_audit =
            row.glance.last_audit.map_or("<td>–".into(), |at| format!("<td title={}>{}", time(at), overview.ago(at)));
        write!(
            out,
            "<tr><td class=name>{}<td class=state>{}{last_audit}<td class=number>{}<td class=number>{}<td>{}<td>{}<td class=timeline>{}",
            Text(&row.id),
            state(row),
            row.glance.lag,
            row.glance.blocks,
            row.role.name(),
            row.backend.name(),
            timeline::draw(overview, row)
        )?;
    }
    write!(out, "</table></div>{pager}")
}

fn state(row: &Row) -> String {
    let acknowledged = row.conditions.iter().filter(|kind| !row.open.contains(kind));
    let badges = row.open.iter().map(|kind| badge(*kind, true)).chain(acknowledged.map(|kind| badge(*kind, false)));
    let state = match badges.collect::<Vec<_>>().join(" ") {
        badges if !badges.is_empty() => badges,
        _ if row.glance.is_stopped => "stopped cleanly".into(),
        _ if row.glance.blocks == 0 => "not heard from yet".into(),
        _ => "<span class=good>ok</span>".into(),
    };
    if row.is_held { state + " <span class=badge>legal hold</span>" } else { state }
}

fn badge(kind: custos_report::AlertKind, is_open: bool) -> String {
    format!("<span class='badge {}'>{}</span>", if is_open { overview::class_of(kind) } else { "" }, kind.name())
}
