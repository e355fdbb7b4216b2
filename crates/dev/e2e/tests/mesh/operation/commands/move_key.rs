//! `custos-node move-key` with a real daemon. Scripts stand in for systemd; the system test has the real one.

use std::fs::{self, File};

use crate::support::harness::{Killed, Mesh, NODES, QUICK, wait_for};
use crate::support::inherited::write_program;

const KEY: &str = "n1/state/sealing.key";
const CREDENTIAL: &str = "credstore/custos-sealing-key";

/// The test does the restart, and removes the file that asks for it.
const SYSTEMCTL: &str = r#"case "$*" in
    *Version*) cat version ;;
    *MainPID*) cat main-process ;;
    restart*) touch restart; while [ -e restart ]; do sleep 0.01; done ;;
esac"#;
const WITH_TPM: &str = r#"if [ "$1" = encrypt ]; then base64; else base64 --decode; fi"#;
const WITHOUT_TPM: &str = "echo 'TPM2 support is not installed' >&2; exit 1";

struct Host {
    mesh: Mesh,
    passes_credentials: bool,
}

impl Host {
    fn new() -> Self {
        let mut host = Self { mesh: Mesh::enrolled(QUICK, &NODES[..1]), passes_credentials: true };
        ["bin", "credentials"].iter().for_each(|dir| fs::create_dir(host.mesh.path(dir)).unwrap());
        host.install("systemctl", SYSTEMCTL);
        host.write("version", "252.39-1~deb12u1\n");
        host.start_node();
        host
    }

    fn write(&self, file: &str, text: &str) {
        fs::write(self.mesh.path(file), text).unwrap();
    }

    fn install(&self, program: &str, script: &str) {
        write_program(&self.mesh.path("bin").join(program), &format!("#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n"));
    }

    fn start_node(&mut self) {
        if self.passes_credentials && self.mesh.path(CREDENTIAL).exists() {
            let decoded = std::process::Command::new("base64").arg("-d").arg(self.mesh.path(CREDENTIAL)).output();
            fs::write(self.mesh.path("credentials/custos-sealing-key"), decoded.unwrap().stdout).unwrap();
        }
        let mut daemon = self.mesh.command("custos-node run --dir n1");
        self.mesh.spawn_as("n1", daemon.env("CREDENTIALS_DIRECTORY", "credentials"));
        self.mesh.wait_for_daemon("n1");
        self.write("main-process", &self.mesh.process("n1").to_string());
    }

    #[track_caller]
    fn move_key(&mut self, status: i32, words: &str) {
        let mut command = self.mesh.command("custos-node move-key --dir n1 --credstore credstore");
        // With nothing else on the path, this machine's own systemd is out of reach.
        command.env("PATH", self.mesh.path("bin")).stderr(File::create(self.mesh.path("command.txt")).unwrap());
        let mut process = Killed(command.spawn().unwrap());
        let ended = wait_for("move-key ends", || {
            if self.mesh.path("restart").exists() {
                self.mesh.stop("n1");
                self.start_node();
                fs::remove_file(self.mesh.path("restart")).unwrap();
            }
            process.0.try_wait().unwrap()
        });
        let said = self.mesh.said("command");
        assert!(ended.code() == Some(status) && said.contains(words), "{ended}: {said}");
    }

    #[track_caller]
    fn assert_refused(&mut self, words: &str) {
        let files = |host: &Self| [KEY, CREDENTIAL].map(|file| fs::read(host.mesh.path(file)).ok());
        let before = files(self);
        self.move_key(2, words);
        assert!(before[0].is_some() && files(self) == before);
        self.mesh.feed("n1", "app", b"still sealing\n", "");
    }
}

#[test]
fn the_key_file_goes_only_when_the_node_runs_on_the_credential() {
    let mut host = Host::new();
    host.assert_refused("cannot run systemd-creds");
    host.install("systemd-creds", WITHOUT_TPM);
    host.assert_refused("TPM2 support is not installed");
    host.install("systemd-creds", "exit 0");
    host.assert_refused("does not hold this node's key");
    host.install("systemd-creds", WITH_TPM);
    host.write("version", "250.3-1\n");
    host.assert_refused("systemd 251 or later, and this host runs 250");
    host.write("version", "v256.7\n");
    host.passes_credentials = false;
    host.assert_refused("gives the node no credential");
    host.passes_credentials = true;
    host.write("main-process", "1");
    host.assert_refused("does not run the node in n1");
    host.write("main-process", &host.mesh.process("n1").to_string());
    let mut in_memory = host.mesh.command("custos-node move-key --dir n1 --credstore /dev/shm/no-such-folder");
    let said = in_memory.env("PATH", host.mesh.path("bin")).output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&said).contains("a reboot would lose the key"));
    host.write(CREDENTIAL, "YW5vdGhlciBrZXkK\n");
    host.assert_refused("is in the way");
    fs::remove_file(host.mesh.path(CREDENTIAL)).unwrap();

    fs::hard_link(host.mesh.path(KEY), host.mesh.path("blocks-of-the-key")).unwrap();
    host.move_key(0, "is erased");
    let left = fs::read(host.mesh.path("blocks-of-the-key")).unwrap();
    assert!(!host.mesh.path(KEY).exists() && !left.is_empty() && left.iter().all(|byte| *byte == 0));
    host.move_key(0, "a credential already");
    host.mesh.stop("n1");
    host.start_node();
    host.mesh.feed("n1", "app", b"on the credential\n", "");
}
