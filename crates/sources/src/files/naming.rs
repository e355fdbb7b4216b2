//! What a file's name says of it: whose rotated copy it is, and how it is packed.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Packing {
    Plain,
    Gzip,
    Zstd,
    /// Packed in a way that cannot be read here.
    Other,
}

/// The name without its packing's ending.
pub(super) fn unpack(name: &[u8]) -> (&[u8], Packing) {
    let endings: [(&[u8], _); 6] = [
        (b".gz", Packing::Gzip),
        (b".zst", Packing::Zstd),
        (b".xz", Packing::Other),
        (b".bz2", Packing::Other),
        (b".lz4", Packing::Other),
        (b".zip", Packing::Other),
    ];
    let found = endings.iter().find_map(|(ending, packing)| Some((name.strip_suffix(*ending)?, *packing)));
    found.unwrap_or((name, Packing::Plain))
}

/// The log that `name` would be a rotated copy of, and a key that puts the older of two such copies first.
///
/// The forms are `app.log.1`, `app.log.old`, `app.log-20260131`, `app.log.2026-01-31` and `app-20260131.log`, packed or
/// not. `app-1.log`, `app.1.log` and `app-1` are as likely to be logs of their own, so they are not among them.
pub(super) fn rotation_of(name: &[u8]) -> Option<(Vec<u8>, Age)> {
    let (name, _) = unpack(name);
    let (stem, ending) = name.iter().rposition(|byte| *byte == b'.').map_or((name, &[][..]), |dot| name.split_at(dot));
    let counter = str::from_utf8(ending).ok().and_then(|ending| match ending.get(1..)? {
        "old" => Some(1),
        digits if digits.len() < 8 && digits.bytes().all(|byte| byte.is_ascii_digit()) => digits.parse::<u32>().ok(),
        _ => None,
    });
    let found = if let Some((log, date)) = split_date(name) {
        (log.to_vec(), (date.to_vec(), 0))
    } else if let Some(counter) = counter {
        (stem.to_vec(), (Vec::new(), u32::MAX - counter))
    } else {
        split_date(stem).map(|(log, date)| ([log, ending].concat(), (date.to_vec(), 0)))?
    };
    Some(found).filter(|(log, _)| !log.is_empty())
}

pub(super) type Age = (Vec<u8>, u32);

/// Splits off a separator and a date, or a count of seconds, with whatever digits follow it.
fn split_date(name: &[u8]) -> Option<(&[u8], &[u8])> {
    let is_separator = |byte: &u8| b".-_".contains(byte);
    let is_in_date = |byte: &u8| byte.is_ascii_digit() || is_separator(byte) || b"T:".contains(byte);
    let earliest = name.iter().rposition(|byte| !is_in_date(byte)).map_or(0, |at| at + 1);
    let is_date = |date: &[u8]| {
        let shape: Vec<u8> = date.iter().take(10).map(|byte| if byte.is_ascii_digit() { b'0' } else { b'-' }).collect();
        (shape.starts_with(b"00000000") || shape == b"0000-00-00") && date.last().is_some_and(u8::is_ascii_digit)
    };
    (earliest..name.len()).find(|at| is_separator(&name[*at]) && is_date(&name[at + 1..])).map(|at| name.split_at(at))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_of(name: &str) -> Option<String> {
        rotation_of(name.as_bytes()).map(|(log, _)| String::from_utf8(log).unwrap())
    }

    #[test]
    fn the_usual_rotated_names_lead_to_their_log() {
        let names = "app.log.1 app.log.12.gz app.log.old app.log-20260131 app.log-20260131-1769817600.zst \
                     app.log.2026-01-31_23 app-20260131.log app.2026-01-31.3.log.gz app-2026-01-31T23-59-59.123.log";
        names.split_whitespace().for_each(|name| assert_eq!(log_of(name).as_deref(), Some("app.log"), "{name}"));
        assert_eq!(log_of("web-1.2.gz").as_deref(), Some("web-1"));
        assert_eq!(log_of("web-1-20260131").as_deref(), Some("web-1"));
    }

    #[test]
    fn names_that_may_be_logs_of_their_own_lead_nowhere() {
        for name in ["app.log", "app-1.log", "app.1.log", "app-1", "10.0.0.1.log", ".1", "app.", "", "app.log.gz"] {
            assert_eq!(log_of(name), None, "{name}");
        }
    }

    #[test]
    fn a_higher_counter_and_an_earlier_date_are_older() {
        let age = |name: &str| rotation_of(name.as_bytes()).unwrap().1;
        assert!(age("a.10.gz") < age("a.9") && age("a-20251231") < age("a-20260101.gz"));
    }
}
