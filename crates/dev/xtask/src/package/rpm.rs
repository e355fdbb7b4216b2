//! An RPM, by `rpmbuild`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::contents::{ABOUT, Kind, Package, copy, set_modes};
use super::programs::OLDEST_GLIBC;
use super::{Staged, Version};
use crate::tools;

/// Where Debian has a folder, and where Red Hat's systems have it.
const MOVES: [(&str, &str); 3] = [
    ("lib/systemd", "usr/lib/systemd"),
    ("lib/udev", "usr/lib/udev"),
    ("usr/share/zsh/vendor-completions", "usr/share/zsh/site-functions"),
];

/// The files are complete, so rpmbuild is to leave them alone. RHEL 8's rpm can unpack xz.
const SETTINGS: &str = "%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w2.xzdio
%global _binary_filedigest_algorithm 8
%global _buildhost localhost
AutoReqProv: no";

pub(super) fn build(staged: &Staged<'_>, out: &Path) -> Result<()> {
    let Staged { package, programs, version, .. } = staged;
    let work = tempfile::tempdir()?;
    let tree = staged.copy_to(work.path())?;
    for (from, to) in MOVES.iter().filter(|(from, _)| tree.join(from).exists()) {
        fs::rename(tree.join(from), tree.join(to)).with_context(|| format!("cannot move {from}"))?;
    }
    copy(&tools::root().join("LICENSE"), &package.docs_in(&tree).join("LICENSE"), 0o644)?;
    let accounts = take_accounts(package, &tree)?;
    set_modes(&tree)?;

    let spec = work.path().join("package.spec");
    fs::write(&spec, [heading(package, version), scripts(package, &accounts)?, file_list(&tree)?].concat())?;
    let mut build = Command::new("rpmbuild");
    build.args(["-bb", "--target", programs.architecture.name(), "--buildroot"]).arg(&tree);
    for (name, folder) in [("_topdir", work.path()), ("_dbpath", work.path()), ("_rpmdir", out)] {
        build.arg("--define").arg(format!("{name} {}", folder.display()));
    }
    build.args(["--define", "_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm"]);
    tools::output(build.arg(spec)).map(drop)
}

fn heading(package: &Package, Version { release, revision }: &Version<'_>) -> String {
    let Package { name, summary, .. } = package;
    let (glibc, systemd) =
        (format!("Requires: glibc >= {OLDEST_GLIBC}\n"), "Requires: systemd\nRequires(pre): shadow-utils, systemd\n");
    let mut needs = match package.kind {
        // Without the module, auditd's own domain would keep the plugin from its spool.
        Kind::Daemon => glibc + systemd + "Requires: (custos-selinux if selinux-policy-targeted)\n",
        Kind::Command => glibc,
        Kind::Shim => glibc + systemd,
        Kind::Policy => "Requires(post,preun): selinux-policy-targeted, policycoreutils, libselinux-utils\n".into(),
    };
    match package.recommends {
        Some("auditd") => needs += "Recommends: audit\n",
        Some(either) if either.contains('|') => needs += &format!("Recommends: ({})\n", either.replace('|', "or")),
        Some(other) => needs += &format!("Recommends: {other}\n"),
        None => {}
    }
    format!(
        "{SETTINGS}\nName: {name}\nVersion: {release}\nRelease: {revision}\nSummary: {summary}\nLicense: Apache-2.0\n\
         {needs}\n%description\n{ABOUT}\n\n"
    )
}

/// RHEL 8's systemd is older than the sysusers syntax for a shared group. So the file goes, and commands do its work.
fn take_accounts(package: &Package, tree: &Path) -> Result<String> {
    let path = tree.join(format!("usr/lib/sysusers.d/{}.conf", package.name));
    if !path.exists() {
        return Ok(String::new());
    }
    let sysusers = fs::read_to_string(&path)?;
    fs::remove_file(path)?;
    sysusers.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(account_command).collect()
}

fn account_command(line: &str) -> Result<String> {
    Ok(match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["g", group, "-"] => format!("groupadd --system --force {group}\n"),
        ["m", user, group] => format!("usermod --append --groups {group} {user}\n"),
        ["u", user, id, ref quoted_name @ .., home] => {
            let group = id.strip_prefix("-:").map_or("--user-group".into(), |group| format!("--gid {group}"));
            format!(
                "getent passwd {user} >/dev/null || useradd --system {group} --no-create-home --home-dir {home} \
                 --shell /sbin/nologin --comment {} {user}\n",
                quoted_name.join(" ")
            )
        }
        _ => bail!("there is no command for the sysusers line {line:?}"),
    })
}

fn scripts(package: &Package, accounts: &str) -> Result<String> {
    if package.kind == Kind::Command {
        return Ok(String::new());
    }
    let shared = package.script("rpm")?;
    let script = |stage: &str| format!("%{stage}\nstage={stage}\n{shared}\n");
    Ok(format!("%pre\nset -e\n{accounts}\n{}", ["post", "preun", "postun"].map(script).concat()))
}

/// Of the folders, it owns only those that are named after Custos.
fn file_list(tree: &Path) -> Result<String> {
    let mut find = Command::new("find");
    find.args([".", "-type", "f", "-printf", "/%P\\n", "-o", "-path", "*/custos*", "-printf", "%%dir /%P\\n"]);
    let found = tools::output(find.current_dir(tree))?;
    let lines = found.lines().map(|line| match line.starts_with("/etc/") {
        true => format!("%config(noreplace) {line}\n"),
        false => format!("{line}\n"),
    });
    Ok(format!("%files\n%defattr(-,root,root,-)\n{}", String::from_iter(lines)))
}
