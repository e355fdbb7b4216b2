//! Files that are edited, and rotations that must not be taken for that.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use super::{expect, source};
use crate::rig::Rig;
use crate::rotations::wait_for_the_next_tick;

type Save = fn(&Rig, &str);

const SED: Save = |rig, text| {
    rig.append("sed0x1", text);
    rig.rename("sed0x1", "app.log");
};
const SED_WITH_BACKUP: Save = |rig, text| {
    rig.append("sed0x1", text);
    rig.rename("app.log", "app.log.bak");
    rig.rename("sed0x1", "app.log");
};
const EDITOR: Save = |rig, text| {
    rig.rename("app.log", "app.log~");
    rig.append("app.log", text);
    fs::remove_file(rig.path("app.log~")).unwrap();
};
const CAT: Save = |rig, text| fs::write(rig.path("app.log"), text).unwrap();
const COPY_AND_CAT: Save = |rig, text| {
    fs::copy(rig.path("app.log"), rig.path("app.log.orig")).unwrap();
    CAT(rig, text);
};
const SAVES: [Save; 5] = [SED, SED_WITH_BACKUP, EDITOR, CAT, COPY_AND_CAT];

fn plain(lines: std::ops::Range<usize>) -> String {
    lines.map(|number| format!("line {number}\n")).collect()
}

fn timed(lines: std::ops::Range<usize>) -> String {
    lines.map(|it| format!("Dec 29 04:{:02}:{:02} web sshd[7]: line {it}\n", it / 60 % 60, it % 60)).collect()
}

fn having_sealed(text: &str) -> Rig {
    let mut rig = source("app.log");
    rig.append("app.log", text);
    rig.read();
    wait_for_the_next_tick();
    rig
}

fn rewrites(rig: &Rig) -> usize {
    rig.sealed.replacements.iter().filter(|it| it.rewritten).count()
}

/// The reader waits a second for a file to be complete, so the cases run side by side.
fn for_each<T: Send>(cases: impl IntoIterator<Item = T>, play: impl Fn(T) + Sync) {
    let cases = Vec::from_iter(cases.into_iter().enumerate());
    std::thread::scope(|scope| {
        for (index, case) in cases {
            std::thread::Builder::new().name(format!("case {index}")).spawn_scoped(scope, || play(case)).unwrap();
        }
    });
}

fn up_and_down<T: Copy>(cases: impl IntoIterator<Item = T>) -> impl Iterator<Item = (T, bool)> {
    cases.into_iter().flat_map(|case| [(case, false), (case, true)])
}

#[test]
fn every_way_to_save_an_edit_is_a_rewrite() {
    let large = timed(0..20_000);
    for (old, new) in [
        (plain(0..5), plain(0..5).replace("line 1", "forged").replace("line 3\n", "")),
        (plain(0..19), plain(0..18)),
        (plain(0..19), plain(1..19)),
        (timed(0..2), timed(0..1)),
        (timed(0..500), timed(490..500)),
        (large.clone(), large.replace("line 10001\n", "line 10010\n")),
    ] {
        for_each(up_and_down(SAVES), |(save, is_down)| {
            let mut rig = having_sealed(&old);
            is_down.then(|| rig.stop());
            save(&rig, &new);
            rig.read_until(|rig| rewrites(rig) > 0);
            rig.append("app.log", "later\n");
            rig.read_until(|rig| rig.sealed.records.last().unwrap() == b"later\n");
            rig.stop();
            rig.read();
            let [replacement] = rig.sealed.replacements.as_slice() else { panic!("{:?}", rig.sealed.replacements) };
            assert!(replacement.file.ends_with("/app.log") && replacement.sealed_lines == old.lines().count() as u64);
            let again = if replacement.new_lines == 0 { "" } else { &new };
            assert!(rig.text() == [&old, again, "later\n"].concat());
            assert_eq!(replacement.new_lines, again.lines().count() as u64);
        });
    }
}

#[test]
fn an_edit_of_every_line_is_known_by_the_rename() {
    for new in [plain(0..5).to_uppercase(), String::new()] {
        let mut rig = having_sealed(&plain(0..5));
        SED(&rig, &new);
        rig.read_until(|rig| rewrites(rig) == 1);
    }
}

