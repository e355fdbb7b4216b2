//! The functions that SQL can call, beside SQLite's own.

use anyhow::Result;
use regex::bytes::Regex;
use rusqlite::Connection;
use rusqlite::functions::{Context, FunctionFlags};
use rusqlite::types::ValueRef;

/// What i386's `socketcall` does, by its first argument from 1.
const SOCKET_CALLS: [&str; 20] = [
    "socket",
    "bind",
    "connect",
    "listen",
    "accept",
    "getsockname",
    "getpeername",
    "socketpair",
    "send",
    "recv",
    "sendto",
    "recvfrom",
    "shutdown",
    "setsockopt",
    "getsockopt",
    "sendmsg",
    "recvmsg",
    "accept4",
    "recvmmsg",
    "sendmmsg",
];
/// `O_WRONLY`, `O_RDWR` and `O_TRUNC`, which are the same on all three architectures.
const WRITING_FLAGS: u64 = 0o1 | 0o2 | 0o1000;

pub(super) fn teach(database: &Connection) -> Result<()> {
    let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC | FunctionFlags::SQLITE_INNOCUOUS;
    database.create_scalar_function("regexp", 2, flags, |call| {
        let compile = |pattern: ValueRef<'_>| -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            Ok(Regex::new(pattern.as_str()?)?)
        };
        let pattern = call.get_or_create_aux(0, compile)?;
        Ok(match call.get_raw(1) {
            ValueRef::Null => None,
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Some(pattern.is_match(bytes)),
            ValueRef::Integer(number) => Some(pattern.is_match(number.to_string().as_bytes())),
            ValueRef::Real(number) => Some(pattern.is_match(number.to_string().as_bytes())),
        })
    })?;
    database.create_scalar_function("syscall_name", 3, flags, |call| {
        let number = call.get_raw(1).as_i64().ok().and_then(|number| usize::try_from(number).ok());
        Ok(text(call, 0).zip(number).and_then(|(arch, number)| syscall_name(arch, number, register(call, 2))))
    })?;
    Ok(database.create_scalar_function("file_action", 4, flags, |call| {
        Ok(file_action(
            text(call, 0).unwrap_or_default(),
            text(call, 1).unwrap_or_default(),
            [register(call, 2), register(call, 3)],
        ))
    })?)
}

fn text<'a>(call: &'a Context<'_>, place: usize) -> Option<&'a str> {
    call.get_raw(place).as_str().ok()
}

fn register(call: &Context<'_>, place: usize) -> Option<u64> {
    u64::from_str_radix(text(call, place)?, 16).ok()
}

fn syscall_name(arch: &str, number: usize, first_argument: Option<u64>) -> Option<&'static str> {
    let name = match arch {
        "c000003e" => syscalls::x86_64::Sysno::new(number)?.name(),
        "40000003" => syscalls::x86::Sysno::new(number)?.name(),
        "c00000b7" => syscalls::aarch64::Sysno::new(number)?.name(),
        _ => return None,
    };
    let inner = first_argument.and_then(|call| SOCKET_CALLS.get(usize::try_from(call.checked_sub(1)?).ok()?));
    Some(inner.copied().filter(|_| name == "socketcall").unwrap_or(name))
}

/// `arguments` are the call's second and third.
fn file_action(syscall: &str, nametype: &str, arguments: [Option<u64>; 2]) -> &'static str {
    let opening =
        |flags: Option<u64>| flags.map_or("open", |flags| if flags & WRITING_FLAGS == 0 { "read" } else { "write" });
    match (syscall, nametype) {
        ("rename" | "renameat" | "renameat2", "CREATE") => "rename-to",
        ("rename" | "renameat" | "renameat2", _) => "rename-from",
        (_, "CREATE") => "create",
        (_, "DELETE") | ("unlink" | "unlinkat" | "rmdir", _) => "delete",
        ("execve" | "execveat", _) => "execute",
        ("open", _) => opening(arguments[0]),
        ("openat", _) => opening(arguments[1]),
        ("openat2" | "open_by_handle_at", _) => "open",
        ("creat" | "truncate" | "ftruncate" | "truncate64" | "ftruncate64", _) => "write",
        _ if ["chmod", "chown", "setxattr", "removexattr", "utime"].iter().any(|part| syscall.contains(part)) => {
            "attributes"
        }
        _ => "other",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_has_one_name_on_each_architecture() {
        let connects = [("c000003e", 42), ("40000003", 362), ("40000003", 102), ("c00000b7", 203)];
        assert_eq!(connects.map(|(arch, number)| syscall_name(arch, number, Some(3))), [Some("connect"); 4]);
        assert_eq!([syscall_name("c000003e", 9999, None), syscall_name("80000016", 1, None)], [None; 2]);
    }
}
