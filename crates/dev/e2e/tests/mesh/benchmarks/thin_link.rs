//! One large block on its way to three holders, from a host on a thin link.

use super::growth::timed;
use crate::chaos::site;
use crate::fleet::retention::noise;
use crate::support::harness::{Mesh, NODES};

const BLOCK_BYTES: u64 = 4_000_000;
/// Three copies cannot take less than 64 s.
const LINK: &str = "tbf rate 1500kbit burst 16kb latency 200ms";

#[test]
#[ignore = "a benchmark"]
fn thin_link() {
    site::build(&Vec::from_iter(NODES[..4].iter().map(|node| node.to_string())));
    site::run(&format!("tc -netns n1 qdisc add dev eth0 root {LINK}"));
    for placement in ["lot", "first-come"] {
        let mut mesh = Mesh::empty().in_namespaces(site::NETWORK);
        mesh.ok(&format!("custos-admin init --dir admin --listen {} --placement {placement}", mesh.address("admin")));
        NODES[..4].iter().for_each(|node| mesh.add_node(node));
        mesh.start_all(&NODES[..4]);
        let seconds = timed(|| mesh.feed("n1", "audit", &noise(BLOCK_BYTES), "--wait replicated"));
        let copies = mesh.status("n1")["bytes_sent"].as_f64().unwrap() / BLOCK_BYTES as f64;
        println!(
            "{placement}: three copies in {seconds:.0} s, for {copies:.2} times the block's bytes. Alerts: {:?}",
            mesh.alerts()
        );
        assert!(seconds < 90.0 && copies < 3.5 && mesh.lasting_alerts().is_empty());
        assert!(placement != "lot" || mesh.alerts().is_empty());
    }
}
