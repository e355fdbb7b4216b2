//! `cargo xtask package`: Debian packages of the commands, and of the library for VMs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools;

const PLUGIN_CONFIG: &str = "etc/audit/plugins.d/custos.conf";
const ABOUT: &str = " Custos is a tamper-evident audit-log mesh: each host seals its logs, random\n \
                     peers keep verified copies, and a wiped host's log can be rebuilt and proved.";

struct Package {
    name: &'static str,
    summary: &'static str,
    recommends: Option<&'static str>,
    /// Each file in `deploy/`, and where it goes.
    files: &'static [(&'static str, &'static str)],
}

const SHIM: &str = "usr/lib/custos/libcustos-syslog.so";

const PACKAGES: [Package; 7] = [
    Package {
        name: "custos-node",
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
        summary: "works out the odds of attacks on a Custos fleet",
        recommends: None,
        files: &[],
    },
    Package {
        name: "custos-syslog",
        summary: "hands a VM's syslog messages to its host, past its kernel",
        recommends: None,
        files: &[
            ("udev/90-custos-syslog.rules", "lib/udev/rules.d/90-custos-syslog.rules"),
            ("sysusers/custos-syslog.conf", "usr/lib/sysusers.d/custos-syslog.conf"),
        ],
    },
];

/// The arguments of `dpkg-deb` for packages to ship, and for those that an emulated guest unpacks.
pub(crate) const SMALL: &[&str] = &["-Zxz", "-z2"];
pub(crate) const UNCOMPRESSED: &[&str] = &["-Znone"];

/// Builds the commands, and puts a package of each in `out`. `revision` follows the version, as in 0.2.0-1.
pub(crate) fn build(revision: &str, compression: &[&str], out: &Path) -> Result<Vec<PathBuf>> {
    let is_valid = revision.starts_with(|it: char| it.is_ascii_digit())
        && revision.chars().all(|it| it.is_ascii_alphanumeric() || "+.~".contains(it));
    ensure!(is_valid, "{revision:?} is no Debian revision; begin with a digit, and use letters, digits, + . or ~");
    let binaries = binaries()?;
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let version = format!("{}-{revision}", env!("CARGO_PKG_VERSION"));
    let build = |package: &Package| package.build(&binaries, &version, compression, out).context(package.name);
    PACKAGES.iter().map(build).collect()
}

/// The folder that `CUSTOS_BIN_DIR` names, or else a fresh release build.
pub(crate) fn binaries() -> Result<PathBuf> {
    if let Some(dir) = std::env::var_os("CUSTOS_BIN_DIR") {
        return Ok(std::path::absolute(dir)?);
    }
    let mut build = tools::cargo();
    build.current_dir(tools::root()).args([
        "build",
        "--locked",
        "--release",
        "--bins",
        "--features",
        "custos-capture/ebpf",
    ]);
    tools::run(
        build
            .args(PACKAGES.iter().filter(|package| !package.is_shim()).flat_map(|package| ["--package", package.name])),
    )?;
    Ok(tools::target().join("release"))
}

