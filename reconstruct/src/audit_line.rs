//! The text of an audit record: `[node=N ]type=T msg=audit(SECONDS.MILLIS:SERIAL): name=value …`.

use std::borrow::Cow;

use custos_evidence::Timestamp;

/// The kernel and libaudit write these in quotes, or in hex if they hold a space, a quote or a control character.
const ENCODED: [&[u8]; 14] = [
    b"acct",
    b"cmd",
    b"comm",
    b"cwd",
    b"data",
    b"dir",
    b"exe",
    b"file",
    b"key",
    b"name",
    b"ocomm",
    b"path",
    b"proctitle",
    b"watch",
];

pub(crate) struct AuditLine<'a> {
    /// The `node=` of a host that names itself.
    pub(crate) host: &'a [u8],
    pub(crate) kind: &'a str,
    /// `SECONDS.MILLIS:SERIAL`, which all records of an event share.
    pub(crate) stamp: &'a str,
    pub(crate) time: Timestamp,
    pub(crate) serial: u32,
    rest: &'a [u8],
}

pub(crate) struct Field<'a> {
    pub(crate) name: &'a [u8],
    value: &'a [u8],
    is_quoted: bool,
}

impl<'a> AuditLine<'a> {
    pub(crate) fn parse(record: &'a [u8]) -> Option<Self> {
        let (host, rest) = record.strip_prefix(b"node=").map_or(Some((&[][..], record)), |rest| until(rest, b' '))?;
        let (kind, rest) = until(rest.strip_prefix(b"type=")?, b' ')?;
        let (stamp, rest) = until(rest.strip_prefix(b"msg=audit(")?, b')')?;
        let (kind, stamp) = (str::from_utf8(kind).ok()?, str::from_utf8(stamp).ok()?);
        let (time, serial) = stamp.split_once(':')?;
        let (seconds, millis) = time.split_once('.')?;
        let millis = seconds.parse::<u64>().ok()?.checked_mul(1000)?.checked_add(millis.parse::<u16>().ok()?.into())?;
        let (time, rest) = (Timestamp(millis.checked_mul(1000)?), rest.strip_prefix(b":").unwrap_or(rest));
        Some(Self { host, kind, stamp, time, serial: serial.parse().ok()?, rest: rest.trim_ascii() })
    }

    /// The record that only ends an event. auditd gives it to plugins, and leaves it out of its file.
    pub(crate) fn is_end_of_event(&self) -> bool {
        self.kind == "EOE" && self.rest.is_empty()
    }

    /// In order, with those inside a user message's `msg='…'` among them. Words without a `=` are left out.
    pub(crate) fn fields(&self) -> impl Iterator<Item = Field<'a>> + use<'a> {
        let is_blank = |byte: &u8| matches!(byte, b' ' | 0x1d);
        let (mut rest, mut is_in_message) = (self.rest, false);
        std::iter::from_fn(move || {
            loop {
                let end = rest.iter().position(|byte| is_blank(byte) || *byte == b'=')?;
                let (name, has_value) = (&rest[..end], rest[end] == b'=');
                rest = &rest[end + 1..];
                let (value, is_quoted);
                match rest {
                    _ if !has_value => continue,
                    [b'\'', inner @ ..] if name == b"msg" => {
                        (rest, is_in_message) = (inner, true);
                        continue;
                    }
                    [b'"', inner @ ..] if let Some(split) = until(inner, b'"') => {
                        ((value, rest), is_quoted) = (split, true)
                    }
                    [b'{', inner @ ..] if let Some((braced, after)) = until(inner, b'}') => {
                        (value, rest, is_quoted) = (braced.trim_ascii(), after, true)
                    }
                    _ => {
                        let word;
                        (word, rest) = rest.split_at(rest.iter().position(is_blank).unwrap_or(rest.len()));
                        (value, is_quoted) = (word.strip_suffix(b"'").filter(|_| is_in_message).unwrap_or(word), false);
                    }
                }
                return Some(Field { name, value, is_quoted });
            }
        })
    }
}

impl<'a> Field<'a> {
    /// `None` for the `(null)` and `?` that stand for no value.
    pub(crate) fn text(&self) -> Option<Cow<'a, [u8]>> {
        match self.value {
            b"(null)" | b"?" if !self.is_quoted => None,
            _ if ENCODED.contains(&self.name) => Some(self.decoded()),
            plain => Some(plain.into()),
        }
    }

    /// Registers, modes and capabilities are hex or octal, so they stay text.
    pub(crate) fn number(&self) -> Option<i64> {
        let is_other_base = matches!(
            self.name,
            [b'a', b'0'..=b'3'] | b"arch" | b"mode" | b"saddr" | b"fp" | b"fi" | b"pp" | b"pi" | b"pe" | b"pa"
        ) || self.name.starts_with(b"cap_")
            || self.name.starts_with(b"old_p");
        let text = str::from_utf8(self.value)
            .ok()
            .filter(|_| !self.is_quoted && !is_other_base && !ENCODED.contains(&self.name))?;
        text.parse().ok().filter(|number: &i64| number.to_string() == text)
    }

    /// In an EXECVE record: which argument this is, which piece of it, and its bytes.
    pub(crate) fn argument(&self) -> Option<(u32, u32, Cow<'a, [u8]>)> {
        let name = str::from_utf8(self.name.strip_prefix(b"a")?).ok()?;
        let (position, piece) = name.strip_suffix(']').and_then(|name| name.split_once('[')).unwrap_or((name, "0"));
        Some((position.parse().ok()?, piece.parse().ok()?, self.decoded()))
    }

    fn decoded(&self) -> Cow<'a, [u8]> {
        let bytes = (!self.is_quoted).then(|| hex::decode(self.value).ok()).flatten();
        bytes.map_or(self.value.into(), Cow::Owned)
    }
}

fn until(bytes: &[u8], end: u8) -> Option<(&[u8], &[u8])> {
    memchr::memchr(end, bytes).map(|at| (&bytes[..at], &bytes[at + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_unquoted_decoded_and_taken_out_of_a_user_message() {
        let record = b"node=a type=USER_CMD msg=audit(5.020:7): pid=1 avc: { read } a0=10 comm=\"CAFE\" key=(null) \
            msg='cwd=\"/a b\" cmd=6C73202D6C res=success'\x1dSADDR={ fam=local path=/x }\n";
        let line = AuditLine::parse(record).unwrap();
        assert_eq!((line.host, line.kind, line.time, line.serial), (&b"a"[..], "USER_CMD", Timestamp(5_020_000), 7));
        let shown = |field: Field<'_>| {
            format!(
                "{}={:?}/{:?}",
                field.name.escape_ascii(),
                field.text().map(|it| it.escape_ascii().to_string()).unwrap_or("-".into()),
                field.number()
            )
        };
        let expected = [
            r#"pid="1"/Some(1)"#,
            r#"a0="10"/None"#,
            r#"comm="CAFE"/None"#,
            r#"key="-"/None"#,
            r#"cwd="/a b"/None"#,
            r#"cmd="ls -l"/None"#,
            r#"res="success"/None"#,
            r#"SADDR="fam=local path=/x"/None"#,
        ];
        assert_eq!(Vec::from_iter(line.fields().map(shown)), expected);
    }
}
