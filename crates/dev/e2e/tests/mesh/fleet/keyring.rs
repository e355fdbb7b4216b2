//! Who can decrypt which epochs, as readers come and go and keys are replaced or lost.

use std::fs;
use std::path::PathBuf;

use custos_host::cli::when::precise;
use custos_host::fleet::key_file::read_key;

use crate::investigation::case::FLEET;
use crate::support::harness::{Mesh, NODES, QUICK, Ran, files_under, wait_until};
use crate::support::intruder::{AsReader, StolenState};

impl Mesh {
    pub(crate) fn enrol_reader(&self, name: &str, flags: &str) -> Ran {
        self.ok(&format!("custos-reconstruct init --dir {name} --name {name} {FLEET}"));
        let enrolled = self.ok(&format!("custos-admin enrol --dir admin {flags} {name}"));
        self.wait_until_the_roster_has_spread();
        enrolled
    }

    /// Has n1 log the epoch's number in that epoch, and gives the block.
    pub(crate) fn log_in_epoch(&self, epoch: u32) -> u64 {
        wait_until("n1 has the epoch", || self.status("n1")["epoch"] == epoch);
        self.feed("n1", "audit", format!("{epoch}\n").as_bytes(), "--wait replicated");
        self.status("n1")["blocks"].as_u64().unwrap()
    }

    #[track_caller]
    fn read_as(&self, reader: &str, flags: &str) -> String {
        let fetch = format!("custos-reconstruct fetch --dir {reader} --node n1 --source audit {flags}");
        String::from_utf8(self.ok(&fetch).stdout).unwrap()
    }
}

#[test]
fn each_reader_gets_its_epochs_and_one_without_is_told_the_cure() {
    let mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.log_in_epoch(1);
    assert!(mesh.enrol_reader("alice", "").stderr.contains("alice can decrypt every epoch"));
    assert_eq!(mesh.read_as("alice", ""), "1\n");

    mesh.expect("custos-admin revoke --dir admin --reader alice", 0, "Epoch 2 has begun");
    let alices_epochs = |mesh: &Mesh| {
        let fleet = AsReader::of(&mesh.path("admin")).fleet;
        fleet.keyring().unwrap().keys_of(&read_key(&mesh.path("alice/reader.key")).unwrap()).unwrap().len()
    };
    assert_eq!(alices_epochs(&mesh), 0);
    let in_epoch_2 = precise(custos_host::now());
    let first_of_2 = mesh.log_in_epoch(2);
    mesh.expect("custos-admin new-epoch --dir admin", 0, "Epoch 3 has begun");
    mesh.log_in_epoch(3);

    assert!(mesh.enrol_reader("bob", &format!("--from {in_epoch_2}")).stderr.contains("from epoch 2 on"));
    let refusal =
        mesh.expect("custos-reconstruct fetch --dir bob --node n1 --bundle case", 2, "`custos-admin enrol --from ");
    assert!(!refusal.text().contains("FINDINGS") && !mesh.path("case").exists());
    assert_eq!(mesh.read_as("bob", &format!("--blocks {first_of_2}-")), "2\n3\n");
    mesh.expect("custos-admin enrol --dir admin bob", 0, "nothing changed");
    let cure = refusal.stderr.split('`').nth(1).unwrap();
    mesh.ok(&format!("{cure} --dir admin bob"));
    assert_eq!(mesh.read_as("bob", ""), "1\n2\n3\n");
    assert_eq!(mesh.lasting_alerts(), [""; 0]);

    assert!(mesh.enrol_reader("carol", "--from now").stderr.contains("from epoch 4 on"));
    mesh.expect("custos-admin enrol --dir admin --from now carol", 0, "nothing changed");
    mesh.expect("custos-admin enrol --dir admin --from now bob", 0, "keeps the epochs from 1 on");
    mesh.expect("custos-admin report --dir admin", 0, "Readers: admin, bob, carol (from epoch 4)");
    mesh.expect("custos-admin enrol --dir admin --from 2999-01-01T00:00:00Z carol", 2, "in the future");
    mesh.expect("custos-admin enrol --dir admin --from now n1", 2, "is for readers");
}

