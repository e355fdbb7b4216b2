//! The names, orders and packers of other rotators than logrotate.

use std::fs::{self, File};

use super::{expect, following, source};
use crate::rig::Rig;
use crate::rotations::{pack, wait_for_the_next_tick};

/// What each tool makes of "one\ntwo\n".
const PACKED: [&[u8]; 4] = [
    include_bytes!("../../../../packed/samples/lines.gz"),
    include_bytes!("../../../../packed/samples/lines.zst"),
    include_bytes!("../../../../packed/samples/lines.xz"),
    include_bytes!("../../../../packed/samples/lines.bz2"),
];

/// As a packer does it.
fn replace_by(rig: &Rig, plain: &str, packed: &str, bytes: &[u8]) {
    fs::write(rig.path(packed), bytes).unwrap();
    let modified = fs::metadata(rig.path(plain)).unwrap().modified().unwrap();
    File::open(rig.path(packed)).unwrap().set_modified(modified).unwrap();
    fs::remove_file(rig.path(plain)).unwrap();
}

#[test]
fn each_loggers_copies_are_read_oldest_first() {
    let tai64n = ["@400000006b3333010000000a.s", "@400000006b3333020000000a.u", "@400000006b3333030000000a.s"];
    let lumberjack = ["01.900", "02.100", "02.300"].map(|time| format!("app-2026-12-29T04-00-{time}.log"));
    for (log, copies) in [
        ("app.log", ["app.log.3", "app.log.2", "app.log.1"]),
        ("app.log", ["app.log.1", "app.log.2", "app.log.3"]),
        ("app.log", ["app.9.log", "app.10.log", "app.11.log"]),
        ("app.log", ["app-1.log", "app-2.log", "app-3.log"]),
        ("app.log", ["app_3.log", "app_2.log", "app_1.log"]),
        ("app.log", ["app.log.bak1", "app.log.bak2", "app.log.bak3"]),
        ("app.log", ["app-2026-12-29-9.log", "app-2026-12-29-10.log", "app-2026-12-30-1.log"]),
        ("app.log", ["app-12-30-2026-1.log", "app-12-31-2026-1.log", "app-01-01-2027-1.log"]),
        ("app.log", ["app.log.2026-11", "app.log.2026-12", "app.log.2027-01"]),
        ("app.log", ["app.log.202611", "app.log.202612", "app.log.202701"]),
        ("app.log", ["app.log.2026-10-25_02-50", "app.log.2026-10-25_02-10", "app.log.2026-10-25_02-30"]),
        ("app.log", lumberjack.each_ref().map(String::as_str)),
        ("4f2a-json.log", ["4f2a-json.log.3", "4f2a-json.log.2", "4f2a-json.log.1"]),
        ("current", tai64n),
    ] {
        for (is_down, packs) in [(false, false), (false, true), (true, false), (true, true)] {
            println!("{copies:?}, down: {is_down}, packed: {packs}");
            let mut rig = source(log);
            rig.append(log, "one\n");
            rig.read();
            is_down.then(|| rig.stop());
            for (copy, text) in copies.into_iter().zip(["two\n", "three\n", "four\n"]) {
                wait_for_the_next_tick();
                rig.append(log, text);
                rig.rename(log, copy);
                packs.then(|| pack(&rig, copy, ".gz"));
            }
            rig.append(log, "five\n");
            expect(&mut rig, "one\ntwo\nthree\nfour\nfive\n", &[]);
            assert_eq!(rig.sealed.replacements, []);
        }
    }
}

#[test]
fn the_highest_is_the_newest_for_a_log_that_was_empty_and_when_the_numbers_shift_down() {
    let mut rig = source("app.log");
    rig.append("app.log", "");
    rig.read();
    let mut text = String::new();
    for round in 1..=7 {
        wait_for_the_next_tick();
        (round % 3 == 1).then(|| rig.stop());
        rig.append("app.log", format!("round {round}\n"));
        text += &format!("round {round}\n");
        // As log4j does at its limit.
        (1..5)
            .filter(|_| round > 5)
            .for_each(|at| rig.rename(&format!("app.log.{}", at + 1), &format!("app.log.{at}")));
        rig.rename("app.log", &format!("app.log.{}", round.min(5)));
        rig.append("app.log", "");
        (round % 3 == 0).then(|| expect(&mut rig, &text, &[]));
    }
    expect(&mut rig, &text, &[]);
}

