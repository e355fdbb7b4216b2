//! `custos-admin demo`: a small real fleet, an intruder, and what becomes of the log.

mod intruder;
mod stage;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use custos_evidence::NodeId;
use custos_evidence::envelope::EncryptedBody;
use custos_evidence::reading::{ReadKeys, Reading};
use custos_evidence::stored::StoredBlock;
use custos_host::cli::terminal::{count, print};
use custos_host::fleet::key_file::read_key;
use rustix::process::Signal;
use serde_json::Value;
pub(crate) use stage::run_as_child;
use stage::{Daemon, Stage};

use crate::folder::Folder;

const SAMPLE: &[u8] = include_bytes!("../../data/audit-enriched.log.zst");
const SAMPLE_LINES: usize = 3000;
const PEERS: [&str; 4] = ["web-2", "db-1", "db-2", "mail-1"];
const VICTIM: &str = "web-1";
const RUN_VICTIM: &str = "custos-node run --dir web-1";

pub(crate) fn run(file: Option<&Path>) -> Result<()> {
    let stage = Stage::new()?;
    let size = place_input(file, &stage.path("audit.log"))?;
    print("Everything below really runs, on loopback ports and in a temporary folder.")?;

    step(1, "Start a collector and five nodes. Each second, each node audits two others.")?;
    let (_collector, peers, victim) = start_fleet(&stage)?;

    step(
        2,
        &format!("{VICTIM} seals an audit log of {}, and two random peers take verified copies.", count(size, "byte")),
    )?;
    stage.show("custos-node feed --dir web-1 --source audit --wait replicated audit.log", 0)?;
    stage.wait_until("the collector has heard of the copies", || is_all_replicated(&stage))?;
    stage.show("custos-admin report --dir admin --node web-1", 0)?;

    step(3, "The copies are encrypted. Root on a peer that holds one can read nothing of it.")?;
    let origin = NodeId { name: VICTIM.parse()?, generation: 1 };
    try_to_read_a_copy(&stage, &origin)?;

    step(4, "An intruder becomes root on web-1 and cuts it off from its peers. The host logs what they do:")?;
    peers.iter().try_for_each(|peer| peer.signal(Signal::STOP))?;
    fs::write(stage.path("intrusion.log"), intruder::TRACE)?;
    stage.run("custos-node feed --dir web-1 --source audit intrusion.log", 0)?;
    print(format_args!("      {}", intruder::TRACE.trim_end()))?;
    drop(victim);
    let block = intruder::edit_trace(&stage.path(VICTIM), &origin)?;
    print(format_args!(
        "   No peer has that block yet. They kill the daemon, overwrite block {block} on disk with this, and start it again:"
    ))?;
    print(format_args!("      {}", intruder::COVER.trim_end()))?;
    let victim = stage.start(RUN_VICTIM)?;
    peers.iter().try_for_each(|peer| peer.signal(Signal::CONT))?;

    step(
        5,
        "The block's keys were erased when it was sealed, so not even root can read it or sign the edit. The next audit finds it.",
    )?;
    stage.wait_until("the tampering is reported", || {
        let alerts = stage.output("custos-admin alerts --dir admin --json")?.1;
        Ok(alerts.contains(r#""kind":"tampered""#) && alerts.contains(r#""kind":"unclean-restart""#))
    })?;
    stage.show("custos-admin alerts --dir admin", 1)?;

    step(6, "The intruder gives up and wipes the host. The administrator rebuilds its log from the peers.")?;
    drop(victim);
    fs::remove_dir_all(stage.path(VICTIM))?;
    stage.announce(
        "custos-reconstruct fetch --dir admin --node web-1 --source audit --output rebuilt.log --bundle case.custos",
        1,
    )?;
    ensure!(are_equal(&stage.path("audit.log"), &stage.path("rebuilt.log"))?, "the rebuilt log differs from the input");
    print(format_args!("   rebuilt.log is identical to the input: {}.", count(size, "byte")))?;

    step(7, "Anyone with the fleet's public file can check the case offline, and sees what is absent and why.")?;
    drop(peers);
    stage.show("custos-reconstruct verify --fleet admin/fleet.toml case.custos", 1)?;
    print(
        "\nThe replicated log survived the wipe. The edited record did not, but the edit is proven by web-1's own signature.",
    )
}

fn step(number: u32, text: &str) -> Result<()> {
    print(format_args!("\n{number}. {text}"))
}

/// A copy, because a live log may grow while the demo runs.
fn place_input(file: Option<&Path>, copy: &Path) -> Result<u64> {
    let mut copy = File::create(copy)?;
    let Some(path) = file else {
        let sample = zstd::decode_all(SAMPLE)?;
        let length = sample.split_inclusive(|byte| *byte == b'\n').take(SAMPLE_LINES).map(<[u8]>::len).sum();
        return Ok(io::copy(&mut &sample[..length], &mut copy)?);
    };
    const MAX_BYTES: u64 = 1 << 30;
    let size = File::open(path).and_then(|file| io::copy(&mut file.take(MAX_BYTES + 1), &mut copy));
    let size = size.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(size <= MAX_BYTES, "the demo takes at most 1 GiB; give it a part of {}", path.display());
    Ok(size)
}

fn start_fleet(stage: &Stage) -> Result<(Daemon, Vec<Daemon>, Daemon)> {
    let ports = Vec::from_iter(stage.ports.iter().map(|reserved| reserved.address.port()));
    let (admin_port, node_ports) = (ports[0], &ports[1..]);
    let parameters = "--period 2s --fanout 2 --timeout 1900ms --replicas 2";
    stage.announce(&format!("custos-admin init --dir admin --listen 127.0.0.1:{admin_port} {parameters}"), 0)?;
    // The usual port of its page may be one of the nodes'.
    fs::write(
        stage.path("admin/config.toml"),
        format!("version = 1\nlisten = '127.0.0.1:{admin_port}'\nhttp = 'off'\n"),
    )?;
    for (name, port) in [VICTIM].iter().chain(&PEERS).zip(node_ports) {
        let init =
            format!("custos-node init --dir {name} --name {name} --listen 127.0.0.1:{port} --fleet admin/fleet.toml");
        if *name == VICTIM { stage.announce(&init, 0)? } else { drop(stage.run(&init, 0)?) }
    }
    print(format_args!("     likewise {}", PEERS.join(", ")))?;
    stage.show(&format!("custos-admin enrol --dir admin {VICTIM} {}", PEERS.join(" ")), 0)?;
    print(format_args!("   $ custos-admin run --dir admin &\n   $ {RUN_VICTIM} &\n     likewise the others"))?;
    let collector = stage.start("custos-admin run --dir admin")?;
    stage.run("custos-admin alerts --dir admin", 0)?;
    let peers =
        PEERS.iter().map(|name| stage.start(&format!("custos-node run --dir {name}"))).collect::<Result<_>>()?;
    let victim = stage.start(RUN_VICTIM)?;
    for name in [VICTIM].iter().chain(&PEERS) {
        stage.wait_until("every node is enrolled", || {
            Ok(stage.json(&format!("custos-node status --dir {name} --json"))?["enrolled"] == true)
        })?;
    }
    Ok((collector, peers, victim))
}

fn try_to_read_a_copy(stage: &Stage, origin: &NodeId) -> Result<()> {
    let number = stage.json("custos-admin report --dir admin --node web-1 --json")?["nodes"][0]["ranges"]
        .as_array()
        .and_then(|ranges| ranges.iter().rfind(|range| range["state"] == "replicated")?["last"].as_u64())
        .context("no block is replicated")?;
    let steal = |peer: &'static str| {
        intruder::steal_replica(&stage.path(peer), origin, number).map(|it| it.map(|it| (peer, it)))
    };
    let (holder, copy) = PEERS.into_iter().find_map(|peer| steal(peer).transpose()).context("no peer has a copy")??;
    let ciphertext = EncryptedBody::decode(StoredBlock::decode(&copy)?.body)?.ciphertext;
    let beginning = String::from_iter(ciphertext.iter().take(24).map(|byte| format!(" {byte:02x}")));
    print(format_args!("   The body of block {number} on the disk of {holder} begins{beginning}"))?;

    let fleet = Folder(stage.path("admin")).roster()?.fleet;
    for key_file in [&format!("{holder}/state/transport.key"), "admin/collector.key", "admin/reader.key"] {
        let keys = ReadKeys::of(&read_key(&stage.path(key_file))?, &fleet)?;
        let outcome = match keys.read(&copy, origin, number, &fleet, &mut Default::default())? {
            Reading::Block(block) => format!("{}, each verified", count(block.header().body.records, "record")),
            Reading::Unread(_) => "unreadable".into(),
        };
        print(format_args!("     with {key_file:<27} {outcome}"))?;
    }
    Ok(())
}

fn is_all_replicated(stage: &Stage) -> Result<bool> {
    let blocks = stage.json("custos-node status --dir web-1 --json")?["blocks"].take();
    let node = stage.json("custos-admin report --dir admin --node web-1 --json")?["nodes"][0].take();
    let is_replicated = |range: &Value| range["state"] == "replicated";
    Ok(node["blocks"] == blocks && node["ranges"].as_array().is_some_and(|ranges| ranges.iter().all(is_replicated)))
}

fn are_equal(one: &Path, other: &Path) -> io::Result<bool> {
    let (mut one, mut other) = (BufReader::new(File::open(one)?), BufReader::new(File::open(other)?));
    loop {
        let (left, right) = (one.fill_buf()?, other.fill_buf()?);
        let common = left.len().min(right.len());
        if common == 0 || left[..common] != right[..common] {
            return Ok(left.is_empty() && right.is_empty());
        }
        one.consume(common);
        other.consume(common);
    }
}
