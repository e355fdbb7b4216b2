//! What each package has in it, whatever its format.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::audit_rules;
use super::programs::{Architecture, Programs};
use crate::tools;

pub(super) const ABOUT: &str = "Custos is a tamper-evident audit-log mesh: each host seals its logs, random\n\
                                peers keep verified copies, and a wiped host's log can be rebuilt and proved.";
const PLUGIN_CONFIG: &str = "etc/audit/plugins.d/custos.conf";

pub(super) struct Package {
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    pub(super) summary: &'static str,
    pub(super) recommends: Option<&'static str>,
    /// Each file in `deploy/`, and where it goes on Debian.
    pub(super) files: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// A command with units.
    Daemon,
    Command,
    /// The library for VMs.
    Shim,
    /// The SELinux module.
    Policy,
}

const SHIM: &str = "usr/lib/custos/libcustos-syslog.so";

pub(super) const PACKAGES: [Package; 8] = [
    Package {
        name: "custos-node",
        kind: Kind::Daemon,
        summary: "seals a host's logs and keeps copies of its peers'",
        recommends: Some("auditd"),
        files: &[
            ("systemd/custos-node.service", "lib/systemd/system/custos-node.service"),
            ("systemd/custos-node.path", "lib/systemd/system/custos-node.path"),
            ("systemd/custos-node.socket", "lib/systemd/system/custos-node.socket"),
            ("systemd/custos-adaptive.service", "lib/systemd/system/custos-adaptive.service"),
            ("sysusers/custos-node.conf", "usr/lib/sysusers.d/custos-node.conf"),
            ("tmpfiles/custos-node.conf", "usr/lib/tmpfiles.d/custos-node.conf"),
            ("systemd/sgx.conf", "usr/share/custos/systemd/sgx.conf"),
            ("audit/plugin.conf", PLUGIN_CONFIG),
            ("audit/baseline.rules", "usr/share/custos/audit/baseline.rules"),
            ("audit/full.rules", "usr/share/custos/audit/full.rules"),
            ("audit/paper.rules", "usr/share/custos/audit/paper.rules"),
            ("audit/trace.rules", "usr/share/custos/audit/trace.rules"),
            ("audit/own-writes.rules", "usr/share/custos/audit/own-writes.rules"),
        ],
    },
    Package {
        name: "custos-admin",
        kind: Kind::Daemon,
        summary: "fleet key, roster and collector of a Custos fleet",
        recommends: Some("custos-reconstruct"),
        files: &[
            ("systemd/custos-collector.service", "lib/systemd/system/custos-collector.service"),
            ("prometheus/custos.rules.yml", "usr/share/custos-admin/custos.rules.yml"),
            ("sysusers/custos-admin.conf", "usr/lib/sysusers.d/custos-admin.conf"),
            ("tmpfiles/custos-admin.conf", "usr/lib/tmpfiles.d/custos-admin.conf"),
        ],
    },
    Package {
        name: "custos-reconstruct",
        kind: Kind::Daemon,
        summary: "rebuilds a host's log from its peers and verifies it",
        recommends: None,
        files: &[
            ("../reconstruct/checks.sql", "usr/share/custos-reconstruct/checks.sql"),
            ("opensearch/mappings.json", "usr/share/custos-reconstruct/opensearch-mappings.json"),
            ("systemd/custos-follow@.service", "lib/systemd/system/custos-follow@.service"),
            ("systemd/custos-archive.service", "lib/systemd/system/custos-archive.service"),
            ("sysusers/custos-reconstruct.conf", "usr/lib/sysusers.d/custos-reconstruct.conf"),
            ("tmpfiles/custos-reconstruct.conf", "usr/lib/tmpfiles.d/custos-reconstruct.conf"),
        ],
    },
    Package {
        name: "custos-capture",
        kind: Kind::Daemon,
        summary: "records system calls in the kernel, for a Custos node to seal",
        recommends: Some("custos-node | custos-syslog"),
        files: &[
            ("capture.toml", "etc/custos/capture.toml"),
            ("systemd/custos-capture.service", "lib/systemd/system/custos-capture.service"),
            ("systemd/custos-capture-hooks.service", "lib/systemd/system/custos-capture-hooks.service"),
            ("sysusers/custos-capture.conf", "usr/lib/sysusers.d/custos-capture.conf"),
            ("tmpfiles/custos-capture.conf", "usr/lib/tmpfiles.d/custos-capture.conf"),
        ],
    },
    Package {
        name: "custos-gateway",
        kind: Kind::Daemon,
        summary: "ends TLS before a service, and seals what that tells its clients",
        recommends: Some("custos-node"),
        files: &[
            ("gateway.toml", "etc/custos/gateway.toml"),
            ("systemd/custos-gateway.service", "lib/systemd/system/custos-gateway.service"),
            ("sysusers/custos-gateway.conf", "usr/lib/sysusers.d/custos-gateway.conf"),
            ("tmpfiles/custos-gateway.conf", "usr/lib/tmpfiles.d/custos-gateway.conf"),
            ("../crates/gateway/examples/dropbox.sql", "usr/share/custos-gateway/examples/dropbox.sql"),
            ("../crates/gateway/examples/dropbox.toml", "usr/share/custos-gateway/examples/dropbox.toml"),
            ("../crates/gateway/examples/owncloud.sql", "usr/share/custos-gateway/examples/owncloud.sql"),
            ("../crates/gateway/examples/owncloud.toml", "usr/share/custos-gateway/examples/owncloud.toml"),
        ],
    },
    Package {
        name: "custos-sim",
        kind: Kind::Command,
        summary: "works out the odds of attacks on a Custos fleet",
        recommends: None,
        files: &[],
    },
    Package {
        name: "custos-syslog",
        kind: Kind::Shim,
        summary: "hands a VM's syslog messages to its host, past its kernel",
        recommends: None,
        files: &[
            ("udev/90-custos-syslog.rules", "lib/udev/rules.d/90-custos-syslog.rules"),
            ("sysusers/custos-syslog.conf", "usr/lib/sysusers.d/custos-syslog.conf"),
        ],
    },
    Package {
        name: "custos-selinux",
        kind: Kind::Policy,
        summary: "SELinux domains for the daemons of Custos and its auditd plugin",
        recommends: None,
        files: &[("selinux/custos.cil", "usr/share/selinux/packages/custos.cil")],
    },
];

