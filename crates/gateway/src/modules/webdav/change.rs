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
    /// Only the size is known, as of an upload in chunks.
    Assemble(u64),
    Unknown,
}

impl Change {
    pub(super) fn at(request: &request::Parts, place: Place) -> Self {
        // These make the stored file something other than the body.
        let is_plain = ["content-range", "content-encoding", "oc-chunked"].iter().all(|it| !request.headers.contains_key(*it));
        let effect = match request.method.as_str() {
            "PUT" if is_plain => Effect::Upload,
            "MKCOL" => Effect::MakeFolder,
            "LOCK" => Effect::Lock,
            "DELETE" => Effect::Delete,
            _ => Effect::Unknown,
        };
        Self(vec![(place, effect)])
    }

    /// A MOVE or a COPY. Either end may lie outside what is judged.
    pub(super) fn transfer(request: &request::Parts, from: Option<Place>, to: Option<Place>) -> Option<Self> {
        let (is_move, is_shallow) = (request.method == "MOVE", header(&request.headers, "depth") == Some("0"));
        let are_nested = from.as_ref().zip(to.as_ref()).is_some_and(|(from, to)| {
            from.inside().starts_with(&to.inside()) || to.inside().starts_with(&from.inside())
        });
        let size = header(&request.headers, "oc-total-length").and_then(|size| size.parse().ok());
        let arrival = match from.clone() {
            Some(from) if (is_move || !is_shallow) && !are_nested => Effect::CopyOf(from),
            Some(_) => Effect::Unknown,
            None => size.map_or(Effect::Unknown, Effect::Assemble),
        };
        let departure = if are_nested { Effect::Unknown } else { Effect::Delete };
        let effects = Vec::from_iter(to.map(|to| (to, arrival)).into_iter().chain(from.filter(|_| is_move).map(|from| (from, departure))));
        (!effects.is_empty()).then_some(Self(effects))
    }
}

impl Effect {
    fn is_of_tree(&self) -> bool {
        !matches!(self, Self::Upload | Self::MakeFolder | Self::Lock)
    }

    fn row(&self, place: &Place, answer: &Answer<'_>) -> Value {
        let (value, hash) = match (self, &answer.upload) {
            (Self::Upload, Some(content)) => (Some(content.size.to_string()), Some(&content.hash)),
            (Self::Assemble(size), _) => (Some(size.to_string()), None),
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

    fn need(&self, _: &response::Parts) -> Need {
        Need::Nothing
    }

    fn on_response(&mut self, answer: &Answer<'_>) -> Result<Rows, Refusal> {
        use StatusCode as Status;
        // After any other failure, a server may have done a part of the work.
        const NOTHING_DONE: [Status; 6] =
            [Status::UNAUTHORIZED, Status::NOT_FOUND, Status::CONFLICT, Status::PRECONDITION_FAILED, Status::LOCKED, Status::TOO_MANY_REQUESTS];
        let status = answer.head.status;
        let is_refused = match self.0[..] {
            [(_, Effect::Lock)] => status == Status::OK || status.is_client_error(),
            [(_, Effect::MakeFolder)] => status.is_client_error(),
            [(_, Effect::Upload)] => NOTHING_DONE.contains(&status) || status == Status::FORBIDDEN,
            _ => NOTHING_DONE.contains(&status),
        };
        let rows = |effect_of: fn(&Effect) -> &Effect| rows_of("effects", self.0.iter().map(|(place, it)| effect_of(it).row(place, answer)));
        Ok(match status {
            _ if is_refused || status.is_redirection() => rows_of("refusals", [json!({"status": status.as_u16()})]),
            Status::OK | Status::CREATED | Status::NO_CONTENT => rows(|effect| effect),
            // The service may still be at work.
            Status::ACCEPTED | Status::BAD_GATEWAY | Status::GATEWAY_TIMEOUT => Rows::new(),
            _ => rows(|_| &Effect::Unknown),
        })
    }
}
