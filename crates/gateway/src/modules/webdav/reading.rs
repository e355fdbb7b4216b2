//! Requests that show files.

use std::collections::BTreeMap;

use custos_invariants::Rows;
use hyper::StatusCode;
use hyper::http::response;
use serde_json::{Value, json};

use super::{ABSENT, FOLDER, Place, multistatus};
use crate::modules::listings::take_ranges;
use crate::modules::{Answer, Need, Refusal, Watch, header, rows_of};

pub(super) struct Download {
    pub(super) place: Place,
    /// The path ends with a slash. A 404 then says nothing of a file with that name.
    pub(super) names_a_folder: bool,
    pub(super) asks_for_range: bool,
}

pub(super) struct Properties {
    pub(super) place: Place,
    pub(super) names_a_folder: bool,
    /// Whether what is in it was asked for too.
    pub(super) lists: bool,
}

impl Watch for Download {
    fn need(&self, response: &response::Parts) -> Need {
        let is_all = match response.status {
            StatusCode::PARTIAL_CONTENT => range_of(response).is_some_and(|range| range.is_all),
            status => status == StatusCode::OK,
        };
        if is_all { Need::Hash } else { Need::Nothing }
    }

    fn on_response(&mut self, Answer { head, download, .. }: &Answer<'_>) -> Result<Rows, Refusal> {
        let is_page = self.names_a_folder
            || header(&head.headers, "content-type").is_some_and(|kind| kind.starts_with("text/html"));
        Ok(match (head.status, download, range_of(head)) {
            (_, Some(content), _) => shown(&self.place, json!(content.size.to_string()), Some(&content.hash), is_page),
            (StatusCode::PARTIAL_CONTENT, _, Some(range)) if self.asks_for_range => {
                shown(&self.place, json!(range.total.to_string()), None, false)
            }
            // Several ranges at once.
            (StatusCode::PARTIAL_CONTENT, ..) if self.asks_for_range => Rows::new(),
            (status, ..) if status.is_success() => {
                return Err(Refusal::of_response("the service's status is none for a download"));
            }
            (StatusCode::NOT_FOUND | StatusCode::GONE, ..) if !self.names_a_folder => {
                shown(&self.place, json!(ABSENT), None, false)
            }
            _ => Rows::new(),
        })
    }
}

impl Watch for Properties {
    fn need(&self, response: &response::Parts) -> Need {
        if response.status.is_success() { Need::Whole } else { Need::Nothing }
    }

    fn on_response(&mut self, answer: &Answer<'_>) -> Result<Rows, Refusal> {
        match answer.head.status {
            StatusCode::NOT_FOUND | StatusCode::GONE if !self.names_a_folder => {
                return Ok(shown(&self.place, json!(ABSENT), None, false));
            }
            status if !status.is_success() => return Ok(Rows::new()),
            _ => {}
        }
        let (inside, mut entries, mut own) = (self.place.inside(), BTreeMap::new(), None);
        for (place, value) in multistatus::read(answer.body)? {
            if place == self.place {
                own = Some(value);
            } else if place.folder == inside && entries.insert(place.name, value.clone()).is_some_and(|it| it != value)
            {
                return Err(Refusal::of_response("the service lists a name twice"));
            }
        }
        // Under another path, its entries would look like an empty folder.
        let own =
            own.ok_or_else(|| Refusal::of_response("the service's listing is of another path than was asked for"))?;
        let is_listed = self.lists && (own == FOLDER || !entries.is_empty());
        let mut rows = shown(&self.place, own, None, false);
        let ranges = if is_listed { take_ranges(&mut entries, "") } else { Vec::new() };
        let listings = ranges
            .into_iter()
            .map(|it| json!({"folder": inside, "low": it.low, "high": it.high, "entries": it.entries}));
        rows.extend(rows_of("listings", listings));
        Ok(rows)
    }
}

fn shown(place: &Place, value: Value, hash: Option<&str>, is_page: bool) -> Rows {
    rows_of(
        "downloads",
        [json!({"folder": place.folder, "name": place.name, "value": value, "hash": hash, "is_page": is_page})],
    )
}

struct Range {
    total: u64,
    is_all: bool,
}

fn range_of(response: &response::Parts) -> Option<Range> {
    let (range, total) = header(&response.headers, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    let total: u64 = total.parse().ok()?;
    Some(Range { total, is_all: range == format!("0-{}", total.saturating_sub(1)) })
}
