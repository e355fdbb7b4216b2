//! The report for counsel, and log text in it and in DOT.

use std::fs;
use std::process::Command;

use super::unclear::{Log, two_hosts};
use super::{Capture, log};
use crate::investigation::case::FLEET;
use crate::support::harness::Mesh;
use crate::support::web_server;

const HOSTILE: &str = "<script>document.title='x'</script></svg>\"]; evil [label=\"\\N &amp; \u{1b}[2J\u{202e}";

fn tool(mesh: &Mesh, line: &str) -> (bool, String) {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).current_dir(mesh.path("")).output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}

#[test]
fn the_report_tells_the_story_and_lists_what_it_rests_on() {
    let Capture { mesh, nodes: [web, app, db], addresses } = Capture::open();
    fs::write(mesh.path("auth.log"), log("edited-auth.log")).unwrap();
    fs::write(mesh.path("notes.txt"), "\u{feff}The password was weak.\r\nAsk <Bob>.\r\n").unwrap();
    mesh.ok(&format!(
        "custos-reconstruct prove {FLEET} case --node {web} --source auth --records 1-3 --output some.proof"
    ));
    let report = format!("custos-reconstruct report {FLEET} case --output report.html");
    let contents = format!("--trace {db} {addresses} --notes notes.txt --diff {web}:auth:auth.log");
    mesh.ok(&format!("{report} {contents} --exhibit some.proof --exhibit auth.log"));
    let page = fs::read_to_string(mesh.path("report.html")).unwrap();
    for words in [
        &format!("logged in to {web} from 203.0.113.7"),
        &format!("logged in to {db} from 10.0.0.12, inferred to be a connection from {app}"),
        "the file /srv/app/backup.sh on",
        &format!("Made or changed on {db}: /tmp/.loot"),
        "differs from what that host had sealed",
        "Accepted password for deploy from 203.0.113.7",
        "Found: a login user deleted or replaced a log",
        "The password was weak.\nAsk &#60;Bob&#62;.",
        "the proof has 3 records",
    ] {
        assert!(page.contains(words), "no {words:?} in {page}");
    }
    for file in ["case/manifest", &format!("case/{db}.custos"), "auth.log", "notes.txt", "some.proof"] {
        assert!(page.contains(&tool(&mesh, &format!("sha256sum {file}")).1[..64]), "{file}");
    }

    for command in ["report", "export --format ecs", "prove --where 1"] {
        for file in ["manifest", &format!("{db}.custos")] {
            mesh.expect(
                &format!("custos-reconstruct {command} {FLEET} case --output case/{file}"),
                2,
                "belongs to the case",
            );
        }
    }
    assert!(!page.contains("--address"));
    mesh.expect(&format!("{report} --diff {db}:auth:auth.log"), 0, "may be from another host");
    mesh.ok(&format!("{report} --no-records"));
    assert!(!fs::read_to_string(mesh.path("report.html")).unwrap().contains("rm -rf"));
    let mut proof = fs::read(mesh.path("some.proof")).unwrap();
    *proof.last_mut().unwrap() ^= 1;
    fs::write(mesh.path("some.proof"), proof).unwrap();
    mesh.expect(&format!("{report} --exhibit some.proof"), 1, "FAILED");
    mesh.expect(
        &format!("custos-reconstruct report {FLEET} case --notes notes.txt --output notes.txt"),
        2,
        "the same file",
    );
}

