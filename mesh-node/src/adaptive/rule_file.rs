//! Files of audit rules, as far as the helper may load them.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use custos_host::text;
use custos_sources::auditd::ADAPTIVE_KEY;

/// Each is one run of auditctl, and a switch should be quick.
const MAX_RULES: usize = 500;

/// The arguments that make auditctl add it.
pub(super) type Rule = Vec<String>;

pub(super) fn read(path: &Path) -> Result<Vec<Rule>> {
    parse(&text::read(path)?).with_context(|| format!("cannot use {}", path.display()))
}

/// With the key by which they are found and removed again.
pub(super) fn marked(mut rules: Vec<Rule>) -> Vec<Rule> {
    let unmarked = rules.iter_mut().filter(|rule| !is_marked(rule));
    unmarked.for_each(|rule| rule.extend(["-k".into(), ADAPTIVE_KEY.into()]));
    rules
}

/// As for `auditctl -D -k`, a part of a key is enough.
pub(super) fn is_marked(rule: &[impl AsRef<str>]) -> bool {
    let is_key = |flag: &str, value: &str| flag == "-k" || value.starts_with("key=");
    rule.array_windows()
        .any(|[flag, value]| is_key(flag.as_ref(), value.as_ref()) && value.as_ref().contains(ADAPTIVE_KEY))
}

fn parse(text: &str) -> Result<Vec<Rule>> {
    let lines = (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let rules = lines.map(|(number, line)| parse_rule(line).with_context(|| format!("line {number}")));
    let rules = rules.collect::<Result<Vec<_>>>()?;
    ensure!(rules.len() <= MAX_RULES, "it has more than {MAX_RULES} rules; name several system calls in one");
    Ok(rules)
}

/// Only what records more, and goes last. Anything else would change what the operator's own rules do.
fn parse_rule(line: &str) -> Result<Rule> {
    let words = Vec::from_iter(line.split_whitespace());
    let is_appended = matches!(words[..], ["-a", "always,exit" | "exit,always", ..] | ["-w", _, ..]);
    let is_field = |pair: &[&str]| matches!(pair, ["-S" | "-F" | "-C" | "-k" | "-p", _]);
    if !is_appended || !words[2..].chunks(2).all(is_field) {
        bail!(
            "only `-a always,exit` and `-w` rules can be loaded, each with -S, -F, -C, -p and -k and a space after \
             those; put anything else in /etc/audit/rules.d"
        );
    }
    Ok(words.into_iter().map(Into::into).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_files_load_and_every_full_rule_can_be_found_again() {
        assert!(parse(include_str!("../../../deploy/audit/baseline.rules")).unwrap().len() > 10);
        let full = marked(parse(include_str!("../../../deploy/audit/full.rules")).unwrap());
        assert!(!full.is_empty() && full.iter().all(|rule| rule.ends_with(&["-k".into(), ADAPTIVE_KEY.into()])));
        assert_eq!(marked(full.clone()), full);
        assert!(
            !is_marked(&["-w", "/etc/default/custos-adaptive", "-k", "mine"])
                && is_marked(&["-F", "key=custos-adaptive"])
        );
    }

    #[test]
    fn whatever_could_touch_other_rules_is_refused_by_its_line() {
        for line in
            ["-D", "-e 2", "-A always,exit -S all", "-a never,exit -S all", "-w /x -p wa -D", "-w /x -e 0", "-w"]
        {
            let error = parse(&format!("# fine\n  -w /etc  -p wa\n{line}\n")).unwrap_err();
            assert!(format!("{error:#}").starts_with("line 3: only"), "{line}");
        }
    }
}
