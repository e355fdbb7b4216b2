//! The tools that operators have now, as `cargo xtask bench` has unpacked them. Each gives its CPU seconds, and has
//! its output checked.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::meter::{cpu_seconds, run, run_well};
use crate::chaos::site;
use crate::support::harness::{Killed, wait_until};

const MACHINE: &str = "0123456789abcdef0123456789abcdef";

pub(super) struct Peers<'a> {
    root: PathBuf,
    libraries: PathBuf,
    input: &'a Path,
    text: &'a [u8],
}

impl<'a> Peers<'a> {
    pub(super) fn new(input: &'a Path, text: &'a [u8]) -> Self {
        let root = PathBuf::from(std::env::var_os("CUSTOS_PEERS").unwrap());
        let libraries = root.join(format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH));
        // journald's keys lie in fixed places, and only this namespace sees these mounts.
        site::run("mount -t tmpfs none /var/log");
        fs::write("/var/log/machine-id", format!("{MACHINE}\n")).unwrap();
        site::run("mount --bind /var/log/machine-id /etc/machine-id");
        fs::create_dir_all(format!("/var/log/journal/{MACHINE}")).unwrap();
        Self { root, libraries, input, text }
    }

    pub(super) fn slogencrypt(&self) -> f64 {
        let dir = tempfile::tempdir().unwrap();
        let tool = |line: &str| self.command(dir.path(), &format!("usr/bin/{line}"));
        run_well(&mut tool("slogkey -m master.key"));
        run_well(&mut tool("slogkey -d master.key a0:b1:c2:d3:e4:f5 1 host.key"));
        fs::copy(dir.path().join("host.key"), dir.path().join("first.key")).unwrap();
        File::create(dir.path().join("empty.mac")).unwrap();
        // It exits with 1 although its output verifies.
        let (seconds, ..) =
            run(tool("slogencrypt -k host.key -m empty.mac new.key new.mac").arg(self.input).arg("sealed"));
        let (_, said) = run_well(&mut tool("slogverify -k first.key -m new.mac sealed opened"));
        assert!(said.contains("Aggregated MAC matches"), "{said}");
        let opened = fs::read(dir.path().join("opened")).unwrap();
        assert!(lines(&opened).map(|line| &line[22..]).eq(lines(self.text)), "slogverify gives other records");
        seconds
    }

    /// Sealing, and verifying.
    pub(super) fn journald(&self) -> (f64, f64) {
        let dir = tempfile::tempdir().unwrap();
        let tool = |line: &str| self.command(dir.path(), line);
        let key = tool("bin/journalctl --setup-keys --force").stderr(Stdio::null()).output().unwrap().stdout;
        let (mut export, now) =
            (BufWriter::new(File::create(dir.path().join("export")).unwrap()), custos_host::now().0);
        for (index, line) in (0..).zip(lines(self.text)) {
            let (time, text) = (now + index, line.strip_suffix(b"\n").unwrap());
            write!(
                export,
                "__REALTIME_TIMESTAMP={time}\n__MONOTONIC_TIMESTAMP={}\n_BOOT_ID={MACHINE}\nMESSAGE\n",
                index + 1
            )
            .unwrap();
            export.write_all(&[&(text.len() as u64).to_le_bytes(), text, b"\n\n"].concat()).unwrap();
        }
        drop(export);
        fs::create_dir(dir.path().join("out")).unwrap();
        let remote = "lib/systemd/systemd-journal-remote --seal=yes --compress=no --output=out/sealed.journal export";
        let (sealing, _) = run_well(&mut tool(remote));
        let verify =
            format!("bin/journalctl --directory=out --verify --verify-key={}", String::from_utf8(key).unwrap().trim());
        let (verifying, said) = run_well(&mut tool(&verify));
        assert!(said.contains("PASS") && !said.contains("FAIL"), "{said}");
        let (_, header) = run_well(&mut tool("bin/journalctl --directory=out --header"));
        assert_eq!(
            header.matches("Compatible flags: SEALED").count(),
            header.matches("File path").count().max(1),
            "{header}"
        );
        let read = tool("bin/journalctl --directory=out --all --output=cat").output().unwrap().stdout;
        assert!(read == self.text, "the journal gives other records");
        (sealing, verifying)
    }

    /// With no sync, and no protection.
    pub(super) fn rsyslog_to_a_file(&self) -> f64 {
        let dir = tempfile::tempdir().unwrap();
        let daemon = self.rsyslog(dir.path(), "alone", &format!("{}\n{TO_FILE}", self.reading()));
        self.wait_for_copy(dir.path(), &[daemon])
    }

    /// Both ends.
    pub(super) fn relp(&self) -> f64 {
        let dir = tempfile::tempdir().unwrap();
        let listening = "module(load=\"imrelp\")\ninput(type=\"imrelp\" port=\"20514\" address=\"127.0.0.1\")";
        let receiver = self.rsyslog(dir.path(), "receiver", &format!("{listening}\n{TO_FILE}"));
        wait_until("the receiver listens", || {
            fs::read_to_string("/proc/net/tcp").unwrap().contains(&format!(":{:04X} 00000000:0000 0A", 20514))
        });
        let sending = "module(load=\"omrelp\")\naction(type=\"omrelp\" target=\"127.0.0.1\" port=\"20514\" windowSize=\"1024\" template=\"raw\")";
        let sender = self.rsyslog(dir.path(), "sender", &format!("{}\n{sending}", self.reading()));
        self.wait_for_copy(dir.path(), &[sender, receiver])
    }

    fn reading(&self) -> String {
        format!("module(load=\"imfile\")\ninput(type=\"imfile\" file=\"{}\" tag=\"audit\")", self.input.display())
    }

    fn rsyslog(&self, dir: &Path, name: &str, work: &str) -> Killed {
        let common = format!(
            "global(workDirectory=\"{}\" maxMessageSize=\"64k\" parser.escapeControlCharactersOnReceive=\"off\" \
             processInternalMessages=\"off\")\nmain_queue(queue.workerThreads=\"1\")\n\
             template(name=\"raw\" type=\"string\" string=\"%rawmsg%\\n\")",
            dir.display()
        );
        fs::write(dir.join(name), format!("{common}\n{}\n", work.replace("DIR", dir.to_str().unwrap()))).unwrap();
        let mut daemon = self.command(dir, "usr/sbin/rsyslogd -n -i NONE -f");
        Killed(
            daemon
                .arg(dir.join(name))
                .arg("-M")
                .arg(self.libraries.join("rsyslog/"))
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }

    fn wait_for_copy(&self, dir: &Path, daemons: &[Killed]) -> f64 {
        wait_until("rsyslog has written all", || {
            dir.join("copy").metadata().is_ok_and(|it| it.len() >= self.text.len() as u64)
        });
        let seconds = daemons.iter().map(|daemon| cpu_seconds(daemon.0.id())).sum();
        assert!(fs::read(dir.join("copy")).unwrap() == self.text, "rsyslog wrote other records");
        seconds
    }

    fn command(&self, dir: &Path, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = Command::new(self.root.join(words.next().unwrap()));
        command.args(words).current_dir(dir).env("LD_LIBRARY_PATH", library_path(&self.root));
        command
    }
}

