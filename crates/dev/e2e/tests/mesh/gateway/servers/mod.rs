//! `cargo xtask gateway-test` runs each of these in a network namespace of its own.

mod git;
mod throughput;
mod webdav;

use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::chaos::site;
use crate::support::harness::{Mesh, wait_until};

/// Debian's packages, unpacked there.
fn program(path: &str) -> Command {
    let root = PathBuf::from(std::env::var_os("CUSTOS_PEERS").unwrap());
    let mut command = Command::new(root.join(path));
    command
        .env("LD_LIBRARY_PATH", root.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH)))
        .stdout(Stdio::null());
    command
}

fn fleet(settings: &str) -> Mesh {
    site::build(&[]);
    let mut mesh = Mesh::for_gateway(&["n1", "n2", "n3"]);
    mesh.configure_gateway(settings);
    mesh.start_gateway();
    mesh.wait_until_sealing(true);
    mesh
}

fn wait_for_port(address: &str) {
    wait_until(address, || TcpStream::connect(address).is_ok());
}

#[derive(Default)]
struct Tally {
    done: AtomicU64,
    failed: AtomicU64,
}

impl Tally {
    fn count(&self, has_succeeded: bool) -> bool {
        if has_succeeded { &self.done } else { &self.failed }.fetch_add(1, Ordering::SeqCst);
        has_succeeded
    }

    fn done(&self) -> u64 {
        self.done.load(Ordering::SeqCst)
    }

    fn wait_for_more(&self, more: u64) {
        let goal = self.done() + more;
        wait_until("more operations are done", || self.done() >= goal);
    }
}

/// While clients are at work: kills the gateway, the service and the node in turn. Gives how many kills there were.
fn kill_in_turn(mesh: &mut Mesh, tally: &Tally, goal: u64, between: u64, restart_service: fn(&mut Mesh)) -> usize {
    let mut kills = 0;
    while tally.done() < goal {
        tally.wait_for_more(between);
        match kills % 5 {
            0 | 2 => {
                mesh.kill("gateway");
                mesh.start_gateway();
            }
            1 | 3 => restart_service(mesh),
            _ => {
                mesh.kill("n1");
                mesh.start("n1");
            }
        }
        kills += 1;
    }
    mesh.wait_until_sealing(true);
    kills
}
