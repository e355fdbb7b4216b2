//! Real Git, before nginx with `git-http-backend`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Tally, fleet, kill_in_turn, program, start_nginx};
use crate::gateway::names;
use crate::support::SetWhenDropped;
use crate::support::harness::{Mesh, wait_until};

const SETTINGS: &str = "module = 'git'\nhidden-refs = ['refs/pull']\nsettle = '3s'\n";

#[derive(Clone)]
pub(super) struct Git(PathBuf);

impl Git {
    pub(super) fn command(&self, dir: &str, line: &str) -> Command {
        let mut git = Command::new("git");
        git.args([
            "-c",
            "user.name=t",
            "-c",
            "user.email=t@localhost",
            "-c",
            "init.defaultBranch=main",
            "-c",
            "gc.auto=0",
        ]);
        git.args(line.split(' '))
            .current_dir(self.0.join(dir))
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", &self.0);
        git.env("GIT_SSL_CAINFO", self.0.join("certificate.pem")).env("GIT_TERMINAL_PROMPT", "0").stdin(Stdio::null());
        git
    }

    fn succeeds(&self, dir: &str, line: &str) -> bool {
        self.command(dir, line).output().unwrap().status.success()
    }

    pub(super) fn ok(&self, dir: &str, line: &str) -> String {
        let output = self.command(dir, line).output().unwrap();
        assert!(output.status.success(), "git {line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    pub(super) fn make_repository(&self, name: &str) {
        self.ok("", &format!("init -q --bare repos/{name}.git"));
        let settings = "[http]\nreceivepack = true\n[uploadpack]\nallowFilter = true\nhideRefs = refs/pull\n\
                        [transfer]\nhideRefs = refs/secret\n[receive]\nautogc = false\n";
        let config = self.0.join(format!("repos/{name}.git/config"));
        fs::write(&config, fs::read_to_string(&config).unwrap() + settings).unwrap();
    }

    fn commit(&self, dir: &str) {
        fs::write(self.0.join(dir).join("file"), fastrand::u64(..).to_string()).unwrap();
        self.ok(dir, "add file");
        self.ok(dir, "commit -qm change");
    }
}

pub(super) fn start_server(mesh: &mut Mesh) -> Git {
    let socket = format!("unix:{}", mesh.path("cgi.sock").display());
    mesh.spawn_as("cgi", program("usr/sbin/fcgiwrap").args(["-c", "8", "-s", &socket]));
    wait_until("fcgiwrap listens", || mesh.path("cgi.sock").exists());
    start_web_server(mesh);
    Git(mesh.path(""))
}

/// nginx also ends TLS itself at `n54`, as a proxy to compare the gateway with.
fn start_web_server(mesh: &mut Mesh) {
    let (dir, back) = (mesh.path("").display().to_string(), mesh.back());
    let parameters = [
        ("SCRIPT_FILENAME", "/usr/lib/git-core/git-http-backend"),
        ("GIT_PROJECT_ROOT", &format!("{dir}/repos")),
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("PATH_INFO", "$uri"),
        ("QUERY_STRING", "$query_string"),
        ("REQUEST_METHOD", "$request_method"),
        ("CONTENT_TYPE", "$content_type"),
        ("CONTENT_LENGTH", "$content_length"),
    ];
    let parameters = String::from_iter(parameters.map(|(name, value)| format!("fastcgi_param {name} {value}; ")));
    let servers = format!(
        "upstream git {{ server {back}; keepalive 16; }}
         server {{ listen {back}; location / {{ {parameters} fastcgi_pass unix:{dir}/cgi.sock; }} }}
         server {{ listen {} ssl http2; ssl_protocols TLSv1.3; ssl_certificate {dir}/certificate.pem; ssl_certificate_key {dir}/key.pem;
             location / {{ proxy_pass http://git; proxy_http_version 1.1; proxy_set_header Connection ''; }} }}",
        mesh.address("n54")
    );
    start_nginx(mesh, "web", "", &servers);
}

#[test]
#[ignore = "needs real servers"]
fn attacks() {
    let mut mesh = fleet(SETTINGS);
    let git = start_server(&mut mesh);
    let (deleted, appeared) = ("a ref was deleted without a push", "a ref appeared without a push");
    let attacks: [(&[&str], &[&str]); 5] = [
        (&["update-ref refs/heads/main main~"], &["a ref was rolled back"]),
        (&["update-ref refs/heads/main side"], &["a ref was moved without a push"]),
        (&["update-ref -d refs/heads/side"], &[deleted]),
        (&["update-ref -d refs/heads/side", "update-ref -d refs/heads/main"], &[deleted, deleted]),
        (&["update-ref refs/heads/invented side", "update-ref -d refs/heads/side"], &[deleted, appeared]),
    ];
    let mut known = 0;
    for (number, ((changes, expected), version)) in
        attacks.iter().flat_map(|attack| [(attack, 0), (attack, 2)]).enumerate()
    {
        let (name, url) = (format!("r{number}"), mesh.url(&format!("/r{number}.git")));
        git.make_repository(&name);
        git.ok("", &format!("clone -q {url} {name}"));
        for target in ["main", "main", "side"] {
            git.commit(&name);
            git.ok(&name, &format!("push -q origin HEAD:refs/heads/{target}"));
        }
        changes.iter().for_each(|change| drop(git.ok(&format!("repos/{name}.git"), change)));
        git.ok(&name, &format!("-c protocol.version={version} fetch -q --force --prune"));

        let found = mesh.violations().split_off(known);
        known += found.len();
        assert_eq!(names(&found), *expected, "{changes:?} in version {version}");
        let pushed = git.ok(
            &name,
            if changes.len() == 1 && changes[0].contains("main") { "rev-parse HEAD~" } else { "rev-parse HEAD" },
        );
        let proof = mesh.prove_violation(&found[0]);
        assert!(
            proof.contains(&pushed) && proof.contains("listings") && !proof.contains(&format!("/r{}\"", number + 1)),
            "{proof}"
        );
    }
    mesh.wait_for_alert("invariant-broken", "n1");
    let version = Command::new("curl")
        .args(["-so/dev/null", "-w%{http_version}", "--noproxy", "*", "--cacert"])
        .arg(mesh.path("certificate.pem"))
        .arg(mesh.url("/"))
        .output();
    assert_eq!(version.unwrap().stdout, b"2");
}

#[test]
#[ignore = "needs real servers"]
fn honest() {
    let mut mesh = fleet(SETTINGS);
    let (git, url) = (start_server(&mut mesh), mesh.url("/shared.git"));
    // It was there before the gateway, with so many refs that requests are gzipped and listings cut.
    git.make_repository("shared");
    git.ok("", "init -q first");
    git.commit("first");
    git.ok("first", "push -q ../repos/shared.git HEAD:refs/heads/main HEAD:refs/pull/0/head");
    let id = git.ok("first", "rev-parse HEAD");
    let packed = String::from_iter(
        (0..3000).map(|it| format!("{id} refs/old/{it:04}\n")).chain([format!("{id} refs/secret/x\n")]),
    );
    fs::write(mesh.path("repos/shared.git/packed-refs"), packed).unwrap();
    write_hook(&mesh.path("repos/shared.git/hooks/update"));

    let (tally, is_over) = (Tally::default(), AtomicBool::new(false));
    (0..4).for_each(|client| drop(git.ok("", &format!("clone -q {url} c{client}"))));
    let kills = std::thread::scope(|scope| {
        for client in 0..4 {
            let (git, url, tally, is_over) = (&git, &url, &tally, &is_over);
            scope.spawn(move || {
                while !is_over.load(Ordering::SeqCst) {
                    tally.count(work(git, &format!("c{client}"), url));
                }
            });
        }
        let _end = SetWhenDropped(&is_over);
        kill_in_turn(&mut mesh, &tally, 2000, 100, |mesh| {
            mesh.kill("web");
            start_web_server(mesh);
        })
    });
    println!(
        "{} operations succeeded, and {:?} were refused or cut off, through {kills} kills",
        tally.done(),
        tally.failed
    );
    let found = mesh.violations();
    assert!(found.is_empty(), "{found:#?}");
    assert!(mesh.open_alerts("invariant-broken").is_empty() && !mesh.ask_for_check().contains("gaps"));

    // And it has not gone blind.
    git.ok("repos/shared.git", "update-ref -d refs/old/2999");
    git.ok("c0", "ls-remote");
    assert_eq!(names(&mesh.violations()), ["a ref was deleted without a push"]);
}

fn write_hook(path: &Path) {
    crate::support::inherited::write_program(path, "#!/bin/sh\necho ok $1\n[ $1 != refs/heads/locked ]\n");
}

fn work(git: &Git, dir: &str, url: &str) -> bool {
    let (branch, version) = (fastrand::u8(..3), [0, 2][fastrand::usize(..2)]);
    let line = match fastrand::u8(..14) {
        choice @ 0..7 => {
            git.commit(dir);
            match choice {
                0 | 1 => format!("push -q --force origin HEAD:refs/heads/b{branch}"),
                2 => format!("push -q origin HEAD:refs/heads/b{branch}"),
                3 => format!("push -q --force origin HEAD:refs/heads/locked HEAD:refs/heads/{dir}"),
                4 => format!("push -q --force --atomic origin HEAD:refs/tags/t{branch} HEAD:refs/heads/main"),
                5 => format!("push -q --force origin HEAD:refs/pull/{branch}/head HEAD:refs/secret/y"),
                _ => format!(
                    "push -q --force origin HEAD:refs/heads/renamed{branch} :refs/heads/renamed{}",
                    (branch + 1) % 3
                ),
            }
        }
        7 => format!("push -q origin :refs/heads/b{branch}"),
        8 => "fetch -q --force --prune".into(),
        9 => "fetch -q origin main".into(),
        10 => "ls-remote --tags".into(),
        11 => format!("-c http.version=HTTP/1.1 ls-remote {}", url.trim_end_matches(".git")),
        choice => {
            let _ = fs::remove_dir_all(git.0.join(format!("{dir}-copy")));
            format!("clone -q {} {url} ../{dir}-copy", if choice == 12 { "--depth=1" } else { "--filter=blob:none" })
        }
    };
    git.succeeds(dir, &format!("-c protocol.version={version} {line}"))
}