impl Package {
    /// Makes `tree`, with the files as they are to lie below `/`.
    pub(super) fn stage(&self, programs: &Programs, tree: &Path) -> Result<()> {
        let (root, share) = (tools::root(), tree.join("usr/share"));
        match self.kind {
            Kind::Daemon | Kind::Command => {
                programs.install(self.name, &self.program_in(tree))?;
                tools::output(programs.command(self.name).arg("write-manuals").arg(&share))?;
                gzip(&share.join("man"))?;
            }
            Kind::Shim => {
                fs::create_dir_all(tree.join("usr/lib/custos"))?;
                let mut build = Command::new(root.join("syslog-shim/build.sh"));
                tools::run(build.arg(self.program_in(tree)).envs(programs.c_compiler().map(|it| ("CC", it))))?;
                fs::set_permissions(self.program_in(tree), Permissions::from_mode(0o644))?;
            }
            Kind::Policy => {}
        }
        for (from, to) in self.files {
            let to = tree.join(to);
            copy(&root.join("deploy").join(from), &to, 0o644)?;
            if from.starts_with("audit/") && programs.architecture == Architecture::Aarch64 {
                fs::write(&to, audit_rules::for_aarch64(&fs::read_to_string(&to)?))?;
            }
        }
        copy_folder(&root.join("docs"), &self.docs_in(tree))
    }

    pub(super) fn program_in(&self, tree: &Path) -> PathBuf {
        if self.kind == Kind::Shim { tree.join(SHIM) } else { tree.join("usr/bin").join(self.name) }
    }

    pub(super) fn docs_in(&self, tree: &Path) -> PathBuf {
        tree.join("usr/share/doc").join(self.name)
    }

    /// What the package manager runs. `format` names a file in `deploy/scripts`.
    pub(super) fn script(&self, format: &str) -> Result<String> {
        let read = |name: &str| fs::read_to_string(tools::root().join(format!("deploy/scripts/{name}.sh")));
        Ok(format!("package={}\n{}\n{}", self.name, read("common")?, read(format)?))
    }
}

/// Whatever the builder's umask was.
pub(super) fn set_modes(tree: &Path) -> Result<()> {
    tools::output(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(tree))?;
    if tree.join(PLUGIN_CONFIG).exists() {
        // As auditd's own package has them.
        tools::output(Command::new("chmod").args(["-R", "o="]).arg(tree.join("etc/audit")))?;
    }
    Ok(())
}

pub(super) fn copy(from: &Path, to: &Path, mode: u32) -> Result<()> {
    to.parent().map(fs::create_dir_all).transpose()?;
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    Ok(fs::set_permissions(to, Permissions::from_mode(mode))?)
}

fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (source, target) = (entry.path(), to.join(entry.file_name()));
        if source.is_dir() { copy_folder(&source, &target)? } else { copy(&source, &target, 0o644)? }
    }
    Ok(())
}

pub(super) fn gzip(path: &Path) -> Result<()> {
    tools::output(Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(path)).map(drop)
}
