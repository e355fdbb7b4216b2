//! The ids and keys of a SYSCALL record, read without going through its fields, for whoever must see every record.
//!
//! The kernel writes in hex any value that holds a space, so no file or program name can imitate a field here.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use crate::fields::Fields;
use crate::record::split_at_type;
use crate::{Record, take_number};

// The values of `arch`. Each numbers its system calls in its own way.
pub(crate) const X86_64: u64 = 0xc000_003e;
pub(crate) const I386: u64 = 0x4000_0003;
pub(crate) const AARCH64: u64 = 0xc000_00b7;
pub(crate) const RISCV64: u64 = 0xc000_00f3;

/// The kernel's limit for all keys of a rule together.
const MAX_KEYS_BYTES: usize = 256;

static PARENT: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(" ppid="));
static KEY: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(" key="));

/// What the first bytes of a line tell. Nearly all of an audit log is of the first two kinds.
pub enum Glance<'a> {
    SystemCall(SystemCall<'a>),
    /// A record that only adds to a system call: its files, arguments, address or end.
    Detail,
    /// A record of another type, one inside another line, or none.
    Other,
}

pub struct SystemCall<'a> {
    pub node: &'a [u8],
    pub process: Option<Process>,
    before_ids: &'a [u8],
    after_ids: &'a [u8],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process {
    pub parent: u32,
    pub id: u32,
    pub login_user: u32,
    pub user: u32,
    pub effective_user: u32,
}

impl<'a> Glance<'a> {
    /// It does not read the stamp.
    #[inline]
    pub fn at(line: &'a [u8]) -> Self {
        let Some((node, typed)) = split_at_type(line) else { return Self::Other };
        let is = |kind: &str| typed.starts_with(kind.as_bytes());
        if is("SYSCALL ") {
            Self::SystemCall(SystemCall::in_text(node, typed))
        } else if is("PROCTITLE ") || is("PATH ") || is("CWD ") || is("EOE ") || is("EXECVE ") || is("SOCKADDR ") {
            Self::Detail
        } else {
            Self::Other
        }
    }
}

impl<'a> SystemCall<'a> {
    pub fn read(record: &Record<'a>) -> Self {
        Self::in_text(record.node, record.body)
    }

    #[inline]
    fn in_text(node: &'a [u8], text: &'a [u8]) -> Self {
        let (before_ids, mut rest) = text.split_at(PARENT.find(text).unwrap_or(0));
        let process = take_process(&mut rest);
        Self { node, process, before_ids, after_ids: rest }
    }

    #[inline]
    pub fn has_key(&self, is_wanted: impl FnMut(&[u8]) -> bool) -> bool {
        has_key(self.after_ids, is_wanted)
    }

    /// Whether it is a `setreuid` or `setresuid` that succeeded, on x86-64 or AArch64. Those can give up the real user
    /// and keep the effective one.
    pub fn sets_user_ids(&self) -> bool {
        let field = |name: &str| Fields::new("SYSCALL", self.before_ids).find(|it| it.name == name.as_bytes());
        let number = |name, base| field(name)?.in_base(base);
        matches!(number("arch", 16).zip(number("syscall", 10)), Some((X86_64, 113 | 117) | (AARCH64, 145 | 147)))
            && field("success").is_some_and(|it| it.value == b"yes")
    }
}

impl Record<'_> {
    /// Whether a record that the kernel wrote has a rule's key that `is_wanted`.
    pub fn has_key(&self, is_wanted: impl FnMut(&[u8]) -> bool) -> bool {
        has_key(self.body, is_wanted)
    }
}

/// The kernel has always written these fields in this order.
#[inline]
fn take_process(rest: &mut &[u8]) -> Option<Process> {
    let parent = take_id(b" ppid=", rest)?;
    let id = take_id(b" pid=", rest)?;
    let login_user = take_id(b" auid=", rest)?;
    let user = take_id(b" uid=", rest)?;
    take_id(b" gid=", rest)?;
    let effective_user = take_id(b" euid=", rest)?;
    Some(Process { parent, id, login_user, user, effective_user })
}

#[inline]
fn take_id<const N: usize>(name: &[u8; N], rest: &mut &[u8]) -> Option<u32> {
    *rest = rest.strip_prefix(name)?;
    take_number(rest)?.try_into().ok()
}

/// One key stands in quotes. Several are joined by the byte 1, and written in hex.
#[inline]
fn has_key(fields: &[u8], is_wanted: impl FnMut(&[u8]) -> bool) -> bool {
    match KEY.find(fields).map(|at| &fields[at + KEY.needle().len()..]) {
        None | Some([b'(', ..]) => false,
        Some([b'"', quoted @ ..]) => quoted.split(|byte| *byte == b'"').next().is_some_and(is_wanted),
        Some(digits) => {
            let digits = digits.split(|byte| !byte.is_ascii_hexdigit()).next().unwrap_or_default();
            let mut buffer = [0; MAX_KEYS_BYTES];
            let Some(keys) = buffer.get_mut(..digits.len() / 2) else { return false };
            hex::decode_to_slice(digits, keys).is_ok() && keys.split(|byte| *byte == 1).any(is_wanted)
        }
    }
}
