//! An event as the kernel's programs write it. `bpf/shared.h` declares the layout.

use std::time::Duration;

pub(super) const MARK_32_BIT: u32 = 1 << 0;
pub(super) const MARK_NO_RESULT: u32 = 1 << 1;
pub(super) const MARK_EXEC: u32 = 1 << 2;
pub(super) const MARK_IN_CONTAINER: u32 = 1 << 3;
pub(super) const MARK_LOG_TEXT: u32 = 1 << 4;
pub(super) const MARK_MESSAGE: u32 = 1 << 5;

const HEAD_BYTES: usize = 128;
const KINDS: usize = 15;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Program = 1,
    Terminal,
    Folder,
    Cgroup,
    File,
    Name,
    Peer,
    LocalEnd,
    OldIds,
    OldLogin,
    Module,
    RingOperation,
    ArgumentCount,
    Text,
}

/// Of the process, in the order in which they follow the call's number.
#[derive(Clone, Copy)]
pub(super) enum Id {
    Process,
    Parent,
    LoginUser,
    Session,
    User,
    Group,
    EffectiveUser,
    SavedUser,
    FileUser,
    EffectiveGroup,
    SavedGroup,
    FileGroup,
}

pub(crate) struct Event<'a> {
    head: &'a [u8; HEAD_BYTES],
    parts: &'a [u8],
    /// The last of each kind.
    by_kind: [Option<Part<'a>>; KINDS],
}

#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    kind: u8,
    marks: u8,
    pub(super) bytes: &'a [u8],
}

impl<'a> Event<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (head, parts) = bytes.split_first_chunk()?;
        let mut event = Self { head, parts, by_kind: [None; KINDS] };
        for part in event.parts().filter(|part| usize::from(part.kind) < KINDS) {
            event.by_kind[usize::from(part.kind)] = Some(part);
        }
        Some(event)
    }

    /// On the monotonic clock: when its call was made.
    pub(super) fn began(&self) -> Duration {
        Duration::from_nanos(wide(self.head, 0))
    }

    /// Likewise: when it went into the buffer.
    pub(crate) fn ended(&self) -> Duration {
        Duration::from_nanos(wide(self.head, 1))
    }

    pub(super) fn result(&self) -> i64 {
        wide(self.head, 2).cast_signed()
    }

    pub(super) fn argument(&self, index: usize) -> u64 {
        wide(self.head, 3 + index)
    }

    pub(super) fn has(&self, mark: u32) -> bool {
        narrow(self.head, 14) & mark != 0
    }

    pub(super) fn number(&self) -> u32 {
        narrow(self.head, 15)
    }

    pub(super) fn id(&self, id: Id) -> u32 {
        narrow(self.head, 16 + id as usize)
    }

    pub(super) fn thread_name(&self) -> &'a [u8] {
        until_nul(&self.head[112..])
    }

    pub(super) fn part(&self, kind: Kind) -> Option<Part<'a>> {
        self.by_kind[kind as usize]
    }

    /// The facts and the name of each.
    pub(super) fn files(&self) -> impl Iterator<Item = (Part<'a>, Part<'a>)> + use<'a> {
        let parts = if self.part(Kind::File).is_some() { self.parts } else { &[] };
        let of_kind = move |kind: Kind| parts_in(parts).filter(move |part| part.kind == kind as u8);
        of_kind(Kind::File).zip(of_kind(Kind::Name))
    }

    fn parts(&self) -> impl Iterator<Item = Part<'a>> + use<'a> {
        parts_in(self.parts)
    }
}

impl Part<'_> {
    pub(super) fn is_cut(&self) -> bool {
        self.marks & 1 != 0
    }

    pub(super) fn is_deleted(&self) -> bool {
        self.marks & 2 != 0
    }

    /// In a user namespace, where any folder can have any name.
    pub(super) fn is_named_by_user(&self) -> bool {
        self.marks & 4 != 0
    }

    /// With its end, if it is longer.
    pub(super) fn within(self, bytes: usize) -> Self {
        let over = self.bytes.len().saturating_sub(bytes);
        Self { bytes: &self.bytes[over..], marks: self.marks | u8::from(over > 0), ..self }
    }
}

fn parts_in(mut rest: &[u8]) -> impl Iterator<Item = Part<'_>> {
    std::iter::from_fn(move || {
        let (&[kind, marks, low, high], after) = rest.split_first_chunk()?;
        let bytes;
        (bytes, rest) = after.split_at_checked(u16::from_ne_bytes([low, high]).into())?;
        Some(Part { kind, marks, bytes })
    })
}

/// Of `bytes` as an array of such numbers. Zero past its end.
pub(super) fn wide(bytes: &[u8], index: usize) -> u64 {
    bytes.as_chunks().0.get(index).map_or(0, |bytes| u64::from_ne_bytes(*bytes))
}

pub(super) fn narrow(bytes: &[u8], index: usize) -> u32 {
    bytes.as_chunks().0.get(index).map_or(0, |bytes| u32::from_ne_bytes(*bytes))
}

pub(super) fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}
