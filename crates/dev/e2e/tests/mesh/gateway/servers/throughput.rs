//! As in LibSEAL's benchmark, clients replay a repository's commits, with a push for each.

use std::time::Instant;

use super::fleet;
use super::git::{Git, start_server};
use crate::benchmarks::meter::{Spread, row};

const CLIENTS: usize = 8;
const COMMITS: usize = 40;
const ROUNDS: usize = 7;

#[test]
#[ignore = "a benchmark"]
fn replay() {
    let mut mesh = fleet("module = 'git'\n");
    let git = start_server(&mut mesh);
    let sealing = std::fs::read_to_string(mesh.path("gateway.toml")).unwrap().replace("check-every = '300ms'\n", "");
    let plain = sealing
        .replace("'git'", "'none'")
        .replace(&mesh.front(), &mesh.address("n55"))
        .replace(&mesh.address("n53"), "off");
    std::fs::write(mesh.path("gateway.toml"), sealing).unwrap();
    std::fs::write(mesh.path("plain.toml"), plain).unwrap();
    mesh.stop("gateway");
    mesh.start_gateway();
    mesh.spawn_as("plain", &mut mesh.command("custos-gateway run --config plain.toml"));
    super::wait_for_port(&mesh.address("n55"));
    mesh.wait_until_sealing(true);

    // This project's own history, as far as the checkout has it.
    let project = format!("{}/../../..", env!("CARGO_MANIFEST_DIR"));
    git.ok("", &format!("-c safe.directory=* clone -q --bare --no-local {project} history"));
    let commits = git.ok("history", "rev-list --first-parent --reverse HEAD");
    let commits = Vec::from_iter(commits.lines().take(COMMITS));
    assert_eq!(commits.len(), COMMITS, "the checkout is shallow; run `git fetch --unshallow`");

    let fronts = [mesh.front(), mesh.address("n55"), mesh.address("n54")];
    let mut rates = [(); 3].map(|()| Spread::default());
    for round in 0..ROUNDS {
        for way in (0..3).map(|way| (way + round) % 3) {
            rates[way].0.push(pushes_a_second(&git, &fronts[way], &format!("{round}-{way}"), &commits));
        }
    }
    let [sealing, plain, nginx] = &rates;
    println!("Pushes a second by {CLIENTS} clients. Sealing: {sealing:.1}. Without: {plain:.1}. nginx: {nginx:.1}.");
    row("Throughput with sealing, against the same proxy without", &sealing.over(plain), "times", 3, [0.86, 0.95]);
    assert!(mesh.violations().is_empty() && sealing.over(plain).median() >= 0.86);
}

fn pushes_a_second(git: &Git, front: &str, name: &str, commits: &[&str]) -> f64 {
    (0..CLIENTS).for_each(|client| git.make_repository(&format!("{name}-{client}")));
    let began = Instant::now();
    std::thread::scope(|scope| {
        for client in 0..CLIENTS {
            let push = move |commit| format!("push -q https://{front}/{name}-{client}.git {commit}:refs/heads/main");
            scope.spawn(move || commits.iter().for_each(|commit| drop(git.ok("history", &push(commit)))));
        }
    });
    (CLIENTS * commits.len()) as f64 / began.elapsed().as_secs_f64()
}
