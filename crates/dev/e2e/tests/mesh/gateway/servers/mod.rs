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

/// A file of Debian's packages.
fn unpacked(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("CUSTOS_PEERS").unwrap()).join(path)
}

fn program(path: &str) -> Command {
    let mut command = Command::new(unpacked(path));
    command
        .env("LD_LIBRARY_PATH", unpacked(&format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH)))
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

/// Starts it as the process `name`. One of `servers` must listen behind the gateway.
fn start_nginx(mesh: &mut Mesh, name: &str, modules: &str, servers: &str) {
    let dir = mesh.path("").display().to_string();
    let folders = String::from_iter(
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path {dir}/{it}; ")),
    );
    let config = format!(
        "{modules} daemon off; master_process off; pid {dir}/nginx.pid; events {{}}
         http {{ access_log off; client_max_body_size 0; {folders} {servers} }}"
    );
    std::fs::write(mesh.path("nginx.conf"), config).unwrap();
    mesh.spawn_as(name, program("usr/sbin/nginx").args(["-e", "stderr", "-c"]).arg(mesh.path("nginx.conf")));
    wait_for_port(&mesh.back());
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
fn kill_in_turn(mesh: &mut Mesh, tally: &Tally, goal: u64, between: u64, restart_service: impl Fn(&mut Mesh)) -> usize {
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
