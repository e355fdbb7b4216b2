//! Ten real nodes under load, with kills, pauses, partitions, a full disk, a lost collector and an intruder.

mod load;
pub(crate) mod site;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::{Duration, Instant};

use load::Writer;
use rustix::process::Signal;

use crate::support::harness::{Mesh, files_under, wait_until};
use crate::support::intruder::rewrite;

const PARAMETERS: &str = "--period 2s --fanout 3 --timeout 1500ms --replicas 3 --shutdown-grace 10s";
const SMALL_DISK: &str = "n10";
const LONGEST_FAULT_MS: u64 = 8000;
const DECOY: &[u8] = b"the intruder's trace\n";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Reboot,
    Pause,
    Partition,
    FullDisk,
    LostCollector,
    EditedBlock,
    DeletedBlock,
    Rollback,
}

const HONEST: [Fault; 6] =
    [Fault::Kill, Fault::Reboot, Fault::Pause, Fault::Partition, Fault::FullDisk, Fault::LostCollector];
/// The intruder keeps to these hosts, and the other faults to the rest, so that each alert has one possible cause.
const ATTACKS: [(Fault, &str, &str); 3] =
    [(Fault::EditedBlock, "n1", "tampered"), (Fault::DeletedBlock, "n2", "missing"), (Fault::Rollback, "n3", "fork")];

struct Chaos {
    mesh: Mesh,
    nodes: Vec<String>,
    random: fastrand::Rng,
    writers: BTreeMap<String, Writer>,
    /// For each node, the number of its next batch and those that it acknowledged.
    written: BTreeMap<String, (usize, Vec<usize>)>,
    /// Each fault that is going on, whom it hit, and when it ends.
    ongoing: Vec<(Fault, Vec<String>, Instant)>,
    struck: BTreeMap<Fault, usize>,
    /// The kind of alert, the node and the block.
    planted: Vec<(&'static str, &'static str, u64)>,
    /// Every "kind node" ever raised, since the report is lost again and again.
    raised: BTreeSet<String>,
    /// Of the placement and the encryption.
    changes: usize,
}

#[test]
#[ignore = "needs namespaces; run `cargo xtask chaos`"]
fn chaos() {
    let [seconds, seed] =
        ["CUSTOS_CHAOS_SECONDS", "CUSTOS_CHAOS_SEED"].map(|it| std::env::var(it).unwrap().parse().unwrap());
    let placement = std::env::var("CUSTOS_CHAOS_PLACEMENT").unwrap();
    let is_changing = placement == "changing";
    let (mut chaos, began) =
        (Chaos::start(seed, if is_changing { "first-come --encryption off" } else { &placement }), Instant::now());
    let mut waiting = Vec::new();
    // Every kind of fault comes at least once, however short the run.
    while began.elapsed().as_secs() < seconds || chaos.struck.len() < HONEST.len() + ATTACKS.len() {
        if waiting.is_empty() {
            waiting = [&HONEST[..], &[Fault::Kill, Fault::Kill], &ATTACKS.map(|(fault, ..)| fault)].concat();
            chaos.random.shuffle(&mut waiting);
        }
        waiting.pop().into_iter().for_each(|fault| chaos.strike(fault, began.elapsed()));
        std::thread::sleep(Duration::from_millis(chaos.random.u64(..4000)));
        chaos.heal(|until| until <= Instant::now());
        // It is refused while a collector that has just started has not heard from every node.
        if is_changing && waiting.len() % 4 == 0 {
            chaos.change_placement();
        }
    }
    chaos.heal(|_| true);
    if is_changing {
        wait_until("lots have begun", || chaos.changes > 0 || chaos.change_placement());
        println!("The terms were changed {} times.", chaos.changes);
    }
    chaos.check();
}

impl Chaos {
    fn start(seed: u64, placement: &str) -> Self {
        let nodes: Vec<_> = (1..=10).map(|number| format!("n{number}")).collect();
        site::build(&nodes);
        let mut mesh = Mesh::empty().in_namespaces(site::NETWORK);
        mesh.ok(&format!(
            "custos-admin init --dir admin --listen {} {PARAMETERS} --placement {placement}",
            mesh.address("admin")
        ));
        site::mount_small_disk(&mesh.path(SMALL_DISK));
        nodes.iter().for_each(|node| mesh.add_node(node));
        mesh.start_all(&nodes.iter().map(String::as_str).collect::<Vec<_>>());
        let (writers, written, ongoing, struck, planted, raised) = Default::default();
        let mut chaos = Self {
            mesh,
            nodes,
            random: fastrand::Rng::with_seed(seed),
            writers,
            written,
            ongoing,
            struck,
            planted,
            raised,
            changes: 0,
        };
        chaos.nodes.clone().iter().for_each(|node| chaos.resume_load(node));
        chaos
    }

