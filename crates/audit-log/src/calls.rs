//! The names of system calls, and what they do to a file.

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

/// `arch` is as the record has it. `None` for an architecture other than x86-64, i386 and aarch64.
pub fn name(arch: &str, number: usize, first_argument: Option<u64>) -> Option<&'static str> {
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
pub(crate) fn file_action(syscall: &str, nametype: &str, arguments: [Option<u64>; 2]) -> &'static str {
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
