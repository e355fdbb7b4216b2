//! The real library in real programs, with a plain file in the place of the device.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use crate::rig::Rig;

const SHIM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../syslog-shim");
const HEAD_AT: u64 = 64;

fn vm(mebibytes: u64, rate: &str) -> Rig {
    let rig = Rig::new(&format!("kind = 'vm'\nmemory = 'DIR/memory'\nrate = '{rate}'"));
    File::create(rig.path("memory")).unwrap().set_len(mebibytes << 20).unwrap();
    assert!(Command::new(format!("{SHIM}/build.sh")).arg(rig.path("shim.so")).status().unwrap().success());
    for (name, flag) in [("plain", "-U_FORTIFY_SOURCE"), ("fortified", "-D_FORTIFY_SOURCE=2")] {
        let mut compile = Command::new("cc");
        compile.args(["-O2", "-pthread", flag, &format!("{SHIM}/chatter.c"), "-o"]).arg(rig.path(name));
        assert!(compile.status().unwrap().success());
    }
    rig
}

/// Gives what the C library delivered.
fn chatter(rig: &Rig, program: &str, arguments: &str) -> String {
    let mut command = Command::new(rig.path(program));
    command.arg("stderr").args(arguments.split(' ')).env("LD_PRELOAD", rig.path("shim.so"));
    let output = command.env("CUSTOS_SYSLOG_MEMORY", rig.path("memory")).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

fn texts(rig: &Rig) -> Vec<String> {
    rig.text().lines().map(|line| format!("chatter: {}", line.split_once("]: ").unwrap().1)).collect()
}

fn memory(rig: &Rig) -> File {
    File::options().read(true).write(true).open(rig.path("memory")).unwrap()
}

fn head(rig: &Rig) -> u64 {
    let mut word = [0; 8];
    memory(rig).read_exact_at(&mut word, HEAD_AT).unwrap();
    u64::from_le_bytes(word)
}

fn free_the_room(rig: &mut Rig) {
    rig.read();
    rig.commit();
    rig.read();
}

#[test]
fn every_variant_hands_over_what_the_c_library_delivers_through_many_laps_and_a_crash() {
    let mut rig = vm(1, "1GiB");
    free_the_room(&mut rig);
    let mut delivered = String::new();
    for program in ["plain", "fortified"].repeat(4) {
        delivered += &chatter(&rig, program, "600 8");
        rig.read();
        rig.crash();
        free_the_room(&mut rig);
    }
    let (mut sealed, mut delivered) = (texts(&rig), Vec::from_iter(delivered.lines()));
    sealed.sort();
    delivered.sort();
    assert!(sealed.len() == 38_400 && sealed == delivered && rig.losses().is_empty());
    assert!(rig.text().starts_with("<158>20") && sealed[0].ends_with(": No such file or directory"));
}

#[test]
fn a_message_stays_one_line_and_what_is_cut_or_finds_no_room_is_counted() {
    let mut rig = vm(1, "1GiB");
    free_the_room(&mut rig);
    chatter(&rig, "fortified", "1 1 5000");
    chatter(&rig, "plain", "1 1 70000");
    rig.read_until(|rig| !rig.losses().is_empty());
    assert!(texts(&rig)[0].ends_with(&format!("directory#012#011{}", "x".repeat(4998))));
    assert_eq!((rig.sealed.records[1].len(), rig.losses()), (65_536 + 7, vec![("guest-dropped", Some(1))]));

    assert_eq!(chatter(&rig, "plain", "20000 2").lines().count(), 40_000);
    rig.read_until(|rig| rig.losses().len() == 2);
    assert_eq!(rig.sealed.records.len() as u64 - 2 + rig.losses()[1].1.unwrap(), 40_000);
}

#[test]
fn memory_that_has_moved_is_read_on_from_where_it_was() {
    let mut rig = vm(1, "1GiB");
    free_the_room(&mut rig);
    chatter(&rig, "plain", "5 1");
    rig.read();
    rig.stop();
    fs::copy(rig.path("memory"), rig.path("copy")).unwrap();
    rig.rename("copy", "memory");
    chatter(&rig, "plain", "2 1");
    rig.read();
    assert_eq!((rig.sealed.records.len(), rig.losses()), (7, vec![]));
}

#[test]
fn a_writer_that_stalls_or_dies_holds_up_nobody() {
    let mut rig = vm(1, "1GiB");
    free_the_room(&mut rig);
    let stalled_at = 4096 + head(&rig) % ((1 << 20) - 4096);
    chatter(&rig, "plain", "1 1");
    let mut stamp = [0; 8];
    memory(&rig).read_exact_at(&mut stamp, stalled_at).unwrap();
    memory(&rig).write_all_at(&[0; 8], stalled_at).unwrap();
    chatter(&rig, "plain", "2 1");
    memory(&rig).write_all_at(&(head(&rig) + 160).to_le_bytes(), HEAD_AT).unwrap();
    chatter(&rig, "plain", "3 1");
    rig.read();
    assert_eq!(rig.sealed.records.len(), 5);
    rig.stop();
    memory(&rig).write_all_at(&stamp, stalled_at).unwrap();
    rig.read_until(|rig| !rig.losses().is_empty());
    assert_eq!((rig.sealed.records.len(), rig.losses()), (6, vec![("message-unfinished", Some(1))]));
}

#[test]
fn memory_that_is_spoilt_or_cut_is_reported_and_harms_neither_side() {
    let (mut rig, mut random) = (vm(1, "1GiB"), fastrand::Rng::with_seed(8));
    free_the_room(&mut rig);
    for (round, spoilt) in [0..1 << 20, 24..80, 64..72].into_iter().enumerate() {
        let noise = Vec::from_iter(spoilt.clone().map(|_| random.u8(..)));
        memory(&rig).write_all_at(&noise, spoilt.start).unwrap();
        assert!(chatter(&rig, "plain", "50 2").lines().count() >= 100);
        rig.read_until(|rig| rig.losses().iter().filter(|it| it.0 == "memory-damaged").count() > round);
        let before = rig.sealed.records.len();
        chatter(&rig, "plain", "7 1");
        rig.read();
        assert_eq!(rig.sealed.records.len(), before + 7);
    }
    memory(&rig).set_len(10).unwrap();
    assert!(rig.reader.as_mut().unwrap().step(&mut rig.sealed).is_err());
    fs::write(rig.path("other"), vec![0; 2 << 20]).unwrap();
    rig.rename("other", "memory");
    rig.read();
    assert_eq!(rig.losses().last(), Some(&("memory-lost", None)));
}

#[test]
fn a_guest_gets_no_more_than_its_rate_and_a_stranger_s_file_is_left_alone() {
    let mut rig = vm(4, "1KiB");
    free_the_room(&mut rig);
    chatter(&rig, "plain", "20000 1");
    (0..20).for_each(|_| rig.read());
    assert!((1..2000).contains(&rig.sealed.records.len()));

    let mut rig = vm(1, "1GiB");
    memory(&rig).write_all_at(b"another device's", 0).unwrap();
    let before = fs::read(rig.path("memory")).unwrap();
    chatter(&rig, "plain", "5 1");
    rig.start();
    let error = rig.reader.as_mut().unwrap().step(&mut rig.sealed).unwrap_err();
    assert!(error.to_string().contains("is left alone") && fs::read(rig.path("memory")).unwrap() == before);
}
