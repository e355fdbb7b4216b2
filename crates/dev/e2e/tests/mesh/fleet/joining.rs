//! Hosts that enrol themselves while the fleet key is offline.

use std::fs;

use custos_evidence::delegation::Addendum;
use custos_host::fleet::fleet_file::{FleetFile, read_roster};
use custos_host::fleet::token::Token;
use custos_net::{Error, Net, Peer};
use custos_protocol::wire::{Denial, MAX_MESSAGE_BYTES, Request};

use crate::support::harness::{Killed, Mesh, NODES, QUICK, wait_for, wait_until};

impl Mesh {
    /// With a delegation of `n*`, and the fleet key moved to `offline.key`.
    pub(crate) fn delegated(nodes: &[&str]) -> Self {
        let mesh = Self::running(QUICK, nodes);
        mesh.expect("custos-admin token --dir admin --names n*", 2, "`custos-admin delegate` names one");
        mesh.expect("custos-admin delegate --dir admin --names N* --until 1d", 0, "n* as peer or logger until");
        fs::rename(mesh.path("admin/fleet.key"), mesh.path("offline.key")).unwrap();
        mesh
    }

    pub(crate) fn issue(&self, flags: &str) {
        fs::write(self.path("token"), self.ok(&format!("custos-admin token --dir admin {flags}")).stdout).unwrap();
    }

    pub(crate) fn join_command(&self, dir: &str, flags: &str) -> String {
        format!(
            "custos-node init --dir {dir} --listen {} --fleet admin/fleet.toml --token token {flags}",
            self.address(dir)
        )
    }
}