    fn strike(&mut self, fault: Fault, at: Duration) {
        let is_free = |name: &String| self.ongoing.iter().all(|(_, hit, _)| !hit.contains(name));
        let mut free: Vec<_> = self.nodes[ATTACKS.len()..].iter().filter(|it| is_free(it)).cloned().collect();
        self.random.shuffle(&mut free);
        let hit: Vec<String> = match (fault, ATTACKS.iter().find(|(attack, ..)| *attack == fault)) {
            (Fault::Rollback, _) if self.struck.contains_key(&fault) => Vec::new(),
            (_, Some((_, node, _))) => vec![(*node).into()],
            (Fault::LostCollector, _) => Vec::from_iter(Some("admin".into()).filter(is_free)),
            (Fault::FullDisk, _) => free.into_iter().filter(|node| node == SMALL_DISK).collect(),
            _ => free.into_iter().take(if fault == Fault::Partition { 3 } else { 1 }).collect(),
        };
        if hit.is_empty() {
            return;
        }
        println!("{:4} s  {fault:?} {}", at.as_secs(), hit.join(" "));
        for name in &hit {
            match fault {
                Fault::Kill => self.mesh.kill(name),
                Fault::Reboot => self.mesh.stop(name),
                Fault::Pause => self.mesh.signal(name, Signal::STOP),
                Fault::Partition => site::plug(name, "island"),
                Fault::FullDisk => site::fill(&self.mesh.path(name).join("ballast")),
                Fault::LostCollector => {
                    self.raised.extend(accusations(&self.mesh));
                    self.mesh.kill(name);
                    drop(fs::remove_dir_all(self.mesh.path("admin/report")));
                }
                Fault::EditedBlock | Fault::DeletedBlock | Fault::Rollback => self.attack(fault),
            }
        }
        *self.struck.entry(fault).or_default() += 1;
        self.ongoing.push((
            fault,
            hit,
            Instant::now() + Duration::from_millis(self.random.u64(1000..LONGEST_FAULT_MS)),
        ));
    }

    fn change_placement(&mut self) -> bool {
        let other = ["lot --encryption on", "first-come --encryption on", "lot --encryption off", "first-come"]
            [self.changes % 4];
        let is_changed = self.mesh.run(&format!("custos-admin set --dir admin --placement {other}")).status == Some(0);
        self.changes += usize::from(is_changed);
        is_changed
    }

    fn heal(&mut self, is_over: impl Fn(Instant) -> bool) {
        for (fault, hit, _) in self.ongoing.extract_if(.., |(_, _, until)| is_over(*until)) {
            hit.iter().for_each(|name| match fault {
                Fault::Kill | Fault::Reboot | Fault::LostCollector => self.mesh.start(name),
                Fault::Pause => self.mesh.signal(name, Signal::CONT),
                Fault::Partition => site::plug(name, "main"),
                Fault::FullDisk => fs::remove_file(self.mesh.path(name).join("ballast")).unwrap(),
                Fault::EditedBlock | Fault::DeletedBlock | Fault::Rollback => {}
            });
        }
    }

    /// Only a decoy's block is touched, so that every acknowledged record of the load still has to come back.
    fn attack(&mut self, fault: Fault) {
        let (_, node, kind) = *ATTACKS.iter().find(|(attack, ..)| *attack == fault).unwrap();
        self.pause_load(node);
        // It waits for r copies, so there must be r hosts to take them.
        self.heal(|_| fault == Fault::Rollback);
        let (dir, mesh) = (self.mesh.path(node), &mut self.mesh);
        let block;
        if fault == Fault::Rollback {
            mesh.stop(node);
            let files = ["state", "log"].iter().flat_map(|folder| files_under(&dir.join(folder)));
            let snapshot: Vec<_> = files.map(|path| (fs::read(&path).unwrap(), path)).collect();
            mesh.start(node);
            mesh.feed(node, "decoy", DECOY, "--wait replicated");
            block = mesh.status(node)["blocks"].as_u64().unwrap();
            mesh.kill(node);
            snapshot.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
        } else {
            site::run(&format!("ip link set to-{node} down"));
            mesh.feed(node, "decoy", DECOY, "");
            block = mesh.status(node)["blocks"].as_u64().unwrap();
            // The decoy must not be the last block, which a start would put right.
            mesh.feed(node, "decoy", b"cover\n", "");
            mesh.kill(node);
            rewrite(&dir, "log", node, |blocks| {
                let place = blocks.iter().position(|it| it.header.unchecked().number == block).unwrap();
                if fault == Fault::DeletedBlock {
                    drop(blocks.remove(place))
                } else {
                    blocks[place].change_records(|it| it[0] = b"x")
                }
            });
            site::run(&format!("ip link set to-{node} up"));
        }
        mesh.start(node);
        self.planted.push((kind, node, block));
        self.resume_load(node);
    }

