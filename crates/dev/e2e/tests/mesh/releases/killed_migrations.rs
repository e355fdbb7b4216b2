//! A daemon that starts on the folder of release 0.1 is killed at each of its writes in turn, and then started again.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use custos_evidence::audit::Sighting;
use custos_evidence::encoding::encode;
use custos_evidence::{Digest, NodeId};
use rustix::process::Signal;

use super::fixtures::unpack;
use crate::ingest::sources::numbered;
use crate::support::harness::{Mesh, NODES, QUICK, wait_until};
use crate::support::intruder::id;
use crate::support::past::{Past, forged};

const RANGES: u64 = 6000;
const BLOCKS_PER_RANGE: u64 = 25;
const HOLDERS: [[u32; 2]; 3] = [[0, 1], [1, 2], [0, 2]];

/// It counts the calls that change a file under `FOLDER`. At the number in the file `fatal`, it makes half of that write
/// or none of another call, and the process ends.
const KILLER: &str = r#"
    #define _GNU_SOURCE
    #include <fcntl.h>
    #include <signal.h>
    #include <stdio.h>
    #include <string.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    static int calls, fatal;
    __attribute__((constructor)) static void learn(void) { FILE *file = fopen("fatal", "r"); fscanf(file, "%d", &fatal); }
    static int is_fatal(const char *path) { return (FOLDERS) && __atomic_add_fetch(&calls, 1, __ATOMIC_SEQ_CST) == fatal; }
    static int is_fatal_for(int file) {
        char link[32], path[256] = {0};
        snprintf(link, sizeof link, "/proc/self/fd/%d", file);
        return readlink(link, path, sizeof path - 1) > 0 && is_fatal(path);
    }
    #define CALL(is_last, ...) { if (is_last) raise(SIGKILL); return syscall(__VA_ARGS__); }
    ssize_t write(int file, const void *bytes, size_t size)
        CALL(is_fatal_for(file) && syscall(SYS_write, file, bytes, size / 2) >= 0, SYS_write, file, bytes, size)
    ssize_t pwrite64(int file, const void *bytes, size_t size, off64_t at)
        CALL(is_fatal_for(file) && syscall(SYS_pwrite64, file, bytes, size / 2, at) >= 0, SYS_pwrite64, file, bytes, size, at)
    int fsync(int file) CALL(is_fatal_for(file), SYS_fsync, file)
    int fdatasync(int file) CALL(is_fatal_for(file), SYS_fdatasync, file)
    int unlink(const char *path) CALL(is_fatal(path), SYS_unlinkat, AT_FDCWD, path, 0)
"#;

impl Mesh {
    fn copy_folder(&self, from: &str, to: &str) {
        let _ = fs::remove_dir_all(self.path(to));
        assert!(Command::new("cp").args(["-a", from, to]).current_dir(self.path("")).status().unwrap().success());
    }

    /// Gives the number of points at which it was killed. Each run is stopped once `is_done`.
    fn kill_at_every_write(
        &mut self,
        daemon: &str,
        folders: &[&str],
        is_done: impl Fn(&Self) -> bool,
        check: impl Fn(&mut Self),
    ) -> usize {
        let folders = Vec::from_iter(folders.iter().map(|folder| format!("strstr(path, \"{daemon}/{folder}\")")));
        self.copy_folder(daemon, "released");
        for fatal in 1.. {
            self.copy_folder("released", daemon);
            fs::write(self.path("fatal"), fatal.to_string()).unwrap();
            self.spawn(daemon, Some(&KILLER.replace("FOLDERS", &folders.join(" || "))));
            wait_until("it is killed or done", || self.has_ended(daemon).is_some() || is_done(self));
            if self.has_ended(daemon).is_none() {
                self.signal(daemon, Signal::TERM);
            }
            wait_until("it has ended", || self.has_ended(daemon).is_some());
            let was_killed = self.has_ended(daemon).unwrap().code().is_none();
            self.kill(daemon);
            check(self);
            if !was_killed {
                return fatal - 1;
            }
        }
        unreachable!("there are not so many writes")
    }
}

