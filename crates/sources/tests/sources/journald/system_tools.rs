use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use custos_evidence::encoding::{Version, encode};

use super::files::{Boot, archive, messages, rotate, write};
use crate::rig::Rig;

const LOST: &str = "journal-lost";

fn journal() -> (Rig, PathBuf) {
    let rig = Rig::new("kind = 'journald'\ndirectory = 'DIR'");
    let system = rig.path("0123456789abcdef0123456789abcdef/system.journal");
    (rig, system)
}

#[track_caller]
fn read(rig: &mut Rig, records: usize) {
    rig.read_until(|rig| rig.sealed.records.len() >= records);
}

/// Reads so many records in all, and then until a second has brought no batch. Gives the messages.
#[track_caller]
fn read_all(rig: &mut Rig, records: usize) -> String {
    read(rig, records);
    loop {
        let (before, began) = (rig.sealed.positions.clone(), Instant::now());
        rig.read_until(|rig| rig.sealed.positions != before || began.elapsed() > Duration::from_secs(1));
        if rig.sealed.positions == before {
            return messages(&rig.text());
        }
    }
}

#[track_caller]
fn assert_losses(rig: &mut Rig, counts: &[Option<u64>]) {
    rig.read_until(|rig| rig.losses().len() >= counts.len());
    let expected: Vec<_> = counts.iter().map(|count| (LOST, *count)).collect();
    assert_eq!(rig.losses(), expected, "{:?}", rig.sealed.losses);
}

fn sorted(words: &str) -> String {
    let mut words: Vec<_> = words.split(' ').collect();
    words.sort_unstable();
    words.join(" ")
}