#[test]
fn a_window_needs_no_key_for_the_block_before_it() {
    let mesh = Mesh::running(QUICK, &NODES[..2]);
    mesh.log_in_epoch(1);
    mesh.wait_until_settled("n1");
    let logged = custos_host::now();
    mesh.enrol_reader("carol", "--from now");
    // A window reaches two seconds further, for events that straddle its edge.
    wait_until("the window can begin", || custos_host::now().0 > logged.0 + 2_000_000);
    let since = format!("--since {}", precise(custos_host::now()));
    mesh.log_in_epoch(2);
    assert_eq!(mesh.read_as("carol", &since), "2\n");
}

#[test]
fn a_host_that_names_an_old_epoch_makes_a_gap_and_does_not_stop_the_fetch() {
    let mut mesh = Mesh::running(QUICK, &NODES[..2]);
    let old_epoch = AsReader::of(&mesh.path("admin")).fleet.current_epoch();
    mesh.enrol_reader("carol", "--from now");
    let first = mesh.log_in_epoch(2);
    mesh.stop("n1");
    let mut state = StolenState::take(&mesh.path("n1"));
    state.epoch = old_epoch;
    state.put_back(&mesh.path("n1"));
    mesh.start("n1");
    mesh.log_in_epoch(2);
    let fetch = format!("custos-reconstruct fetch --dir carol --node n1 --source audit --blocks {first}-");
    assert_eq!(mesh.expect(&fetch, 1, "says nothing against the node").stdout, b"2\n2\n");
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
}

#[test]
fn a_new_fleet_key_from_a_restored_folder_loses_no_epoch() {
    let mut mesh = Mesh::running(QUICK, &NODES[..2]);
    let files = ["roster", "terms", "fleet.toml"].map(|file| mesh.path("admin").join(file));
    let backup = files.clone().map(|path| fs::read(path).unwrap());
    let restore = || files.iter().zip(&backup).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    mesh.ok("custos-admin new-epoch --dir admin");
    mesh.log_in_epoch(2);
    mesh.stop("admin");

    // If the fleet refuses its reader's key, it asks with the collector's.
    restore();
    fs::rename(mesh.path("admin/reader.key"), mesh.path("away.key")).unwrap();
    fs::copy(mesh.path("admin/fleet.key"), mesh.path("admin/reader.key")).unwrap();
    mesh.expect("custos-admin new-epoch --dir admin", 0, "Epoch 3 has begun");
    fs::rename(mesh.path("away.key"), mesh.path("admin/reader.key")).unwrap();

    NODES[..2].iter().for_each(|name| mesh.stop(name));
    restore();
    mesh.expect("custos-admin new-epoch --dir admin", 0, "No member answered");
    mesh.start("n1");
    mesh.expect("custos-admin set --dir admin --fanout 1", 0, "has signed two keyrings");
    let fetch = "custos-reconstruct fetch --dir admin --node n1 --source audit";
    mesh.expect(fetch, 2, "says nothing against the node");
    mesh.expect("custos-admin rotate-key --dir admin --new-key admin/reader.key", 2, "is a member's key");
    mesh.expect("custos-admin rotate-key --dir admin --new-key new.key", 0, "Epoch 3 has begun");
    mesh.start_all(&NODES[1..2]);
    mesh.log_in_epoch(3);
    mesh.expect(fetch, 1, "the node may be honest");
    let is_kept = |path: &PathBuf| path.to_string_lossy().contains("terms.replaced-");
    let kept = files_under(&mesh.path("n1")).into_iter().find(is_kept).unwrap();
    fs::copy(&kept, mesh.path("admin").join(kept.file_name().unwrap())).unwrap();
    assert_eq!(mesh.read_as("admin", ""), "2\n3\n");
}