impl Package {
    fn build(&self, binaries: &Path, version: &str, compression: &[&str], out: &Path) -> Result<PathBuf> {
        let work = tempfile::tempdir()?;
        let tree = work.path().join("tree");
        self.stage(binaries, version, &tree)?;
        let architecture = tools::output(Command::new("dpkg").arg("--print-architecture"))?.trim().to_owned();
        let size = tools::output(Command::new("du").args(["--summarize", "--apparent-size", "-k"]).arg(&tree))?;
        let sums = "find usr lib -type f 2>/dev/null | sort | xargs md5sum";
        let sums = tools::output(Command::new("sh").args(["-c", sums]).current_dir(&tree))?;
        let mut depends = libraries_of(&self.program_in(&tree), work.path())?;
        let scripted = [
            (self.is_daemon(), "daemon.sh", ", systemd, init-system-helpers (>= 1.56)"),
            (self.is_shim(), "syslog.sh", ", systemd, udev"),
        ];
        if let Some((_, file, needs)) = scripted.into_iter().find(|(applies, ..)| *applies) {
            depends += needs;
            for script in ["postinst", "prerm", "postrm"] {
                copy(&tools::root().join("deploy/debian").join(file), &tree.join("DEBIAN").join(script), 0o755)?;
            }
        }
        let control = format!(
            "Package: {}\nVersion: {version}\nArchitecture: {architecture}\nMaintainer: {}\nInstalled-Size: {}\n\
             Depends: {depends}\n{}Section: admin\nPriority: optional\nDescription: {}\n{ABOUT}\n",
            self.name,
            maintainer(),
            size.split_whitespace().next().unwrap_or("0"),
            self.recommends.map(|other| format!("Recommends: {other}\n")).unwrap_or_default(),
            self.summary
        );
        fs::create_dir_all(tree.join("DEBIAN"))?;
        fs::write(tree.join("DEBIAN/control"), control)?;
        fs::write(tree.join("DEBIAN/md5sums"), sums)?;
        let settings = self.files.iter().filter(|(_, to)| to.starts_with("etc/"));
        let settings = String::from_iter(settings.map(|(_, to)| format!("/{to}\n")));
        if !settings.is_empty() {
            fs::write(tree.join("DEBIAN/conffiles"), settings)?;
        }
        // Whatever the builder's umask was.
        tools::output(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&tree))?;
        if tree.join(PLUGIN_CONFIG).exists() {
            // As auditd's own package has them.
            tools::output(Command::new("chmod").args(["-R", "o="]).arg(tree.join("etc/audit")))?;
        }
        let path = out.join(format!("{}_{version}_{architecture}.deb", self.name));
        tools::output(
            Command::new("dpkg-deb").args(compression).args(["--root-owner-group", "--build"]).arg(&tree).arg(&path),
        )?;
        Ok(path)
    }

    fn stage(&self, binaries: &Path, version: &str, tree: &Path) -> Result<()> {
        let (root, program, share) = (tools::root(), binaries.join(self.name), tree.join("usr/share"));
        if self.is_shim() {
            fs::create_dir_all(tree.join("usr/lib/custos"))?;
            tools::run(Command::new(root.join("syslog-shim/build.sh")).arg(self.program_in(tree)))?;
            fs::set_permissions(self.program_in(tree), Permissions::from_mode(0o644))?;
        } else {
            copy(&program, &self.program_in(tree), 0o755)?;
            tools::output(Command::new("strip").arg(self.program_in(tree)))?;
            tools::output(Command::new(&program).arg("write-manuals").arg(&share))?;
            gzip(&share.join("man"))?;
        }
        self.files.iter().try_for_each(|(from, to)| copy(&root.join("deploy").join(from), &tree.join(to), 0o644))?;
        let docs = share.join("doc").join(self.name);
        copy_folder(&root.join("docs"), &docs)?;
        let licence =
            "Copyright: the Custos authors\nLicense: Apache-2.0, as in /usr/share/common-licenses/Apache-2.0\n";
        fs::write(docs.join("copyright"), licence)?;
        let date = tools::output(Command::new("date").arg("--rfc-email"))?;
        let entry = format!(
            "custos ({version}) unstable; urgency=medium\n\n  * Built from the source tree.\n\n -- {}  {date}",
            maintainer()
        );
        fs::write(docs.join("changelog.Debian"), entry)?;
        gzip(&docs.join("changelog.Debian"))
    }

    fn program_in(&self, tree: &Path) -> PathBuf {
        if self.is_shim() { tree.join(SHIM) } else { tree.join("usr/bin").join(self.name) }
    }

    fn is_shim(&self) -> bool {
        self.name == "custos-syslog"
    }

    fn is_daemon(&self) -> bool {
        self.files.iter().any(|(from, _)| from.starts_with("systemd/"))
    }
}

/// The packages that hold the program's shared libraries, at the versions that it needs.
fn libraries_of(program: &Path, work: &Path) -> Result<String> {
    // The tool insists on a source package.
    fs::create_dir_all(work.join("debian"))?;
    fs::write(work.join("debian/control"), "")?;
    let mut find = Command::new("dpkg-shlibdeps");
    let found = tools::output(find.args(["-O", "--ignore-missing-info"]).arg(program).current_dir(work))?;
    Ok(found.trim().strip_prefix("shlibs:Depends=").context("dpkg-shlibdeps found no library")?.into())
}

/// Whoever builds the packages, if they say who they are.
fn maintainer() -> String {
    let variable = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.into());
    format!("{} <{}>", variable("DEBFULLNAME", "Local Custos build"), variable("DEBEMAIL", "root@localhost"))
}

fn copy(from: &Path, to: &Path, mode: u32) -> Result<()> {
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

fn gzip(path: &Path) -> Result<()> {
    tools::output(Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(path)).map(drop)
}