fn numbered(prefix: &str, count: usize) -> String {
    (0..count).map(|number| format!("{prefix}{number:05}")).collect::<Vec<_>>().join(" ")
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn another_machines_clock_costs_no_entry() {
    for (seconds_off, restarts) in [(30, false), (-5, false), (86_400, true), (-86_400, true)] {
        let (mut rig, system) = journal();
        let (mut here, mut there) = (Boot::new(1, 0), Boot::new(2, seconds_off));
        let remote = rig.path("remote-[::1]{a,b}*.journal");
        let turns = [
            (&system, here.says("a b"), 2),
            (&remote, there.says("c"), 3),
            (&system, here.says("d e f"), 6),
            (&remote, there.says("g"), 7),
        ];
        for (file, export, records) in turns {
            write(file, &export);
            read(&mut rig, records);
            if restarts {
                rig.stop();
            }
        }
        assert_eq!((read_all(&mut rig, 7).as_str(), rig.losses()), ("a b c d e f g", vec![]));
    }
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn a_clock_that_is_set_back_costs_no_entry_in_a_new_sequence_or_in_the_old() {
    for is_down in [true, false] {
        let (mut rig, system) = journal();
        let mut first_boot = Boot::new(1, 0);
        write(&system, &first_boot.says("a"));
        read(&mut rig, 1);
        if is_down {
            rig.stop();
        }
        write(&system, &first_boot.says("b"));
        archive(&system);
        write(&system, &Boot::new(2, -3600).says("c d"));
        write(&system, &Boot::new(3, -7200).says("e"));
        rotate(&system);
        write(&system, &Boot::new(4, -9000).says("f"));
        let sealed = read_all(&mut rig, 6);
        // Nothing but the clock tells which of two rotated sequences was first.
        assert_eq!((sorted(&sealed).as_str(), rig.losses()), ("a b c d e f", vec![]));
        assert!(sealed.contains("c d e") && sealed.ends_with('f'), "{sealed}");
    }
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn a_backlog_comes_in_the_order_of_writing_and_now_leaves_it_out() {
    let (mut rig, system) = journal();
    let (user, mut boot) = (system.with_file_name("user-1000.journal"), Boot::new(1, 0));
    let mut from_now = Rig::new(&format!("kind = 'journald'\nfrom = 'now'\ndirectory = {:?}", rig.dir.path()));
    for (file, words) in [(&system, "a b"), (&user, "c"), (&system, "d"), (&user, "e"), (&system, "f")] {
        write(file, &boot.says(words));
        rotate(&system);
    }
    from_now.start();
    assert_eq!((read_all(&mut rig, 6).as_str(), rig.losses()), ("a b c d e f", vec![]));
    write(&user, &Boot::new(2, -60).says("g"));
    assert_eq!((read_all(&mut from_now, 1).as_str(), from_now.losses()), ("g", vec![]));
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn rotations_stops_and_crashes_at_any_moment_neither_lose_nor_repeat_an_entry() {
    let (mut rig, system) = journal();
    let paths = [system.clone(), system.with_file_name("user-7.journal"), rig.path("remote-a.journal")];
    let (mut random, mut written) = (fastrand::Rng::with_seed(15), [const { Vec::new() }; 3]);
    rig.start();
    rig.commit();
    for round in 0..40 {
        let index = random.usize(..paths.len());
        let words = numbered(&format!("{index}-{round:02}-"), random.usize(1..300));
        write(&paths[index], &Boot::new(round + 1, random.i64(-9000..9000)).says(&words));
        written[index].push(words);
        if random.u8(..3) == 0 {
            rotate(&paths[index]);
        }
        let (began, patience) = (Instant::now(), Duration::from_millis(random.u64(..150)));
        rig.read_until(|_| began.elapsed() >= patience);
        match random.u8(..5) {
            0 => rig.stop(),
            1 => rig.crash(),
            _ => rig.commit(),
        }
    }
    let sealed = read_all(&mut rig, written.concat().join(" ").split(' ').count());
    for (index, words) in written.iter().enumerate() {
        let of_this_file: Vec<_> = sealed.split(' ').filter(|word| word.starts_with(&index.to_string())).collect();
        assert!(of_this_file.join(" ") == words.join(" "), "file {index} differs");
    }
    assert_losses(&mut rig, &[]);
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn what_is_vacuumed_unread_is_one_drop_with_its_count_and_what_was_read_is_none() {
    let (mut rig, system) = journal();
    let mut boot = Boot::new(1, 0);
    write(&system, &boot.says("a"));
    read(&mut rig, 1);
    fs::remove_file(rotate(&system)).unwrap();
    write(&system, &boot.says("b"));
    read_all(&mut rig, 2);
    rig.stop();
    fs::remove_file(rotate(&system)).unwrap();
    write(&system, &boot.says("c"));
    read_all(&mut rig, 3);
    assert_losses(&mut rig, &[]);

    // The rest of the file that was being read, and a whole one after it.
    rig.stop();
    for words in ["x x", "x"] {
        write(&system, &boot.says(words));
        fs::remove_file(rotate(&system)).unwrap();
    }
    write(&system, &boot.says("d"));
    assert_losses(&mut rig, &[Some(3)]);

    // One from the middle.
    read(&mut rig, 4);
    rig.stop();
    rotate(&system);
    write(&system, &boot.says("x x x x"));
    fs::remove_file(rotate(&system)).unwrap();
    write(&system, &boot.says("e"));
    assert_losses(&mut rig, &[Some(3), Some(4)]);

    // All of it, as with a journal in memory over a reboot.
    read(&mut rig, 5);
    rig.stop();
    fs::remove_file(&system).unwrap();
    write(&system, &Boot::new(2, -60).says("f"));
    assert_losses(&mut rig, &[Some(3), Some(4), None]);
    rig.stop();
    assert_eq!(read_all(&mut rig, 6), "a b c d e f");
    assert_losses(&mut rig, &[Some(3), Some(4), None]);
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn a_file_that_is_removed_under_a_busy_node_is_counted() {
    let (mut rig, system) = journal();
    write(&system, "");
    read_all(&mut rig, 0);
    write(&system, &Boot::new(1, 0).says("x x x"));
    fs::remove_file(&system).unwrap();
    assert_losses(&mut rig, &[Some(3)]);
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn entries_that_move_to_another_file_are_sealed_once_and_a_mere_likeness_hides_none() {
    for is_down in [true, false] {
        let (mut rig, system) = journal();
        let (in_memory, mut boot) = (rig.path("runtime.journal"), Boot::new(1, 0));
        let (early, late) = (boot.says("a b c"), boot.says("d"));
        write(&in_memory, &early);
        read(&mut rig, 3);
        if is_down {
            rig.stop();
        }
        write(&in_memory, &late);
        write(&system, &[early, late, boot.says("e")].concat());
        fs::remove_file(in_memory).unwrap();
        fs::copy(&system, rig.path("backup.journal")).unwrap();
        assert_eq!((read_all(&mut rig, 5).as_str(), rig.losses()), ("a b c d e", vec![]));

        rig.stop();
        let mut again = Boot::new(1, 0);
        write(&rig.path("like.journal"), &again.says("a u v w x y"));
        write(&rig.path("short.journal"), &Boot::new(1, 0).says("a z"));
        rig.read_until(|rig| ["MESSAGE=y", "MESSAGE=z"].iter().all(|text| rig.text().contains(text)));
        assert_eq!(sorted(&messages(&rig.text())).trim_start_matches("a "), "b c d e u v w x y z");
    }
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn a_file_that_is_copied_over_by_a_longer_one_goes_on() {
    let (mut rig, system) = journal();
    let (mut boot, mut export) = (Boot::new(1, 0), String::new());
    for (records, word) in (1..).zip(["a", "b", "c"]) {
        export += &boot.says(word);
        let draft = tempfile::tempdir().unwrap();
        write(&draft.path().join("new.journal"), &export);
        fs::create_dir_all(system.parent().unwrap()).unwrap();
        fs::copy(draft.path().join("new.journal"), &system).unwrap();
        read_all(&mut rig, records);
    }
    assert_eq!((messages(&rig.text()).as_str(), rig.losses()), ("a b c", vec![]));
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn a_file_that_is_put_back_cut_or_damaged_is_a_drop_and_holds_up_no_other() {
    let (mut rig, system) = journal();
    let mut boot = Boot::new(1, 0);
    write(&system, &boot.says("a"));
    let earlier = fs::read(&system).unwrap();
    write(&system, &boot.says("b"));
    read(&mut rig, 2);
    rig.stop();
    fs::write(&system, earlier).unwrap();
    write(&system, &boot.says("c d"));
    assert_eq!(read_all(&mut rig, 4), "a b c d");
    assert_losses(&mut rig, &[None]);

    rig.stop();
    let cut = rig.path("cut.journal");
    write(&cut, &Boot::new(2, 0).says("x x x"));
    File::options().write(true).open(&cut).unwrap().set_len(4096).unwrap();
    fs::write(rig.path("text.journal"), "no journal").unwrap();
    write(&system, &boot.says("e"));
    assert_losses(&mut rig, &[None, Some(3)]);
    assert!(rig.trouble().unwrap().contains("text.journal: it is no journal file"));

    rig.stop();
    let damaged = rig.path("damaged.journal");
    write(&damaged, &Boot::new(3, 0).says("f g"));
    // The header counts five entries, as when a power loss kept three from the disk.
    File::options().write(true).open(&damaged).unwrap().write_all_at(&5u64.to_le_bytes(), 152).unwrap();
    assert_losses(&mut rig, &[None, Some(3), Some(3)]);
    assert_eq!(read_all(&mut rig, 7), "a b c d e f g");
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn the_records_of_a_large_entry_stay_together_through_a_stop() {
    let (mut rig, system) = journal();
    let large = format!("LARGE={}\nMESSAGE=large", "x".repeat(3 << 20));
    write(&system, &Boot::new(1, 0).entry(&large));
    rig.start();
    let began = Instant::now();
    while rig.sealed.records.is_empty() {
        assert!(began.elapsed().as_secs() < 60);
        rig.step();
    }
    assert_eq!(rig.sealed.records.len(), 1);
    rig.stop();
    write(&rig.path("remote-a.journal"), &Boot::new(2, -60).says("small"));
    assert_eq!((read_all(&mut rig, 5).as_str(), rig.losses()), ("large small", vec![]));
    assert!(rig.text().contains(&large));
}

/// Saves what version 0.1.0 did after it had sealed the last entry that is there now.
fn save_as_first_release(rig: &mut Rig) {
    let mut last = Command::new("journalctl");
    last.args(["--merge", "--lines=1", "--output=export", "--directory"]).arg(rig.dir.path());
    let export = String::from_utf8(last.output().unwrap().stdout).unwrap();
    let cursor = export.lines().find_map(|line| line.strip_prefix("__CURSOR=")).unwrap();
    rig.sealed.positions.insert(b"journald".into(), encode(&(Version::<1>, None::<u64>, Some(cursor), None::<u64>)));
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn a_position_of_the_first_release_goes_on_in_every_file() {
    let (mut rig, system) = journal();
    let (user, remote) = (system.with_file_name("user-1000.journal"), rig.path("remote-a.journal"));
    let (mut here, mut there) = (Boot::new(1, 0), Boot::new(2, -10));
    write(&system, &here.says("x"));
    rotate(&system);
    write(&user, &here.says("x"));
    write(&remote, &there.says("x x"));
    write(&rig.path("remote-idle.journal"), &Boot::new(3, -20).says("x"));
    write(&system, &here.says("x x"));
    save_as_first_release(&mut rig);

    write(&system, &here.says("a"));
    archive(&system);
    write(&system, &Boot::new(4, -3600).says("b"));
    write(&user, &Boot::new(5, 60).says("c"));
    there.uptime += 60_000_000;
    write(&remote, &there.says("d"));
    assert_eq!(sorted(&read_all(&mut rig, 4)), "a b c d");
    rig.stop();
    write(&rig.path("remote-idle.journal"), &Boot::new(6, -30).says("e"));
    assert_eq!((sorted(&read_all(&mut rig, 5)).as_str(), rig.losses()), ("a b c d e", vec![]));
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn a_position_of_the_first_release_in_a_journal_that_is_ahead_costs_this_host_no_entry() {
    let (mut rig, system) = journal();
    let at = |id, seconds_ahead: u64| Boot { id, began: custos_host::now().0 + seconds_ahead * 1_000_000, uptime: 0 };
    write(&system, &Boot::new(1, 0).says("x"));
    write(&rig.path("remote-a.journal"), &at(2, 3600).says("x"));
    save_as_first_release(&mut rig);
    write(&system, &at(3, 0).says("a b"));
    assert_eq!((read_all(&mut rig, 2).as_str(), rig.losses()), ("a b", vec![]));
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn a_position_of_the_first_release_whose_entry_is_gone_is_a_drop_with_its_count() {
    let (mut rig, system) = journal();
    let mut boot = Boot::new(1, 0);
    write(&system, &boot.says("x"));
    save_as_first_release(&mut rig);
    write(&system, &boot.says("x x"));
    fs::remove_file(rotate(&system)).unwrap();
    write(&system, &boot.says("a"));
    assert_eq!(read_all(&mut rig, 1), "a");
    assert_losses(&mut rig, &[Some(2)]);
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn a_hundred_machines_take_a_dozen_processes_and_a_few_are_followed() {
    let (mut rig, _) = journal();
    let children = || fs::read_to_string("/proc/thread-self/children").unwrap();
    let mut boots: Vec<_> = (1..=100).map(|id| Boot::new(id, (id as i64 * 37) % 600)).collect();
    for (round, machines) in [(1, 100), (2, 20)] {
        for (id, boot) in boots.iter_mut().enumerate().take(machines) {
            write(&rig.path(&format!("remote-{id}.journal")), &boot.says(&format!("{id}-{round}")));
        }
        rig.read_until(|rig| {
            assert!(children().split_whitespace().count() <= 12);
            rig.sealed.records.len() >= 100 + (round - 1) * machines
        });
    }
    let expected: Vec<_> = (0..100).map(|id| format!("{id}-1")).chain((0..20).map(|id| format!("{id}-2"))).collect();
    assert_eq!((sorted(&read_all(&mut rig, 120)), rig.losses()), (sorted(&expected.join(" ")), vec![]));
    rig.read_until(|_| children().split_whitespace().count() == 4);
    assert!(rig.sealed.positions.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() < 100 * 160);
}

#[test]
#[ignore = "needs journalctl and systemd-journal-remote"]
fn a_file_that_keeps_growing_takes_no_new_process() {
    let (mut rig, system) = journal();
    let children = || fs::read_to_string("/proc/thread-self/children").unwrap();
    let mut boot = Boot::new(1, 0);
    write(&system, &boot.says("a"));
    let is_following = |pid: &str| {
        fs::read(format!("/proc/{}/cmdline", pid.trim()))
            .is_ok_and(|line| line.escape_ascii().to_string().contains("--follow"))
    };
    rig.read_until(|_| is_following(&children()));
    let follower = children();
    for records in 2..5 {
        write(&system, &boot.says("more"));
        read(&mut rig, records);
    }
    assert_eq!((read_all(&mut rig, 4).as_str(), children()), ("a more more more", follower));
}