/// On an installed system `lib` is a link to `usr/lib`. Unpacked, they are two folders, and packages use both.
fn library_path(root: &Path) -> OsString {
    let triplet = format!("{}-linux-gnu", std::env::consts::ARCH);
    let folders = ["usr/lib", "lib"].into_iter().flat_map(|prefix| {
        let libraries = root.join(prefix).join(&triplet);
        ["", "systemd", "../syslog-ng", "../syslog-ng/3.38"].map(|folder| libraries.join(folder))
    });
    std::env::join_paths(folders).unwrap()
}

#[test]
fn a_peer_finds_libraries_that_were_unpacked_to_lib_or_to_usr_lib() {
    let root = tempfile::tempdir().unwrap();
    let compile = |code: &str, arguments: String| {
        fs::write(root.path().join("code.c"), code).unwrap();
        run_well(Command::new("cc").arg("code.c").args(arguments.split(' ')).current_dir(root.path()));
    };
    let [old, new] = ["lib", "usr/lib"].map(|prefix| format!("{prefix}/{}-linux-gnu", std::env::consts::ARCH));
    for (folder, name) in [(&old, "old"), (&new, "new")] {
        fs::create_dir_all(root.path().join(folder)).unwrap();
        compile(&format!("int {name}(void) {{ return 0; }}"), format!("-shared -fPIC -o {folder}/lib{name}.so"));
    }
    compile(
        "int old(void), new(void); int main(void) { return old() + new(); }",
        format!("-o peer -L{old} -L{new} -lold -lnew"),
    );
    run_well(Command::new(root.path().join("peer")).env("LD_LIBRARY_PATH", library_path(root.path())));
}

const TO_FILE: &str = "action(type=\"omfile\" file=\"DIR/copy\" template=\"raw\")";

fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| *byte == b'\n')
}
