//! A rebuilt host takes its old name back with a token.

use std::fs;

use crate::support::harness::{Mesh, NODES, wait_until};

#[test]
fn a_token_takes_a_rebuilt_host_to_its_next_generation_and_the_fleet_key_makes_it_a_peer_again() {
    let mut mesh = Mesh::delegated(&NODES[..3]);
    mesh.expect("custos-admin token --dir admin --replace n1", 2, "the fleet key has enrolled n1");
    mesh.expect("custos-admin token --dir admin --replace n9", 2, "there is no host n9");
    mesh.issue("--names n4 --hosts 2");
    mesh.ok(&mesh.join_command("n4", "--name n4"));
    mesh.start("n4");
    mesh.feed("n4", "app", b"before\n", "--wait replicated");
    mesh.wait_until_settled("n4");
    let rebuild = |mesh: &mut Mesh| {
        mesh.kill("n4");
        fs::remove_dir_all(mesh.path("n4")).unwrap();
    };
    rebuild(&mut mesh);
    mesh.expect(&mesh.join_command("n4", "--name n4"), 2, "`custos-admin token --replace n4`");
    fs::remove_dir_all(mesh.path("n4")).unwrap();

    mesh.issue("--replace n4 --reason rebuilt");
    mesh.expect(&mesh.join_command("n4", ""), 0, "as a logger");
    mesh.expect(&mesh.join_command("n5", ""), 2, "used up");
    mesh.start("n4");
    mesh.feed("n4", "app", b"after\n", "--wait replicated");
    assert_eq!(mesh.fetch("n4", "app", 0).stdout, b"before\nafter\n");
    // Others hold what the old host held.
    NODES[..3].iter().for_each(|node| drop(mesh.wait_until_settled(node)));

    mesh.expect(
        "custos-admin set --dir admin --node n* --replicas 3 --key offline.key",
        2,
        "only the delegate vouches",
    );
    mesh.ok("custos-admin set --dir admin --node n4 --role peer --key offline.key");
    wait_until("it holds copies again", || {
        mesh.feed("n1", "app", b"more\n", "--wait replicated");
        mesh.wait_until_settled("n1").last().unwrap()["holders"].to_string().contains("n4")
    });
    mesh.feed("n4", "app", b"as a peer\n", "--wait replicated");

    // The fleet key has vouched for it, and still knows that it came by token.
    rebuild(&mut mesh);
    mesh.issue("--replace n4");
    mesh.ok(&mesh.join_command("n4", ""));
    mesh.start("n4");
    mesh.feed("n4", "app", b"third\n", "--wait replicated");
    assert_eq!(mesh.status("n4")["generation"], 3);
    assert_eq!(mesh.fetch("n4", "app", 0).stdout, b"before\nafter\nas a peer\nthird\n");
    assert_eq!(mesh.lasting_alerts(), [""; 0]);

    // The next register must still have its last keys.
    mesh.ok("custos-admin revoke --dir admin n4 --keep-open --key offline.key");
    mesh.issue("--names n* --ephemeral");
    mesh.arrive("n11", "hello\n");
    assert!(mesh.run("custos-reconstruct fetch --dir admin --node n4 --source app").stdout.ends_with(b"third\n"));
}
