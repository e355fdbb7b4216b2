//! Cutting a listing into rows. Each has all names of a range, so it can be judged and proven by itself.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

const BYTES_OF_A_ROW: usize = 128 << 10;

pub(super) struct Range {
    pub(super) low: String,
    pub(super) high: String,
    pub(super) entries: Map<String, Value>,
}

/// Takes the names that begin with `prefix` out of `entries`. It gives a range even if there are none.
pub(super) fn take_ranges(entries: &mut BTreeMap<String, Value>, prefix: &str) -> Vec<Range> {
    let end = format!("{prefix}{}{0}", char::MAX);
    let mut ranges = Vec::new();
    let (mut last, mut bytes) = (Range { low: prefix.into(), high: end.clone(), entries: Map::new() }, 0);
    for (name, value) in entries.extract_if(prefix.to_owned()..end.clone(), |_, _| true) {
        if bytes > BYTES_OF_A_ROW {
            let next = Range { low: name.clone(), high: end.clone(), entries: Map::new() };
            ranges.push(Range { high: name.clone(), ..std::mem::replace(&mut last, next) });
            bytes = 0;
        }
        bytes += name.len() + value.as_str().map_or(0, str::len) + "\"\":\"\",".len();
        last.entries.insert(name, value);
    }
    ranges.push(last);
    ranges
}
