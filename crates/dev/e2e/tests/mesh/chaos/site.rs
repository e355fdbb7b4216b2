//! The hosts' network namespaces and disks. `cargo xtask` has put this process in namespaces of its own.

use std::fs;
use std::path::Path;
use std::process::Command;

pub(crate) const NETWORK: &str = "10.77.0";
const DISK_BYTES: usize = 192 << 20;

pub(crate) fn run(line: &str) {
    let mut words = line.split_whitespace();
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "`{line}` failed: {}", String::from_utf8_lossy(&output.stderr));
}

/// The collector and the reader stay here, on the main bridge.
pub(crate) fn build(nodes: &[String]) {
    let links = fs::read_to_string("/proc/net/route").unwrap();
    assert!(std::process::id() == 1 && links.lines().count() <= 1, "run this with `cargo xtask chaos` or `measure`");
    run("mount -t tmpfs none /run");
    for bridge in ["main", "island"] {
        run(&format!("ip link add {bridge} up type bridge"));
    }
    run("ip link set lo up");
    run(&format!("ip address add {NETWORK}.100/24 dev main"));
    for node in nodes {
        run(&format!("ip netns add {node}"));
        run(&format!("ip link add to-{node} up master main type veth peer name eth0 netns {node}"));
        run(&format!("ip -netns {node} address add {NETWORK}.{}/24 dev eth0", &node[1..]));
        run(&format!("ip -netns {node} link set eth0 up"));
    }
}

/// The island's hosts reach each other and nobody else. Packets to them vanish, as behind a dead switch.
pub(super) fn plug(node: &str, bridge: &str) {
    run(&format!("ip link set to-{node} master {bridge}"));
}

pub(super) fn mount_small_disk(dir: &Path) {
    fs::create_dir(dir).unwrap();
    run(&format!("mount -t tmpfs -o size={DISK_BYTES} none {}", dir.display()));
}

pub(super) fn fill(file: &Path) {
    let error = fs::write(file, vec![0; DISK_BYTES]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
}
