//! The host's own rules that keep the full rules from recording, though the kernel has taken them.

/// The kernel's numbers of the record types that `auditctl -l` may name in a range.
const TYPES: [(&str, u32); 12] = [
    ("USER", 1005),
    ("LOGIN", 1006),
    ("USER_AUTH", 1100),
    ("DAEMON_START", 1200),
    ("SYSCALL", 1300),
    ("PATH", 1302),
    ("SOCKADDR", 1306),
    ("CWD", 1307),
    ("EXECVE", 1309),
    ("EOE", 1320),
    ("PROCTITLE", 1327),
    ("AVC", 1400),
];
/// Without any of these, an event does not say what was done.
const NEEDED_TYPES: [&str; 4] = ["SYSCALL", "PATH", "SOCKADDR", "EXECVE"];
const IDS: [&str; 9] = ["auid", "uid", "euid", "suid", "fsuid", "gid", "egid", "sgid", "fsgid"];

/// A line of `auditctl -l` that begins with `-a`.
struct Listed<'a> {
    is_never: bool,
    list: &'a str,
    calls: Vec<&'a str>,
    conditions: Vec<Condition<'a>>,
}

struct Condition<'a> {
    field: &'a str,
    operator: &'a str,
    value: &'a str,
}

/// The first rule in `auditctl -l`'s listing that suppresses what `full` would record.
///
/// A rule that singles out one program, file, or user other than root is the operator's choice, and does not count.
pub(super) fn find<'a>(listing: &'a str, full: &[Vec<String>]) -> Option<&'a str> {
    let wanted_calls = Vec::from_iter(full.iter().flat_map(|rule| calls_of(rule)));
    // On each list, the first rule that matches decides.
    let mut audits_every_task = false;
    let last_full_rule = listing.lines().enumerate().filter(|(_, line)| is_full_rule(line)).map(|(at, _)| at).last();
    for (at, line) in listing.lines().enumerate() {
        let Some(rule) = Listed::parse(line).filter(|rule| !rule.conditions.iter().any(Condition::is_narrow)) else {
            continue;
        };
        let suppresses = match rule.list {
            "task" => {
                audits_every_task |= !rule.is_never && rule.conditions.is_empty();
                rule.is_never && !audits_every_task
            }
            "exit" => {
                let names_one = rule.calls.iter().any(|call| *call == "all" || wanted_calls.contains(call));
                rule.is_never && names_one && last_full_rule.is_none_or(|last| at < last)
            }
            // This list drops what it matches, with `always` too.
            "exclude" => NEEDED_TYPES.iter().any(|name| rule.conditions.iter().all(|it| it.holds_for_type(name))),
            _ => false,
        };
        if suppresses {
            return Some(line);
        }
    }
    None
}

fn is_full_rule(line: &str) -> bool {
    super::rule_file::is_marked(&Vec::from_iter(line.split_whitespace()))
}

fn calls_of(words: &[impl AsRef<str>]) -> impl Iterator<Item = &str> {
    let lists = words.array_windows().filter(|[flag, _]| flag.as_ref() == "-S");
    lists.flat_map(|[_, calls]| calls.as_ref().split(','))
}

impl<'a> Listed<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.strip_prefix("-a ")?.split_whitespace();
        let (action, list) = words.next()?.split_once(',')?;
        let mut rule = Self { is_never: action == "never", list, calls: Vec::new(), conditions: Vec::new() };
        while let Some((flag, value)) = words.next().zip(words.next()) {
            match flag {
                "-S" => rule.calls.extend(value.split(',')),
                _ => rule.conditions.extend(Condition::parse(value).filter(|it| it.field != "key")),
            }
        }
        Some(rule)
    }
}

impl<'a> Condition<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        const OPERATORS: [char; 5] = ['=', '!', '<', '>', '&'];
        let (field, rest) = text.split_at(text.find(OPERATORS)?);
        let value = rest.trim_start_matches(OPERATORS);
        Some(Self { field, operator: rest.strip_suffix(value)?, value })
    }

    fn is_narrow(&self) -> bool {
        let is_broad = match self.field {
            "arch" | "success" | "perm" | "msgtype" => true,
            "dir" => self.value == "/",
            field => IDS.contains(&field) && self.value == "0",
        };
        self.operator == "=" && !is_broad
    }

    /// A condition on anything but the type holds for many records of each.
    fn holds_for_type(&self, name: &str) -> bool {
        if self.field != "msgtype" {
            return true;
        }
        let number = |name: &str| TYPES.iter().find(|it| it.0 == name).map(|it| it.1).or_else(|| name.parse().ok());
        let Some((own, other)) = number(name).zip(number(self.value)) else { return self.operator == "!=" };
        match self.operator {
            "=" => own == other,
            "!=" => own != other,
            "<" => own < other,
            "<=" => own <= other,
            ">" => own > other,
            ">=" => own >= other,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FULL: &str = "-a always,exit -F arch=b64 -S execve,openat -F key=custos-adaptive";

    fn suppresses(lines: &[&str]) -> bool {
        find(&lines.join("\n"), &[FULL.split(' ').map(Into::into).collect()]).is_some()
    }

    #[test]
    fn rules_that_blind_the_full_set_are_found() {
        for rule in [
            "-a never,task",
            "-a never,task -F key=quiet",
            "-a never,task -F uid=0",
            "-a never,task -F auid>=1000 -F auid!=-1",
            "-a never,exit -S all",
            "-a never,exit -F arch=b64 -S all -F dir=/",
            "-a never,exit -F arch=b64 -S adjtimex,execve -F success=1",
            "-a always,exclude -F msgtype=SYSCALL",
            "-a never,exclude -F msgtype=EXECVE",
            "-a always,exclude -F msgtype>=SYSCALL -F msgtype<=1399",
            "-a always,exclude -F msgtype!=USER_LOGIN",
            "-a never,exclude -F uid=0",
        ] {
            assert!(suppresses(&[rule, FULL]) && suppresses(&[rule]), "{rule}");
        }
    }

    #[test]
    fn narrow_rules_and_those_that_come_too_late_are_not() {
        for rule in [
            "No rules",
            "-w /etc/passwd -p wa -k identity",
            "-a never,exit -S all -F gid=996",
            "-a never,task -F uid=112",
            "-a never,exit -F arch=b64 -S adjtimex",
            "-a never,exit -F arch=b64 -S all -F exe=/usr/bin/vmtoolsd",
            "-a never,exit -S all -F dir=/dev/shm",
            "-a never,user -F subj_type=crond_t",
            "-a never,filesystem -F fstype=tracefs",
            "-a always,exclude -F msgtype=CWD",
            "-a always,exclude -F msgtype=CRYPTO_KEY_USER",
            "-a always,exclude -F msgtype>=AVC -F msgtype<=1499",
        ] {
            assert!(!suppresses(&[rule, FULL]), "{rule}");
        }
        assert!(!suppresses(&[FULL, "-a never,exit -S all"]));
        assert!(!suppresses(&["-a always,task", "-a never,task", FULL]));
    }
}
