//! Lists of system calls, by name.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

/// The 44 that the Custos paper audits.
const PAPER: &str = "read write open close mmap mprotect readv writev pipe dup dup2 sendfile connect accept sendto \
    recvfrom sendmsg recvmsg bind socketpair clone fork vfork execve truncate ftruncate rename creat link unlink symlink \
    chmod fchmod setuid setreuid setresuid mknod openat mknodat unlinkat splice accept4 dup3 pipe2";
/// What `custos-reconstruct tree` and `trace` follow.
const TRACE: &str = "execve execveat clone clone3 fork vfork exit_group connect open openat openat2 creat truncate \
    rename renameat renameat2 unlink unlinkat";
/// The newer forms of the paper's calls, and the ways into another process or the kernel.
const MODERN: &str = "pread64 pwrite64 preadv pwritev preadv2 pwritev2 copy_file_range open_by_handle_at linkat \
    symlinkat mkdir mkdirat rmdir fchmodat fchmodat2 chown lchown fchown fchownat sendmmsg recvmmsg capset ptrace \
    process_vm_writev memfd_create mount umount2 unshare setns bpf io_uring_setup init_module finit_module delete_module";
/// i386 makes all of these through `socketcall` too.
const SOCKET_CALLS: &str = "socket bind connect listen accept accept4 socketpair sendto recvfrom sendmsg recvmsg";

#[cfg(not(target_arch = "aarch64"))]
type Native = syscalls::x86_64::Sysno;
#[cfg(target_arch = "aarch64")]
type Native = syscalls::aarch64::Sysno;

/// Only those that this architecture has.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Calls(BTreeSet<&'static str>);

impl Calls {
    /// Each word adds a call or a set, or takes it away if it begins with `-`.
    pub(crate) fn parse(typed: &[String]) -> Result<Self> {
        let mut calls = BTreeSet::new();
        let words = typed.iter().flat_map(|entry| entry.split([',', ' ', '\t'])).filter(|word| !word.is_empty());
        for word in words.map(str::to_lowercase) {
            match word.strip_prefix('-') {
                Some(word) => named(word)?.0.iter().for_each(|call| _ = calls.remove(call)),
                None => calls.extend(named(&word)?.0),
            }
        }
        Ok(Self(calls))
    }

    /// Of names with spaces between them.
    pub(crate) fn of(names: &str) -> Self {
        Self(names.split(' ').filter_map(|name| name.parse().ok()).map(|call: Native| call.name()).collect())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn joined_with(&self, other: &Self) -> Self {
        Self(&self.0 | &other.0)
    }

    pub(crate) fn numbers(&self) -> impl Iterator<Item = usize> {
        self.0.iter().filter_map(|name| number_of(name))
    }

    /// Of every call with which a 32-bit program does the same.
    pub(crate) fn numbers_for_32_bits(&self) -> impl Iterator<Item = usize> {
        let forms = |name: &&str| {
            let is_of_sockets = SOCKET_CALLS.split(' ').any(|call| call == *name);
            let other = if *name == "mmap" {
                "mmap2"
            } else if is_of_sockets {
                "socketcall"
            } else {
                ""
            };
            [name.to_string(), format!("{name}32"), format!("{name}64"), other.into()]
        };
        let known = self.0.iter().flat_map(forms).filter_map(|name| name.parse::<syscalls::x86::Sysno>().ok());
        known.filter(|_| cfg!(target_arch = "x86_64")).map(|call| call.id() as usize)
    }
}

pub(crate) fn number_of(name: &str) -> Option<usize> {
    name.parse::<Native>().ok().map(|call| call.id() as usize)
}

fn named(word: &str) -> Result<Calls> {
    // One file may serve hosts of both architectures.
    let is_call = word.parse::<syscalls::x86_64::Sysno>().is_ok() || word.parse::<syscalls::aarch64::Sysno>().is_ok();
    Ok(match word {
        "paper" => Calls::of(PAPER),
        "trace" => Calls::of(TRACE),
        "full" => Calls::of(&[PAPER, TRACE, MODERN].join(" ")),
        "all" => Calls(Native::iter().map(|call| call.name()).collect()),
        // As auditctl spells them.
        "pread" | "pwrite" => Calls::of(&format!("{word}64")),
        _ if is_call => Calls::of(word),
        _ => bail!("{word:?} is no system call; write one such as \"openat\", or a set: paper, trace, full or all"),
    })
}

#[cfg(test)]
#[cfg(target_arch = "x86_64")]
mod tests {
    use super::*;

    fn parse(words: &[&str]) -> Calls {
        Calls::parse(&Vec::from_iter(words.iter().map(ToString::to_string))).unwrap()
    }

    #[test]
    fn the_papers_set_is_that_of_the_audit_rules_and_no_set_has_a_misspelt_call() {
        let rules = include_str!("../../../../deploy/audit/paper.rules");
        let listed = rules.split(" -S ").nth(1).unwrap().split(' ').next().unwrap();
        assert_eq!((parse(&[listed]), parse(&["paper"]).len()), (parse(&["paper"]), 44));
        for set in [PAPER, TRACE, MODERN, SOCKET_CALLS] {
            assert_eq!(Calls::of(set).len(), set.split(' ').count(), "{set}");
        }
    }

    #[test]
    fn words_add_and_take_away_in_order_however_they_are_typed() {
        assert_eq!(parse(&[" Trace, -TRACE", "read  pwrite", "close", "-close"]), Calls::of("read pwrite64"));
        assert!(Calls::parse(&["opne".into()]).unwrap_err().to_string().contains("\"opne\" is no system call"));
    }

    #[test]
    fn a_32_bit_program_cannot_use_another_form_of_a_call_unseen() {
        let numbers = BTreeSet::from_iter(Calls::of("setuid connect mmap truncate").numbers_for_32_bits());
        assert_eq!(numbers, [23, 90, 92, 102, 192, 193, 213, 362].into());
    }
}
