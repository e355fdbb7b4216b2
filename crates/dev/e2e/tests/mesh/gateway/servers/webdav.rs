//! rclone as a client, before rclone and nginx as servers.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use custos_web::Tls;
use serde_json::Value;
use ureq::RequestExt;
use ureq::http::Request;

use super::{Tally, fleet, kill_in_turn, program, start_nginx, unpacked, wait_for_port};
use crate::gateway::names;
use crate::support::SetWhenDropped;
use crate::support::harness::Mesh;

const SETTINGS: &str = "module = 'webdav'\nsettle = '3s'\n";

fn serve_with_rclone(mesh: &mut Mesh) {
    fs::create_dir_all(mesh.path("served")).unwrap();
    let flags = ["serve", "webdav", "served", "--config=", "--dir-cache-time=0s", "--addr", &mesh.back()];
    mesh.spawn_as("files", program("usr/bin/rclone").args(flags).env("HOME", mesh.path("")));
    wait_for_port(&mesh.back());
}

/// It makes the folders above an upload by itself.
fn serve_with_nginx(mesh: &mut Mesh) {
    let modules = unpacked("usr/lib/nginx/modules").display().to_string();
    let server = format!(
        "server {{ listen {}; root {}; create_full_put_path on;
             dav_methods PUT DELETE MKCOL COPY MOVE; dav_ext_methods PROPFIND OPTIONS; }}",
        mesh.back(),
        mesh.path("served").display()
    );
    start_nginx(mesh, "files", &format!("load_module {modules}/ngx_http_dav_ext_module.so;"), &server);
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
    serve_with_rclone(&mut mesh);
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
fn honest_in_shared_folders() {
    work_honestly(serve_with_nginx, 600, |dir, url, client| rclone(dir, url, &next_command(dir, client, "d")));
}

/// rclone 1.60 cannot be the server for shared folders: if one moves during an upload, it loses later uploads there.
#[test]
#[ignore = "needs real servers"]
fn honest_in_own_folders() {
    work_honestly(serve_with_rclone, 600, |dir, url, client| {
        rclone(dir, url, &next_command(dir, client, &format!("own{client}-")))
    });
}

/// rclone as a client takes so long to start that few of its requests meet on one path. These meet all the time.
#[test]
#[ignore = "needs real servers"]
fn racing() {
    work_honestly(serve_with_nginx, 10_000, |dir, url, _| send_any_request(dir, url));
}

/// Six clients do `operation` until it has succeeded `goal` times, through about 15 kills.
fn work_honestly(start_server: fn(&mut Mesh), goal: u64, operation: fn(&Path, &str, u8) -> bool) {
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
                    tally.count(operation(dir, url, client));
                }
            });
        }
        let _end = SetWhenDropped(&is_over);
        kill_in_turn(&mut mesh, &tally, goal, goal / 15, |mesh| {
            mesh.kill("files");
            start_server(mesh);
        })
    });
    let found = mesh.violations();
    let records = mesh.status("n1")["sources"]["service"].as_u64().unwrap();
    println!(
        "{} operations succeeded and {:?} failed, in {records} records, through {kills} kills",
        tally.done(),
        tally.failed
    );
    assert!(found.is_empty(), "{found:#?}\n{}", records_behind(&mesh, &found[0]));
    assert!(records > 3000 && !mesh.ask_for_check().contains("gaps"));

    // And it has not gone blind.
    fs::remove_file(mesh.path("served/before/the gateway")).unwrap();
    assert!(rclone(&dir, &url, "lsf :webdav:before"));
    assert_eq!(names(&mesh.violations()), ["a file has vanished"]);
}

/// The records from a little before a violation's evidence up to the violation.
fn records_behind(mesh: &Mesh, violation: &Value) -> String {
    let evidence: Vec<usize> = serde_json::from_str(violation["evidence"].as_str().unwrap()).unwrap();
    let last = violation["record"].as_u64().unwrap() as usize;
    let first = evidence.iter().min().unwrap_or(&last).saturating_sub(100);
    let log = mesh.run("custos-reconstruct fetch --dir admin --node n1 --source service").stdout;
    let log = String::from_utf8_lossy(&log);
    (1..=last).zip(log.lines()).skip(first).map(|(number, record)| format!("{number} {record}\n")).collect()
}

/// It works in four folders on the server, whose names begin with `prefix`.
fn next_command(dir: &Path, client: u8, prefix: &str) -> String {
    let [one, other] = [(); 2].map(|()| format!(":webdav:{prefix}{}", fastrand::u8(..4)));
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

fn send_any_request(dir: &Path, url: &str) -> bool {
    let folder = || format!("{url}d{}/{}", fastrand::u8(..3), ["", "sub/"][fastrand::usize(..2)]);
    let file = || format!("{}{}", folder(), fastrand::char('a'..='b'));
    let (method, target, destination) = match fastrand::u8(..16) {
        0..3 => ("PUT", file(), None),
        3..6 => ("MKCOL", folder(), None),
        6 => ("DELETE", if fastrand::bool() { folder() } else { file() }, None),
        7 => ("MOVE", file(), Some(file())),
        8 => ("COPY", file(), Some(file())),
        9 => ("MOVE", folder(), Some(folder())),
        10 | 11 => ("GET", file(), None),
        12 => ("PROPFIND", url.into(), None),
        _ => ("PROPFIND", folder(), None),
    };
    let mut request = Request::builder().method(method).uri(target);
    if let Some(destination) = destination {
        request = request.header("Destination", destination).header("Overwrite", "T");
    }
    if method == "PROPFIND" {
        request = request.header("Depth", "1");
    }
    let size = if method == "PUT" { [0, 10, 10, 100_000][fastrand::usize(..4)] } else { 0 };
    let tls = Tls::read(Some(&dir.join("certificate.pem")), None).unwrap();
    let agent = custos_web::agent(&url.parse().unwrap(), &tls, Duration::from_secs(120));
    let request = request.body(vec![fastrand::u8(..); size]).unwrap().with_agent(&agent);
    let response = request.configure().allow_non_standard_methods(true).run();
    response.is_ok_and(|mut response| response.body_mut().read_to_vec().is_ok() && response.status().is_success())
}