#[test]
fn after_a_reboot_a_lost_end_is_a_gap_and_an_edit_is_still_a_rewrite() {
    let (cut, edited) = (timed(0..90), timed(0..100).replace("line 2\n", "forged\n"));
    let padded = cut.clone() + &"\0".repeat(timed(90..100).len());
    for_each([(cut, 0), (padded, 0), (edited, 1)], |(text, expected)| {
        let mut rig = having_sealed(&timed(0..100));
        rig.stop();
        let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap();
        let notes = rig.sealed.positions.values_mut().find(|saved| saved.ends_with(&boot)).unwrap();
        *notes.last_mut().unwrap() = b'x';
        CAT(&rig, &text);
        rig.append("app.log", timed(100..101));
        rig.read_until(|rig| !rig.sealed.replacements.is_empty());
        assert_eq!((rewrites(&rig), rig.losses()), (expected, vec![("file-lost", None)]));
    });
}

#[test]
fn a_logger_that_goes_on_in_the_replaced_file_is_followed_past_any_pause() {
    let mut rig = having_sealed(&timed(0..5));
    let mut logger = File::options().append(true).open(rig.path("app.log")).unwrap();
    SED(&rig, &timed(0..5));
    rig.read_until(|rig| !rig.sealed.replacements.is_empty());
    // Any other removed file is let go after ten quiet seconds.
    let began = std::time::Instant::now();
    rig.read_until(|_| began.elapsed().as_millis() > 10_500);
    std::io::Write::write_all(&mut logger, timed(5..6).as_bytes()).unwrap();
    expect_text(&mut rig, &timed(0..6));
}

#[test]
fn an_overwrite_in_the_middle_is_found_while_the_file_grows_with_its_time_set_back_and_after_a_rotation() {
    for_each(up_and_down(["grows", "time", "rotated"]), |(then, is_down)| {
        let mut rig = having_sealed(&plain(0..100_000));
        is_down.then(|| rig.stop());
        let file = File::options().write(true).open(rig.path("app.log")).unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(b"X", 500_001).unwrap();
        match then {
            "grows" => rig.append("app.log", "more\n"),
            "time" => file.set_modified(modified).unwrap(),
            _ => rig.rename("app.log", "app.log.1"),
        }
        rig.read_until(|rig| rewrites(rig) == 1);
        wait_for_the_next_tick();
        file.write_all_at(b"X", 600_001).unwrap();
        rig.read_until(|rig| rewrites(rig) == 2);
        assert_eq!(rig.losses(), []);
    });
}

#[test]
fn a_file_that_is_cut_short_is_a_rewrite() {
    for_each(up_and_down([plain, timed]), |(lines, is_down)| {
        let mut rig = having_sealed(&lines(0..1000));
        is_down.then(|| rig.stop());
        File::options().write(true).open(rig.path("app.log")).unwrap().set_len(lines(0..300).len() as u64).unwrap();
        rig.read_until(|rig| rewrites(rig) == 1);
    });
}

#[test]
fn an_edit_of_the_newest_rotated_copy_is_a_rewrite() {
    for_each([false, true], |is_down| {
        let mut rig = having_sealed(&timed(0..50));
        rig.rename("app.log", "app.log.1");
        rig.append("app.log", timed(50..51));
        expect(&mut rig, &timed(0..51), &[]);
        is_down.then(|| rig.stop());
        wait_for_the_next_tick();
        rig.append("sed0x1", timed(0..49));
        rig.rename("sed0x1", "app.log.1");
        rig.read_until(|rig| rewrites(rig) == 1);
        assert!(rig.sealed.replacements[0].file.ends_with("/app.log.1"));
        rig.rename("app.log.1", "app.log.2");
        rig.rename("app.log", "app.log.1");
        rig.append("app.log", timed(51..52));
        expect_text(&mut rig, &timed(0..52));
        assert_eq!((rewrites(&rig), rig.losses()), (1, vec![]));
    });
}

fn expect_text(rig: &mut Rig, text: &str) {
    rig.read_until(|rig| rig.text().len() >= text.len());
    assert_eq!(rig.text(), text);
}

#[test]
fn a_replacement_with_all_sealed_lines_is_no_rewrite_and_is_read_on() {
    for_each(up_and_down(SAVES), |(save, is_down)| {
        let mut rig = having_sealed(&timed(0..5));
        is_down.then(|| rig.stop());
        save(&rig, &timed(0..6));
        expect(&mut rig, &timed(0..6), &[]);
    });
}

