//! Files of audit rules, as far as the helper may load them.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use custos_host::cli::text;
use custos_sources::auditd::ADAPTIVE_KEY;

/// Each is one run of auditctl, and a switch should be quick.
const MAX_RULES: usize = 500;

/// auditctl knows these by name since 3.0 and 3.0.1. Like all calls from 424 on, they have one number on x86 and ARM.
const NEWER_CALLS: [(&str, &str); 2] = [("clone3", "435"), ("openat2", "437")];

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

/// With numbers for the system calls whose names would make an older auditctl refuse the whole rule.
pub(super) fn for_any_auditctl(rule: &Rule) -> Rule {
    let mut words = rule.clone();
    for (at, [_, calls]) in rule.array_windows().enumerate().filter(|(_, [flag, _])| flag == "-S") {
        let calls = calls.split(',').map(|call| NEWER_CALLS.iter().find(|it| it.0 == call).map_or(call, |it| it.1));
        words[at + 1] = Vec::from_iter(calls).join(",");
    }
    words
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
    fn the_shipped_files_have_the_newer_calls_in_a_form_that_an_older_auditctl_takes() {
        let calls = |text| {
            let words = parse(text).unwrap().iter().flat_map(for_any_auditctl).collect::<Vec<_>>();
            Vec::from_iter(words.iter().flat_map(|word| word.split(',')).map(String::from))
        };
        assert!(calls(include_str!("../../../deploy/audit/baseline.rules")).contains(&"kexec_file_load".into()));
        let full = calls(include_str!("../../../deploy/audit/full.rules"));
        assert!(
            NEWER_CALLS.iter().all(|&(name, number)| full.contains(&number.into()) && !full.contains(&name.into()))
        );
        let keyed = &parse("-a always,exit -S open,openat2 -k openat2").unwrap()[0];
        assert_eq!(for_any_auditctl(keyed).join(" "), "-a always,exit -S open,437 -k openat2");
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