#[test]
fn with_every_reader_lost_a_replaced_fleet_key_alone_restores_every_epoch() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.log_in_epoch(1);
    mesh.expect("custos-admin rotate-key --dir admin --new-key new.key", 0, "Epoch 2 has begun");
    mesh.log_in_epoch(2);
    mesh.ok(&format!("custos-admin init --dir second --name second {FLEET} --listen {}", mesh.address("n9")));
    mesh.ok("custos-admin enrol --dir admin --key new.key second");
    let fleet = AsReader::of(&mesh.path("admin")).fleet;
    let epochs_of = |file: &str| fleet.keyring().unwrap().keys_of(&read_key(&mesh.path(file)).unwrap()).unwrap().len();
    let keys = ["new.key", "admin/reader.key", "admin/fleet.key", "admin/collector.key", "second/collector.key"];
    assert_eq!(keys.map(epochs_of), [2, 2, 0, 0, 0]);
    assert!(!mesh.path("second/reader.key").exists());

    ["admin/reader.key", "admin/fleet.key"].iter().for_each(|key| fs::remove_file(mesh.path(key)).unwrap());
    mesh.kill("n1");
    mesh.enrol_reader("heir", "--key new.key");
    assert_eq!(mesh.read_as("heir", ""), "1\n2\n");
    mesh.expect("custos-admin revoke --dir admin --key new.key n1", 2, "--reader-key");
    mesh.ok("custos-admin revoke --dir admin --key new.key --reader-key heir/reader.key n1");
}

#[test]
fn a_folder_that_has_lost_an_epoch_cannot_take_it_from_the_fleet() {
    let mut mesh = Mesh::running(QUICK, &NODES[..2]);
    let backup = ["roster", "terms", "fleet.toml"]
        .map(|file| (mesh.path("admin").join(file), fs::read(mesh.path("admin").join(file)).unwrap()));
    mesh.ok("custos-admin new-epoch --dir admin");
    mesh.log_in_epoch(2);
    ["admin", "n1", "n2"].iter().for_each(|name| mesh.stop(name));
    backup[..2].iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    mesh.expect("custos-admin set --dir admin --fanout 3", 2, "lacks epoch 2");

    // With the whole backup in place, nothing here knows of that epoch.
    fs::write(&backup[2].0, &backup[2].1).unwrap();
    (3..6).for_each(|fanout| drop(mesh.ok(&format!("custos-admin set --dir admin --fanout {fanout}"))));
    let version = AsReader::of(&mesh.path("admin")).fleet.roster().version;
    mesh.start_all(&NODES[..2]);
    wait_until("n1 has that roster", || mesh.status("n1")["roster_version"] == version);
    assert_eq!(mesh.status("n1")["epoch"], 2);
    mesh.stop("admin");
    fs::copy(mesh.path("n1/terms"), mesh.path("admin/terms")).unwrap();
    mesh.ok("custos-admin set --dir admin --fanout 2");
    assert_eq!(mesh.read_as("admin", ""), "2\n");
}

#[test]
fn a_node_is_not_made_or_enrolled_with_a_key_that_no_reader_has() {
    let mesh = Mesh::empty();
    let init = |dir: &str| format!("custos-admin init --dir {dir} --listen {}", mesh.address("admin"));
    mesh.expect(&init("admin"), 0, "if you lose both it and every reader's key, the logs are lost");
    let text = fs::read_to_string(mesh.path("admin/fleet.toml")).unwrap();
    fs::write(mesh.path("cut.toml"), &text[..text.len() - 3]).unwrap();
    mesh.expect("custos-node init --dir n1 --name n1 --fleet cut.toml", 2, "copy the file again");
    mesh.ok("custos-reconstruct fingerprint cut.toml");
    fs::write(mesh.path("mailed.toml"), format!("\u{feff}{}", text.replace('\n', " \r\n"))).unwrap();
    mesh.ok("custos-node init --dir n1 --name n1 --fleet mailed.toml");
    assert!(!mesh.ok("custos-admin enrol --dir admin n1").stderr.contains("plain"));

    mesh.ok("custos-admin new-epoch --dir admin");
    mesh.ok("custos-node init --dir n3 --name n3 --advertise n3:7401 --fleet mailed.toml");
    mesh.expect("custos-admin enrol --dir admin n3", 0, "with an earlier epoch");

    // The same fleet key, with another keyring.
    fs::create_dir(mesh.path("twin")).unwrap();
    fs::copy(mesh.path("admin/fleet.key"), mesh.path("twin/fleet.key")).unwrap();
    fs::write(mesh.path("twin/roster.lock"), "").unwrap();
    mesh.ok(&init("twin"));
    mesh.ok("custos-node init --dir n2 --name n2 --advertise n2:7401 --fleet twin/fleet.toml");
    mesh.expect("custos-admin enrol --dir admin n2", 2, "not in this fleet's keyring");
}
