//! Instructions that fault inside a real enclave. Intel's simulation mode runs them without complaint.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::tools;

const FORBIDDEN: [&str; 7] = ["cpuid", "syscall", "sysenter", "int", "rdtsc", "rdtscp", "rdpmc"];

/// Checks all the code in `library` that `entry` can reach, and gives the number of instructions.
pub(crate) fn check(library: &Path, entry: &str) -> Result<usize> {
    let reachable = library.with_extension("reachable.o");
    tools::output(
        Command::new("ld")
            .args(["-r", "--gc-sections", &format!("--require-defined={entry}"), "-o"])
            .arg(&reachable)
            .arg(library),
    )?;
    let listing =
        tools::output(Command::new("objdump").args(["-d", "--demangle", "--no-show-raw-insn"]).arg(&reachable))?;
    let (mut function, mut count, mut found) = ("", 0, BTreeSet::new());
    for line in listing.lines() {
        if let Some((_, name)) = line.strip_suffix(">:").and_then(|line| line.split_once('<')) {
            function = name;
        } else if let Some((_, instruction)) = line.split_once(":\t") {
            count += 1;
            // A prefix may stand before the name.
            found.extend(
                instruction
                    .split_whitespace()
                    .take(2)
                    .find(|word| FORBIDDEN.contains(word))
                    .map(|word| format!("{word} in {function}")),
            );
        }
    }
    ensure!(count > 0, "objdump listed no code for {}", library.display());
    ensure!(found.is_empty(), "the enclave has instructions that SGX forbids:\n{}", Vec::from_iter(found).join("\n"));
    Ok(count)
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn a_forbidden_instruction_fails_the_check_if_the_entry_can_reach_it() {
        let dir = tempfile::tempdir().unwrap();
        let (source, object) = (dir.path().join("code.s"), dir.path().join("code.o"));
        for instruction in ["cpuid", "syscall", "rdtsc", "rdtscp", "int $0x80"] {
            let section =
                |name: &str, code: &str| format!(".section .text.{name}\n.globl {name}\n{name}: {code}\nret\n");
            let code =
                [section("probe", instruction), section("guilty", "call probe"), section("clean", "rdrand %rax")];
            std::fs::write(&source, code.concat()).unwrap();
            tools::output(Command::new("cc").arg("-c").arg(&source).arg("-o").arg(&object)).unwrap();
            assert!(check(&object, "guilty").unwrap_err().to_string().contains(" in probe"), "{instruction}");
            assert_eq!(check(&object, "clean").unwrap(), 2);
        }
        assert!(check(&object, "absent").is_err());
    }
}
