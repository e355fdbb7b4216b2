//! Sources against the real `logrotate` and `logger`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use crate::ingest::sources::{APP, numbered};
use crate::support::harness::{Mesh, NODES, QUICK};

fn run(mesh: &Mesh, line: &str) {
    let status = Command::new("sh").args(["-c", line]).current_dir(mesh.path("")).status().unwrap();
    assert!(status.success(), "`{line}` failed");
}

#[test]
#[ignore = "needs logrotate, bzip2, xz and zstd"]
fn logrotate_in_each_mode_loses_and_repeats_nothing() {
    for mode in [
        "create",
        "create\ncompress",
        "nocreate\ncompress\ndelaycompress",
        "copytruncate",
        "copytruncate\ncompress\ncompresscmd /usr/bin/bzip2",
        "create\ncompress\ncompresscmd /usr/bin/xz",
        "create\ncompress\ncompresscmd /usr/bin/zstd\ncompressext .gz",
    ] {
        let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
        mesh.configure(APP);
        fs::write(mesh.path("rotate.conf"), format!("{} {{\nrotate 20\n{mode}\n}}", mesh.path("app.log").display()))
            .unwrap();
        mesh.start_all(&NODES[..1]);
        let mut written = 0;
        for round in 0..12 {
            match round {
                4 => mesh.stop("n1"),
                8 => mesh.start("n1"),
                _ => {}
            }
            // Each generation outgrows the one before, so its length alone never shows the truncation.
            let mut log = File::options().create(true).append(true).open(mesh.path("app.log")).unwrap();
            for _ in 0..50 * (round + 1) {
                log.write_all(numbered(written..written + 1).as_bytes()).unwrap();
                written += 1;
            }
            if round == 1 {
                mesh.wait_for_records("app", written);
            }
            run(
                &mesh,
                "chmod 644 rotate.conf && PATH=$PATH:/usr/sbin logrotate --force --state rotate.state rotate.conf",
            );
        }
        mesh.append("app.log", "end\n");
        mesh.wait_for_records("app", written + 1);
        assert!(mesh.fetch_text("app") == numbered(0..written) + "end\n", "{mode}");
        assert!(!mesh.fetch_text("custos").contains("replaced"), "{mode}");
    }
}

#[test]
#[ignore = "needs logger"]
fn logger_in_each_framing_loses_and_repeats_nothing() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
    mesh.configure("[sources.syslog]\nkind = 'syslog'\nudp = 'SYSLOG'\ntcp = 'SYSLOG'\nunix = 'DIR/dgram'\nunix-stream = 'DIR/stream'");
    mesh.start_all(&NODES[..1]);
    let server = |address: &str| format!("--server {}", address.replace(':', " --port "));
    let (node, mut expected) = (server(&mesh.address("n9")), Vec::new());
    // Few enough that even the kernel's default buffer holds the UDP ones.
    fs::write(mesh.path("messages"), numbered(0..100)).unwrap();
    for (tag, flags) in [
        ("udp", format!("{node} --udp --rfc5424")),
        ("udp-old", format!("{node} --udp --rfc3164")),
        ("newline", format!("{node} --tcp")),
        ("counted", format!("{node} --tcp --octet-count")),
        ("dgram", "--socket dgram".into()),
        ("stream", "--socket stream --tcp".into()),
        ("stream-counted", "--socket stream --tcp --octet-count".into()),
    ] {
        run(&mesh, &format!("sed 's/$/ by {tag}/' messages | logger --socket-errors=on {flags}"));
        expected.extend((0..100).map(|number| format!("line {number} by {tag}\n")));
        mesh.wait_for_records("syslog", expected.len());
    }

    // What logger sends, passed on a byte at a time.
    let relay = TcpListener::bind(mesh.address("n8")).unwrap();
    for (flags, text) in [("--octet-count", "line with\na newline"), ("", "line without")] {
        run(&mesh, &format!("logger {} --tcp {flags} '{text}'", server(&mesh.address("n8"))));
        let (mut frame, mut onward) = (Vec::new(), TcpStream::connect(mesh.address("n9")).unwrap());
        relay.accept().unwrap().0.read_to_end(&mut frame).unwrap();
        onward.set_nodelay(true).unwrap();
        for byte in frame {
            onward.write_all(&[byte]).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        expected.push(format!("{text}\n"));
        mesh.wait_for_records("syslog", expected.len());
    }
    let log = mesh.fetch_text("syslog");
    let texts = log.split("<13>").skip(1).map(|message| &message[message.find(" line ").unwrap() + 1..]);
    assert!(log.starts_with("<13>") && texts.eq(&expected), "{log}");
    assert_eq!(mesh.status("n1")["sources"]["syslog"], expected.len());
}
