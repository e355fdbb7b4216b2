//! The programs of `bpf/capture.c`, and where each is attached.

use std::path::Path;

use anyhow::{Context, Result};
use aya::programs::links::FdLink;
use aya::programs::{BtfTracePoint, FEntry, FExit, ProgramError};
use aya::{Btf, Ebpf};

#[derive(Clone, Copy)]
pub(super) enum Point {
    Tracepoint,
    Entry,
    Exit,
}

pub(crate) struct Hook {
    pub(super) program: &'static str,
    pub(super) point: Point,
    pub(super) target: &'static str,
    /// What goes unrecorded if the kernel lacks it. `None` if nothing works then.
    pub(super) without_it: Option<&'static str>,
}

const fn needed(program: &'static str, point: Point, target: &'static str) -> Hook {
    Hook { program, point, target, without_it: None }
}

const fn wanted(program: &'static str, point: Point, target: &'static str, without_it: &'static str) -> Hook {
    Hook { program, point, target, without_it: Some(without_it) }
}

const AS_GIVEN: &str = "files that are made, changed or removed are named as the program gave them";
const RING: &str = "io_uring's operations are not recorded";

/// A hook that ends a call comes before the one that begins it, and is attached first.
pub(super) const HOOKS: &[Hook] = &[
    needed("on_sys_exit", Point::Tracepoint, "sys_exit"),
    needed("on_exec", Point::Tracepoint, "sched_process_exec"),
    needed("on_credentials", Point::Entry, "commit_creds"),
    needed("on_open", Point::Entry, "security_file_open"),
    needed("on_transfer", Point::Entry, "security_file_permission"),
    wanted("on_ring_issued", Point::Exit, "io_issue_sqe", RING),
    wanted("on_ring_issue", Point::Entry, "io_issue_sqe", RING),
    wanted("on_login", Point::Entry, "audit_set_loginuid", "there are no LOGIN records"),
    wanted("on_module", Point::Tracepoint, "module_load", "modules are not recorded"),
    wanted("on_audit_message", Point::Entry, "security_netlink_send", "PAM's records are missing"),
    wanted("on_name", Point::Entry, "putname", "calls that fail early name no file"),
    wanted("on_truncate", Point::Entry, "security_path_truncate", AS_GIVEN),
    wanted("on_chmod", Point::Entry, "security_path_chmod", AS_GIVEN),
    wanted("on_chown", Point::Entry, "security_path_chown", AS_GIVEN),
    wanted("on_mknod", Point::Entry, "security_path_mknod", AS_GIVEN),
    wanted("on_mkdir", Point::Entry, "security_path_mkdir", AS_GIVEN),
    wanted("on_unlink", Point::Entry, "security_path_unlink", AS_GIVEN),
    wanted("on_rmdir", Point::Entry, "security_path_rmdir", AS_GIVEN),
    wanted("on_rename", Point::Entry, "security_path_rename", AS_GIVEN),
    wanted("on_link", Point::Entry, "security_path_link", AS_GIVEN),
    wanted("on_symlink", Point::Entry, "security_path_symlink", AS_GIVEN),
    wanted("on_connect", Point::Entry, "security_socket_connect", "connections that are made have no address"),
    wanted("on_bind", Point::Entry, "security_socket_bind", "binding has no address"),
    wanted("on_accept", Point::Exit, "inet_accept", "connections that are accepted have no address"),
    wanted("on_send", Point::Entry, "security_socket_sendmsg", "UDP that is sent is not recorded"),
    wanted("on_datagram", Point::Entry, "skb_consume_udp", "UDP that is received is not recorded"),
    needed("on_sys_enter", Point::Tracepoint, "sys_enter"),
];

impl Hook {
    /// Has the kernel verify its program.
    pub(super) fn load(&self, programs: &mut Ebpf, kernel: &Btf) -> Result<()> {
        let program = programs.program_mut(self.program).context("the program is missing")?;
        let loaded = match self.point {
            Point::Tracepoint => <&mut BtfTracePoint>::try_from(program)?.load(self.target, kernel),
            Point::Entry => <&mut FEntry>::try_from(program)?.load(self.target, kernel),
            Point::Exit => <&mut FExit>::try_from(program)?.load(self.target, kernel),
        };
        loaded.map_err(|error| match error {
            ProgramError::LoadError { io_error, verifier_log } => {
                let log = verifier_log.to_string();
                log.lines().for_each(|line| tracing::debug!("{line}"));
                anyhow::anyhow!("{io_error}; CUSTOS_LOG=debug shows what its verifier said")
            }
            other => other.into(),
        })
    }

    /// It stays attached for as long as its file in `dir` is there.
    pub(super) fn attach(&self, programs: &mut Ebpf, dir: &Path) -> Result<()> {
        let program = programs.program_mut(self.program).context("the program is missing")?;
        let link: FdLink = match self.point {
            Point::Tracepoint => {
                let program = <&mut BtfTracePoint>::try_from(program)?;
                program.attach().and_then(|link| program.take_link(link))?.into()
            }
            Point::Entry => {
                let program = <&mut FEntry>::try_from(program)?;
                program.attach().and_then(|link| program.take_link(link))?.into()
            }
            Point::Exit => {
                let program = <&mut FExit>::try_from(program)?;
                program.attach().and_then(|link| program.take_link(link))?.into()
            }
        };
        Ok(link.pin(dir.join(self.program)).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_program_is_attached_where_its_section_says() {
        let heading = |hook: &Hook| {
            let kind = ["tp_btf", "fentry", "fexit"][hook.point as usize];
            format!("SECTION(\"{kind}/{}\") int {}", hook.target, hook.program)
        };
        let programs = include_str!("../../bpf/capture.c").lines().filter(|line| line.starts_with("SECTION"));
        let declared = BTreeSet::from_iter(programs.map(|line| line.rsplit_once('(').unwrap().0.to_owned()));
        assert_eq!(BTreeSet::from_iter(HOOKS.iter().map(heading)), declared);
    }
}
