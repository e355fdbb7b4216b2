use std::fs;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use custos_evidence::block::compress;
use custos_evidence::body::Run;
use custos_evidence::envelope::EncryptedBody;
use custos_store::Store;
use custos_testkit::{TIME, name};

use crate::support::harness::{Killed, Mesh, NODES, QUICK, audit_log, files_under, wait_for, wait_until};
use crate::support::intruder::{StolenState, rewrite};

/// While a file called `full` exists, the daemon's positioned writes fail. A real full disk would take root.
pub(crate) const FULL_DISK: &str = r#"
    #define _GNU_SOURCE
    #include <errno.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    ssize_t pwrite64(int file, const void *bytes, size_t size, off64_t offset) {
        if (access("full", F_OK) != 0) return syscall(SYS_pwrite64, file, bytes, size, offset);
        errno = ENOSPC;
        return -1;
    }"#;

#[test]
fn a_full_disk_holds_up_a_start_and_a_feed_and_loses_nothing() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.start("n1");
    mesh.feed("n1", "audit", b"before\n", "");
    mesh.kill("n1");
    let [segment] = files_under(&mesh.path("n1/log")).try_into().unwrap();
    let bytes = fs::read(&segment).unwrap();
    fs::write(segment, &bytes[..bytes.len() - 1]).unwrap();

    fs::write(mesh.path("full"), "").unwrap();
    mesh.spawn("n1", Some(FULL_DISK));
    wait_until("it waits", || mesh.said("n1").contains("cannot start until there is room"));
    fs::remove_file(mesh.path("full")).unwrap();
    mesh.wait_for_daemon("n1");
    mesh.start_all(&NODES[..3]);
    mesh.wait_until_settled("n1");

    fs::write(mesh.path("full"), "").unwrap();
    fs::write(mesh.path("input"), "during\n").unwrap();
    let mut feed = Killed(
        mesh.command("custos-node feed --dir n1 --source audit --wait replicated input")
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    wait_until("it says why it waits", || mesh.status("n1")["commit_error"].is_string());
    mesh.wait_for_audits("n1", 2);
    assert_eq!((feed.0.try_wait().unwrap(), mesh.status("n1")["pending_records"].take()), (None, 1.into()));
    fs::remove_file(mesh.path("full")).unwrap();
    assert!(wait_for("the feed ends", || feed.0.try_wait().unwrap()).success());
    mesh.wait_until_settled("n1");
    assert_eq!(mesh.lasting_alerts(), ["unclean-restart n1"]);
    mesh.kill("n1");
    assert_eq!(mesh.fetch("n1", "audit", 0).stdout, b"before\nduring\n");
}

#[test]
fn twenty_clean_restarts_raise_nothing() {
    let mut mesh = Mesh::running(QUICK, &NODES[..4]);
    let mut fed = String::new();
    for round in 0..20 {
        let line = format!("round {round}\n");
        mesh.feed("n1", "audit", line.as_bytes(), "");
        fed += &line;
        mesh.stop("n1");
        mesh.start("n1");
    }
    mesh.wait_until_settled("n1");
    mesh.wait_for_audits("n1", 6);
    assert_eq!(mesh.status("n1")["boot"], 21);
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
    mesh.allow_a_long_handover();
    mesh.feed("n1", "audit", b"handed over at the stop\n", "");
    mesh.stop("n1");
    let fetched = mesh.fetch("n1", "audit", 0);
    assert_eq!(String::from_utf8(fetched.stdout).unwrap(), fed + "handed over at the stop\n");
    assert!(fetched.stderr.contains("VERIFIED:"), "{}", fetched.stderr);
}

