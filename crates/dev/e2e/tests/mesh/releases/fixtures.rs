//! Folders and bundles that earlier builds wrote. Every later build must open them, whole.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::ingest::sources::numbered;
use crate::support::harness::{Mesh, NODES, QUICK, files_under, wait_until};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");
/// A roster cannot be moved to another address.
const IP: &str = "127.254.0.1";
/// The path leads into whichever folder the fixture is unpacked in.
const SOURCES: &str =
    "[sources.app]\nkind = 'file'\npaths = ['/proc/self/cwd/app.log']\n[sources.audit]\nkind = 'auditd'\n";
const EVIDENCE: [(&str, &str); 5] = [
    ("case.custos", "VERIFIED:"),
    ("window.custos", "EXCERPT:"),
    ("expired.custos", "EXPIRED:"),
    ("one.proof", "VERIFIED:"),
    ("joined.proof", "VERIFIED:"),
];

fn spool(mesh: &Mesh, text: &str) {
    let mut plugin = mesh.command("custos-node audit-plugin --dir n1").stdin(Stdio::piped()).spawn().unwrap();
    plugin.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    assert!(plugin.wait().unwrap().success());
}

pub(crate) fn unpacked() -> impl Iterator<Item = Mesh> {
    let fixtures = files_under(Path::new(FIXTURES));
    assert!(!fixtures.is_empty());
    fixtures.into_iter().map(unpack)
}

pub(crate) fn unpack(fixture: impl AsRef<Path>) -> Mesh {
    let (mesh, packed) = (Mesh::empty().at(IP), fs::File::open(Path::new(FIXTURES).join(fixture)).unwrap());
    fs::write(mesh.path("fixture.tar"), zstd::decode_all(packed).unwrap()).unwrap();
    assert!(Command::new("tar").args(["xf", "fixture.tar"]).current_dir(mesh.path("")).status().unwrap().success());
    mesh
}

/// Those of the bundles and proofs that this fixture has.
pub(crate) fn evidence(mesh: &Mesh) -> Vec<String> {
    EVIDENCE.iter().map(|(name, _)| name.to_string()).filter(|name| mesh.path(name).exists()).collect()
}

#[test]
fn what_earlier_builds_wrote_opens_and_goes_on() {
    for mut mesh in unpacked() {
        for (name, verdict) in EVIDENCE.iter().filter(|(name, _)| mesh.path(name).exists()) {
            let said = mesh.run(&format!("custos-reconstruct verify --fleet admin/fleet.toml {name}")).text();
            assert!(said.starts_with(verdict), "{name}: {said}");
        }
        mesh.expect("custos-reconstruct verify --fleet admin/fleet.toml case.custos", 0, "app: 200 records");
        mesh.append("app.log", &numbered(200..210));
        for node in &NODES[..3] {
            mesh.ok(&format!("custos-node adopt --dir {node}"));
        }
        mesh.start_all(&NODES[..3]);
        mesh.wait_for_records("app", 210);
        mesh.wait_for_records("audit", 2);
        mesh.wait_until_settled("n1");
        let alerts = mesh.alerts();
        let crash = alerts.iter().find(|alert| alert["kind"] == "unclean-restart").unwrap();
        assert_eq!(
            (mesh.lasting_alerts(), &crash["state"]),
            (vec!["unclean-restart n2".into()], &"acknowledged".into())
        );
        mesh.expect("custos-admin silence --dir admin --until 1m", 0, "Silence 2 ");
        assert!(!mesh.said("admin").contains("damaged"), "{}", mesh.said("admin"));

        mesh.add_node("n4");
        mesh.kill("n1");
        assert_eq!(mesh.fetch_text("app"), numbered(0..210));
        assert_eq!(mesh.fetch_text("audit"), "sealed\nwaiting in the spool\n");
    }
}

#[test]
#[ignore = "writes a fixture; see docs/development.md"]
fn write_a_fixture() {
    let path = Path::new(FIXTURES).join(std::env::var("CUSTOS_FIXTURE").unwrap() + ".tar.zst");
    assert!(!path.exists(), "a fixture is never replaced");
    let mut mesh = Mesh::empty().at(IP);
    mesh.ok(&format!("custos-admin init --dir admin --listen {} {QUICK}", mesh.address("admin")));
    NODES[..3].iter().for_each(|node| mesh.add_node(node));
    mesh.configure(SOURCES);
    mesh.append("app.log", &numbered(0..200));
    spool(&mesh, "sealed\n");
    mesh.start_all(&NODES[..3]);
    mesh.kill("n2");
    mesh.start("n2");
    mesh.ok(&format!("custos-admin ack --dir admin {}", mesh.wait_for_alert("unclean-restart", "n2")["id"]));
    mesh.ok("custos-admin silence --dir admin --until 1m --kind fork");
    wait_until("both sources are sealed", || mesh.status("n1")["records"] == 201);
    mesh.wait_until_settled("n1");
    mesh.ok("custos-admin rotate-key --dir admin --new-key new.key");
    fs::rename(mesh.path("new.key"), mesh.path("admin/fleet.key")).unwrap();
    mesh.ok("custos-admin retention --dir admin --hold n1 --keep 2s --delete-sooner");
    wait_until("n3's first block has expired", || mesh.expired_up_to("n3") >= 1);
    mesh.ok("custos-admin retention --dir admin --keep forever");
    mesh.ok("custos-admin delegate --dir admin --names n* --until 1h");
    wait_until("the delegate is known", || mesh.run("custos-admin token --dir admin --names n6").status == Some(0));
    fs::write(mesh.path("token"), mesh.ok("custos-admin token --dir admin --names n5 --role logger").stdout).unwrap();
    mesh.init_node("n5 --role logger --token token");
    mesh.start_all(&["n5"]);
    mesh.feed("n5", "app", b"from a host that joined\n", "--wait replicated");
    let fetch = "custos-reconstruct fetch --dir admin --node";
    mesh.ok(&format!("{fetch} n1 --bundle case.custos"));
    mesh.ok(&format!("{fetch} n1 --since yesterday --compromised-at now --bundle window.custos"));
    mesh.expect(&format!("{fetch} n3 --bundle expired.custos"), 1, "EXPIRED");
    mesh.ok(&format!("{fetch} n5 --bundle joined.custos"));
    mesh.ok("custos-reconstruct prove case.custos --source app --record 7 --output one.proof");
    mesh.ok("custos-reconstruct prove joined.custos --source app --record 1 --output joined.proof");
    mesh.stop("n5");
    ["n1", "n2", "n3", "admin"].iter().for_each(|name| mesh.stop(name));
    spool(&mesh, "waiting in the spool\n");
    let mut tar = Command::new("tar");
    tar.args(["c", "--owner=0", "--group=0", "--numeric-owner", "admin", "n1", "n2", "n3", "app.log"])
        .args(evidence(&mesh));
    fs::write(path, zstd::encode_all(&tar.current_dir(mesh.path("")).output().unwrap().stdout[..], 19).unwrap())
        .unwrap();
}
