//! Idle connections to a daemon's own sockets, and who can reach those.

use std::fs;
use std::net::{Ipv6Addr, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::Command;

use custos_host::os::listen::reserve_free_ports;

use crate::ingest::sources::APP;
use crate::operation::monitoring::ask;
use crate::support::harness::{Mesh, NODES, QUICK, files_under, wait_until};

const IDLE_CONNECTIONS: usize = 300;

impl Mesh {
    fn start_with_256_files(&mut self, name: &str, program: &str) {
        custos_host::os::process::allow_many_files();
        let daemon = self.command(&format!("{program} run --dir {name}"));
        let mut shell = Command::new("sh");
        shell.args(["-c", "ulimit -n 256 && exec \"$@\"", "sh"]).arg(daemon.get_program()).args(daemon.get_args());
        self.spawn_as(name, &mut shell);
        self.wait_for_daemon(name);
    }

    #[track_caller]
    fn assert_it_never_ran_out(&self, name: &str) {
        assert!(!self.said(name).contains("Too many open files"), "{}", self.said(name));
    }
}

fn idle_on_port(address: &str) -> Vec<TcpStream> {
    (0..IDLE_CONNECTIONS).map(|_| TcpStream::connect(address).unwrap()).collect()
}

fn idle_on_control_socket(mesh: &Mesh, dir: &str) -> Vec<UnixStream> {
    (0..IDLE_CONNECTIONS).map(|_| UnixStream::connect(mesh.path(dir).join("control.sock")).unwrap()).collect()
}

#[test]
fn idle_connections_leave_a_node_the_descriptors_for_its_log() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.configure(&format!("http = '{}'\n{APP}", mesh.address("n8")));
    mesh.append("app.log", "");
    mesh.start_with_256_files("n1", "custos-node");
    mesh.start_all(&NODES[..3]);
    mesh.feed("n2", "app", b"held by n1\n", "--wait replicated");

    let _idle = ["n1", "n8"].map(|port| idle_on_port(&mesh.address(port)));
    // With a copy in its segment's place the node has to begin a new file. The reader needs a new connection.
    let [segment] = files_under(&mesh.path("n1/log")).try_into().unwrap();
    fs::copy(&segment, mesh.path("copy")).unwrap();
    fs::rename(mesh.path("copy"), segment).unwrap();
    mesh.feed("n1", "fed", b"during\n", "--wait replicated");
    assert_eq!(mesh.fetch_text("fed"), "during\n");

    let commands = idle_on_control_socket(&mesh, "n1");
    let blocks = mesh.report("n1")["blocks"].as_u64();
    mesh.append("app.log", "with every socket flooded\n");
    wait_until("the line is committed and audited", || mesh.report("n1")["blocks"].as_u64() > blocks);
    drop(commands);
    mesh.wait_for_daemon("n1");
    mesh.wait_until_settled("n1");
    mesh.assert_it_never_ran_out("n1");
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
}

#[test]
fn idle_connections_keep_no_alert_from_a_collector_or_its_disk() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.configure_collector(&format!("http = '{}'", mesh.address("n8")));
    mesh.start_with_256_files("admin", "custos-admin");
    let _idle = ["admin", "n8"].map(|port| idle_on_port(&mesh.address(port)));
    mesh.start_all(&NODES[..3]);
    let commands = idle_on_control_socket(&mesh, "admin");
    mesh.kill("n1");
    mesh.start("n1");
    wait_until("the alert is raised", || mesh.said("admin").contains("unclean-restart on n1"));
    drop(commands);
    mesh.wait_for_daemon("admin");
    mesh.ok(&format!("custos-admin ack --dir admin {}", mesh.wait_for_alert("unclean-restart", "n1")["id"]));
    mesh.assert_it_never_ran_out("admin");
}

#[test]
fn the_command_after_the_last_that_fits_is_told_why() {
    custos_host::os::process::allow_many_files();
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
    mesh.start("n1");
    let request = serde_json::json!({"feed": {"source": "app", "wait": "committed"}});
    let begin_feed = || {
        let mut feed = custos_host::os::control::Connection::open(&mesh.path("n1"), "", &request).ok()?;
        feed.read_reply::<serde_json::Value>().is_ok().then_some(feed)
    };
    let feeds = Vec::from_iter((0..256).map(|_| crate::support::harness::wait_for("a feed is accepted", begin_feed)));
    // The refusal may come before the request has been written, or after.
    for command in ["status", "reload", "feed --source app"].repeat(5) {
        mesh.expect(&format!("custos-node {command} --dir n1"), 2, "serving 256 commands already");
    }
    drop(feeds);
    mesh.wait_for_daemon("n1");
}

#[test]
fn a_daemon_on_every_ipv6_address_is_reached_over_ipv4_too() {
    let ports = reserve_free_ports(Ipv6Addr::UNSPECIFIED, 4).unwrap();
    let [collector, page, node, metrics] = std::array::from_fn(|at| ports[at].address.port());
    let mut mesh = Mesh::empty();
    let addresses = |port| format!("--listen [::]:{port} --advertise 127.0.0.1:{port}");
    mesh.ok(&format!("custos-admin init --dir admin {} {QUICK}", addresses(collector)));
    mesh.ok(&format!("custos-node init --dir n1 --name n1 --fleet admin/fleet.toml {}", addresses(node)));
    mesh.ok("custos-admin enrol --dir admin n1/enrol.json");
    mesh.append("admin/config.toml", &format!("http = '[::]:{page}'\n"));
    let config = format!("version = 1\nlisten = '[::]:{node}'\nhttp = '[::]:{metrics}'\n");
    fs::write(mesh.path("n1/config.toml"), config).unwrap();
    mesh.start_all(&NODES[..1]);
    mesh.feed("n1", "app", b"over IPv4\n", "");
    assert_eq!(mesh.fetch_text("app"), "over IPv4\n");
    for port in [page, metrics] {
        assert!(ask(&format!("127.0.0.1:{port}"), "GET /metrics").starts_with("HTTP/1.1 200"));
    }
    // A mapped address is on loopback too, where the page answers to no other name.
    let under_another_name = "GET / HTTP/1.1\r\nHost: elsewhere.test\r\nRest:";
    assert!(ask(&format!("127.0.0.1:{page}"), under_another_name).starts_with("HTTP/1.1 403"));
}

#[test]
fn idle_syslog_connections_stop_no_commit_and_those_turned_away_are_named() {
    let reserved = reserve_free_ports(Ipv6Addr::UNSPECIFIED, 1).unwrap();
    let port = reserved[0].address.port();
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.configure(&format!("[sources.remote]\nkind = 'syslog'\ntcp = '[::]:{port}'\n"));
    mesh.start_with_256_files("n1", "custos-node");
    mesh.start_all(&NODES[..3]);
    let mut idle = idle_on_port(&format!("127.0.0.1:{port}"));
    mesh.wait_for_alert("records-dropped", "n1");
    std::io::Write::write_all(&mut idle[0], b"<13>still heard\n").unwrap();
    mesh.wait_for_records("remote", 1);
    mesh.feed("n1", "fed", b"during\n", "--wait replicated");
    mesh.assert_it_never_ran_out("n1");
    assert_eq!(mesh.lasting_alerts(), ["records-dropped n1"]);
}