#[test]
fn hosts_join_at_once_with_one_token_and_the_fleet_key_takes_them_over() {
    let mut mesh = Mesh::delegated(&NODES[..1]);
    mesh.issue("--names n* --hosts 3");
    mesh.kill("admin");
    mesh.start("admin");
    let joining = ["n2", "n3", "n4"]
        .map(|it| Killed(mesh.command(&mesh.join_command(it, &format!("--name {it}"))).spawn().unwrap()));
    for mut host in joining {
        assert!(wait_for("a host has joined", || host.0.try_wait().unwrap()).success());
    }
    mesh.expect(&mesh.join_command("n2", "--name n2"), 0, "enrolled already");
    mesh.expect(&mesh.join_command("n5", "--name n5"), 2, "used up");
    mesh.expect("custos-admin token --dir admin", 0, "3 of 3");
    assert_eq!(fs::read_to_string(mesh.path("admin/history.jsonl")).unwrap().matches(r#""action":"join""#).count(), 3);

    mesh.start_all(&NODES[..4]);
    // A join raises no version, so `start_all` cannot tell that the older hosts have heard of the newer.
    wait_until("each host knows its holders", || NODES[..4].iter().all(|it| mesh.status(it)["replicas_possible"] == 2));
    mesh.feed("n2", "audit", b"joined\n", "--wait replicated");
    mesh.feed("n1", "audit", b"held by newcomers\n", "--wait replicated");
    mesh.kill("n2");
    mesh.ok("custos-reconstruct fetch --dir admin --node n2 --bundle case.custos");
    mesh.expect("custos-reconstruct verify --fleet admin/fleet.toml case.custos", 0, "with a join token");

    mesh.expect("custos-admin delegate --dir admin --revoke --key offline.key", 0, "also vouches for these hosts");
    mesh.wait_for_roster(&["n3"], 4);
    let fetched = mesh.fetch("n2", "audit", 0);
    assert!(fetched.stdout == b"joined\n" && !fetched.stderr.contains("join token"), "{}", fetched.text());
    mesh.expect("custos-admin token --dir admin --names n*", 2, "no delegate");
}

#[test]
fn a_host_that_joins_draws_lots_and_stands_where_its_token_says() {
    let mut mesh = Mesh::delegated(&NODES[..1]);
    mesh.issue("--names n* --hosts 2 --site Fra");
    mesh.ok(&mesh.join_command("n2", "--name n2"));
    mesh.expect(&mesh.join_command("n3", "--name n3 --site mars"), 2, "the token is for the site fra");
    mesh.issue("--names n*");
    mesh.ok(&mesh.join_command("n3", "--name n3 --site ams"));
    assert!(mesh.path("n2/terms").exists(), "it would begin first-come");
    mesh.start_all(&NODES[..3]);
    let assert_terms = || {
        for (node, site) in [("n2", "fra"), ("n3", "ams")] {
            mesh.feed(node, "audit", b"joined\n", "--wait replicated");
            mesh.wait_until_settled(node);
            assert_eq!([&mesh.report(node)["site"], &mesh.report(node)["placement"]], [site, "lot"]);
        }
    };
    assert_terms();
    mesh.expect("custos-admin delegate --dir admin --revoke --key offline.key", 0, "also vouches for these hosts");
    assert_terms();
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
}

#[test]
fn a_token_enrols_only_what_it_names_and_only_while_it_lasts() {
    let mesh = Mesh::delegated(&NODES[..1]);
    for (flags, words) in [
        ("--names *", "may enrol only n*"),
        ("--names n* --role auditor", "may enrol only n*"),
        ("--names n?", "such as 'web-*'"),
        ("--withdraw 4", "no token 4"),
    ] {
        mesh.expect(&format!("custos-admin token --dir admin {flags}"), 2, words);
    }
    mesh.issue("--names n*1 --role logger --hosts 9");
    mesh.expect(&mesh.join_command("n2", "--name n2 --role logger"), 2, "for names like n*1, and not for n2");
    mesh.expect(&mesh.join_command("n2", "--name n31"), 2, "not for the role peer");
    // The delegate does not rely on the host to keep to the token.
    let mut widened: Token = fs::read_to_string(mesh.path("token")).unwrap().parse().unwrap();
    widened.scope.names = "*".parse().unwrap();
    fs::write(mesh.path("token"), widened.to_text()).unwrap();
    mesh.expect(&mesh.join_command("n2", "--name n2 --role logger"), 2, "the token does not hold");
    mesh.expect(&mesh.join_command("n4", "--name n1 --role logger"), 2, "already enrolled with other keys");

    let token: Token = fs::read_to_string(mesh.path("token")).unwrap().parse().unwrap();
    let ask_for_roster = || {
        let fleet_file = FleetFile::read(&mesh.path("admin/fleet.toml")).unwrap();
        let config = custos_net::Config { key: token.key(), listen: None, fleet_file, roster: None, roster_dir: None };
        let (delegate, wait) =
            (Peer { key: &token.delegate, addresses: &token.addresses }, std::time::Duration::from_secs(60));
        custos_net::run(async {
            Ok(Net::start(config)?.0.ask::<()>(delegate, &Request::Roster, MAX_MESSAGE_BYTES, wait).await.err())
        })
    };
    assert_eq!(ask_for_roster().unwrap(), Some(Error::Denied(Denial::NotAllowed)));
    mesh.ok("custos-admin token --dir admin --withdraw 1");
    assert!(matches!(ask_for_roster().unwrap(), Some(Error::Closed | Error::Unreachable(_))));

    mesh.issue("--names n* --until 2s");
    wait_until("the token has expired", || mesh.ok("custos-admin token --dir admin").stdout.is_empty());
    mesh.expect(&mesh.join_command("n5", "--name n5"), 2, "the token expired at");
    mesh.issue("--names n5");
    mesh.expect(&mesh.join_command("n5", "--name n5"), 0, "Enrolled n5");
}

#[test]
fn a_host_that_joined_while_the_fleet_key_was_signing_elsewhere_stays_in() {
    let mut mesh = Mesh::delegated(&NODES[..1]);
    fs::create_dir(mesh.path("laptop")).unwrap();
    for file in ["config.toml", "fleet.toml", "roster", "terms"] {
        fs::copy(mesh.path("admin").join(file), mesh.path("laptop").join(file)).unwrap();
    }
    // With a key that is no member's, this copy cannot ask the fleet for a newer roster.
    fs::copy(mesh.path("offline.key"), mesh.path("laptop/collector.key")).unwrap();
    mesh.issue("--names n2");
    mesh.ok(&mesh.join_command("n2", "--name n2"));
    mesh.ok("custos-admin set --dir laptop --fanout 3 --key offline.key");
    mesh.stop("n1");
    fs::copy(mesh.path("laptop/roster"), mesh.path("n1/roster")).unwrap();
    mesh.start_all(&NODES[..2]);
    mesh.wait_for_roster(&["n2"], 4);
    mesh.feed("n2", "audit", b"still here\n", "--wait replicated");
}

#[test]
fn a_stolen_delegate_key_cannot_slip_other_keys_past_the_fleet_key() {
    let mesh = Mesh::delegated(&NODES[..1]);
    mesh.issue("--names n2");
    mesh.ok(&mesh.join_command("n2", "--name n2"));
    let dir = mesh.path("admin");
    let roster = read_roster(&dir, &FleetFile::read(&dir.join("fleet.toml")).unwrap().id()).unwrap();
    let mut impostor = roster.fleet.joined().next().unwrap().clone();
    impostor.generations[0].block_key.0[0] ^= 1;
    let key = custos_host::fleet::key_file::read_key(&dir.join("collector.key")).unwrap();
    fs::write(dir.join("roster"), Addendum::sign_onto(&roster.encoded, vec![impostor], &key).unwrap()).unwrap();
    mesh.expect("custos-admin set --dir admin --fanout 3 --key offline.key", 2, "may be stolen");
    mesh.expect(
        "custos-admin delegate --dir admin --revoke --drop-joined --key offline.key",
        0,
        "no longer has these hosts",
    );
    mesh.expect("custos-admin enrol --dir admin --key offline.key n2", 0, "Enrolled n2");
}
