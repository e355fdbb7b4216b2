//! rclone as a client, before rclone as a server.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Tally, fleet, kill_in_turn, program, wait_for_port};
use crate::gateway::names;
use crate::support::SetWhenDropped;
use crate::support::harness::Mesh;

const SETTINGS: &str = "module = 'webdav'\nsettle = '3s'\n";

fn start_server(mesh: &mut Mesh) {
    fs::create_dir_all(mesh.path("served")).unwrap();
    let flags = ["serve", "webdav", "served", "--config=", "--dir-cache-time=0s", "--addr", &mesh.back()];
    mesh.spawn_as("files", program("usr/bin/rclone").args(flags).env("HOME", mesh.path("")));
    wait_for_port(&mesh.back());
}

/// `:webdav:` is the server behind the gateway.
fn rclone(dir: &Path, url: &str, line: &str) -> bool {
    let flags = [
        "--config=",
        "--ca-cert=certificate.pem",
        "--retries=1",
        "--low-level-retries=1",
        "--ignore-times",
        "--webdav-url",
        url,
    ];
    program("usr/bin/rclone")
        .args(line.split(' '))
        .args(flags)
        .current_dir(dir)
        .env("HOME", dir)
        .output()
        .unwrap()
        .status
        .success()
}

#[test]
#[ignore = "needs real servers"]
fn attacks() {
    let mut mesh = fleet(SETTINGS);
    start_server(&mut mesh);
    let run = |line: &str| rclone(&mesh.path(""), &mesh.url("/"), line);
    fs::create_dir_all(mesh.path("local/deep")).unwrap();
    for content in ["version 1", "version 2"] {
        ["stale", "altered", "lost", "deep/moved"]
            .iter()
            .for_each(|name| fs::write(mesh.path("local").join(name), content).unwrap());
        assert!(run("sync local :webdav:home"));
    }
    assert!(
        run("moveto :webdav:home/deep :webdav:home/renamed")
            && run("copy :webdav:home copy")
            && mesh.violations().is_empty()
    );

    let (altered, mut known) = ("a file's content is stale or altered", 0);
    for (path, content, expected) in [
        ("stale", Some("version 1"), altered),
        ("altered", Some("another size"), altered),
        ("renamed/moved", Some("version 1"), altered),
        ("lost", None, "a file has vanished"),
        ("planted", Some("x"), "a file has appeared"),
    ] {
        let file = mesh.path("served/home").join(path);
        content.map_or_else(|| fs::remove_file(&file), |content| fs::write(&file, content)).unwrap();
        assert!(run("copy :webdav:home copy"));
        let found = mesh.violations().split_off(known);
        known += found.len();
        assert_eq!(names(&found), [expected], "{path}");
        let proof = mesh.prove_violation(&found[0]);
        assert!(proof.contains(path.rsplit('/').next().unwrap()) && found[0]["evidence"] != "[]", "{proof}");
    }
    mesh.wait_for_alert("invariant-broken", "n1");
}

#[test]
#[ignore = "needs real servers"]
fn honest() {
    let mut mesh = fleet(SETTINGS);
    fs::create_dir_all(mesh.path("served/before")).unwrap();
    fs::write(mesh.path("served/before/the gateway"), "was there").unwrap();
    start_server(&mut mesh);
    let (dir, url, tally, is_over) = (mesh.path(""), mesh.url("/"), Tally::default(), AtomicBool::new(false));
    assert!(rclone(&dir, &url, "lsf :webdav:before"));
    let kills = std::thread::scope(|scope| {
        for client in 0..6 {
            let (dir, url, tally, is_over) = (&dir, &url, &tally, &is_over);
            scope.spawn(move || {
                while !is_over.load(Ordering::SeqCst) {
                    tally.count(rclone(dir, url, &next_command(dir, client)));
                }
            });
        }
        let _end = SetWhenDropped(&is_over);
        kill_in_turn(&mut mesh, &tally, 600, 40, |mesh| {
            mesh.kill("files");
            start_server(mesh);
        })
    });
    let found = mesh.violations();
    let records = mesh.status("n1")["sources"]["service"].as_u64().unwrap();
    println!(
        "{} commands succeeded and {:?} failed, in {records} records, through {kills} kills",
        tally.done(),
        tally.failed
    );
    assert!(found.is_empty() && records > 3000 && !mesh.ask_for_check().contains("gaps"), "{found:#?}");

    // And it has not gone blind.
    fs::remove_file(mesh.path("served/before/the gateway")).unwrap();
    assert!(rclone(&dir, &url, "lsf :webdav:before"));
    assert_eq!(names(&mesh.violations()), ["a file has vanished"]);
}

/// The clients share the folders on the server.
fn next_command(dir: &Path, client: u8) -> String {
    let [one, other] = [(); 2].map(|()| format!(":webdav:d{}", fastrand::u8(..4)));
    let name = || ["a", "ü%20#&", "sub/b", "sub/c"][fastrand::usize(..4)];
    match fastrand::u8(..12) {
        0..4 => {
            let file = dir.join(format!("local{client}/{}", name()));
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, vec![fastrand::u8(..); [0, 10, 10, 3_000_000][fastrand::usize(..4)]]).unwrap();
            format!("sync local{client} {one}")
        }
        4 | 5 => format!("copy {one} copy{client}"),
        6 => format!("cat --offset=3 --count=4 {one}"),
        7 => format!("moveto {one}/{} {other}/{}", name(), name()),
        8 => format!("copyto {one}/{} {other}/{}", name(), name()),
        9 => format!("moveto {one} {other}"),
        10 => format!("purge {one}"),
        _ => "lsf -R :webdav:".into(),
    }
}
