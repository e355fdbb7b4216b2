#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::process::Command;

fn command(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_custos-sim"));
    command.arg("promises").args(flags.split(' '));
    command
}

fn promises(flags: &str) -> String {
    let output = command(flags).env_remove("CUSTOS_LOG").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{text}{}", String::from_utf8_lossy(&output.stderr));
    text
}

#[test]
fn the_promises_hold_through_every_kind_of_trouble_and_attack() {
    let totals: serde_json::Value = serde_json::from_str(&promises("--seeds 100 --json")).unwrap();
    assert!(totals["seeds"] == 100 && totals["failed"] == 0, "{totals}");
    let exercised = totals["exercised"].as_object().unwrap();
    assert!(exercised.len() > 40 && exercised.values().all(|times| times.as_u64() > Some(0)), "{totals}");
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
        assert!(totals["events"][kind].as_u64() > Some(0), "no seed has a {kind}: {totals}");
    }
}

#[test]
fn a_seed_replays_exactly_and_another_differs() {
    let [first, again, other] = ["7", "7", "8"].map(|seed| promises(&format!("--replay {seed}")));
    assert!(first == again && first != other && first.lines().count() > 10, "{first}");
}

#[test]
fn the_members_own_log_lines_are_shown_if_asked_for() {
    let output = command("--replay 7").env("CUSTOS_LOG", "debug").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains(" debug: "), "{output:?}");
    assert_eq!(String::from_utf8_lossy(&output.stdout), promises("--replay 7"));
}
