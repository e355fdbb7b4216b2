//! The XML with which a server answers PROPFIND.

use roxmltree::{Document, Node, ParsingOptions};
use serde_json::Value;

use super::{ABSENT, FOLDER, Place};
use crate::modules::Refusal;
use crate::modules::paths::segments;

const DAV: &str = "DAV:";
/// About 100,000 files with the properties that sync clients ask for.
const MAX_NODES: u32 = 4_000_000;

/// Each place with its value, which is null if no property tells it.
pub(super) fn read(body: &[u8]) -> Result<Vec<(Place, Value)>, Refusal> {
    let unreadable = || Refusal::of_response("the service's listing is no WebDAV multistatus, or has too many entries");
    let text = str::from_utf8(body).map_err(|_| unreadable())?;
    let options = ParsingOptions { nodes_limit: MAX_NODES, ..ParsingOptions::default() };
    let document = Document::parse_with_options(text, options).map_err(|_| unreadable())?;
    let entry = |response: Node<'_, '_>| {
        let href = children(response, "href").next()?.text()?.trim();
        let path = href
            .split_once("://")
            .filter(|_| !href.starts_with('/'))
            .map_or(href, |(_, rest)| rest.split_once('/').unwrap_or_default().1);
        Some((Place::of(&segments(path).ok()?), value_of(response)))
    };
    children(document.root_element(), "response").map(|response| entry(response).ok_or_else(unreadable)).collect()
}

fn value_of(response: Node<'_, '_>) -> Value {
    let has_status = |node: Node<'_, '_>, code: &str| {
        children(node, "status").any(|it| it.text().is_some_and(|it| it.contains(code)))
    };
    let found =
        || children(response, "propstat").filter(|it| has_status(*it, " 200")).flat_map(|it| children(it, "prop"));
    let property = |name| found().find_map(|properties| children(properties, name).next());
    if has_status(response, " 404") {
        return ABSENT.into();
    }
    // Without its type, a folder's size could pass for a file's.
    match property("resourcetype").map(|kind| children(kind, "collection").next().is_some()) {
        Some(true) => FOLDER.into(),
        Some(false) => property("getcontentlength")
            .and_then(|size| size.text()?.trim().parse::<u64>().ok())
            .map(|it| it.to_string())
            .into(),
        None => Value::Null,
    }
}

fn children<'a, 'text>(node: Node<'a, 'text>, name: &'static str) -> impl Iterator<Item = Node<'a, 'text>> {
    node.children().filter(move |child| child.has_tag_name((DAV, name)))
}
