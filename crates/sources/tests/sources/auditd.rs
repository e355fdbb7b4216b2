use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use custos_sources::auditd::{POSITION_KEY, PluginHost, run_plugin};

use crate::rig::Rig;

struct Host {
    spool: PathBuf,
    limit: u64,
    was_reloaded: Arc<AtomicBool>,
    state_report: Option<File>,
}

impl PluginHost for Host {
    fn spool(&self) -> anyhow::Result<PathBuf> {
        Ok(self.spool.clone())
    }

    fn limit(&self) -> u64 {
        self.limit
    }

    fn warn(&self, _: &str) {}

    fn take_reload(&self) -> bool {
        self.was_reloaded.swap(false, Ordering::SeqCst)
    }

    fn state_report(&self) -> Option<&File> {
        self.state_report.as_ref()
    }
}

struct Plugin {
    input: UnixStream,
    was_reloaded: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Plugin {
    fn start(rig: &Rig, limit: u64) -> Self {
        let (input, far_end) = UnixStream::pair().unwrap();
        let was_reloaded = Arc::default();
        let state_report = File::open(rig.path("auditd.state")).ok();
        let host = Host { spool: rig.path("spool"), limit, was_reloaded: Arc::clone(&was_reloaded), state_report };
        let run = move || run_plugin(far_end, UnixStream::pair().as_ref().unwrap().0.as_fd(), &host).unwrap();
        Self { input, was_reloaded, thread: thread::spawn(run) }
    }

    fn send(mut self, serials: Range<u32>) -> Self {
        self.input.write_all(records(serials).as_bytes()).unwrap();
        self
    }

    fn send_as(mut self, name: &str, serials: Range<u32>) -> Self {
        for serial in serials {
            self.input.write_all(format!("node={name} {}", records(serial..serial + 1)).as_bytes()).unwrap();
        }
        self
    }

    fn end(self) {
        drop(self.input);
        self.thread.join().unwrap();
    }
}

const ROOMY: u64 = 256 << 20;
const TIGHT: u64 = 1 << 20;
/// A drop that must not come gives nothing to wait for.
const LONGER_THAN_A_NOTICE_WAITS: Duration = Duration::from_secs(9);

fn records(serials: Range<u32>) -> String {
    let padding = "x".repeat(400);
    serials
        .map(|serial| format!("type=SYSCALL msg=audit(1798194108.708:{serial}): {padding}\u{1d}UID=\"root\"\n"))
        .collect()
}

fn segments(rig: &Rig) -> Vec<PathBuf> {
    let files = fs::read_dir(rig.path("spool")).unwrap().map(|entry| entry.unwrap().path());
    let mut segments: Vec<_> = files.filter(|path| path.extension().is_some()).collect();
    segments.sort();
    segments
}

fn accounted_for(rig: &Rig) -> u64 {
    rig.sealed.records.len() as u64 + rig.losses().iter().filter_map(|(_, records)| *records).sum::<u64>()
}

#[test]
fn the_spool_outlasts_restarts_and_crashes_on_both_sides_and_is_emptied_only_by_commits() {
    let mut rig = Rig::new("kind = 'auditd'");
    Plugin::start(&rig, ROOMY).send(1..20_000).end();
    rig.read();
    assert_eq!(segments(&rig).len(), 3);
    rig.crash();

    let old = Plugin::start(&rig, ROOMY).send(20_000..20_100);
    rig.read_until(|rig| rig.sealed.records.len() == 20_099);
    rig.commit();
    // At an upgrade, auditd starts the new plugin while the old one still holds the spool.
    let new = Plugin::start(&rig, ROOMY).send(20_200..30_000);
    old.send(20_100..20_200).end();
    rig.read_until(|rig| rig.sealed.records.len() > 25_000);
    rig.crash();
    new.end();
    rig.read();
    assert!(rig.text() == records(1..30_000) && rig.losses().is_empty());
    rig.commit();
    rig.read();
    assert_eq!(segments(&rig).len(), 1);
}

#[test]
fn a_full_spool_never_stalls_the_input_and_every_drop_is_counted_exactly() {
    let (mut rig, mut plugin) = (Rig::new("kind = 'auditd'"), None);
    for round in 0..3 {
        // It is more than spool and memory hold, and nobody reads meanwhile.
        let sent = (round + 1) * 100_000;
        plugin = Some(plugin.unwrap_or_else(|| Plugin::start(&rig, TIGHT)).send(sent - 100_000..sent));
        assert!(segments(&rig).iter().map(|path| path.metadata().unwrap().len()).sum::<u64>() <= TIGHT);
        if let Some(last) = plugin.take_if(|_| round == 2) {
            last.end();
        }
        let drops_before = rig.losses().len();
        while accounted_for(&rig) < u64::from(sent) {
            rig.read();
            rig.sealed.committed = u64::MAX;
        }
        assert!(accounted_for(&rig) == u64::from(sent) && rig.losses().len() > drops_before);
    }
    assert!(rig.text().starts_with(&records(0..1000)) && rig.losses().iter().all(|(cause, _)| *cause == "spool-full"));
}

#[test]
fn records_that_were_removed_from_the_spool_or_damaged_in_it_are_counted() {
    let mut rig = Rig::new("kind = 'auditd'");
    Plugin::start(&rig, ROOMY).send(0..40_000).end();
    let [_, removed, damaged, ..] = &segments(&rig)[..] else { panic!() };
    fs::remove_file(removed).unwrap();
    let mut bytes = fs::read(damaged).unwrap();
    bytes[2_000_000] ^= 1;
    fs::write(damaged, bytes).unwrap();
    rig.read();
    assert_eq!((accounted_for(&rig), rig.losses().len()), (40_000, 2));
    assert!(rig.text().ends_with(&records(39_000..40_000)));
}

/// In one step, since the plugin would put new files in a folder that is being emptied.
fn remove_spool(rig: &Rig) {
    fs::rename(rig.path("spool"), rig.path("removed")).unwrap();
    fs::remove_dir_all(rig.path("removed")).unwrap();
}

#[test]
fn a_spool_that_is_removed_is_a_gap_and_is_made_anew() {
    let mut rig = Rig::new("kind = 'auditd'");
    let plugin = Plugin::start(&rig, ROOMY).send(0..10);
    rig.read_until(|rig| rig.sealed.records.len() == 10);
    remove_spool(&rig);
    plugin.send(10..15).end();
    rig.read_until(|rig| rig.sealed.records.len() == 15);
    assert_eq!((rig.text(), rig.losses()), (records(0..15), vec![("spool-lost", None)]));
}

#[test]
fn numbers_that_a_power_loss_set_back_hide_no_record() {
    let mut rig = Rig::new("kind = 'auditd'");
    let plugin = Plugin::start(&rig, ROOMY).send(0..10);
    rig.read_until(|rig| rig.sealed.records.len() == 10);
    let synced = [rig.path("spool/tally"), segments(&rig).remove(0)].map(|path| (fs::read(&path).unwrap(), path));
    plugin.send(10..50).end();
    rig.read();
    rig.stop();
    synced.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    Plugin::start(&rig, ROOMY).send(50..60).end();
    rig.read();
    assert_eq!((rig.text(), rig.losses()), (records(0..60), vec![]));
}

#[test]
fn a_serial_that_never_comes_is_a_gap_even_across_restarts_and_a_late_one_is_none() {
    let mut rig = Rig::new("kind = 'auditd'");
    Plugin::start(&rig, ROOMY).send(1..5).send(6..9).end();
    rig.read();
    rig.stop();
    Plugin::start(&rig, ROOMY).send(5..6).send(12..14).end();
    rig.read_until(|rig| !rig.losses().is_empty());
    assert_eq!(rig.losses(), [("serial-gap", Some(3))]);
    assert!(rig.sealed.losses[0].detail.contains("serial 9-11;"));
}

#[test]
fn a_real_capture_raises_no_false_alarm() {
    let capture = zstd::decode_all(include_bytes!("../../../admin/data/audit-enriched.log.zst").as_slice()).unwrap();
    let mut rig = Rig::new("kind = 'auditd'");
    let mut plugin = Plugin::start(&rig, ROOMY);
    plugin.input.write_all(&capture).unwrap();
    let last = capture
        .rsplit(|byte| *byte == b'\n')
        .filter_map(|line| str::from_utf8(line).ok())
        .find(|line| line.starts_with("type=SYSCALL"));
    let serial: u32 = last.unwrap().split([':', ')']).nth(1).unwrap().parse().unwrap();
    // One true gap at the end shows that the reader has judged all before it.
    plugin.send(serial + 1..serial + 99).send(serial + 100..serial + 101).end();
    rig.read_until(|rig| !rig.losses().is_empty());
    assert_eq!(rig.losses(), [("serial-gap", Some(1))], "{:?}", rig.sealed.losses);
    assert!(rig.sealed.records.concat().starts_with(&capture));
}

#[test]
fn while_both_run_records_come_though_the_spool_takes_none_and_each_comes_once() {
    let (mut rig, mut sent) = (Rig::new("kind = 'auditd'"), 0);
    let mut plugin = Plugin::start(&rig, TIGHT);
    // Nothing is committed, so the spool is full after 2,200 records.
    while sent < 6000 {
        plugin = plugin.send(sent..sent + 20);
        sent += 20;
        rig.read_until(|rig| rig.sealed.records.len() == sent as usize);
    }
    assert!(segments(&rig).iter().map(|path| path.metadata().unwrap().len()).sum::<u64>() <= TIGHT);
    // The plugin still has most of them in memory, and will write them in a new spool.
    remove_spool(&rig);
    rig.sealed.committed = u64::MAX;
    plugin = plugin.send(6000..6010);
    rig.read_until(|rig| rig.losses().len() == 1 && rig.sealed.records.len() == 6010);
    // More than the socket holds, so the reader has to go by the spool and come back.
    plugin = plugin.send(6010..30_000);
    rig.read_until(|rig| rig.sealed.records.len() == 30_000 && segments(rig).len() == 1);
    plugin.end();
    rig.read();
    assert!(rig.text() == records(0..30_000) && rig.losses() == [("spool-lost", None)]);
}

#[test]
fn a_gap_shows_under_a_name_that_this_host_has_just_got() {
    let mut rig = Rig::new("kind = 'auditd'");
    Plugin::start(&rig, ROOMY).send(1..3).send_as("web-1", 3..4).send_as("web-1", 100..101).end();
    rig.read_until(|rig| !rig.losses().is_empty());
    assert_eq!(rig.losses(), [("serial-gap", Some(96))]);
    assert!(rig.sealed.losses[0].detail.contains("serial 4-99 of web-1;"));
}

#[test]
fn a_gap_right_at_a_reload_that_changes_the_name_shows_by_the_socket_and_by_the_spool() {
    let mut rig = Rig::new("kind = 'auditd'");
    let mut plugin = Plugin::start(&rig, ROOMY);
    for serial in 1..20 {
        plugin = plugin.send(serial..serial + 1);
        rig.read_until(|rig| rig.sealed.records.len() == serial as usize);
    }
    rig.commit();
    plugin.was_reloaded.store(true, Ordering::SeqCst);
    plugin.send_as("web-1", 100..102).end();
    for _ in ["running", "after a crash"] {
        rig.read_until(|rig| !rig.losses().is_empty());
        assert_eq!((rig.sealed.records.len(), rig.losses()), (21, vec![("serial-gap", Some(80))]));
        rig.crash();
    }
}

#[test]
fn a_committed_record_leaves_the_spool_though_it_came_by_the_socket_too() {
    let mut rig = Rig::new("kind = 'auditd'");
    fs::create_dir(rig.path("spool")).unwrap();
    rig.read();
    // The first record of a run is always taken from the spool, and then met again on the socket.
    let plugin = Plugin::start(&rig, ROOMY);
    rig.read_until(|rig| fs::metadata(rig.path("spool/tally")).is_ok_and(|tally| tally.len() > 0));
    // Time to connect. Without it the test would only be weaker.
    thread::sleep(Duration::from_millis(200));
    let plugin = plugin.send(1..2);
    rig.read_until(|rig| rig.sealed.records.len() == 1);
    rig.read();
    rig.commit();
    let has_no_record = |path: &PathBuf| !fs::metadata(path).is_ok_and(|it| it.len() > records(1..2).len() as u64);
    let began = Instant::now();
    while !segments(&rig).iter().all(has_no_record) {
        assert!(began.elapsed() < Duration::from_secs(60), "it is still there");
        thread::sleep(Duration::from_millis(5));
        rig.read();
        rig.commit();
    }
    plugin.end();
}

#[test]
fn a_position_of_the_first_release_goes_on_with_its_serials() {
    let mut rig = Rig::new("kind = 'auditd'");
    Plugin::start(&rig, ROOMY).send(1..5).end();
    rig.read();
    rig.stop();
    // The spool, the run, the next record and the boot are saved as they were, after a version and a layout.
    let saved = &rig.sealed.positions[POSITION_KEY][2..];
    let end_of_number = |start: usize| start + saved[start..].iter().position(|byte| *byte < 0x80).unwrap() + 1;
    let place = &saved[..end_of_number(end_of_number(end_of_number(1))) + 16];
    // The highest serial is 4, there is no name, 4 records were seen, and serial 2 is awaited.
    let old = [&[1], place, &[1, 4, 0, 1, 0, 4, 1, 2, 1, 3]].concat();
    rig.sealed.positions.insert(POSITION_KEY.into(), old);
    Plugin::start(&rig, ROOMY).send(8..9).end();
    rig.read_until(|rig| !rig.losses().is_empty());
    assert_eq!((rig.text(), rig.losses()), (records(1..5) + &records(8..9), vec![("serial-gap", Some(4))]));
}

fn write_state_report(rig: &Rig, overflow: &str) {
    let report = format!(
        "audit version = 3.0.9\ncurrent plugin queue depth = 0\nplugin queue size = 2000\n\
         plugin queue overflow detected = {overflow}\nplugin queueing suspended = no\n"
    );
    fs::write(rig.path("auditd.state"), report).unwrap();
}

#[test]
fn an_overflow_in_the_state_report_is_one_drop_through_later_reports_and_restarts() {
    let mut rig = Rig::new("kind = 'auditd'");
    write_state_report(&rig, "no");
    let plugin = Plugin::start(&rig, ROOMY).send(1..5);
    rig.read_until(|rig| rig.sealed.records.len() == 4);
    write_state_report(&rig, "yes");
    rig.read_until(|rig| !rig.losses().is_empty());
    assert_eq!(rig.losses(), [("queue-overflow", None)]);
    rig.stop();
    plugin.end();

    write_state_report(&rig, "yes");
    Plugin::start(&rig, ROOMY).send(5..9).end();
    let began = Instant::now();
    rig.read_until(|_| began.elapsed() > LONGER_THAN_A_NOTICE_WAITS);
    assert_eq!((rig.text(), rig.losses()), (records(1..9), vec![("queue-overflow", None)]));
}

#[test]
fn an_overflow_that_shows_as_a_gap_is_no_second_drop() {
    let mut rig = Rig::new("kind = 'auditd'");
    write_state_report(&rig, "");
    let plugin = Plugin::start(&rig, ROOMY).send(1..5).send(50..55);
    write_state_report(&rig, "yes");
    plugin.end();
    assert!(rig.path("spool/overflow").exists());
    let began = Instant::now();
    rig.read_until(|rig| !rig.losses().is_empty() && began.elapsed() > LONGER_THAN_A_NOTICE_WAITS);
    assert_eq!(rig.losses(), [("serial-gap", Some(45))]);
}
