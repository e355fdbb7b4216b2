//! One spelling for each path, or a client could change under one name what is judged under another.

use hyper::Uri;
use percent_encoding::percent_decode_str;

use super::Refusal;

const MAX_PATH_BYTES: usize = 8192;

/// The names in a URL's path.
pub(super) fn segments(path: &str) -> Result<Vec<String>, Refusal> {
    if path.len() > MAX_PATH_BYTES {
        return Err(Refusal::new(hyper::StatusCode::URI_TOO_LONG, "a path has at most 8,192 bytes"));
    }
    let decoded = Vec::from_iter(percent_decode_str(path));
    let name = |bytes: &[u8]| match bytes {
        // Servers differ in where these lead.
        b"." | b".." => Err(Refusal::of_request("the path has `.` or `..` in it")),
        _ if bytes.contains(&0) => Err(Refusal::of_request("the path has a NUL in it")),
        _ => Ok(text_of(bytes)),
    };
    decoded.split(|byte| *byte == b'/').filter(|bytes| !bytes.is_empty()).map(name).collect()
}

/// Different bytes give different texts, and a name's beginning gives its text's beginning.
pub(super) fn text_of(bytes: &[u8]) -> String {
    let chunks = bytes.utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid().replace('\\', "\\\\"), chunk.invalid().escape_ascii())).collect()
}

/// Whether a redirect to `location` only adds a slash or `.git` to what was `asked` of `host`.
pub(crate) fn is_same_resource(asked: &Uri, host: Option<&str>, location: &str) -> bool {
    let names = |url: &Uri| {
        Some(Vec::from_iter(segments(url.path()).ok()?.iter().map(|it| it.trim_end_matches(".git").to_owned())))
    };
    location.parse::<Uri>().is_ok_and(|to| {
        let is_here = to.authority().map_or(!location.starts_with("//"), |authority| Some(authority.as_str()) == host);
        is_here && to.query() == asked.query() && names(&to) == names(asked)
    })
}
