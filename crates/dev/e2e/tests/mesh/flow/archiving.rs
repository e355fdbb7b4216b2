//! An archive in a folder: what it gives back, what shows when it is damaged, and how it holds expiry back.

use std::fs;
use std::process::Command;

use custos_host::cli::when::precise;

use crate::fleet::retention::noise;
use crate::operation::monitoring::ask;
use crate::support::harness::{Mesh, NODES, QUICK, files_under, json_lines, wait_until};
use crate::support::web_server;

const ARCHIVE: &str = "custos-reconstruct archive --dir admin --to vault";

impl Mesh {
    /// Ends every member and removes its folder. Only `heir/reader.key` and a stranger's `fleet.toml` are left.
    pub(super) fn destroy(&mut self, nodes: &[&str]) {
        fs::create_dir(self.path("heir")).unwrap();
        fs::copy(self.path("admin/reader.key"), self.path("heir/reader.key")).unwrap();
        fs::copy(self.path("admin/fleet.toml"), self.path("fleet.toml")).unwrap();
        for name in nodes.iter().chain(&["admin"]) {
            self.kill(name);
            fs::remove_dir_all(self.path(name)).unwrap();
        }
    }

    /// Logs a line on n1, and gives a time before it and one after. Windows are widened by µ, so none is near another.
    pub(super) fn log_apart(&self, line: &str) -> String {
        self.wait_for_audits("n1", 5);
        let since = precise(custos_host::now());
        self.feed("n1", "app", line.as_bytes(), "--wait replicated");
        format!("--since {since} --until {}", precise(custos_host::now()))
    }
}

#[test]
fn with_the_fleet_destroyed_one_key_and_the_archive_give_a_window_and_a_proof() {
    let mut mesh = Mesh::for_ephemeral_hosts(3);
    mesh.arrive("n11", "from a host that is gone\n");
    mesh.depart("n11");
    mesh.wait_until_hosts_are_retired();
    let mut windows = Vec::new();
    for run in 1..=5 {
        windows.push(mesh.log_apart(&format!("secret {run}\n")));
        mesh.expect(&format!("{ARCHIVE} --once"), 0, &format!("The last run in vault is {run}."));
    }
    mesh.expect(&format!("{ARCHIVE} --once"), 0, "Archived 0 blocks. The last run in vault is 5.");
    mesh.destroy(&NODES[..3]);
    let objects = files_under(&mesh.path("vault"));
    assert!(objects.iter().all(|object| !fs::read(object).unwrap().windows(7).any(|bytes| bytes == b"secret ")));

    let fetch = "custos-reconstruct fetch --dir heir --archive vault --source app --output - --node";
    let window =
        mesh.expect(&format!("{fetch} n1 {} --bundle case", windows[1]), 0, "Took heir/fleet.toml from the archive");
    assert_eq!(window.stdout, b"secret 2\n");
    mesh.expect("custos-reconstruct verify --fleet fleet.toml case", 0, "EXCERPT");
    mesh.ok("custos-reconstruct prove case --source app --record 2 --output proof");
    mesh.expect("custos-reconstruct verify --fleet fleet.toml proof", 0, "secret 2");
    let all = json_lines(&mesh.ok(&format!("{fetch} n1 --offline --format json")).stdout);
    assert!(all.len() == 5 && all.iter().all(|record| record["witnessed"].is_string()), "{all:?}");
    assert_eq!(mesh.ok(&format!("{fetch} n11 --offline")).stdout, b"from a host that is gone\n");
    mesh.expect("custos-reconstruct archive --dir heir --to vault --verify", 0, "VERIFIED. Read 5 runs, 5 packs");
    mesh.expect("custos-reconstruct archive --dir heir --to nowhere --verify", 2, "there is no archive in nowhere");
}

