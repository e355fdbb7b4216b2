//! What is deleted when, and what a holder declines.

use std::fs;
use std::path::PathBuf;

use crate::support::harness::{Mesh, NODES, QUICK, files_under, wait_until};

const MIB: u64 = 1 << 20;

/// C that sets a daemon's wall clock off by so many seconds.
pub(crate) fn clock_off_by(seconds: i64) -> String {
    format!(
        "#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <time.h>
        int clock_gettime(clockid_t clock, struct timespec *time) {{
            int result = ((int (*)(clockid_t, struct timespec *))dlsym(RTLD_NEXT, \"clock_gettime\"))(clock, time);
            if (clock == CLOCK_REALTIME) time->tv_sec += {seconds};
            return result;
        }}"
    )
}

pub(crate) fn noise(bytes: u64) -> Vec<u8> {
    let mut noise = vec![0; bytes as usize];
    fastrand::Rng::with_seed(bytes).fill(&mut noise);
    noise
}

impl Mesh {
    fn bytes(&self, node: &str, field: &str) -> u64 {
        self.status(node)[field].as_u64().unwrap()
    }

    fn set_storage(&self, node: &str, keys: &str) {
        let config = format!("version = 1\nlisten = '{}'\n[storage]\n{keys}", self.address(node));
        fs::write(self.path(node).join("config.toml"), config).unwrap();
        self.ok(&format!("custos-node reload --dir {node}"));
    }

    /// The size of the rest would not tell: a block is written twice if a lot is noted in the middle of its commit.
    fn wait_until_the_first_segment_is_gone(&self) {
        let is_first = |file: &PathBuf| file.file_name().unwrap().to_str().unwrap().starts_with("0000000001-");
        wait_until("the first segment is gone", || !files_under(&self.path("n1/log")).iter().any(is_first));
        assert!(self.bytes("n1", "log_bytes") < 32 * MIB);
    }

    pub(crate) fn expired_up_to(&self, node: &str) -> u64 {
        let oldest = &self.report(node)["ranges"][0];
        oldest["last"].as_u64().filter(|_| oldest["state"] == "expired").unwrap_or(0)
    }
}

#[test]
fn expired_blocks_give_their_space_back_and_read_as_expired_unless_they_are_held() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    let (gone, held) = (noise(8 * MIB), noise(2 * MIB));
    mesh.feed("n1", "audit", &gone, "--wait replicated");
    mesh.feed("n2", "audit", &held, "--wait replicated");
    let fed = mesh.bytes("n1", "blocks");
    mesh.expect("custos-admin retention --dir admin --keep 30m", 2, "add --delete-sooner");
    mesh.expect("custos-admin retention --dir admin --hold n7", 2, "no node n7");
    mesh.expect("custos-admin retention --dir admin --keep 4s --delete-sooner --hold n2", 0, "n2 is under a hold");
    wait_until("the space is back", || {
        mesh.bytes("n1", "log_bytes") < MIB
            && mesh.bytes("n2", "replica_bytes") < MIB
            && mesh.bytes("n3", "replica_bytes") < 3 * MIB
    });
    wait_until("the report says so", || mesh.expired_up_to("n1") >= fed);
    assert!(mesh.bytes("n2", "log_bytes") > 2 * MIB && mesh.expired_up_to("n2") == 0);

    // What has expired must still read as expired when the term is over, and after the report and an index are lost.
    mesh.ok("custos-admin retention --dir admin --keep forever");
    mesh.wait_for_roster(&NODES[..3], 6);
    mesh.feed("n1", "audit", b"kept\n", "--wait replicated");
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
    ["admin", "n3"].iter().for_each(|name| mesh.stop(name));
    ["admin/report", "n3/index"].iter().for_each(|dir| fs::remove_dir_all(mesh.path(dir)).unwrap());
    mesh.start_all(&NODES[..3]);
    wait_until("the report is rebuilt", || mesh.expired_up_to("n1") >= fed);
    mesh.wait_until_settled("n1");
    let fetched = mesh.expect(
        "custos-reconstruct fetch --dir admin --node n1 --source audit --output - --bundle case",
        1,
        "EXPIRED",
    );
    assert_eq!(fetched.stdout, b"kept\n");
    mesh.expect("custos-reconstruct verify --fleet admin/fleet.toml case", 1, "expired under the roster's retention");
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
    ["n1", "n2"].iter().for_each(|node| mesh.stop(node));
    assert!(mesh.fetch("n2", "audit", 0).stdout == held);

    mesh.start_all(&NODES[..3]);
    mesh.ok("custos-admin retention --dir admin --keep 4s --delete-sooner --release n2");
    wait_until("the held log goes too", || {
        mesh.bytes("n2", "log_bytes") < MIB && mesh.bytes("n3", "replica_bytes") < MIB
    });
}

#[test]
fn a_holder_without_room_declines_that_origin_only_and_evicts_nothing() {
    let mesh = Mesh::running(
        "--period 2s --fanout 2 --timeout 1900ms --replicas 1",
        &["n1 --role logger", "n2 --role logger", "n3"],
    );
    // The quota comes second, since an audit may cut this into several blocks.
    mesh.feed("n1", "audit", &noise(2 * MIB), "--wait replicated");
    mesh.set_storage("n3", "quota = '1 MiB'");
    mesh.feed("n1", "audit", &noise(3 * MIB), "");
    mesh.feed("n2", "audit", b"another origin\n", "--wait replicated");
    wait_until("n1 is declined", || mesh.status("n3")["declined"] == serde_json::json!(["n1"]));
    assert!(mesh.bytes("n3", "replica_bytes") / MIB == 2);
    mesh.expect("custos-node status --dir n3", 0, "no room for more of n1");

    mesh.set_storage("n3", "quota = '100%'\nreserve = '100%'");
    mesh.feed("n2", "audit", b"no room for anyone\n", "");
    wait_until("both are declined", || mesh.status("n3")["declined"] == serde_json::json!(["n1", "n2"]));
    mesh.set_storage("n3", "");
    ["n1", "n2"].iter().for_each(|node| drop(mesh.wait_until_settled(node)));
    assert!(mesh.bytes("n3", "replica_bytes") / MIB == 5 && mesh.status("n3")["declined"] == serde_json::json!([]));
    assert!(mesh.lasting_alerts().iter().all(|alert| alert.starts_with("under-replicated")));
}

#[test]
fn a_node_trims_its_own_copy_only_once_it_is_replicated() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.set_storage("n1", "own-copy = '1MiB'");
    mesh.stop("n3");
    let log = noise(40 * MIB);
    mesh.feed("n1", "audit", &log, "");
    wait_until("one of the two holders has it all", || mesh.bytes("n2", "replica_bytes") > 40 * MIB);
    mesh.set_storage("n1", "own-copy = '2MiB'");
    mesh.wait_for_audits("n1", 2);
    assert!(mesh.bytes("n1", "log_bytes") > 40 * MIB);
    mesh.start("n3");
    mesh.wait_until_the_first_segment_is_gone();
    mesh.kill("n1");
    mesh.start("n1");
    mesh.wait_until_settled("n1");
    assert!(mesh.fetch("n1", "audit", 0).stdout == log);
    assert!(mesh.lasting_alerts().iter().all(|alert| !alert.starts_with("missing")));
    assert!(String::from_utf8(mesh.fetch("n1", "custos", 0).stdout).unwrap().contains(r#"{"event":"trim","up_to":"#));
}

#[test]
fn trimming_makes_room_on_a_full_disk() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.spawn("n1", Some(crate::operation::restarts::FULL_DISK));
    mesh.wait_for_daemon("n1");
    mesh.start_all(&NODES[..3]);
    mesh.feed("n1", "audit", &noise(40 * MIB), "--wait replicated");
    (0..2).for_each(|_| mesh.feed("n1", "audit", b"seals the watermark\n", ""));
    fs::write(mesh.path("full"), "").unwrap();
    let _waiting = crate::support::harness::Killed(
        mesh.command("custos-node feed --dir n1 --source audit input").spawn().unwrap(),
    );
    wait_until("it cannot commit", || mesh.status("n1")["commit_error"].is_string());
    mesh.set_storage("n1", "own-copy = '1MiB'");
    mesh.wait_until_the_first_segment_is_gone();
}
