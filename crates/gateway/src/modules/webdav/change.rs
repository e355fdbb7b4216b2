//! Requests that change files.

use custos_invariants::Rows;
use hyper::StatusCode;
use hyper::http::{request, response};
use serde_json::{Value, json};

use super::{ABSENT, FOLDER, Place};
use crate::modules::{Answer, Need, Refusal, Watch, header, rows_of};

/// What a request does to each place, in order, if it succeeds.
pub(super) struct Change(Vec<(Place, Effect)>);

enum Effect {
    Upload,
    MakeFolder,
    /// It makes an empty file where there is none.
    Lock,
    Delete,
    CopyOf(Place),
    /// One end of a MOVE or a COPY, or the file of an upload in pieces.
    Unknown,
    /// A method that is not known here.
    Other,
}

impl Change {
    pub(super) fn at(request: &request::Parts, mut place: Place) -> Self {
        // These make the stored file something other than the body.
        let is_plain =
            ["content-range", "content-encoding", "oc-chunked"].iter().all(|it| !request.headers.contains_key(*it));
        let effect = match request.method.as_str() {
            "PUT" if is_plain => Effect::Upload,
            "PUT" => Effect::Unknown,
            "MKCOL" => Effect::MakeFolder,
            "LOCK" => Effect::Lock,
            "DELETE" => Effect::Delete,
            _ => Effect::Other,
        };
        if let Some(at) = place.name.rfind("-chunking-").filter(|_| request.headers.contains_key("oc-chunked")) {
            place.name.truncate(at);
        }
        Self(vec![(place, effect)])
    }

    /// A MOVE or a COPY. Either end may lie outside what is judged.
    pub(super) fn transfer(request: &request::Parts, from: Option<Place>, to: Option<Place>) -> Option<Self> {
        let (is_move, is_shallow) = (request.method == "MOVE", header(&request.headers, "depth") == Some("0"));
        let are_nested = from.as_ref().zip(to.as_ref()).is_some_and(|(from, to)| {
            from.inside().starts_with(&to.inside()) || to.inside().starts_with(&from.inside())
        });
        let arrival = match from.clone() {
            Some(from) if (is_move || !is_shallow) && !are_nested => Effect::CopyOf(from),
            _ => Effect::Unknown,
        };
        let departure = if are_nested { Effect::Unknown } else { Effect::Delete };
        let effects = Vec::from_iter(
            to.map(|to| (to, arrival)).into_iter().chain(from.filter(|_| is_move).map(|from| (from, departure))),
        );
        (!effects.is_empty()).then_some(Self(effects))
    }

    /// After any other failure, a server may have done a part of the work.
    fn has_done_nothing(&self, status: StatusCode) -> bool {
        match (&self.0[..], status.as_u16()) {
            (_, 300..=402 | 404 | 409 | 412 | 423 | 429 | 501) => true,
            ([(_, Effect::Lock)], 200) => true,
            ([(_, Effect::Lock | Effect::MakeFolder | Effect::Other)], 400..=499) => true,
            // A MOVE may have removed its destination by then.
            ([(_, Effect::Upload | Effect::Delete)], 403) => true,
            _ => false,
        }
    }
}

impl Effect {
    fn is_of_tree(&self) -> bool {
        !matches!(self, Self::Upload | Self::MakeFolder | Self::Lock)
    }

    fn row(&self, place: &Place, answer: &Answer<'_>) -> Value {
        let (value, hash) = match (self, &answer.upload) {
            (Self::Upload, Some(content)) => (Some(content.size.to_string()), Some(&content.hash)),
            (Self::MakeFolder, _) => (Some(FOLDER.into()), None),
            (Self::Delete, _) => (Some(ABSENT.into()), None),
            _ => (None, None),
        };
        let from = if let Self::CopyOf(from) = self { Some(from) } else { None };
        json!({
            "folder": place.folder, "name": place.name, "is_tree": self.is_of_tree(), "value": value, "hash": hash,
            "from_folder": from.map(|it| &it.folder), "from_name": from.map(|it| &it.name),
        })
    }
}

impl Watch for Change {
    fn on_request(&mut self, _: &[u8], _: bool) -> Result<Option<Rows>, Refusal> {
        let row = |place: &Place, is_tree| json!({"folder": place.folder, "name": place.name, "is_tree": is_tree});
        let mut rows = Vec::from_iter(self.0.iter().map(|(place, effect)| row(place, effect.is_of_tree())));
        // What is copied has to hold still too.
        if let [(_, Effect::CopyOf(from))] = &self.0[..] {
            rows.push(row(from, true));
        }
        Ok(Some(rows_of("changes", rows)))
    }

    fn hashes_upload(&self) -> bool {
        matches!(self.0[..], [(_, Effect::Upload)])
    }

    fn allows_redirect(&self) -> bool {
        true
    }

    fn need(&self, _: &response::Parts) -> Need {
        Need::Nothing
    }

    fn on_response(&mut self, answer: &Answer<'_>) -> Result<Rows, Refusal> {
        let status = answer.head.status;
        let rows = |effect_of: fn(&Effect) -> &Effect| {
            rows_of("effects", self.0.iter().map(|(place, it)| effect_of(it).row(place, answer)))
        };
        match status.as_u16() {
            _ if self.has_done_nothing(status) => Ok(rows_of("refusals", [json!({"status": status.as_u16()})])),
            // The client would count on a change that the log does not show.
            200..300 if self.hashes_upload() && answer.upload.is_none() => {
                Err(Refusal::of_response("the service has not read the whole upload"))
            }
            200 | 201 | 204 => Ok(rows(|effect| effect)),
            200..300 if self.hashes_upload() => Err(Refusal::of_response("the service's status is none for an upload")),
            // The service may still be at work.
            202 | 502 | 504 => Ok(Rows::new()),
            _ => Ok(rows(|_| &Effect::Unknown)),
        }
    }
}