#[test]
#[ignore = "needs Chromium and Graphviz; .ci/run runs it"]
fn system_tools_show_log_text_as_text() {
    let caller = Log::default().run(0, [1, 109, 110], HOSTILE, &[HOSTILE]).dial(10, 110, &["ssh", "n2", HOSTILE]);
    let Capture { mesh, addresses, .. } = two_hosts(caller, Log::default().admit(20, 110, "<b>", "10.0.0.11", HOSTILE));
    fs::write(mesh.path("checks.sql"), "-- <i>\nSELECT time, node, command AS detail, exe AS \"<u>\" FROM processes;")
        .unwrap();
    fs::write(mesh.path("file"), HOSTILE).unwrap();
    let contents = format!("--trace n2 {addresses} --checks checks.sql --notes file --diff n3:other:file");
    mesh.ok(&format!("custos-reconstruct report {FLEET} case {contents} --output report.html"));
    let page = mesh.open_in_browser(&format!("file://{}", mesh.path("report.html").display()), "counsel");
    assert!(page.matches("&lt;script&gt;").count() > 8 && page.contains("<title>Case report: case</title>"), "{page}");
    assert!(
        ["<script", "<b>", "<u>", " src=", " href=", "\u{1b}", "\u{202e}"].iter().all(|it| !page.contains(it)),
        "{page}"
    );

    for command in ["trace", "tree"] {
        let flags = if command == "trace" { addresses } else { "" };
        let print =
            |format| mesh.ok(&format!("custos-reconstruct {command} {FLEET} case --node n2 {flags} --format {format}"));
        assert!(
            ["text", "json", "dot"].into_iter().all(|format| !print(format).text().contains(['\u{1b}', '\u{202e}']))
        );
        fs::write(mesh.path("graph.dot"), print("dot").stdout).unwrap();
        let steps = serde_json::from_slice::<serde_json::Value>(&print("json").stdout).unwrap()["steps"]
            .as_array()
            .unwrap()
            .len();
        let (is_drawn, picture) = tool(&mesh, "dot -Tsvg graph.dot");
        assert!(is_drawn && picture.matches("class=\"node\"").count() == steps, "{picture}");
        assert!(picture.contains("&lt;script&gt;") && !picture.contains("<script"), "{picture}");
    }
}

#[test]
#[ignore = "needs openssl; .ci/run runs it"]
fn system_tools_stamp_the_report_and_verify_that() {
    let mesh = two_hosts(Log::default().dial(0, 110, &["ssh"]), Log::default().dial(0, 110, &["ssh"])).mesh;
    let certificate = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tsa.key -out tsa.pem \
        -subj /CN=tsa -addext extendedKeyUsage=critical,timeStamping";
    assert!(tool(&mesh, certificate).0);
    let settings = "[tsa]\ndefault_tsa=it\n[it]\nserial=serial\nsigner_cert=tsa.pem\nsigner_key=tsa.key\nsigner_digest=sha256\n\
        default_policy=1.2.3.4\ndigests=sha256\naccuracy=secs:1\nclock_precision_digits=3\n";
    fs::write(mesh.path("tsa.conf"), settings).unwrap();
    let (dir, address) = (mesh.path(""), mesh.address("n9"));
    web_server::serve(&address, move |request| match request.line.as_str() {
        "POST /stamp" => {
            fs::write(dir.join("query"), request.body).unwrap();
            let reply = ["ts", "-reply", "-config", "tsa.conf", "-queryfile", "query"];
            (200, Command::new("openssl").args(reply).current_dir(&dir).output().unwrap().stdout)
        }
        "POST /replay" => (200, fs::read(dir.join("report.html.tsr")).unwrap()),
        _ => (200, b"<html>".to_vec()),
    });
    let report = |output, path| {
        format!("custos-reconstruct report {FLEET} case --output {output} --time-stamp http://{address}/{path}")
    };
    mesh.expect(&report("report.html", "stamp"), 0, "stamp says 20");
    let verify = "openssl ts -verify -data report.html -in report.html.tsr -CAfile tsa.pem";
    assert!(tool(&mesh, verify).1.contains("Verification: OK"));
    mesh.append("report.html", " ");
    assert!(!tool(&mesh, verify).0);
    mesh.expect(&report("other.html", "replay"), 2, "stamped something else");
    mesh.expect(&report("other.html", "page"), 2, "no time stamp");
    assert!(!mesh.path("other.html").exists());
}
