//! `custos-gateway` beside a real node and collector. `servers` has the tests with real Git and WebDAV servers.

mod examples;
mod operation;
mod servers;

use std::fs;
use std::net::TcpStream;
use std::time::Duration;

use custos_web::Tls;
use serde_json::Value;
use ureq::Agent;
use ureq::http::Response;

use crate::investigation::case::FLEET;
use crate::support::harness::{Mesh, QUICK, json_lines, wait_for, wait_until};

impl Mesh {
    /// Of the gateway, of the service behind it, and of its metrics.
    fn front(&self) -> String {
        self.address("n51")
    }

    fn back(&self) -> String {
        self.address("n52")
    }

    fn page_of_gateway(&self, path: &str) -> String {
        crate::operation::monitoring::ask(&self.address("n53"), &format!("GET {path}"))
    }

    /// A fleet of these nodes, of which the first seals for a gateway. That is not started yet.
    fn for_gateway(nodes: &[&str]) -> Self {
        let mut mesh = Self::enrolled(QUICK, nodes);
        let (socket, user) = (mesh.path("gateway.sock"), rustix::process::getuid().as_raw());
        let source = format!("[sources.service]\nkind = 'gateway'\nsocket = '{}'\nuser = '{user}'\n", socket.display());
        mesh.append("n1/config.toml", &source);
        mesh.make_certificate("certificate.pem", "key.pem");
        mesh.start_all(nodes);
        mesh
    }

    fn make_certificate(&self, certificate: &str, key: &str) {
        let made = rcgen::generate_simple_self_signed([self.front().split(':').next().unwrap().to_owned()]).unwrap();
        fs::write(self.path(certificate), made.cert.pem()).unwrap();
        fs::write(self.path(key), made.key_pair.serialize_pem()).unwrap();
    }

    fn configure_gateway(&self, more: &str) {
        let settings = format!(
            "listen = '{}'\nupstream = 'http://{}'\nhttp = '{}'\ncertificate = 'certificate.pem'\nkey = 'key.pem'\n\
             node-socket = 'gateway.sock'\nstate-dir = 'gateway'\ncheck-every = '300ms'\n{more}",
            self.front(),
            self.back(),
            self.address("n53")
        );
        fs::write(self.path("gateway.toml"), settings).unwrap();
    }

    fn start_gateway(&mut self) {
        self.spawn_as("gateway", &mut self.command("custos-gateway run --config gateway.toml"));
        wait_until("the gateway listens", || {
            assert_eq!(self.has_ended("gateway"), None);
            self.said("gateway").ends_with('\n') && TcpStream::connect(self.address("n53")).is_ok()
        });
        self.page_of_gateway("/metrics");
    }

    fn wait_until_sealing(&self, is_sealing: bool) {
        let line = format!("custos_gateway_sealing {}\n", u8::from(is_sealing));
        wait_until(&line, || self.page_of_gateway("/metrics").contains(&line));
    }

    fn url(&self, path: &str) -> String {
        format!("https://{}{path}", self.front())
    }

    fn client(&self, identity: Option<(&str, &str)>) -> Agent {
        let identity = identity.map(|(certificate, key)| (self.path(certificate), self.path(key)));
        let identity = identity.as_ref().map(|(certificate, key)| (certificate.as_path(), key.as_path()));
        let tls = Tls::read(Some(&self.path("certificate.pem")), identity).unwrap();
        custos_web::agent(&self.url("/").parse().unwrap(), &tls, Duration::from_secs(120))
    }

    /// The gateway's own verdict on all so far.
    fn ask_for_check(&self) -> String {
        let client = self.client(None);
        wait_for("a fresh check", || {
            let response = client.head(self.url("/")).header("Custos-Check", "1").call().ok()?;
            Some(header(&response, "custos-check-result")).filter(|result| !result.ends_with("cached"))
        })
    }

    /// The violations that a bundle shows, which must be as many as the gateway knows of.
    fn violations(&self) -> Vec<Value> {
        let verdict = self.ask_for_check();
        assert!(matches!(self.run("custos-reconstruct fetch --dir admin --node n1 --bundle case").status, Some(0 | 1)));
        let checked = self.run(&format!("custos-reconstruct check {FLEET} case --gateway service --json"));
        let found = json_lines(&checked.stdout);
        let expected = if found.is_empty() { "ok;".into() } else { format!("violated; count={};", found.len()) };
        assert!(
            verdict.starts_with(&expected) && checked.stderr.contains(" of the gateway."),
            "{verdict}: {}",
            checked.text()
        );
        found
    }

    /// Gives what a stranger sees in the proof.
    fn prove_violation(&self, violation: &Value) -> String {
        let _ = fs::remove_file(self.path("proof"));
        self.ok(&format!(
            "custos-reconstruct prove case --source service --violation {} --output proof",
            violation["record"]
        ));
        self.ok(&format!("custos-reconstruct verify {FLEET} proof")).text()
    }
}

fn header<T>(response: &Response<T>, name: &str) -> String {
    response.headers().get(name).map_or("", |value| value.to_str().unwrap()).into()
}

fn names(violations: &[Value]) -> Vec<&str> {
    violations.iter().map(|violation| violation["check"].as_str().unwrap()).collect()
}