#[test]
#[ignore = "takes minutes; `cargo xtask release-check long` runs it"]
fn long_run_a_node_is_killed_at_every_write_of_its_migration() {
    let mut mesh = unpack("0.1.0-released.tar.zst");
    mesh.ok("custos-node adopt --dir n1");
    let is_done = |mesh: &Mesh| {
        let status =
            serde_json::from_slice::<serde_json::Value>(&mesh.run("custos-node status --dir n1 --json").stdout);
        status.is_ok_and(|status| status["opening_index"] == false && status["pending_records"] == 0)
    };
    let kills = mesh.kill_at_every_write("n1", &["state", "index", "log"], is_done, |mesh| {
        mesh.start("n1");
        mesh.feed("n1", "later", b"a line\n", "");
        assert_eq!([mesh.fetch_text("app"), mesh.fetch_text("later")], [numbered(0..200), "a line\n".into()]);
        mesh.kill("n1");
    });
    println!("The node was killed at {kills} points.");
    assert!(kills > 20);
}

#[test]
#[ignore = "takes minutes; `cargo xtask release-check long` runs it"]
fn long_run_a_collector_is_killed_at_every_write_of_its_migration() {
    let mut mesh = Mesh::enrolled(&format!("{QUICK} --placement first-come --encryption off"), &NODES[..4]);
    write_released_ledger(&mesh);
    let size = |mesh: &Mesh, file: &str| mesh.path("admin/report").join(file).metadata().unwrap().len();
    let answers = |mesh: &Mesh| mesh.run("custos-admin alerts --dir admin").status != Some(2);
    let kills = mesh.kill_at_every_write("admin", &["report"], answers, |mesh| {
        // The first run ends what was cut short, and the second reads the result from the disk.
        for _ in 0..2 {
            mesh.start("admin");
            assert_ranges_are_whole(mesh);
            mesh.stop("admin");
        }
        let history: u64 = (1..=3).map(|stretch| size(mesh, &format!("history/n1@1/{stretch}"))).sum();
        assert!(history < RANGES * 16, "{history}");
    });
    mesh.start("admin");
    wait_until("the ledger is rid of the old ranges", || size(&mesh, "ledger") < 5000);
    println!("The collector was killed at {kills} points.");
    assert!(kills > 20 && !mesh.said("admin").contains("rebuilt"), "{}", mesh.said("admin"));
}

/// In the layout of release 0.1, which the fixtures pin, but with more ranges than any of them has.
fn write_released_ledger(mesh: &Mesh) {
    let head = RANGES * BLOCKS_PER_RANGE;
    let mut past = Past::of(mesh, "n1");
    let header = forged(&past.commit(b"a line\n", custos_host::now()).0, |header| header.number = head);
    let range = |index: u64| {
        let holding = (HOLDERS[index as usize % 3].to_vec(), None::<u8>);
        (index * BLOCKS_PER_RANGE + 1, ((index + 1) * BLOCKS_PER_RANGE, holding))
    };
    let holders = (BTreeMap::from_iter((0..RANGES).map(range)), ["n2", "n3", "n4"].map(id).to_vec());
    let log = (holders, None::<u64>, vec![Sighting::Header(header)], Vec::<u8>::new(), head, (head, 0u64));
    let ledger = encode(&(1u8, Vec::<NodeId>::new(), vec![(id("n1"), log)]));
    fs::create_dir_all(mesh.path("admin/report")).unwrap();
    fs::write(mesh.path("admin/report/ledger"), [&ledger[..], &Digest::of(&[&ledger]).0].concat()).unwrap();
}

fn assert_ranges_are_whole(mesh: &Mesh) {
    let report = mesh.report("n1");
    let ranges = report["ranges"].as_array().unwrap();
    assert_eq!(ranges.len() as u64, RANGES);
    for (index, range) in (0..).zip(ranges) {
        let holders = HOLDERS[index as usize % 3].map(|holder| format!("n{}", holder + 2));
        let is_right = range["first"] == index * BLOCKS_PER_RANGE + 1 && range["holders"] == serde_json::json!(holders);
        assert!(is_right && range["state"] == "replicated", "{range}");
    }
}
