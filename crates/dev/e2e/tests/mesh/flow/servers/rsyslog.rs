use std::fs;
use std::process::Command;

use super::{LINES_PER_ROUND, installed, isolated_mesh};
use crate::flow::archiving::openssl;
use crate::flow::destinations::joined;
use crate::flow::{FOLLOW, text_of};
use crate::ingest::sources::numbered;
use crate::support::harness::{Mesh, NODES, wait_until};

const ROUNDS: usize = 6;

#[test]
#[ignore = "a release check"]
fn tcp() {
    through_kills(isolated_mesh(), "", "--syslog tcp://127.0.0.1:6514");
}

#[test]
#[ignore = "a release check"]
fn tls() {
    let mesh = isolated_mesh();
    let new = "req -x509 -newkey rsa:2048 -nodes";
    openssl(&mesh, &format!("{new} -keyout ca.key -out ca.pem -subj /CN=ca"));
    for name in ["server", "client"] {
        let extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false";
        openssl(
            &mesh,
            &format!("{new} -keyout {name}.key -out {name}.pem -subj /CN={name} -CA ca.pem -CAkey ca.key {extensions}"),
        );
    }
    let driver = r#"StreamDriver.Name="gtls" StreamDriver.Mode="1" StreamDriver.AuthMode="x509/certvalid""#;
    through_kills(
        mesh,
        driver,
        "--syslog tls://127.0.0.1:6514 --ca ca.pem --client-cert client.pem --client-key client.key",
    );
}

fn through_kills(mut mesh: Mesh, driver: &str, flags: &str) {
    let dir = mesh.path("").display().to_string();
    let certificates = format!(
        r#"global(DefaultNetstreamDriverCAFile="{dir}ca.pem" DefaultNetstreamDriverCertFile="{dir}server.pem" DefaultNetstreamDriverKeyFile="{dir}server.key")"#
    );
    let config = format!(
        r#"{}
        module(load="imtcp" {driver})
        input(type="imtcp" port="6514" address="127.0.0.1" ruleset="custos")
        template(name="json" type="string" string="%msg%\n")
        ruleset(name="custos") {{ if $app-name == "custos" then action(type="omfile" file="{dir}received" template="json") }}
        action(type="omfile" file="{dir}own")"#,
        if driver.is_empty() { "" } else { &certificates }
    );
    fs::write(mesh.path("rsyslog.conf"), config).unwrap();
    let start_rsyslog = |mesh: &mut Mesh| {
        let libraries = installed("CUSTOS_PEERS", &format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
        let mut rsyslog = Command::new(installed("CUSTOS_PEERS", "usr/sbin/rsyslogd"));
        rsyslog.args(["-n", "-iNONE", "-f", &format!("{dir}rsyslog.conf"), "-M"]).arg(libraries.join("rsyslog"));
        mesh.spawn_as("rsyslog", rsyslog.env("LD_LIBRARY_PATH", libraries));
    };
    let size = |mesh: &Mesh| mesh.path("received").metadata().map_or(0, |file| file.len());
    start_rsyslog(&mut mesh);
    mesh.start_follower(flags);
    for round in 0..ROUNDS {
        let before = size(&mesh);
        std::thread::scope(|scope| {
            scope.spawn(|| mesh.feed_round(round));
            wait_until("some have arrived", || size(&mesh) > before + 100_000);
            mesh.signal(if round % 2 == 0 { "rsyslog" } else { "follower" }, rustix::process::Signal::KILL);
        });
        if round % 2 == 0 {
            mesh.kill("rsyslog");
            // It may have been killed in the middle of a line.
            mesh.append("received", "\n");
            start_rsyslog(&mut mesh);
        } else {
            mesh.kill("follower");
            mesh.start_follower(flags);
        }
    }
    let long = format!("{}\n", "\"x".repeat(20_000));
    mesh.feed("n1", "long", long.as_bytes(), "");
    mesh.kill("follower");
    mesh.ok(&format!("{FOLLOW} --once {flags}"));
    mesh.stop("rsyslog");
    let lines = fs::read_to_string(mesh.path("received")).unwrap();
    let messages = Vec::from_iter(lines.lines().filter_map(|line| serde_json::from_str(line).ok()));
    let (count, mut documents) = (messages.len(), joined(messages));
    documents.sort_by_key(|it| it["number"].as_u64());
    for node in &NODES[..3] {
        assert!(text_of(&documents, node, "app") == numbered(0..ROUNDS * LINES_PER_ROUND), "{node} lacks records");
    }
    assert!(text_of(&documents, "n1", "long") == long);
    println!("rsyslog has all {} documents, in {count} messages", documents.len());
}
