mod links;
mod loggers;
mod rewrites;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use custos_evidence::body::MAX_RECORD_BYTES;

use crate::rig::Rig;
use crate::rotations::{pack, wait_for_the_next_tick};

fn source(pattern: &str) -> Rig {
    Rig::new(&format!("kind = 'file'\npaths = ['DIR/{pattern}']"))
}

/// It has read "one" from app.log.
fn following(pattern: &str, keys: &str) -> Rig {
    let mut rig = Rig::new(&format!("kind = 'file'\npaths = ['DIR/{pattern}']\n{keys}"));
    rig.append("app.log", "one\n");
    rig.read();
    wait_for_the_next_tick();
    assert_eq!(rig.text(), "one\n");
    rig
}

#[track_caller]
fn expect(rig: &mut Rig, text: &str, losses: &[&str]) {
    rig.read_until(|rig| rig.text().len() >= text.len() && rig.losses().len() >= losses.len());
    rig.stop();
    rig.read();
    assert_eq!((rig.text().as_str(), rig.losses()), (text, losses.iter().map(|cause| (*cause, None)).collect()));
    assert!(rig.sealed.replacements.iter().all(|it| !it.rewritten), "{:?}", rig.sealed.replacements);
}

#[test]
fn a_file_that_regrows_past_the_old_offset_is_read_from_its_start() {
    for is_down in [false, true] {
        let mut rig = following("app.log", "");
        is_down.then(|| rig.stop());
        rig.append("app.log", "two\n");
        fs::copy(rig.path("app.log"), rig.path("app.log.1")).unwrap();
        fs::write(rig.path("app.log"), "three, which is longer than the others\n").unwrap();
        expect(&mut rig, "one\ntwo\nthree, which is longer than the others\n", &[]);
    }
}

#[test]
fn lines_that_were_read_after_the_copy_was_made_are_not_read_again() {
    let mut rig = following("app.log", "");
    fs::copy(rig.path("app.log"), rig.path("app.log.1")).unwrap();
    rig.append("app.log", "two\n");
    rig.read();
    fs::write(rig.path("app.log"), "three\n").unwrap();
    expect(&mut rig, "one\ntwo\nthree\n", &[]);
}

#[test]
fn a_cut_with_no_copy_is_a_named_gap() {
    let mut rig = following("app.log", "");
    fs::write(rig.path("app.log"), "two, after the intruder\n").unwrap();
    expect(&mut rig, "one\ntwo, after the intruder\n", &["file-lost"]);
    assert!(rig.sealed.losses[0].detail.contains("app.log was cut, replaced or removed"));
}

#[test]
fn a_new_file_on_the_old_inode_is_another_generation() {
    let mut rig = following("app.log", "");
    rig.stop();
    fs::remove_file(rig.path("app.log")).unwrap();
    rig.append("app.log", "two\nthree\n");
    expect(&mut rig, "one\ntwo\nthree\n", &["file-lost"]);
}

#[test]
fn a_file_that_is_removed_while_open_is_read_to_its_end() {
    let mut rig = following("app.log", "");
    rig.append("app.log", "two\n");
    fs::remove_file(rig.path("app.log")).unwrap();
    rig.append("app.log", "three\n");
    expect(&mut rig, "one\ntwo\nthree\n", &[]);
}

#[test]
fn generations_that_were_rotated_out_or_cannot_be_unpacked_are_gaps_and_the_others_are_read() {
    let mut rig = following("app.log", "");
    rig.stop();
    fs::remove_file(rig.path("app.log")).unwrap();
    for (name, text) in [
        ("app.log.4", "two\n"),
        ("app.log.3.xz", "?"),
        ("app.log.2.gz", "torn"),
        ("app.log.1", "three\n"),
        ("app.log", "four\n"),
    ] {
        rig.append(name, text);
    }
    pack(&rig, "app.log.4", ".gz");
    expect(&mut rig, "one\ntwo\nthree\nfour\n", &["file-lost", "file-unreadable", "file-unreadable"]);
}

#[test]
fn copies_are_found_under_dates_in_another_folder_and_under_any_name_by_inode() {
    for name in ["old/app.log-20261225", "app-2026-12-25.log", "app.log.bak"] {
        let mut rig = following("app.log", "rotated-dir = 'old'");
        rig.stop();
        fs::create_dir(rig.path("old")).unwrap();
        rig.append("app.log", "two\n");
        rig.rename("app.log", name);
        rig.append("app.log", "three\n");
        expect(&mut rig, "one\ntwo\nthree\n", &[]);
    }
}

