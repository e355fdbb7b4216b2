//! Mistakes that operators make. Each gets a message with the cause and the cure, or just works.

use std::fs;

use crate::support::harness::{Mesh, QUICK, files_under};

#[test]
fn impossible_parameters_make_no_fleet() {
    let mesh = Mesh::empty();
    for (flags, words) in [
        ("--period 1s --timeout 1s", "must be shorter than the period"),
        ("--period 1s", "lower the timeout or raise the period"),
        ("--period 10", "needs a unit"),
        ("--fanout 0", "between 1 and 64"),
        ("--replicas 0", "between 1 and 32"),
        ("--listen 7400", "write host:port"),
    ] {
        mesh.expect(&format!("custos-admin init --dir admin {flags}"), 2, words);
    }
    assert!(!mesh.path("admin").exists());
}

#[test]
fn repeating_init_and_enrol_changes_nothing_and_other_input_is_refused() {
    let mesh = Mesh::enrolled(QUICK, &["n1"]);
    let contents = || {
        files_under(&mesh.path(""))
            .into_iter()
            .map(|path| (fs::read(&path).unwrap(), path))
            .collect::<std::collections::BTreeSet<_>>()
    };
    let before = contents();
    for loses_config in [false, true] {
        ["admin", "n1"]
            .iter()
            .filter(|_| loses_config)
            .for_each(|dir| fs::remove_file(mesh.path(dir).join("config.toml")).unwrap());
        mesh.ok(&format!("custos-admin init --dir admin --listen {} {QUICK}", mesh.address("admin")));
        mesh.add_node("n1");
    }
    mesh.expect("custos-admin init --dir admin", 2, "choose another --dir");
    mesh.expect("custos-node init --dir n1 --name other --fleet admin/fleet.toml", 2, "another --name");
    mesh.expect("custos-node init --dir admin --name n1 --fleet admin/fleet.toml", 2, "not a node's folder");
    mesh.expect("custos-node init --dir . --name n1 --fleet admin/fleet.toml", 2, "choose a new or empty folder");
    assert!(contents() == before);
}

#[test]
fn enrol_takes_all_of_its_requests_or_none() {
    let mesh = Mesh::enrolled(QUICK, &["n1"]);
    mesh.init_node("n2");
    mesh.ok("custos-node init --dir twin --name n1 --fleet admin/fleet.toml");
    mesh.ok("custos-admin init --dir other");
    mesh.ok("custos-node init --dir foreign --name n3 --fleet other/fleet.toml");
    let request = fs::read_to_string(mesh.path("n2/enrol.json")).unwrap();
    fs::write(mesh.path("edited.json"), request.replace("peer", "auditor")).unwrap();
    let roster = fs::read(mesh.path("admin/roster")).unwrap();
    for (bad, words) in [
        ("twin/enrol.json", "already enrolled with other keys"),
        ("foreign/enrol.json", "another fleet"),
        ("edited.json", "changed after the node signed it"),
        ("admin/fleet.toml", "give the enrol.json"),
        ("--key other/fleet.key", "not this fleet's signing key"),
    ] {
        mesh.expect(&format!("custos-admin enrol --dir admin n2/enrol.json {bad}"), 2, words);
    }
    assert_eq!(fs::read(mesh.path("admin/roster")).unwrap(), roster);

    fs::rename(mesh.path("admin/fleet.key"), mesh.path("offline.key")).unwrap();
    fs::write(mesh.path("windows.json"), format!("\u{feff}{}", request.replace('\n', "\r\n"))).unwrap();
    mesh.expect("custos-admin enrol --dir admin windows.json", 2, "--key");
    mesh.expect("custos-admin enrol --dir admin --key offline.key windows.json", 0, "a block gets only 1 replica");
}

#[test]
fn a_port_or_folder_in_use_is_named_and_a_stale_socket_is_no_obstacle() {
    let mut mesh = Mesh::enrolled(QUICK, &["n1"]);
    mesh.ok(&format!("custos-node init --dir n2 --name n2 --listen {} --fleet admin/fleet.toml", mesh.address("n1")));
    mesh.start("n1");
    mesh.expect("custos-node run --dir n2", 2, "the port is already in use");
    mesh.expect("custos-node run --dir n1", 2, "another daemon is already using n1");
    mesh.kill("n1");
    assert!(mesh.path("n1/control.sock").exists());
    mesh.expect("custos-node status --dir n1", 2, "start it with `custos-node run --dir n1`");
    mesh.start("n1");
    mesh.stop("n1");
    mesh.start("n2");
    assert_eq!(mesh.status("n2")["boot"], 1, "the start that failed must not count");
}

#[test]
fn a_folder_too_deep_for_a_socket_path_works() {
    let mut mesh = Mesh::enrolled(QUICK, &[]);
    let deep = "n".repeat(150);
    mesh.ok(&format!(
        "custos-node init --dir {deep} --name n1 --listen {} --fleet admin/fleet.toml",
        mesh.address("n1")
    ));
    mesh.start(&deep);
    mesh.feed(&deep, "audit", b"x\n", "");
}

#[test]
fn bad_files_are_named() {
    let mut mesh = Mesh::enrolled(QUICK, &["n1"]);
    let config = fs::read_to_string(mesh.path("n1/config.toml")).unwrap();
    for (text, words) in [
        (format!("{config}replicas = 5\n"), "unknown field `replicas`, expected one of `version`, `listen`"),
        (config.replace("version = 1", "version = 2"), "upgrade Custos"),
    ] {
        fs::write(mesh.path("n1/config.toml"), text).unwrap();
        mesh.expect("custos-node run --dir n1", 2, words);
    }
    fs::write(mesh.path("n1/config.toml"), format!("\u{feff}{}", config.replace('\n', "\r\n"))).unwrap();
    mesh.start("n1");
    mesh.expect("custos-node feed --dir n1 --source audit absent.log", 2, "cannot read absent.log");
    mesh.expect("custos-node feed --dir n1 --source custos n1/enrol.json", 2, "choose another name");
    mesh.expect("custos-node feed --dir n1 --source a/b n1/enrol.json", 2, "not a valid name");
    mesh.expect("custos-node run --dir nowhere", 2, "run `custos-node init` first");
    mesh.expect("custos-reconstruct fetch --dir admin --node n9 --source audit", 2, "no node n9; it has n1");
    mesh.stop("n1");

    ["sealed.0", "sealed.1"].iter().for_each(|slot| fs::write(mesh.path("n1/state").join(slot), b"ruined").unwrap());
    mesh.expect("custos-node run --dir n1", 2, "holds no usable state");
}