#[test]
fn a_copy_is_unpacked_by_its_bytes_whatever_its_name() {
    for packed in PACKED.into_iter().chain([&b"one\ntwo\n"[..]]) {
        // Plain text in a new file under a plain name is another generation.
        let names = ["app.log.1.gz", "app.log.1.xz", "app.log.1.bz2", "app.log.1"];
        for name in &names[..if packed.starts_with(b"one") { 3 } else { 4 }] {
            for is_down in [false, true] {
                let mut rig = following("app.log", "");
                is_down.then(|| rig.stop());
                rig.append("app.log", "two\n");
                replace_by(&rig, "app.log", name, packed);
                rig.append("app.log", "three\n");
                expect(&mut rig, "one\ntwo\nthree\n", &[]);
                rig.rename("app.log", "app.log.0");
                rig.append("app.log", "four\n");
                expect(&mut rig, "one\ntwo\nthree\nfour\n", &[]);
            }
        }
    }
}

#[test]
fn a_copy_that_cannot_be_unpacked_is_no_gap_if_it_was_read_before() {
    let mut rig = following("app.log", "");
    rig.rename("app.log", "app.log.1");
    rig.append("app.log", "");
    replace_by(&rig, "app.log.1", "app.log.1.zip", b"PK\x03\x04 and so on");
    rig.read();
    rig.append("app.log", "two\n");
    expect(&mut rig, "one\ntwo\n", &[]);
}

#[test]
fn another_log_with_a_like_name_is_left_alone() {
    let mut rig = following("app.log", "");
    rig.append("app-1.log", "another log\n");
    rig.rename("app.log", "app.log.1");
    rig.append("app.log", "two\n");
    expect(&mut rig, "one\ntwo\n", &[]);
}

#[test]
fn another_log_with_the_same_lines_is_no_copy() {
    let mut rig = following("app.log", "");
    rig.append("app.info", "one\nonly for the other log\n");
    fs::write(rig.path("app.log"), "two\n").unwrap();
    expect(&mut rig, "one\ntwo\n", &["file-lost"]);
}

#[test]
fn a_copy_that_svlogd_has_filtered_is_no_rewrite() {
    let (mut rig, stamp) = (source("current"), "@400000006b3333010000000a");
    let text = "04:00:01 one\n04:00:02 two\n04:00:03 debug\n";
    rig.append("current", text);
    rig.read();
    rig.rename("current", &format!("{stamp}.u"));
    rig.append("current", "04:00:04 four\n");
    rig.read();
    rig.append(&format!("{stamp}.s"), text.replace("04:00:03 debug\n", ""));
    fs::remove_file(rig.path(&format!("{stamp}.u"))).unwrap();
    expect(&mut rig, &format!("{text}04:00:04 four\n"), &[]);
}

#[test]
fn late_lines_in_a_copy_that_was_empty_are_read() {
    let mut rig = source("app.log");
    rig.append("app.log", "");
    rig.read();
    rig.rename("app.log", "app.log.1");
    rig.append("app.log", "");
    // Until the folder's time has settled, the reader searches again anyway.
    (0..30).for_each(|_| wait_for_the_next_tick());
    rig.read();
    rig.append("app.log.1", "late\n");
    expect(&mut rig, "late\n", &[]);
}

#[test]
fn a_copy_whose_name_has_no_order_is_a_named_gap() {
    let mut rig = following("app.log", "");
    rig.stop();
    for (copy, text) in [("app.log.aa", "two\n"), ("app.log.ab", "three\n")] {
        rig.append("app.log", text);
        rig.rename("app.log", copy);
    }
    rig.append("app.log", "four\n");
    expect(&mut rig, "one\ntwo\nfour\n", &["file-lost"]);
    assert!(rig.sealed.losses[0].detail.contains("app.log.ab may be a rotated copy"));
}

#[test]
fn many_logs_take_turns_at_unpacking() {
    let (mut rig, logs) = (source("*.log"), ["a.log", "b.log", "c.log", "d.log", "e.log"]);
    logs.iter().for_each(|log| rig.append(log, format!("{log}\n")));
    rig.read();
    rig.stop();
    for log in logs {
        rig.append(log, format!("more of {log}\n").repeat(30_000));
        rig.rename(log, &format!("{log}.1"));
        pack(&rig, &format!("{log}.1"), ".zst");
    }
    rig.read_until(|rig| rig.sealed.records.len() >= logs.len() * 30_001);
    rig.read();
    assert_eq!((rig.sealed.records.len(), rig.losses()), (logs.len() * 30_001, vec![]));
}
