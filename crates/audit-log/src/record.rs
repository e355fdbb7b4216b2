//! A record and its fixed beginning: `[node=NAME ]type=TYPE msg=audit(SECONDS.MILLIS:SERIAL): `.

use std::borrow::Cow;

use crate::fields::Fields;
use crate::{Carrier, Field, split_at_byte, take_number, types};

const MAX_NODE_BYTES: usize = 255;

#[derive(Debug, Clone, Copy)]
pub struct Record<'a> {
    /// The `node=` of a host that names itself, or nothing.
    pub node: &'a [u8],
    /// Its type, by name if the number is a known one.
    pub kind: &'a str,
    pub stamp: Stamp,
    pub carrier: Carrier,
    /// The header of the line that carries it, or the whole entry of the journal.
    pub(crate) envelope: &'a [u8],
    pub(crate) body: &'a [u8],
}

/// What all records of an event share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stamp {
    /// Microseconds since 1970.
    pub micros: u64,
    pub serial: u32,
}

impl<'a> Record<'a> {
    /// Takes only a line that begins as a record, and reads no further than its stamp, since users can write the rest.
    #[inline]
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let (node, typed) = split_at_type(line)?;
        let (kind, rest) = split_at_byte(typed, b' ')?;
        // The kernel's own log has no `msg=`.
        let mut rest = rest.strip_prefix(b"msg=").unwrap_or(rest).strip_prefix(b"audit(")?;
        let seconds = take_number_and(b'.', &mut rest)?;
        let millis = u16::try_from(take_number_and(b':', &mut rest)?).ok()?;
        let serial = u32::try_from(take_number_and(b')', &mut rest)?).ok()?;
        let micros = seconds.checked_mul(1_000_000)?.checked_add(u64::from(millis) * 1000)?;
        Some(Self {
            node,
            kind: types::name(str::from_utf8(kind).ok()?),
            stamp: Stamp { micros, serial },
            carrier: Carrier::None,
            envelope: &[],
            body: rest.strip_prefix(b":").unwrap_or(rest),
        })
    }

    /// The record that only ends an event. auditd gives it to plugins, and leaves it out of its file.
    pub fn is_end_of_event(&self) -> bool {
        self.kind == "EOE" && self.body.trim_ascii().is_empty()
    }

    /// In order, with those inside a user message's `msg='…'` among them.
    pub fn fields(&self) -> impl Iterator<Item = Field<'a>> + use<'a> {
        Fields::new(self.kind, self.body)
    }

    /// The first of that name, because the kernel's fields come before those that a user's program wrote.
    pub fn field(&self, name: &str) -> Option<Field<'a>> {
        self.fields().find(|field| field.name == name.as_bytes())
    }

    /// The text, if this is `custos-capture`'s record of a write to one of the host's own logs.
    pub fn written_to_a_log(&self) -> Option<Cow<'a, [u8]>> {
        let is_write = self.kind == "TRUSTED_APP" && self.field("op")?.value == b"log-write";
        let is_hosts = || self.field("container").or_else(|| self.field("userns")).is_none();
        self.field("data").filter(|_| is_write && is_hosts())?.text()
    }

    /// Whether what it tells of succeeded, if it says so.
    pub fn succeeded(&self) -> Option<bool> {
        // A program writes its result last, after names that a stranger may have chosen.
        let outcome = self.field("success").or_else(|| self.fields().filter(Field::is_result).last())?;
        let outcome = outcome.text()?;
        Some([&b"yes"[..], b"success", b"1"].iter().any(|word| outcome.eq_ignore_ascii_case(word)))
    }
}

/// The `node=` of a line of auditd's, and what follows its `type=`.
#[inline]
pub(crate) fn split_at_type(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (node, rest) = match line.strip_prefix(b"node=") {
        Some(named) => split_at_byte(named, b' ').filter(|(node, _)| node.len() <= MAX_NODE_BYTES)?,
        None => (&[][..], line),
    };
    Some((node, rest.strip_prefix(b"type=")?))
}

#[inline]
fn take_number_and(mark: u8, rest: &mut &[u8]) -> Option<u64> {
    let number = take_number(rest)?;
    *rest = rest.strip_prefix(&[mark])?;
    Some(number)
}
