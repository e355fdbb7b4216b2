//! The kernel's audit rules, by way of auditd's own tool.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use custos_host::cli::terminal;
use custos_sources::auditd::ADAPTIVE_KEY;

use super::rule_file::{self, Rule, is_marked};
use super::suppression;
use super::switchboard::{Kernel, Loaded};

const IMMUTABLE: &str = "the audit rules are immutable until the next boot, so they stay as they are; remove `-e 2` \
                         from /etc/audit/rules.d and reboot, or disable custos-adaptive";
const DISABLED: &str = "the kernel's auditing is off, so rules would record nothing; run `auditctl -e 1`";

pub(super) struct Auditctl {
    pub(super) baseline: Vec<Rule>,
    pub(super) full: Vec<Rule>,
}

impl Kernel for Auditctl {
    fn load_baseline(&mut self) -> Result<()> {
        ensure_changeable()?;
        // A watch on what this host does not have is no reason to go without the others.
        let failures = self.baseline.iter().filter_map(|rule| add(rule).err());
        failures.for_each(|error| tracing::warn!("going on without a baseline rule: {error:#}"));
        Ok(())
    }

    fn load_full(&mut self) -> Result<()> {
        ensure!(ensure_changeable()?, DISABLED);
        self.full.iter().try_for_each(add)
    }

    fn remove_full(&mut self) -> Result<()> {
        ensure_changeable()?;
        run(&["-D", "-k", ADAPTIVE_KEY])?;
        ensure!(self.count()?.full == 0, "`auditctl -D -k {ADAPTIVE_KEY}` left some of those rules");
        Ok(())
    }

    fn count(&mut self) -> Result<Loaded> {
        let listing = run(&["-l"])?;
        let rules = listing.lines().filter(|line| line.starts_with('-'));
        let (full, others): (Vec<_>, Vec<_>) =
            rules.partition(|rule| is_marked(&Vec::from_iter(rule.split_whitespace())));
        Ok(Loaded { full: full.len(), others: others.len() })
    }

    fn hindrance(&mut self) -> Result<Option<String>> {
        if run(&["-s"])?.lines().any(|line| line == "enabled 0") {
            return Ok(Some(DISABLED.into()));
        }
        let listing = run(&["-l"])?;
        Ok(suppression::find(&listing, &self.full).map(|rule| {
            let rule: String = rule.chars().take(200).collect();
            format!(
                "the host's rule `{rule}` keeps the full rules from recording; take it out of /etc/audit/rules.d and \
                 run `augenrules --load`. Processes that began under a `never,task` rule stay unaudited until they are \
                 restarted"
            )
        }))
    }
}

/// Says whether auditing is on.
fn ensure_changeable() -> Result<bool> {
    let status = run(&["-s"])?;
    match status.lines().find_map(|line| line.strip_prefix("enabled ")) {
        Some("2") => bail!(IMMUTABLE),
        Some(enabled) => Ok(enabled != "0"),
        None => bail!("`auditctl -s` gives no status; the helper needs CAP_AUDIT_CONTROL, outside any container"),
    }
}

fn add(rule: &Rule) -> Result<()> {
    let words = rule_file::for_any_auditctl(rule);
    let added = run(&Vec::from_iter(words.iter().map(String::as_str)));
    added.map(drop).or_else(|error| if error.to_string().contains("Rule exists") { Ok(()) } else { Err(error) })
}

fn run(arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("auditctl");
    let output = command.args(arguments).env("LC_ALL", "C").stdin(Stdio::null()).output();
    let output = output.context("cannot run auditctl; install auditd")?;
    let shown: String = arguments.join(" ").chars().take(100).collect();
    let said: String = String::from_utf8_lossy(&output.stderr).trim().chars().take(400).collect();
    ensure!(output.status.success(), "`auditctl {shown}` failed: {}", terminal::one_line(&said));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
