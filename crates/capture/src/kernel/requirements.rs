//! What capture needs of a kernel, and which hooks this one has. Finding out takes no privilege.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use aya::Btf;
use aya_obj::btf::BtfKind;
use custos_host::cli::terminal;

use super::hooks::{HOOKS, Hook, Point};

const TYPES_FILE: &str = "/sys/kernel/btf/vmlinux";
/// A function that the kernel has if it has the feature, and what to say if not.
const FEATURES: [(&str, &str); 3] = [
    ("bpf_loop", "it is too old; capture needs Linux 5.17 or later"),
    ("bpf_tracing_prog_attach", "it cannot attach programs to its functions; it needs CONFIG_BPF_EVENTS"),
    ("audit_log_start", "it knows no login users; it needs CONFIG_AUDIT, though auditd need not run"),
];

pub(crate) struct Survey {
    pub(super) types: Btf,
    pub(crate) present: Vec<&'static Hook>,
    absent: Vec<&'static Hook>,
}

pub(crate) fn survey() -> Result<Survey> {
    ensure!(Path::new(TYPES_FILE).exists(), "this kernel has no {TYPES_FILE}; boot one with CONFIG_DEBUG_INFO_BTF");
    let types = Btf::from_sys_fs().with_context(|| format!("cannot read {TYPES_FILE}"))?;
    let has = |name: &str, kind| types.id_by_type_name_kind(name, kind).is_ok();
    if let Some((_, lack)) = FEATURES.iter().find(|(function, _)| !has(function, BtfKind::Func)) {
        bail!("this kernel will not do: {lack}");
    }
    let (present, absent): (Vec<_>, Vec<_>) = HOOKS.iter().partition(|hook| match hook.point {
        Point::Tracepoint => has(&format!("btf_trace_{}", hook.target), BtfKind::Typedef),
        Point::Entry | Point::Exit => has(hook.target, BtfKind::Func),
    });
    let needed = Vec::from_iter(absent.iter().filter(|hook| hook.without_it.is_none()).map(|hook| hook.target));
    ensure!(
        needed.is_empty(),
        "this kernel lacks {}; boot one with CONFIG_SECURITY and CONFIG_FTRACE_SYSCALLS",
        needed.join(", ")
    );
    Ok(Survey { types, present, absent })
}

impl Survey {
    pub(crate) fn total(&self) -> usize {
        HOOKS.len()
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let mut lacks = BTreeMap::<_, Vec<_>>::new();
        self.absent
            .iter()
            .for_each(|hook| lacks.entry(hook.without_it.unwrap_or_default()).or_default().push(hook.target));
        lacks.into_iter().map(|(effect, mut targets)| {
            targets.dedup();
            format!("this kernel lacks {}, so {effect}", terminal::list(targets, 3))
        })
    }
}