#[test]
fn each_object_that_is_absent_or_changed_is_found_and_costs_only_its_own_blocks() {
    let mesh = Mesh::running(QUICK, &NODES[..3]);
    for run in 1..=4 {
        mesh.feed("n1", "app", format!("{run}\n").as_bytes(), "--wait replicated");
        mesh.ok(&format!("{ARCHIVE} --once"));
    }
    let objects =
        Vec::from_iter(["index", "packs"].into_iter().flat_map(|dir| files_under(&mesh.path("vault").join(dir))));
    assert_eq!(objects.len(), 8);
    for object in objects {
        let (intact, name) = (fs::read(&object).unwrap(), object.strip_prefix(mesh.path("vault")).unwrap().display());
        fs::remove_file(&object).unwrap();
        mesh.expect(&format!("{ARCHIVE} --verify"), 1, &format!("{name} is absent\nFAULTY: 1 fault."));
        let fetched = mesh.run("custos-reconstruct fetch --dir admin --archive vault --offline --node n1 --source app");
        assert_eq!(fetched.stdout.len(), 6, "without {name}: {}", fetched.text());
        if name.to_string() == "index/0000000004" {
            mesh.expect(&format!("{ARCHIVE} --once"), 2, "which now ends at run 3");
        } else {
            assert_eq!(fetched.status, Some(1), "without {name}: {}", fetched.text());
        }
        let mut changed = intact.clone();
        changed[intact.len() / 2] ^= 1;
        fs::write(&object, changed).unwrap();
        mesh.expect(
            &format!("{ARCHIVE} --verify --json"),
            1,
            &format!("{{\"object\":\"{name}\",\"fault\":\"changed\"}}"),
        );
        fs::write(&object, intact).unwrap();
    }
    mesh.expect(&format!("{ARCHIVE} --verify"), 0, "VERIFIED");
    let other = Mesh::running(QUICK, &NODES[..1]);
    other.expect(
        &format!("custos-reconstruct archive --dir admin --once --to {}", mesh.path("vault").display()),
        2,
        "another fleet's",
    );
}

#[test]
fn holders_expire_nothing_that_is_not_archived_and_the_archive_fills_what_they_have_expired() {
    const MIB: u64 = 1 << 20;
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.enrol_reader("vaulter", "");
    mesh.expect("custos-admin retention --dir admin --after-archive", 2, "one of admin, vaulter");
    mesh.expect(
        "custos-admin retention --dir admin --keep 2s --delete-sooner --after-archive vaulter",
        0,
        "before the reader vaulter has",
    );
    mesh.expect("custos-admin retention --dir admin --without-archive", 2, "add --delete-sooner");
    let held = |mesh: &Mesh| mesh.status("n2")["replica_bytes"].as_u64().unwrap();
    let (archived, unarchived) = (noise(3 * MIB), noise(2 * MIB));
    mesh.feed("n1", "app", &archived, "--wait replicated");
    mesh.ok("custos-reconstruct archive --dir admin --to elsewhere --once");
    mesh.wait_for_audits("n1", 10);
    assert!(held(&mesh) > 3 * MIB && mesh.expired_up_to("n1") == 0);

    mesh.ok("custos-reconstruct archive --dir vaulter --to vault --once");
    mesh.feed("n1", "app", &unarchived, "--wait replicated");
    // The node may commit events of its own up to the kill, and those would be a gap.
    let last = mesh.status("n1")["blocks"].clone();
    mesh.expect("custos-reconstruct archive --dir vaulter --to valut --once", 2, "is --to right?");
    wait_until("what is archived has expired", || held(&mesh) < 3 * MIB && mesh.expired_up_to("n1") > 0);
    mesh.wait_for_audits("n1", 10);
    assert!(held(&mesh) > 2 * MIB);
    mesh.kill("n1");
    wait_until("both holders have let it go", || {
        mesh.run("custos-reconstruct fetch --dir admin --node n1 --source app").stdout == unarchived
    });
    let fetched = mesh
        .ok(&format!("custos-reconstruct fetch --dir admin --archive vault --node n1 --source app --blocks 1-{last}"));
    assert!(fetched.stdout == [archived, unarchived].concat());
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
}