/// Renames as logrotate does, and keeps so many copies.
fn rotate(rig: &Rig, text: &str, keep: u32, name: fn(u32) -> String) {
    rig.append("app.log", text);
    (1..keep).rev().for_each(|age| _ = fs::rename(rig.path(&name(age)), rig.path(&name(age + 1))));
    rig.rename("app.log", &name(1));
    rig.append("app.log", "");
}

fn numbered(age: u32) -> String {
    format!("app.log.{age}")
}

#[test]
fn a_clock_that_is_set_back_neither_hides_a_copy_nor_brings_one_back() {
    for is_down in [false, true] {
        let (mut rig, mut text) = (following("app.log", ""), "one\n".to_owned());
        for round in 1..=6 {
            text += &format!("round {round}\n");
            rotate(&rig, &format!("round {round}\n"), 9, numbered);
            let copy = File::options().write(true).open(rig.path("app.log.1")).unwrap();
            copy.set_modified(SystemTime::now() - Duration::from_secs(round / 2 * 3600)).unwrap();
            if !is_down || round == 3 {
                rig.read();
            }
            (is_down && rig.reader.is_some()).then(|| rig.stop());
        }
        expect(&mut rig, &text, &[]);
        File::options().write(true).open(rig.path("app.log.3")).unwrap().set_modified(SystemTime::now()).unwrap();
        rig.append("app.log", "end\n");
        expect(&mut rig, &(text + "end\n"), &[]);
    }
}

#[test]
fn a_log_that_was_empty_at_the_stop_loses_no_generation_silently() {
    let stopped = || {
        let mut rig = following("app.log", "");
        rotate(&rig, "", 9, numbered);
        rig.read();
        rig.stop();
        rig
    };
    for packs in [false, true] {
        let mut rig = stopped();
        ["a\n", "b\n", "c\n"].iter().for_each(|text| rotate(&rig, text, 2, numbered));
        packs.then(|| pack(&rig, "app.log.2", ".gz"));
        expect(&mut rig, "one\nb\nc\n", &["file-lost"]);
    }
    for (removes, text, losses) in [(false, "one\na\nb\n", &[][..]), (true, "one\nb\n", &["file-lost"])] {
        let mut rig = stopped();
        rig.append("app.log", "a\n");
        rig.rename("app.log", "app.log.bak");
        rig.append("app.log", "b\n");
        removes.then(|| fs::remove_file(rig.path("app.log.bak")));
        expect(&mut rig, text, losses);
    }
}

#[test]
fn an_empty_log_that_is_moved_out_of_sight_is_no_gap_and_its_late_lines_are_read() {
    let mut rig = following("app.log", "");
    fs::create_dir(rig.path("old")).unwrap();
    for name in ["old/first", "old/second"] {
        rig.rename("app.log", name);
        rig.append("app.log", "");
        rig.read();
    }
    rig.append("old/second", "late\n");
    rig.append("app.log", "two\n");
    expect(&mut rig, "one\nlate\ntwo\n", &[]);
}

#[test]
fn a_number_that_is_missing_among_the_copies_is_a_gap() {
    let mut rig = following("app.log", "");
    rig.stop();
    ["a\n", "", "b\n", "c\n", "d\n"].iter().for_each(|text| rotate(&rig, text, 9, |age| format!("app.{age}.log")));
    fs::remove_file(rig.path("app.2.log")).unwrap();
    expect(&mut rig, "one\na\nb\nd\n", &["file-lost"]);
}

#[test]
fn daily_files_are_read_although_they_were_packed_meanwhile() {
    let mut rig = following("*.log", "");
    rig.append("day-20261223.log", "a\n");
    rig.read_until(|rig| rig.sealed.records.len() == 2);
    rig.stop();
    for (name, text) in [("day-20261223.log", "b\n"), ("day-20261224.log", "c\n")] {
        rig.append(name, text);
        pack(&rig, name, ".gz");
    }
    expect(&mut rig, "one\na\nb\nc\n", &[]);
}

#[test]
fn more_copies_than_are_remembered_are_still_read_once() {
    let (mut rig, mut text) = (following("app.log", ""), "one\n".to_owned());
    for round in 0..80 {
        text += &format!("{round}\n");
        rotate(&rig, &format!("{round}\n"), 99, numbered);
        (round % 40 < 20).then(|| rig.read());
    }
    expect(&mut rig, &text, &[]);
}

#[test]
fn a_huge_hole_takes_no_time() {
    let mut rig = following("*.log", "");
    File::create(rig.path("big.log")).unwrap().set_len(1 << 40).unwrap();
    rig.read();
    rig.append("big.log", "two\n");
    expect(&mut rig, "one\ntwo\n", &[]);
}

