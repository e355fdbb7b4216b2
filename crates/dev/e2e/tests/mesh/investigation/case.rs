//! The investigator's task from end to end: a host is taken, loses blocks, has its files edited, and is wiped.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::harness::{Mesh, NODES, QUICK, audit_log, json_lines};
use crate::support::intruder::rewrite;

pub(crate) const FLEET: &str = "--fleet admin/fleet.toml";

pub(crate) struct Case {
    pub(crate) mesh: Mesh,
    /// Monday; Tuesday before the takeover; and four blocks after it, of which the middle two are lost.
    parts: [Vec<Vec<u8>>; 6],
    lost_blocks: (u64, u64),
}

pub(crate) fn now() -> String {
    String::from_utf8(Command::new("date").args(["-u", "+%FT%T.%6NZ"]).output().unwrap().stdout).unwrap().trim().into()
}

pub(crate) fn stamp(line: &[u8]) -> &[u8] {
    line.split(|byte| b"()".contains(byte)).nth(1).unwrap()
}

/// Whole events of the real log, so many to a part.
fn split_events(sizes: [usize; 6]) -> [Vec<Vec<u8>>; 6] {
    let log = audit_log();
    let lines: Vec<_> = log.split_inclusive(|byte| *byte == b'\n').skip(9000).map(<[u8]>::to_vec).collect();
    let mut events = lines.chunk_by(|a, b| stamp(a) == stamp(b)).skip(1);
    sizes.map(|size| events.by_ref().take(size).flatten().cloned().collect())
}

impl Case {
    /// Leaves Tuesday in `audit.log`, `case.custos` and `summary.json`, fetched on a laptop with no collector.
    pub(crate) fn play() -> Self {
        let (mut mesh, parts) = (Mesh::enrolled(QUICK, &NODES[..4]), split_events([200, 200, 20, 5, 5, 20]));
        mesh.ok(&format!("custos-reconstruct init --dir laptop --name counsel {FLEET}"));
        mesh.ok("custos-admin enrol --dir admin laptop");
        fs::copy(mesh.path("admin/roster"), mesh.path("laptop/roster")).unwrap();
        mesh.start_all(&NODES[..4]);
        mesh.feed("n1", "audit", &parts[0].concat(), "--wait replicated");
        let tuesday = now();
        mesh.feed("n1", "audit", &parts[1].concat(), "--wait replicated");
        NODES[1..4].iter().for_each(|node| mesh.stop(node));

        let takeover = now();
        let blocks = Vec::from_iter(parts[2..].iter().map(|part| {
            mesh.feed("n1", "audit", &part.concat(), "");
            mesh.status("n1")["blocks"].as_u64().unwrap()
        }));
        mesh.stop("n1");
        let lost = blocks[0] + 1..=blocks[2];
        rewrite(&mesh.path("n1"), "log", "n1", |log| log.retain(|it| !lost.contains(&it.header.unchecked().number)));
        mesh.start_all(&NODES[..4]);
        mesh.wait_until_settled("n1");
        mesh.kill("n1");
        fs::remove_dir_all(mesh.path("n1")).unwrap();
        mesh.stop("admin");

        let flags = "--source audit --output audit.log --bundle case.custos --summary summary.json";
        let times = format!("--since {tuesday} --compromised-at {takeover}");
        mesh.expect(&format!("custos-reconstruct fetch --dir laptop --node n1 {flags} {times}"), 1, "FINDINGS");
        Self { mesh, parts, lost_blocks: lost.into_inner() }
    }

    /// The number of the last record of that part.
    fn end_of(&self, part: usize) -> usize {
        self.parts[..=part].iter().map(Vec::len).sum()
    }
}

#[test]
fn a_wiped_hosts_tuesday_is_recovered_with_its_gaps_and_its_edits() {
    let case = Case::play();
    the_survivors_and_the_gaps_are_exact(&case);
    diff_names_each_changed_line(&case);
    one_record_and_the_finding_are_proven_to_a_stranger(&case);
}

fn the_survivors_and_the_gaps_are_exact(case @ Case { mesh, parts, lost_blocks: (first, last) }: &Case) {
    assert!(fs::read(mesh.path("audit.log")).unwrap() == [1, 2, 5].map(|part| parts[part].concat()).concat());
    let summary: Value = serde_json::from_slice(&fs::read(mesh.path("summary.json")).unwrap()).unwrap();
    let log = &summary["logs"][0];
    let [lost, unknown] = log["gaps"].as_array().unwrap().as_slice() else { panic!("{log}") };
    assert_eq!(last - first, 1);
    assert_eq!((&lost["cause"], &lost["blocks"]), (&json!("lost"), &json!({"first": first, "last": last})));
    assert_eq!(lost["records"], json!([{"source": "audit", "first": case.end_of(2) + 1, "last": case.end_of(4)}]));
    assert!(summary["compromised_at"].as_str() < lost["after"].as_str());
    assert!(lost["after"].as_str() < lost["before"].as_str() && lost["before"].as_str() < unknown["after"].as_str());
    assert_eq!(unknown["cause"], "unknown");
    assert_eq!(log["sources"][0]["last_before_compromise"], case.end_of(1));
    let verified = mesh.expect(&format!("custos-reconstruct verify {FLEET} --json case.custos"), 1, "");
    assert_eq!(json_lines(&verified.stdout)[0]["logs"], summary["logs"]);
}

