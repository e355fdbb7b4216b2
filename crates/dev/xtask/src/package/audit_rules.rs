//! The audit rules for aarch64, from those for x86-64. auditctl refuses a rule with a call that the CPU lacks.

/// Each call that aarch64 lacks, and the one that programs make there instead.
const SUCCESSORS: [(&str, &str); 13] = [
    ("chmod", "fchmodat"),
    ("chown", "fchownat"),
    ("creat", "openat"),
    ("dup2", "dup3"),
    ("fork", "clone"),
    ("link", "linkat"),
    ("mknod", "mknodat"),
    ("open", "openat"),
    ("pipe", "pipe2"),
    ("rename", "renameat"),
    ("symlink", "symlinkat"),
    ("unlink", "unlinkat"),
    ("vfork", "clone"),
];

pub(super) fn for_aarch64(rules: &str) -> String {
    rules.replace("x86-64", "aarch64").lines().filter_map(translate).map(|line| line + "\n").collect()
}

/// `None` if no call is left.
fn translate(line: &str) -> Option<String> {
    let Some((before, rest)) = line.split_once(" -S ").filter(|_| !line.starts_with('#')) else {
        return Some(line.into());
    };
    let (calls, filters) = rest.split_at(rest.find(' ').unwrap_or(rest.len()));
    // A successor has other arguments.
    let reads_arguments = ["a0", "a1", "a2", "a3"].iter().any(|it| filters.contains(&format!(" -F {it}")));
    let mut kept = Vec::new();
    for call in calls.split(',') {
        let call = match SUCCESSORS.iter().find(|(old, _)| *old == call) {
            Some(_) if reads_arguments => continue,
            // `creat` opens only to write, and `openat` would add every read.
            Some(("creat", _)) if !calls.split(',').any(|other| other.starts_with("open")) => continue,
            Some((_, successor)) => successor,
            None => call,
        };
        if !kept.contains(&call) {
            kept.push(call);
        }
    }
    (!kept.is_empty()).then(|| format!("{before} -S {}{filters}", kept.join(",")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_aarch64_lacks_becomes_its_successor_unless_that_would_record_something_else() {
        for (rule, expected) in [
            ("-a x -S open,read,openat,rename -k a", "-a x -S openat,read,renameat -k a\n"),
            ("-a x -S open -F a1&01003 -k a", ""),
            ("-a x -S creat,unlink -F auid!=unset", "-a x -S unlinkat -F auid!=unset\n"),
            ("## -S open, on x86-64", "## -S open, on aarch64\n"),
        ] {
            assert_eq!(for_aarch64(rule), expected);
        }
    }
}
