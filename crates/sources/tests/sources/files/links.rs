//! Logs behind links.

use std::fs;
use std::os::unix::fs::symlink;

use super::{expect, source};
use crate::rig::Rig;
use crate::rotations::{pack, wait_for_the_next_tick};

fn point(rig: &Rig, link: &str, target: &str) {
    _ = fs::remove_file(rig.path(link));
    symlink(rig.path(target), rig.path(link)).unwrap();
}

/// It has read "one" through `link`.
fn linked(pattern: &str, link: &str, target: &str) -> Rig {
    let mut rig = source(pattern);
    fs::create_dir_all(rig.path(link).parent().unwrap()).unwrap();
    write(&rig, target, "one\n");
    point(&rig, link, target);
    rig.read_until(|rig| rig.text() == "one\n");
    wait_for_the_next_tick();
    rig
}

fn write(rig: &Rig, name: &str, text: &str) {
    fs::create_dir_all(rig.path(name).parent().unwrap()).unwrap();
    rig.append(name, text);
}

#[test]
fn kubelets_rotations_of_a_links_target_lose_nothing() {
    for (is_down, packs) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut rig = linked("containers/*.log", "containers/p.log", "pods/0.log");
        is_down.then(|| rig.stop());
        let copies = ["pods/0.log.20261229-040001", "pods/0.log.20261229-040011"];
        for (text, copy) in ["two\n", "three\n"].into_iter().zip(copies) {
            rig.append("pods/0.log", text);
            rig.rename("pods/0.log", copy);
        }
        rig.append("pods/0.log", "four\n");
        if packs {
            // kubelet packs all but the newest, and keeps no time.
            wait_for_the_next_tick();
            pack(&rig, copies[0], ".gz");
            fs::write(rig.path("packed"), fs::read(rig.path(&format!("{}.gz", copies[0]))).unwrap()).unwrap();
            rig.rename("packed", &format!("{}.gz", copies[0]));
        }
        expect(&mut rig, "one\ntwo\nthree\nfour\n", &[]);

        // A container that is started again has a new file and a new link.
        rig.append("pods/1.log", "again\n");
        point(&rig, "containers/q.log", "pods/1.log");
        expect(&mut rig, "one\ntwo\nthree\nfour\nagain\n", &[]);
        assert_eq!(rig.sealed.replacements, []);
    }
}

#[test]
fn a_link_to_a_dated_file_gives_each_line_once() {
    for pattern in ["app.log", "app.log*"] {
        let mut rig = linked(pattern, "app.log", "app.log.20261229");
        rig.append("app.log.20261229", "two\n");
        expect(&mut rig, "one\ntwo\n", &[]);
        wait_for_the_next_tick();
        rig.append("app.log.20261230", "three\n");
        rig.read();
        point(&rig, "app.log", "app.log.20261230");
        expect(&mut rig, "one\ntwo\nthree\n", &[]);
        rig.stop();
        rig.append("app.log.20261231", "four\n");
        rig.append("app.log.20270101", "five\n");
        point(&rig, "app.log", "app.log.20270101");
        expect(&mut rig, "one\ntwo\nthree\nfour\nfive\n", &[]);
    }
}

#[test]
fn the_files_that_a_link_has_passed_are_read_in_order() {
    for (names, other) in [
        (["log.07", "log.08", "log.09", "log.10"], "error.08"),
        (["log.22", "log.23", "log.00", "log.01"], "log.txt"),
        (["web1-1230.log", "web1-1231.log", "web1-0101.log", "web1-0102.log"], "web2-1231.log"),
        (["2026/12/30/log", "2026/12/31/log", "2027/01/01/log", "2027/01/02/log"], "2026/12/31/errors"),
    ] {
        for is_down in [false, true] {
            let mut rig = linked("log.current", "log.current", names[0]);
            is_down.then(|| rig.stop());
            for (name, text) in names.into_iter().zip(["two\n", "three\n", "four\n", "five\n"]) {
                write(&rig, name, text);
                wait_for_the_next_tick();
            }
            write(&rig, other, "of another log\n");
            pack(&rig, names[1], ".gz");
            point(&rig, "log.current", names[3]);
            expect(&mut rig, "one\ntwo\nthree\nfour\nfive\n", &[]);
            assert_eq!(rig.sealed.replacements, []);
        }
    }
}

#[test]
fn a_hard_link_moves_as_a_symbolic_one_does() {
    let mut rig = source("log.current");
    let point = |rig: &Rig, target: &str| {
        _ = fs::remove_file(rig.path("log.current"));
        fs::hard_link(rig.path(target), rig.path("log.current")).unwrap();
    };
    rig.append("log.07", "one\n");
    point(&rig, "log.07");
    expect(&mut rig, "one\n", &[]);
    rig.stop();
    [("log.07", "two\n"), ("log.08", "three\n"), ("log.09", "four\n")]
        .iter()
        .for_each(|(to, text)| rig.append(to, text));
    point(&rig, "log.09");
    expect(&mut rig, "one\ntwo\nthree\nfour\n", &[]);
}

#[test]
fn a_ring_of_files_is_followed_round() {
    let (mut rig, mut text) = (linked("now", "now", "log.0"), "one\n".to_owned());
    for round in 1..=9 {
        let name = format!("log.{}", round % 4);
        fs::write(rig.path(&name), format!("round {round}\n")).unwrap();
        text += &format!("round {round}\n");
        point(&rig, "now", &name);
        wait_for_the_next_tick();
        if round % 3 != 2 {
            expect(&mut rig, &text, &[]);
        }
    }
}

#[test]
fn a_link_that_may_have_passed_a_file_that_cannot_be_found_is_a_gap() {
    for (names, removes) in [(["log.07", "log.08", "log.09"], true), (["log.Mon", "log.Tue", "log.Wed"], false)] {
        let mut rig = linked("log.current", "log.current", names[0]);
        rig.stop();
        names.into_iter().zip(["two\n", "three\n", "four\n"]).for_each(|(name, text)| rig.append(name, text));
        removes.then(|| fs::remove_file(rig.path(names[1])).unwrap());
        point(&rig, "log.current", names[2]);
        expect(&mut rig, "one\ntwo\nfour\n", &["file-lost"]);
    }
}
