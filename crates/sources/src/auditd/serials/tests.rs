use custos_testkit::{TIME, seeded};
use proptest::prelude::*;

use super::*;

fn record(serial: u32) -> String {
    format!("type=SYSCALL msg=audit(1798194108.708:{serial}): arch=c000003e\n")
}

fn missing(records: impl IntoIterator<Item = String>) -> Vec<u32> {
    let mut serials = Serials::default();
    records.into_iter().for_each(|record| serials.observe(record.as_bytes(), TIME));
    let holes = serials.take_opened_by(u64::MAX);
    holes.iter().flat_map(|hole| (0..hole.count).map(|index| hole.first.wrapping_add(index))).collect()
}

/// Plays words such as `7`, `a:7`, `a:START`, `reload`, `run`, and `later` for a minute that passes.
fn holes_after(script: &str) -> String {
    let (mut serials, mut seconds) = (Serials::default(), 1_798_194_108);
    for word in script.split(' ') {
        let now = Timestamp(seconds * 1_000_000);
        let (node, what) =
            word.split_once(':').map_or((String::new(), word), |(it, rest)| (format!("node={it} "), rest));
        let (kind, serial) = what.parse::<u32>().map_or((format!("DAEMON_{what}"), 9263), |it| ("SYSCALL".into(), it));
        match word {
            "reload" => serials.note_reload(now),
            "run" => serials.begin_run(),
            "later" => seconds += 60,
            _ => serials.observe(format!("{node}type={kind} msg=audit({seconds}.708:{serial}): x\n").as_bytes(), now),
        }
    }
    let describe = |hole: &Hole| format!("{}:{}+{}", hole.name.escape_ascii(), hole.first, hole.count);
    serials.take_opened_by(u64::MAX).iter().map(describe).collect::<Vec<_>>().join(" ")
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn exactly_the_absent_serials_are_missing_in_any_order_and_across_the_wrap(
        start in prop_oneof![0..9u32, u32::MAX - 60..=u32::MAX],
        arrivals in prop::collection::vec(1..60u32, 0..200),
    ) {
        let all = [0].into_iter().chain(arrivals.iter().copied()).chain([60]);
        let absent = (1..60).filter(|step| !arrivals.contains(step)).map(|step| start.wrapping_add(step));
        prop_assert_eq!(missing(all.map(|step| record(start.wrapping_add(step)))), absent.collect::<Vec<_>>());
    }

    #[test]
    fn hosts_that_lose_nothing_raise_nothing_however_their_serials_meet(
        mut next in prop::array::uniform4(1..9u32),
        turns in prop::collection::vec(0..4usize, 0..80),
    ) {
        let words = turns.into_iter().map(|host| {
            next[host] += 1;
            format!("host-{host}:{}", next[host])
        });
        prop_assert_eq!(holes_after(&["later".into()].into_iter().chain(words).collect::<Vec<_>>().join(" ")), "");
    }
}

#[test]
fn only_the_kernels_own_serials_count() {
    let others = [
        "type=DAEMON_ROTATE msg=audit(1.0:9263): op=rotate-logs\n",
        "type=UNKNOWN[1250] msg=audit(1.0:9264): op=new\n",
        "node=elsewhere type=SYSCALL msg=audit(1.0:777): a0=1\n",
        "type=USER msg=audit(1.0:5): msg='type=USER msg=audit(1.0:9999):'\n",
        "type=SYSCALL msg=audit(1.0:99999999999): too large\n",
        "\u{1d}not a record msg=audit(1.0:500):",
    ];
    assert_eq!(missing([record(5)].into_iter().chain(others.map(String::from)).chain([record(7)])), [6]);
}

#[test]
fn a_restart_of_auditd_excuses_one_serial_and_no_more() {
    assert_eq!(holes_after("1 START 3 5 START 8"), ":4+1 :6+2");
}

#[test]
fn a_host_that_gains_loses_or_changes_its_name_shows_its_gaps_and_no_others() {
    for (script, holes) in [
        ("1 2 a:3 a:100", "a:4+96"),
        ("a:1 a:2 3 100", ":4+96"),
        ("1 2 reload a:100", "a:3+97"),
        ("1 reload 2 later a:100", "a:3+97"),
        ("a:1 a:2 100", ":3+97"),
        ("a:1 a:2 reload b:2 b:9", "b:3+6"),
        ("a:1 a:2 run b:START b:9", "b:3+6"),
        ("a:1 a:2 run b:START b:4", ""),
        ("1 2 a:3 a:4 5 a:6", ""),
        ("1 2 a:3 a:4 9", ":5+4"),
        ("1 2 4 reload a:3 a:5", ""),
    ] {
        assert_eq!(holes_after(script), holes, "{script}");
    }
}

#[test]
fn other_hosts_show_their_gaps_and_raise_nothing_false() {
    for (script, holes) in [
        ("1 a:700 b:50 2 a:702 b:51 4", "a:701+1 :3+1"),
        ("1 2 a:700 a:701", ""),
        ("1 5 a:2 a:3 a:4", ":2+3"),
        ("1 2 reload ACCEPT a:700", ""),
        ("1 reload later 2 a:700", ""),
        ("1 a:50 reload b:700 2", ""),
        ("1 run a:700 2", ""),
        ("1 a:50 a:START a:300 a:301", ""),
        ("1 a:700 a:START a:5 a:8", "a:6+2"),
        ("1 a:700 later a:5 a:8", "a:6+2"),
        ("1 a:700 a:701 a:650 a:702", ""),
    ] {
        assert_eq!(holes_after(script), holes, "{script}");
    }
}

#[test]
fn names_past_the_limit_are_not_counted_until_others_fall_silent() {
    let crowd = (0..MAX_NAMES + 50).map(|host| format!("host-{host}:700")).collect::<Vec<_>>().join(" ");
    let gaps = "3 host-0:702 late:10 late:12";
    assert_eq!(holes_after(&format!("1 {crowd} {gaps}")), ":2+1 host-0:701+1");
    assert_eq!(holes_after(&format!("1 {crowd} {}{gaps}", "later ".repeat(61))), ":2+1 host-0:701+1 late:11+1");
}

#[test]
fn an_excuse_covers_one_hole_that_follows_an_event_of_its_time() {
    let now = TIME.0 / 1_000_000;
    for (events_until, expires_at, holes) in [(1_798_194_108, now, 1), (1_798_194_107, now, 2), (u64::MAX, now - 1, 2)]
    {
        let mut serials = Serials::default();
        serials.excuse(Excuse { events_from: 0, events_until, expires_at });
        [1, 5, 9].into_iter().for_each(|serial| serials.observe(record(serial).as_bytes(), TIME));
        assert_eq!(serials.holes.len(), holes);
    }
}

#[test]
fn a_hole_is_given_up_after_many_records_and_memory_stays_bounded() {
    let mut serials = Serials::default();
    for serial in [1].into_iter().chain(3..PATIENCE_RECORDS as u32 + 3) {
        serials.observe(record(serial).as_bytes(), TIME);
        assert_eq!(serials.take_overdue(), []);
    }
    serials.observe(record(3).as_bytes(), TIME);
    assert_eq!(serials.take_overdue().iter().map(|hole| (hole.first, hole.count)).collect::<Vec<_>>(), [(2, 1)]);
    (0..5000).for_each(|step| serials.observe(record(100_000 + 2 * step).as_bytes(), TIME));
    assert_eq!((serials.take_overdue().len(), serials.holes.len()), (5000 - MAX_HOLES, MAX_HOLES));
}