fn diff_names_each_changed_line(case @ Case { mesh, parts, .. }: &Case) {
    let fetched = "custos-reconstruct fetch --dir laptop --node n1 --bundle all.custos";
    mesh.expect(fetched, 1, "FINDINGS");
    let (mut older, mut newer) = (parts[0][100..].to_vec(), parts[1..].concat());
    older.insert(5, b"type=DAEMON_CONFIG msg=audit(1.000:1): op=reconfigure res=success\n".to_vec());
    newer[9] = [&newer[9][..newer[9].len() - 1], b" \x1b[2Jedited\n"].concat();
    newer.drain(49..52);
    newer.insert(99, b"a line that was never logged\n".to_vec());
    fs::write(mesh.path("host.log"), newer.concat()).unwrap();
    fs::write(mesh.path("host.log.1"), older.concat()).unwrap();
    assert!(Command::new("gzip").arg(mesh.path("host.log.1")).status().unwrap().success());

    let diff = format!("custos-reconstruct diff {FLEET} all.custos --source audit host.log host.log.1.gz");
    let rows = json_lines(&mesh.expect(&format!("{diff} --json"), 1, "1 edited, 1 inserted, 3 deleted").stdout);
    let named = rows.iter().map(|it| json!([it["kind"], it["file"], it["line"], it["record"], it["lines"]]));
    let (monday, in_the_gap) = (case.end_of(0), parts[3].len() + parts[4].len());
    let expected = json!([
        ["rotated-away", null, null, 1, 100],
        ["auditd-only", "host.log.1.gz", 6, null, null],
        ["edited", "host.log", 10, monday + 10, null],
        ["deleted", "host.log", null, monday + 50, null],
        ["deleted", "host.log", null, monday + 51, null],
        ["deleted", "host.log", null, monday + 52, null],
        ["inserted", "host.log", 100, null, null],
        ["outside", "host.log", case.end_of(2) - monday - 1, null, in_the_gap],
    ]);
    assert_eq!(Value::from_iter(named), expected);
    let listed = mesh.expect(&diff, 1, "edited    host.log line 10, record ").text();
    assert!(listed.contains("edited\n") && !listed.contains('\x1b'), "{listed}");

    let rewritten = String::from_utf8(parts[0].concat()).unwrap().replace("type=", "node=other type=");
    fs::write(mesh.path("rewritten.log"), rewritten).unwrap();
    fs::write(mesh.path("ancient.log"), "type=USER msg=audit(1.000:1): x\n").unwrap();
    let diff = format!("custos-reconstruct diff {FLEET} all.custos --source audit rewritten.log ancient.log audit.log");
    mesh.expect(&diff, 1, &format!("{monday} unmatched, {monday} rotated away, 1 outside"));
}

fn one_record_and_the_finding_are_proven_to_a_stranger(case @ Case { mesh, parts, .. }: &Case) {
    let fingerprint = mesh.ok("custos-reconstruct fingerprint admin/fleet.toml").text();
    let verify = format!("custos-reconstruct verify --fingerprint {fingerprint}");
    let number = case.end_of(0) + 2;
    mesh.ok(&format!("custos-reconstruct prove case.custos --source audit --record {number} --output one.proof"));
    let proven = json_lines(&mesh.ok(&format!("{verify} --json one.proof")).stdout).remove(0);
    assert_eq!(proven["record"]["text"].as_str().unwrap().as_bytes(), parts[1][1]);
    assert!(proven["number"] == number && !proven["witnesses"].as_array().unwrap().is_empty());
    let proof = fs::read(mesh.path("one.proof")).unwrap();
    assert!(proof.len() < 5000 && proof.windows(10).filter(|it| it == b"msg=audit(").count() == 1);
    let lost = format!("--source audit --record {} --output two.proof", case.end_of(3));
    mesh.expect(&format!("custos-reconstruct prove case.custos {lost}"), 2, "has no record");
    assert!(!mesh.path("two.proof").exists());
    std::os::unix::fs::symlink("one.proof", mesh.path("two.proof")).unwrap();
    mesh.expect(&format!("custos-reconstruct prove case.custos {lost}"), 2, "has no record");
    assert_eq!(fs::read(mesh.path("two.proof")).unwrap(), proof);

    mesh.expect("custos-reconstruct evidence --dir laptop --node n1 --output finding.custos", 1, "missing");
    mesh.expect(&format!("{verify} finding.custos"), 1, "Finding    missing, block");
    mesh.expect("custos-reconstruct evidence --dir laptop --node n2 --output none.custos", 0, "no file was written");
    mesh.expect(&format!("custos-reconstruct verify --fingerprint {} one.proof", "ab".repeat(32)), 1, "FAILED");
}

#[test]
#[ignore = "needs Chromium; .ci/run runs it"]
fn system_tools_show_a_case_report_that_stands_alone() {
    let Case { mesh, lost_blocks: (first, last), .. } = Case::play();
    mesh.expect(&format!("custos-reconstruct report {FLEET} case.custos --output case.html"), 1, "FINDINGS");
    let page = mesh.open_in_browser(&format!("file://{}", mesh.path("case.html").display()), "case");
    for words in ["FINDINGS", "<svg", &format!("block {first}-{last}, audit record"), "had signed for the log up to"] {
        assert!(page.contains(words), "no {words:?} in {page}");
    }
    assert!(["<script", " src=", " href=", "url(h"].iter().all(|outside| !page.contains(outside)));
}