#[test]
fn a_gap_in_the_archive_is_filled_when_its_holder_is_back() {
    let mut mesh = Mesh::running("--period 2s --timeout 1900ms --replicas 1", &["n1 --role logger", "n2"]);
    mesh.feed("n1", "app", b"held by n2\n", "--wait replicated");
    mesh.wait_until_settled("n1");
    ["n1", "n2"].into_iter().for_each(|node| mesh.kill(node));
    mesh.expect(&format!("{ARCHIVE} --once"), 2, "no node answers");
    mesh.add_node("n3");
    mesh.start_all(&["n3"]);
    mesh.expect(&format!("{ARCHIVE} --once"), 1, "These have gaps, which later runs try to fill: n1");
    mesh.start("n2");
    mesh.run(&format!("{ARCHIVE} --once"));
    let fetched = mesh.ok("custos-reconstruct fetch --dir admin --archive vault --offline --node n1 --source app");
    assert_eq!(fetched.stdout, b"held by n2\n");
}

#[test]
fn a_running_archiver_does_not_go_on_in_an_archive_that_is_gone() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.ok(&format!("{ARCHIVE} --once"));
    let http = mesh.address("n82");
    mesh.spawn_as("archiver", &mut mesh.command(&format!("{ARCHIVE} --every 1s --http {http}")));
    mesh.feed("n1", "app", b"line\n", "--wait replicated");
    mesh.wait_for_audits("n1", 6);
    wait_until("it has added a run", || mesh.said("archiver").contains("Archived"));
    fs::rename(mesh.path("vault"), mesh.path("unmounted")).unwrap();
    wait_until("it is not green", || ask(&http, "GET /health").contains("Is it mounted"));
    fs::rename(mesh.path("unmounted"), mesh.path("vault")).unwrap();
    wait_until("it is green", || ask(&http, "GET /health").ends_with("ok\n"));
}

pub(super) fn openssl(mesh: &Mesh, line: &str) {
    let ran = Command::new("openssl").args(line.split(' ')).current_dir(mesh.path("")).output().unwrap();
    assert!(ran.status.success(), "openssl {line}: {}", String::from_utf8_lossy(&ran.stderr));
}

#[test]
#[ignore = "needs openssl"]
fn system_tools_openssl_accepts_the_time_stamp_of_a_run() {
    let mesh = Mesh::running(QUICK, &NODES[..3]);
    let config = "[tsa]\ndefault_tsa = it\n[it]\nserial = serial\nsigner_cert = tsa.pem\nsigner_key = tsa.key\n\
                  signer_digest = sha256\ndefault_policy = 1.2.3\ndigests = sha256\naccuracy = secs:1\nordering = yes\n";
    fs::write(mesh.path("tsa.cnf"), config).unwrap();
    let usage = "-addext extendedKeyUsage=critical,timeStamping";
    openssl(&mesh, &format!("req -x509 -newkey rsa:2048 -nodes -keyout tsa.key -out tsa.pem -subj /CN=stamps {usage}"));
    let stamped = format!("{ARCHIVE} --once --time-stamp http://{}", mesh.address("n9"));
    mesh.expect(&stamped, 2, "the time-stamp authority cannot be reached");
    let dir = mesh.path("");
    web_server::serve(&mesh.address("n9"), move |request| {
        fs::write(dir.join("query"), request.body).unwrap();
        let reply = Command::new("openssl")
            .args("ts -reply -config tsa.cnf -queryfile query".split(' '))
            .current_dir(&dir)
            .output();
        (200, reply.unwrap().stdout)
    });
    for run in 2..=3 {
        mesh.feed("n1", "app", b"line\n", "--wait replicated");
        mesh.ok(&stamped);
        openssl(
            &mesh,
            &format!("ts -verify -data vault/index/{run:010} -in vault/stamps/{run:010}.tsr -CAfile tsa.pem"),
        );
    }
    mesh.expect(&format!("{ARCHIVE} --verify"), 0, "2 time stamps");
    fs::rename(mesh.path("vault/stamps/0000000002.tsr"), mesh.path("vault/stamps/0000000003.tsr")).unwrap();
    mesh.expect(&format!("{ARCHIVE} --verify"), 1, "stamps/0000000003.tsr is changed\nstamps/0000000002.tsr is absent");
}
