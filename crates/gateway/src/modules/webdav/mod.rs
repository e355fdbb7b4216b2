//! WebDAV, as ownCloud and Nextcloud sync files with it. Names, sizes and hashes are sealed, and no content.
//! `sql/webdav.sql` of `custos-invariants` has the tables.

mod change;
mod multistatus;
mod reading;

use anyhow::{Result, anyhow};
use change::Change;
use hyper::Uri;
use hyper::http::request;
use reading::{Download, Properties};

use super::paths::segments;
use super::{Module, Refusal, Watch, header};

/// The value of a path that is a folder, and of one that does not exist. A file's is its size.
const FOLDER: &str = "folder";
const ABSENT: &str = "";
/// A change may leave a state for each folder above it.
const MAX_DEPTH: usize = 128;

pub(crate) struct Webdav {
    /// Only what lies below it is judged.
    root: Vec<String>,
}

/// The root folder has an empty name.
#[derive(Clone, PartialEq, Eq)]
struct Place {
    /// With a slash at each end.
    folder: String,
    name: String,
}

impl Webdav {
    pub(crate) fn new(folder: &str) -> Result<Self> {
        Ok(Self { root: segments(folder.trim()).map_err(|refusal| anyhow!("`folder`: {}", refusal.reason))? })
    }

    fn place(&self, path: &str) -> Result<Option<Place>, Refusal> {
        if path.to_ascii_lowercase().contains("%2f") {
            return Err(Refusal::of_request("the path has an encoded slash in it"));
        }
        let names = segments(path)?;
        if names.len() > MAX_DEPTH {
            return Err(Refusal::new(hyper::StatusCode::URI_TOO_LONG, "a path has at most 128 names"));
        }
        Ok(names.starts_with(&self.root).then(|| Place::of(&names)))
    }

    fn destination(&self, request: &request::Parts) -> Result<Option<Place>, Refusal> {
        let url = header(&request.headers, "destination").and_then(|url| url.parse::<Uri>().ok());
        self.place(url.ok_or_else(|| Refusal::of_request("the request has no Destination that is a URL"))?.path())
    }
}

impl Module for Webdav {
    fn definition(&self) -> custos_invariants::Module {
        custos_invariants::Module::Webdav
    }

    fn watch(&self, request: &request::Parts) -> Result<Option<Box<dyn Watch>>, Refusal> {
        let place = self.place(request.uri.path())?;
        let names_a_folder = request.uri.path().ends_with('/');
        let change = match (request.method.as_str(), place) {
            ("MOVE" | "COPY", place) => Change::transfer(request, place, self.destination(request)?),
            (_, None) | ("HEAD" | "OPTIONS" | "PROPPATCH" | "UNLOCK" | "REPORT" | "SEARCH", _) => None,
            // With a query it may be a preview, or an earlier version.
            ("GET", Some(place)) => {
                let download =
                    Download { place, names_a_folder, asks_for_range: request.headers.contains_key("range") };
                return Ok(request.uri.query().is_none().then(|| Box::new(download) as Box<dyn Watch>));
            }
            ("PROPFIND", Some(place)) => {
                let lists = match request.headers.get("depth").map_or(&b"1"[..], |depth| depth.as_bytes()) {
                    b"0" => false,
                    b"1" | b"infinity" => true,
                    _ => return Err(Refusal::of_request("Depth is 0, 1 or infinity")),
                };
                return Ok(Some(Box::new(Properties { place, names_a_folder, lists })));
            }
            (_, Some(place)) => Some(Change::at(request, place)),
        };
        Ok(change.map(|change| Box::new(change) as Box<dyn Watch>))
    }
}

impl Place {
    fn of(names: &[String]) -> Self {
        match names.split_last() {
            Some((name, above)) => {
                let folder = String::from_iter(above.iter().flat_map(|name| ["/", name])) + "/";
                Self { folder, name: name.clone() }
            }
            None => Self { folder: String::new(), name: String::new() },
        }
    }

    /// The `folder` of what is in it.
    fn inside(&self) -> String {
        format!("{}{}/", self.folder, self.name)
    }
}