#[test]
fn half_of_a_file_that_is_being_saved_is_not_judged() {
    let mut rig = having_sealed(&timed(0..100));
    EDITOR(&rig, &timed(0..50));
    // A file with a time ahead is not quiet, so the reader waits as long as it ever does.
    let soon = std::time::SystemTime::now() + std::time::Duration::from_secs(3600);
    File::open(rig.path("app.log")).unwrap().set_modified(soon).unwrap();
    rig.read();
    rig.append("app.log", timed(50..101));
    expect(&mut rig, &timed(0..101), &[]);
    assert_eq!(rig.sealed.replacements.len(), 1);
}

#[test]
fn rotations_that_keep_no_copy_are_no_rewrites_though_banners_and_repeated_lines_return() {
    const REMOVE: Save = |rig, text| {
        fs::remove_file(rig.path("app.log")).unwrap();
        rig.append("app.log", text);
    };
    const MOVE_AWAY: Save = |rig, text| {
        fs::create_dir(rig.path("old")).unwrap();
        rig.rename("app.log", "old/first");
        rig.append("new", text);
        rig.rename("new", "app.log");
    };
    const BUILT: &str = "Server 1.0, built on Jan 5 2026 at 12:34:56\n";
    let w3c = "#Software: web\n#Version: 1.0\n#Date: 2026-12-29 04:00:00\n#Fields: time text\n";
    let texts = [
        (plain(0..5), plain(5..10)),
        (timed(0..500), timed(500..1000)),
        (w3c.to_owned() + &timed(0..1), w3c.to_owned() + &timed(1..2)),
        ("time,text\n".to_owned() + &plain(0..1), "time,text\n".to_owned() + &plain(1..2)),
        ("Server 1.0\nready\n".to_owned() + &timed(0..9), "Server 1.0\nready\n".to_owned() + &timed(9..12)),
        (BUILT.to_owned() + &timed(0..9), BUILT.to_owned() + &timed(9..12)),
        (timed(0..40), timed(39..60)),
        ("tick\n".repeat(900) + "tock\n", "tick\n".repeat(400)),
    ];
    let cases = texts.iter().flat_map(|texts| [CAT, REMOVE, MOVE_AWAY].map(|rotate| (texts, rotate)));
    for_each(up_and_down(cases), |(((old, new), rotate), is_down)| {
        let mut rig = having_sealed(old);
        is_down.then(|| rig.stop());
        rotate(&rig, new);
        expect_text(&mut rig, &[old.as_str(), new].concat());
        assert_eq!(rewrites(&rig), 0);
    });
}

#[test]
fn an_emptied_file_is_a_gap_and_a_replacement() {
    let mut rig = having_sealed(&timed(0..5));
    CAT(&rig, "");
    rig.read_until(|rig| !rig.sealed.replacements.is_empty());
    rig.append("app.log", timed(5..6));
    expect(&mut rig, &timed(0..6), &["file-lost"]);
    assert_eq!(rig.sealed.replacements.len(), 1);
}

#[test]
fn lines_from_before_the_source_began_were_not_sealed() {
    for (new, expected) in [(timed(1..20), 0), (timed(0..19), 1)] {
        let mut rig = Rig::new("kind = 'file'\npaths = ['DIR/app.log']\nfrom = 'now'");
        rig.append("app.log", timed(0..10));
        rig.read();
        rig.append("app.log", timed(10..20));
        rig.read();
        SED(&rig, &new);
        rig.read_until(|rig| !rig.sealed.replacements.is_empty());
        assert_eq!(rewrites(&rig), expected);
    }
}

#[test]
fn a_position_of_release_0_1_opens_and_its_text_is_guarded_from_then_on() {
    /// After "line 0" to "line 299".
    const SAVED: &str = "01a480e204c99ccdd906e9afdeb8019e14306c696e6520300a6c696e6520310a6c696e6520320a6c696e6520330a6c696e6\
                         520340a6c696e6520350a6c696e6520360b386c859b865da5a863e4530bcc002c53d1407f4e704dc700000000";
    let mut rig = source("app.log");
    rig.append("app.log", plain(0..301));
    let key = [b"file:", rig.path("app.log").as_os_str().as_encoded_bytes()].concat();
    rig.sealed.positions.insert(key, hex::decode(SAVED).unwrap());
    expect(&mut rig, "line 300\n", &[]);
    wait_for_the_next_tick();
    File::options().write(true).open(rig.path("app.log")).unwrap().write_all_at(b"X", 1300).unwrap();
    rig.read_until(|rig| rewrites(rig) == 1);
}