#[test]
fn a_file_that_is_renamed_to_another_match_is_not_read_twice() {
    for is_down in [false, true] {
        let mut rig = following("*.log", "");
        is_down.then(|| rig.stop());
        rig.append("app.log", "two\n");
        rig.rename("app.log", "app-1.log");
        rig.append("app.log", "three\n");
        expect(&mut rig, "one\ntwo\nthree\n", &[]);
    }
}

#[test]
fn a_writer_that_does_not_append_leaves_a_hole_which_is_no_record() {
    let mut rig = following("app.log", "");
    let mut writer = File::options().write(true).open(rig.path("app.log")).unwrap();
    let mut text = "one\n".repeat(3000);
    writer.write_all(text.as_bytes()).unwrap();
    for round in 1..=2 {
        rig.read();
        wait_for_the_next_tick();
        fs::copy(rig.path("app.log"), rig.path(&format!("app.log-2026122{round}"))).unwrap();
        writer.set_len(0).unwrap();
        writeln!(writer, "round {round}").unwrap();
        text += &format!("round {round}\n");
    }
    expect(&mut rig, &text, &[]);
}

#[test]
fn an_unfinished_line_waits_for_its_end_but_not_for_ever() {
    let mut rig = following("app.log", "");
    rig.append("app.log", "tw");
    rig.read();
    rig.stop();
    rig.append("app.log", [b"o\n\xff\r\n", &vec![b'x'; MAX_RECORD_BYTES + 1][..]].concat());
    rig.read_until(|rig| rig.sealed.records.len() == 5);
    assert_eq!(rig.sealed.records.iter().map(Vec::len).collect::<Vec<_>>(), [4, 4, 3, MAX_RECORD_BYTES, 1]);
}

#[test]
fn from_now_skips_what_is_there_once_only() {
    let mut rig = Rig::new("kind = 'file'\npaths = ['DIR/*.log']\nfrom = 'now'");
    rig.append("app.log", "old\nbeg");
    rig.append("app.log.1", "older\n");
    wait_for_the_next_tick();
    rig.start();
    rig.stop();
    rig.append("app.log", "un\n");
    rig.append("new.log", "new\n");
    expect(&mut rig, "begun\nnew\n", &[]);
}

#[test]
fn a_pattern_takes_up_new_folders_and_odd_names_and_says_where_each_line_is_from() {
    let mut rig = Rig::new("kind = 'file'\npaths = ['DIR/*/*.log']\nexclude = ['debug.*']");
    rig.read();
    assert!(rig.trouble().unwrap().contains("no file matches"));
    fs::create_dir(rig.path("site")).unwrap();
    fs::write(rig.path("site").join(OsStr::from_bytes(b"a\xff\n.log")), "odd\n").unwrap();
    ["b.log", "debug.log", ".hidden.log"]
        .iter()
        .for_each(|name| rig.append(&format!("site/{name}"), format!("{name}\n")));
    std::os::unix::fs::symlink("b.log", rig.path("site/link.log")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, rig.path("site/pipe.log"), 0o600.into()).unwrap();
    expect(&mut rig, "odd\nb.log\n", &[]);
    assert!(rig.sealed.origins[1].ends_with("/site/b.log") && rig.trouble().is_none());

    fs::remove_dir_all(rig.path("site")).unwrap();
    rig.read_until(|rig| rig.sealed.positions.len() == 1);
    assert_eq!(rig.losses(), []);
}

#[test]
fn no_link_leads_to_the_nodes_keys() {
    let mut rig = following("*.log", "");
    fs::create_dir(rig.path("private")).unwrap();
    rig.append("private/sealing.key", "secret\n");
    std::os::unix::fs::symlink("private/sealing.key", rig.path("trap.log")).unwrap();
    rig.read_until(|rig| rig.trouble().is_some_and(|trouble| trouble.contains("the node's own files")));
    rig.append("app.log", "two\n");
    expect(&mut rig, "one\ntwo\n", &[]);
}

#[test]
fn files_past_the_limit_are_named_and_the_others_are_read() {
    custos_host::os::process::allow_many_files();
    let mut rig = Rig::new("kind = 'file'\npaths = ['DIR/*.log']");
    (0..4100).for_each(|index| rig.append(&format!("{index}.log"), "line\n"));
    rig.read_until(|rig| rig.sealed.records.len() == 4096);
    assert_eq!(rig.losses(), [("too-many-files", None)]);
    assert!(rig.trouble().unwrap().contains("more than 4,096 files"));
}
