//! Git's packet lines: four hex digits of length, and then the text.

pub(super) enum Packet<'a> {
    /// Without its newline.
    Line(&'a [u8]),
    Flush,
    Delimiter,
}

pub(super) enum Flaw {
    CutShort,
    Malformed,
}

/// Takes one off the front of `rest`, newline and all.
pub(super) fn take_raw<'a>(rest: &mut &'a [u8]) -> Result<Packet<'a>, Flaw> {
    let (digits, after) = rest.split_first_chunk::<4>().ok_or(Flaw::CutShort)?;
    let mut length = [0; 2];
    hex::decode_to_slice(digits, &mut length).map_err(|_| Flaw::Malformed)?;
    let (packet, after) = match u16::from_be_bytes(length) {
        0 => (Packet::Flush, after),
        1 => (Packet::Delimiter, after),
        2 | 3 => return Err(Flaw::Malformed),
        length => {
            let (line, after) = after.split_at_checked(usize::from(length) - 4).ok_or(Flaw::CutShort)?;
            (Packet::Line(line), after)
        }
    };
    *rest = after;
    Ok(packet)
}

pub(super) fn take<'a>(rest: &mut &'a [u8]) -> Result<Packet<'a>, Flaw> {
    Ok(match take_raw(rest)? {
        Packet::Line(line) => Packet::Line(line.strip_suffix(b"\n").unwrap_or(line)),
        other => other,
    })
}

/// The lines up to the next flush.
pub(super) fn take_section<'a>(rest: &mut &'a [u8]) -> Result<Vec<&'a [u8]>, Flaw> {
    let mut lines = Vec::new();
    loop {
        match take(rest)? {
            Packet::Line(line) => lines.push(line),
            Packet::Delimiter => {}
            Packet::Flush => return Ok(lines),
        }
    }
}

/// Takes a commit's id and the space after it off the front of `rest`. It is empty for the id of zeros.
pub(super) fn take_id(rest: &mut &[u8]) -> Option<String> {
    let (id, after) = rest.split_at(rest.iter().position(|byte| *byte == b' ')?);
    let id = str::from_utf8(id)
        .ok()
        .filter(|id| matches!(id.len(), 40 | 64) && id.bytes().all(|it| it.is_ascii_hexdigit()))?;
    *rest = &after[1..];
    Some(if id.bytes().all(|digit| digit == b'0') { String::new() } else { id.to_ascii_lowercase() })
}

/// What comes before the first `mark`, and what comes after it.
pub(super) fn split(line: &[u8], mark: u8) -> (&[u8], &[u8]) {
    line.iter().position(|byte| *byte == mark).map_or((line, &[]), |at| (&line[..at], &line[at + 1..]))
}