#[test]
fn twenty_kills_under_load_lose_no_acknowledged_record() {
    let mut mesh = Mesh::running(QUICK, &NODES[..4]);
    let (mut random, mut acknowledged, mut batches) = (fastrand::Rng::with_seed(9), Vec::new(), 0..);
    for _ in 0..20 {
        let feed = |source: &str| mesh.command(&format!("custos-node feed --dir n1 --source {source}"));
        let mut flood = Killed(feed("flood").stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
        let (mut pipe, log) = (flood.0.stdin.take().unwrap(), audit_log());
        let flooder = std::thread::spawn(move || {
            while pipe.write_all(&log[..200_000]).is_ok() {
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        let mut writers: Vec<_> = (0..6).map(|_| feed("audit")).collect();
        let mut write = |writer: &mut std::process::Command| {
            let batch = format!("batch {}\n", batches.next().unwrap()).repeat(50);
            let mut process = writer.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
            let _ = process.stdin.take().unwrap().write_all(batch.as_bytes());
            (batch, process)
        };
        // One acknowledgement first, so that each boot has a start block. The kill then falls among five more.
        let mut first = write(&mut writers[0]);
        assert!(first.1.wait().unwrap().success());
        let mut racing = vec![first];
        for writer in &mut writers[1..] {
            racing.push(write(writer));
            std::thread::sleep(Duration::from_micros(random.u64(..12_000)));
        }
        mesh.kill("n1");
        mesh.start("n1");
        acknowledged.extend(
            racing.into_iter().filter_map(|(batch, mut process)| process.wait().unwrap().success().then_some(batch)),
        );
        drop(flood);
        flooder.join().unwrap();
    }
    mesh.feed("n1", "audit", b"end\n", "--wait replicated");
    mesh.wait_until_settled("n1");
    wait_until("every unresponsive has passed", || {
        mesh.alerts().iter().all(|it| it["kind"] != "unresponsive" || it["state"] == "resolved")
    });
    assert_eq!(mesh.lasting_alerts(), ["unclean-restart n1"; 20]);

    mesh.kill("n1");
    let fetched = mesh.fetch("n1", "audit", 0);
    let log = String::from_utf8(fetched.stdout).unwrap();
    println!(
        "{} of 120 batches acknowledged; {} blocks of recovered records",
        acknowledged.len(),
        fetched.stderr.matches("host's word").count()
    );
    assert!(acknowledged.iter().all(|batch| log.matches(batch).count() == 1));
    assert!(fetched.stderr.contains("VERIFIED WITH CAVEATS"), "{}", fetched.stderr);
}

#[test]
fn a_crash_before_the_commit_point_gives_recovered_records_and_one_after_it_is_repaired() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.start("n1");
    mesh.feed("n1", "audit", b"signed\n", "");
    mesh.kill("n1");
    // The disk as a power loss can leave it: block 2 without its header, and the body of block 3.
    let (mut signed, mut unsigned) = (Vec::new(), vec![0; 32]);
    rewrite(&mesh.path("n1"), "log", "n1", |log| signed = log.pop().unwrap().stored_body);
    Run { source: name("audit"), first_number: 2, time: TIME, lengths: &[9], data: b"unsigned\n" }
        .append_to(&mut unsigned);
    let store = Store::open(&mesh.path("n1")).unwrap();
    let ciphertext =
        StolenState::take(&mesh.path("n1")).body_key.encrypt(compress(&unsigned).unwrap(), [1; 12]).unwrap();
    let unsigned = EncryptedBody { ciphertext: &ciphertext, ..EncryptedBody::decode(&signed).unwrap() }.encode();
    [(2, signed), (3, unsigned)].iter().for_each(|(number, body)| store.log.begin_block(*number, body).unwrap());
    drop(store);
    fs::remove_dir_all(mesh.path("n1/index")).unwrap();

    mesh.start_all(&NODES[..3]);
    mesh.wait_until_settled("n1");
    assert_eq!(mesh.lasting_alerts(), ["unclean-restart n1"]);
    let fetched = mesh.fetch("n1", "audit", 0);
    assert_eq!(fetched.stdout, b"signed\nunsigned\n");
    assert!(
        fetched.stderr.contains("block 3 holds records found unsigned") && !fetched.stderr.contains("VERIFIED:"),
        "{}",
        fetched.stderr
    );
}

/// While a file called `slow` exists, sled does not get past opening its file.
const SLOW_INDEX: &str = r#"
    #define _GNU_SOURCE
    #include <string.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    int open64(const char *path, int flags, int mode) {
        while (strstr(path, "index/db") && access("slow", F_OK) == 0) usleep(10000);
        return syscall(SYS_openat, -100, path, flags, mode);
    }"#;

#[test]
fn a_start_seals_records_without_waiting_for_its_index() {
    let mut mesh = Mesh::running(QUICK, &NODES[..2]);
    mesh.feed("n1", "audit", b"before\n", "");
    mesh.stop("n1");
    fs::write(mesh.path("slow"), "").unwrap();
    mesh.spawn("n1", Some(SLOW_INDEX));
    mesh.wait_for_answer("n1");
    mesh.feed("n1", "audit", b"meanwhile\n", "");
    mesh.expect("custos-node status --dir n1", 0, "being opened");
    fs::remove_file(mesh.path("slow")).unwrap();
    mesh.wait_until_settled("n1");
    mesh.kill("n1");
    assert_eq!(mesh.fetch("n1", "audit", 0).stdout, b"before\nmeanwhile\n");
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
}
