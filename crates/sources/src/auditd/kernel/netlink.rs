//! Talking to the kernel's auditing, without changing any of its settings.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, sockopt};

use super::KernelAudit;
use crate::auditd::ADAPTIVE_KEY;

// From <linux/netlink.h> and <linux/audit.h>.
const HEADER_BYTES: usize = 16;
const NLM_F_REQUEST: u16 = 1;
const NLM_F_ACK: u16 = 4;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const AUDIT_GET: u16 = 1000;
const AUDIT_USER: u16 = 1005;
const AUDIT_LIST_RULES: u16 = 1013;
const AUDIT_ALWAYS: u32 = 2;
/// This list and the next only leave records out.
const AUDIT_FILTER_EXCLUDE: u32 = 5;
const AUDIT_FILTER_URING_EXIT: u32 = 7;
const AUDIT_FILTER_PREPEND: u32 = 0x10;

const MAX_MESSAGE_BYTES: usize = 32 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

/// It takes `CAP_AUDIT_CONTROL`.
pub(super) fn ask() -> Result<KernelAudit> {
    let socket = open()?;
    send(&socket, AUDIT_GET, 0, &[])?;
    let status = receive(&socket)?.context("the kernel gave no status")?;
    send(&socket, AUDIT_LIST_RULES, 0, &[])?;
    let mut rules = 0;
    while let Some(rule) = receive(&socket)? {
        rules += u32::from(records_something(&rule));
    }
    let field = |index| word(&status, index).context("the kernel's status is too short");
    Ok(KernelAudit {
        is_enabled: field(1)? != 0,
        has_auditd: field(3)? != 0,
        backlog_limit: field(5)?,
        lost: field(6)?,
        rules,
    })
}

/// Has the kernel make a record with this text, as `auditctl -m` does.
pub(super) fn record(text: &str) -> Result<()> {
    let socket = open()?;
    send(&socket, AUDIT_USER, NLM_F_ACK, &[text.as_bytes(), b"\0"].concat())?;
    receive(&socket).map(drop)
}

fn open() -> Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(netlink::AUDIT))?;
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Recv, Some(PATIENCE))?;
    Ok(socket)
}

/// Adaptive auditing's rules come and go by themselves, so they do not count.
fn records_something(rule: &[u8]) -> bool {
    let is_recording_list = |list: u32| list < AUDIT_FILTER_EXCLUDE || list == AUDIT_FILTER_URING_EXIT;
    word(rule, 0).is_some_and(|flags| is_recording_list(flags & !AUDIT_FILTER_PREPEND))
        && word(rule, 1) == Some(AUDIT_ALWAYS)
        && memchr::memmem::find(rule, ADAPTIVE_KEY.as_bytes()).is_none()
}

fn send(socket: &OwnedFd, kind: u16, flags: u16, contents: &[u8]) -> Result<()> {
    let (length, flags) = ((HEADER_BYTES + contents.len()) as u32, NLM_F_REQUEST | flags);
    let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], contents];
    Ok(net::send(socket, &message.concat(), SendFlags::empty()).map(drop)?)
}

/// The next message's contents, or `None` for an acknowledgement and at the end of a list.
fn receive(socket: &OwnedFd) -> Result<Option<Vec<u8>>> {
    let mut message = Vec::with_capacity(MAX_MESSAGE_BYTES);
    net::recv(socket, rustix::buffer::spare_capacity(&mut message), RecvFlags::empty())?;
    let ([_, _, _, _, low, high, ..], contents) =
        message.split_first_chunk::<HEADER_BYTES>().context("it is too short")?;
    match u16::from_ne_bytes([*low, *high]) {
        NLMSG_DONE => Ok(None),
        NLMSG_ERROR if word(contents, 0) == Some(0) => Ok(None),
        NLMSG_ERROR => bail!(std::io::Error::from_raw_os_error(word(contents, 0).unwrap_or(0).wrapping_neg() as i32)),
        _ => Ok(Some(contents.into())),
    }
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    bytes.as_chunks().0.get(index).copied().map(u32::from_ne_bytes)
}
