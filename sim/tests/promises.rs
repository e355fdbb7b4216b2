#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::process::Command;

fn promises(flag: &str, value: &str) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_custos-sim")).args(["promises", flag, value]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{text}{}", String::from_utf8_lossy(&output.stderr));
    text
}

#[test]
fn the_promises_hold_through_every_kind_of_trouble_and_attack() {
    let tally = promises("--seeds", "200");
    let trouble = ["reboot", "crash", "partition", "full disk", "clock step", "lost report", "enrolment", "death"];
    let attacks = [
        "edited block",
        "deleted block",
        "misplaced block",
        "rollback",
        "framing",
        "false accusation",
        "backdated receipt",
        "discarded copy",
    ];
    let outcomes = ["tampered", "missing", "fork", "replica-lost", "unresponsive", "repair", "expiry", "refused note"];
    for kind in [&trouble[..], &attacks, &outcomes].concat() {
        assert!(tally.lines().any(|line| line.starts_with(&format!("{kind}  "))), "no seed has a {kind}:\n{tally}");
    }
}

#[test]
fn a_seed_replays_exactly_and_another_differs() {
    let [first, again, other] = ["7", "7", "8"].map(|seed| promises("--replay", seed));
    assert!(first == again && first != other && first.lines().count() > 10, "{first}");
}
