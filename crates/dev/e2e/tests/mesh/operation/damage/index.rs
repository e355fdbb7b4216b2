//! A node whose index is damaged goes on sealing and serving.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::Command;

use custos_host::os::control::Connection;
use serde_json::{Value, json};

use crate::ingest::sources::numbered;
use crate::support::harness::{Mesh, NODES, QUICK, wait_until};

const BLOCKS: usize = 1500;
const PAGE_BYTES: usize = 4096;
const REBUILDING: &str = "from the segments";

/// A fleet of one node, which is stopped. The folder `sound` has its index.
struct LongLog {
    mesh: Mesh,
    lines: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum After {
    Stop,
    Crash,
}

impl LongLog {
    fn new() -> Self {
        let mut log = Self { mesh: Mesh::running(QUICK, &NODES[..1]), lines: 0 };
        (0..BLOCKS).for_each(|_| log.commit_a_line());
        log.mesh.stop("n1");
        // From its second start on, sled has a snapshot, and reads the pages behind that only when they are needed.
        log.mesh.start("n1");
        log.mesh.stop("n1");
        log.copy("n1/index", "sound");
        log
    }

    /// As `feed` does, without a process for each.
    fn commit_a_line(&mut self) {
        let line = numbered(self.lines..self.lines + 1);
        let request = json!({"feed": {"source": "app", "wait": "committed"}});
        let mut connection = Connection::open(&self.mesh.path("n1"), "", &request).unwrap();
        let pieces = [&(line.len() as u32).to_be_bytes(), line.as_bytes(), &[0; 4]].concat();
        connection.stream().get_mut().write_all(&pieces).unwrap();
        while connection.read_reply::<Value>().unwrap()["done"] != true {}
        self.lines += 1;
    }

    fn copy(&self, from: &str, to: &str) {
        let _ = fs::remove_dir_all(self.mesh.path(to));
        assert!(Command::new("cp").args(["-r", from, to]).current_dir(self.mesh.path("")).status().unwrap().success());
    }

    /// The offsets of those that zeros would change.
    fn pages(&self) -> Vec<usize> {
        let bytes = fs::read(self.mesh.path("sound/db")).unwrap();
        let used = bytes.chunks(PAGE_BYTES).enumerate().filter(|(_, page)| page.iter().any(|byte| *byte != 0));
        used.map(|(number, _)| number * PAGE_BYTES).collect()
    }

    fn start_with_a_zeroed_page(&mut self, offset: usize, after: After) {
        self.copy("sound", "n1/index");
        let file = File::options().write(true).open(self.mesh.path("n1/index/db")).unwrap();
        file.write_all_at(&[0; PAGE_BYTES], offset as u64).unwrap();
        if after == After::Crash {
            fs::remove_file(self.mesh.path("n1/index/checksum")).unwrap();
        }
        self.mesh.start("n1");
        self.assert_it_seals_and_serves();
        self.mesh.stop("n1");
    }

    fn assert_it_seals_and_serves(&mut self) {
        self.commit_a_line();
        assert!(self.mesh.fetch_text("app") == numbered(0..self.lines), "the log is not whole");
    }

    fn rebuilds(&self) -> usize {
        self.mesh.said("n1").matches(REBUILDING).count()
    }
}

#[test]
fn a_damaged_index_is_rebuilt_and_a_sound_one_is_not() {
    let mut log = LongLog::new();
    assert_eq!(log.rebuilds(), 0);

    let pages = log.pages();
    log.start_with_a_zeroed_page(pages[pages.len() / 2], After::Stop);
    assert_eq!(log.rebuilds(), 1);
    log.start_with_a_zeroed_page(pages[pages.len() / 3], After::Crash);
    assert_eq!(log.mesh.lasting_alerts(), [""; 0]);
}

#[test]
#[ignore = "takes minutes; `cargo xtask release-check index` runs it"]
fn any_page_of_the_index_may_be_zeroed() {
    let mut log = LongLog::new();
    let pages = log.pages();
    // After a stop, every page meets the same checksum. After a crash, each takes sled another way.
    pages.iter().for_each(|page| log.start_with_a_zeroed_page(*page, After::Crash));
    let restarts = log.mesh.said("n1").matches("starting again").count();
    eprintln!("{} pages; {} rebuilds, {restarts} of them in a new process", pages.len(), log.rebuilds());
    assert_eq!(log.mesh.lasting_alerts(), [""; 0]);
}

/// If a file called `panic` exists, reads of the database claim more bytes than were asked for, at which sled panics.
const PANIC_IN_SLED: &str = r#"
    #define _GNU_SOURCE
    #include <string.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    static int doomed = -1;
    int open64(const char *path, int flags, int mode) {
        int file = syscall(SYS_openat, -100, path, flags, mode);
        if (strstr(path, "index/db") && unlink("panic") == 0) doomed = file;
        return file;
    }
    ssize_t pread64(int file, void *bytes, size_t size, off64_t offset) {
        return file == doomed ? size + 1 : syscall(SYS_pread64, file, bytes, size, offset);
    }"#;

#[test]
fn a_panic_in_the_database_leads_to_a_clean_restart_and_a_rebuild() {
    let mut mesh = Mesh::running(QUICK, &NODES[..2]);
    mesh.feed("n1", "app", b"before\n", "");
    mesh.stop("n1");
    fs::remove_file(mesh.path("n1/index/checksum")).unwrap();
    mesh.append("panic", "");
    mesh.spawn("n1", Some(PANIC_IN_SLED));
    wait_until("it starts again", || mesh.said("n1").contains("starting again"));
    assert!(mesh.said("n1").contains("the database panicked"));
    mesh.wait_for_daemon("n1");
    mesh.feed("n1", "app", b"after\n", "--wait replicated");
    mesh.wait_until_settled("n1");
    assert_eq!((mesh.fetch_text("app"), mesh.lasting_alerts()), ("before\nafter\n".into(), vec![]));
}