    fn check(mut self) {
        self.nodes.clone().iter().for_each(|node| self.pause_load(node));
        let (mesh, mut records) = (&mut self.mesh, 0);
        self.nodes.iter().for_each(|node| drop(mesh.wait_until_settled(node)));
        for (kind, node, block) in &self.planted {
            let covers = |blocks: &serde_json::Value| {
                blocks["first"].as_u64() <= Some(*block) && blocks["last"].as_u64() >= Some(*block)
            };
            let names_it =
                |alert: &serde_json::Value| *kind == "fork" || alert["blocks"].as_array().unwrap().iter().any(covers);
            let is_found = || mesh.alerts().iter().any(|it| it["kind"] == *kind && it["node"] == *node && names_it(it));
            wait_until(&format!("{kind} is raised for block {block} of {node}"), is_found);
        }
        wait_until("the passing alerts are resolved", || {
            !mesh.alerts().iter().any(|it| is_passing(it) && it["state"] == "open")
        });
        self.raised.extend(accusations(mesh));
        assert_eq!(self.raised, ATTACKS.map(|(_, node, kind)| format!("{kind} {node}")).into());

        for node in &self.nodes {
            wait_until("its last blocks are replicated", || mesh.status(node)["unreplicated_blocks"] == 0);
            // With the node out of reach, all has to come from its peers.
            site::plug(node, "island");
            let fetch = format!("custos-reconstruct fetch --dir admin --node {node} --timeout 2s --source");
            let branch = if node == "n3" { 2 } else { 1 };
            let is_attacked = ATTACKS.iter().any(|(_, attacked, _)| attacked == node);
            let log =
                mesh.expect(&format!("{fetch} audit --branch {branch}"), is_attacked.into(), "No answer from").stdout;
            records += load::assert_all_came_back(node, str::from_utf8(&log).unwrap(), &self.written[node].1);
            assert!(node != "n3" || mesh.expect(&format!("{fetch} decoy"), 1, "fork").stdout == DECOY);
            site::plug(node, "main");
        }
        site::run(&format!("umount --lazy {}", mesh.path(SMALL_DISK).display()));
        println!("Faults: {:?}", self.struck);
        println!(
            "All {records} acknowledged records came back. All {} attacks were found, and nothing else.",
            self.planted.len()
        );
    }

    fn resume_load(&mut self, node: &str) {
        let feed = self.mesh.command(&format!("custos-node feed --dir {node} --source audit"));
        self.writers.insert(node.into(), Writer::start(feed, self.written.entry(node.into()).or_default().0));
    }

    fn pause_load(&mut self, node: &str) {
        let ((next, acknowledged), written) =
            (self.writers.remove(node).unwrap().finish(), self.written.get_mut(node).unwrap());
        written.0 = next;
        written.1.extend(acknowledged);
    }
}

/// Honest trouble raises these, and they end with it.
fn is_passing(alert: &serde_json::Value) -> bool {
    let is_of_the_full_disk = alert["node"] == SMALL_DISK && alert["detail"].to_string().contains("does not take");
    let passes = ["unresponsive", "unreachable", "under-replicated"].iter().any(|kind| alert["kind"] == *kind);
    passes || is_of_the_full_disk
}

/// Every alert that honest trouble does not explain, as "kind node".
fn accusations(mesh: &Mesh) -> impl Iterator<Item = String> + use<> {
    let alerts = mesh.alerts().into_iter().filter(|alert| !is_passing(alert) && alert["kind"] != "unclean-restart");
    alerts.map(|alert| format!("{} {}", alert["kind"], alert["node"]).replace('"', ""))
}
