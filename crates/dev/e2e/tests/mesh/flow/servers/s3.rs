use std::process::{Command, Stdio};

use super::{installed, isolated_mesh};
use crate::fleet::retention::noise;
use crate::operation::monitoring::ask;
use crate::support::harness::{Mesh, NODES, wait_until};

const ENDPOINT: &str = "http://127.0.0.1:9000";
/// `cargo xtask` has put the same into the environment.
const KEYS: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
const ARCHIVE: &str = "custos-reconstruct archive --to s3://vault/fleet --endpoint http://127.0.0.1:9000 --dir";

/// With the server's most powerful key. Gives the body, and then the status.
fn s3(method: &str, path: &str, more: &[&str]) -> String {
    let user = KEYS.map(|name| std::env::var(name).unwrap()).join(":");
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", &user, "-X", method]);
    curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--write-out", "%{http_code}"]).args(more);
    String::from_utf8_lossy(&curl.arg(format!("{ENDPOINT}/{path}")).output().unwrap().stdout).into()
}

fn first<'a>(xml: &'a str, tag: &str) -> &'a str {
    xml.split_once(&format!("<{tag}>")).unwrap_or_else(|| panic!("{xml}")).1.split('<').next().unwrap()
}

fn start_minio(mesh: &mut Mesh) {
    let [user, password] = KEYS.map(|name| std::env::var(name).unwrap());
    let mut server = Command::new(installed("CUSTOS_SERVERS", "bin/minio"));
    server.args(["server", "--address", "127.0.0.1:9000", "--certs-dir", "certs", "minio"]).stdout(Stdio::null());
    server.envs([("MINIO_ROOT_USER", user), ("MINIO_ROOT_PASSWORD", password)]);
    server.envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|name| (name, "off")));
    mesh.spawn_as("minio", &mut server);
    wait_until("MinIO is up", || s3("GET", "", &[]).ends_with("200"));
}

#[test]
#[ignore = "a release check"]
fn a_locked_archive_outlives_its_fleet_and_attempts_to_delete_it() {
    let mut mesh = isolated_mesh();
    start_minio(&mut mesh);
    mesh.expect(&format!("{ARCHIVE} admin --once"), 2, "Make the bucket first");
    assert_eq!(s3("PUT", "vault", &["-H", "x-amz-bucket-object-lock-enabled: true"]), "200");
    assert_eq!(s3("PUT", "open", &[]), "200");
    let unlocked = format!("custos-reconstruct archive --dir admin --to s3://open --endpoint {ENDPOINT} --once");
    mesh.expect(&format!("{unlocked} --lock-for 1d"), 2, "needs a bucket with Object Lock");
    mesh.expect(&unlocked, 0, "does not lock these objects");

    let (http, mut fed) = (mesh.address("n82"), Vec::new());
    let daemon = format!("{ARCHIVE} admin --every 1s --lock-for 1d --http {http}");
    mesh.spawn_as("archiver", &mut mesh.command(&daemon));
    let packs = || s3("GET", "vault?prefix=fleet%2Fpacks", &[]).matches("<Key>").count();
    for round in 0..6 {
        let (before, bytes) = (packs(), noise((24 << 20) + round));
        mesh.feed("n2", "bulk", &bytes, "");
        fed.extend(bytes);
        wait_until("a pack has arrived", || packs() > before);
        if round % 2 == 0 {
            mesh.kill("archiver");
            mesh.spawn_as("archiver", &mut mesh.command(&daemon));
        } else {
            mesh.kill("minio");
            mesh.feed("n3", "app", b"meanwhile\n", "--wait replicated");
            wait_until("it is not green", || ask(&http, "GET /health").contains("the S3 server"));
            start_minio(&mut mesh);
        }
    }
    wait_until("it is green", || ask(&http, "GET /metrics").contains("custos_archive_healthy 1"));
    mesh.stop("archiver");
    mesh.log_apart("before\n");
    let window = mesh.log_apart("the one\n");
    mesh.log_apart("after\n");
    mesh.wait_until_settled("n2");
    mesh.ok(&format!("{ARCHIVE} admin --once --lock-for 1d"));
    mesh.destroy(&NODES[..3]);
    println!("{}", mesh.expect(&format!("{ARCHIVE} heir --verify"), 0, "VERIFIED").text());

    let mut faults = Vec::new();
    for prefix in ["index%2F0000000001", "packs"] {
        let versions = s3("GET", &format!("vault?prefix=fleet%2F{prefix}&versions="), &[]);
        let key = first(&versions, "Key");
        let refusal = s3(
            "DELETE",
            &format!("vault/{key}?versionId={}", first(&versions, "VersionId")),
            &["-H", "x-amz-bypass-governance-retention: true"],
        );
        assert!(refusal.contains("WORM"), "{refusal}");
        faults.push(key.to_owned());
    }
    let listed = s3("GET", "vault", &[]);
    for key in listed.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap()) {
        let is_overwritten = key == faults[0];
        let done = if is_overwritten {
            s3("PUT", &format!("vault/{key}"), &["--data", "x"])
        } else {
            s3("DELETE", &format!("vault/{key}"), &[])
        };
        assert!(done.starts_with("20"), "{done}");
    }
    assert_eq!(s3("PUT", "vault/fleet/index/0000009999", &["--data", "planted"]), "200");
    let report = mesh.expect(&format!("{ARCHIVE} heir --verify"), 1, "index/0000000001 is overwritten").text();
    assert!(
        report.contains("index/0000009999 is changed")
            && report.contains("index/0000000002 is hidden behind a delete marker"),
        "{report}"
    );
    assert!(
        report.lines().any(|line| line.starts_with("packs/") && line.contains("is hidden"))
            && !report.lines().any(|line| line.ends_with(" is absent")),
        "{report}"
    );

    let fetch =
        format!("custos-reconstruct fetch --dir heir --archive s3://vault/fleet --endpoint {ENDPOINT} --output -");
    assert_eq!(mesh.ok(&format!("{fetch} --node n1 --source app {window} --bundle case")).stdout, b"the one\n");
    mesh.expect("custos-reconstruct verify --fleet fleet.toml case", 0, "EXCERPT");
    mesh.ok("custos-reconstruct prove case --source app --record 2 --output proof");
    mesh.expect("custos-reconstruct verify --fleet fleet.toml proof", 0, "the one");
    assert!(mesh.ok(&format!("{fetch} --offline --node n2 --source bulk")).stdout == fed);
    println!("All {} bytes are back from behind delete markers", fed.len());
}
