//! The collector's page, in a real browser. `CUSTOS_SCREENSHOTS` names a folder for pictures of it.

use std::fs;
use std::process::Command;

use custos_evidence::encoding::encode;
use custos_evidence::roster::Role;
use custos_evidence::{Signed, Timestamp};
use custos_host::fleet::fleet_file::{FleetFile, read_roster};

use crate::fleet::attacks::unreplicated_log;
use crate::operation::monitoring::ask;
use crate::support::harness::{Mesh, NODES, QUICK, wait_until};

impl Mesh {
    fn page_address(&self) -> String {
        self.address("n80")
    }

    fn browse(&self, query: &str, picture: &str) -> String {
        self.open_in_browser(&format!("http://{}/{query}", self.page_address()), picture)
    }

    /// The page as Chromium has built it.
    pub(crate) fn open_in_browser(&self, url: &str, picture: &str) -> String {
        let mut chromium = Command::new("chromium");
        chromium
            .args([
                "--headless",
                "--disable-gpu",
                "--disable-quic",
                "--no-first-run",
                "--no-proxy-server",
                "--disable-sync",
            ])
            .args([
                "--disable-background-networking",
                "--disable-component-update",
                "--window-size=1300,1000",
                "--dump-dom",
            ])
            .arg(format!(
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {}",
                self.page_address().split_once(':').unwrap().0
            ))
            .arg(format!("--user-data-dir={}", self.path("browser").display()))
            .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
            .args(std::env::var("CUSTOS_SCREENSHOTS").map(|dir| format!("--screenshot={dir}/{picture}.png")));
        let output = chromium.arg(url).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

/// Each row of a table, without its tags.
fn rows(page: &str, table: &str) -> Vec<String> {
    let table = page
        .split_once(&format!("<table id=\"{table}\">"))
        .map_or("", |(_, rest)| rest.split("</table>").next().unwrap());
    let words = |row: &str| {
        row.split('<').flat_map(|it| it.rsplit('>').next().unwrap().split_whitespace()).collect::<Vec<_>>().join(" ")
    };
    table.split("<tr>").skip(2).map(words).collect()
}

#[test]
fn the_page_is_on_loopback_by_default_and_answers_to_no_other_name() {
    let mut mesh = Mesh::running(QUICK, &[]);
    let page = ask(&mesh.page_address(), "GET /");
    assert!(
        page.contains("No node is enrolled yet") && page.contains("Content-Security-Policy: default-src 'none'"),
        "{page}"
    );
    assert!(ask(&mesh.page_address(), "GET / HTTP/1.1\r\nHost: rebound.example\r\nX:").starts_with("HTTP/1.1 403"));
    mesh.stop("admin");
    mesh.configure_collector("http = 'off'");
    mesh.start("admin");
    assert!(std::net::TcpStream::connect(mesh.page_address()).is_err());
}

#[test]
#[ignore = "needs chromium"]
fn system_tools_chromium_shows_five_nodes_with_the_tampered_one_first() {
    let mut mesh = unreplicated_log(&NODES);
    crate::support::intruder::rewrite(&mesh.path("n1"), "log", "n1", |blocks| {
        blocks[2].change_records(|records| records[0] = b"x")
    });
    mesh.start_all(&NODES);
    mesh.ok("custos-admin retention --dir admin --keep 90d --hold n1");
    mesh.wait_for_alert("tampered", "n1");
    mesh.wait_for_audits("n2", 12);
    mesh.kill("n5");
    mesh.wait_for_alert("unresponsive", "n5");
    let page = mesh.browse("", "five");
    let (fleet, open) = (rows(&page, "fleet"), rows(&page, "open"));
    assert!(fleet.len() == 5 && fleet[0].starts_with("n1 tampered") && fleet[0].contains("legal hold"), "{fleet:?}");
    assert!(
        fleet.iter().all(|row| row.contains(" s ago ") && row.contains("peer software not audited audited")),
        "{fleet:?}"
    );
    assert!(
        fleet.iter().any(|row| row.starts_with("n5 unresponsive") && row.contains("unresponsive, alert")),
        "{fleet:?}"
    );
    assert!(open[0].contains("tampered n1") && open[0].contains("vouched for block 3"), "{open:?}");

    let page = mesh.browse("?q=%22%3E%3Cimg+src%3Dx%3E%3Cscript%3Edocument.title%3D1%3C/script%3E'", "hostile");
    let outside_the_field = page.replace(page.split_once("value=\"").unwrap().1.split('"').next().unwrap(), "");
    assert!(page.contains("value=\"&quot;") && page.contains("No node matches"), "{page}");
    assert!(!outside_the_field.contains("<img") && !outside_the_field.contains("<script"), "{page}");
}

#[test]
#[ignore = "needs chromium"]
fn system_tools_chromium_shows_a_thousand_nodes_in_pages() {
    // The 995 that never start are not reported for six periods.
    let mut mesh = Mesh::enrolled("--period 5m --timeout 2s", &NODES);
    let (dir, unused) = (mesh.path("admin"), mesh.address("n9").parse().unwrap());
    let fleet_id = FleetFile::read(&dir.join("fleet.toml")).unwrap().id();
    let mut roster = read_roster(&dir, &fleet_id).unwrap().fleet.roster().clone();
    custos_testkit::add_strangers(&mut roster, 995);
    for (index, node) in roster.nodes.iter_mut().skip(5).enumerate() {
        (node.role, node.addresses) = (Role::Logger, vec![Clone::clone(&unused)]);
        // The last one keeps the longest name there is.
        node.name = if index < 994 {
            custos_testkit::name(&format!("web-{index:03}.fra1.example.org"))
        } else {
            node.name.clone()
        };
    }
    (roster.version, roster.issued) = (roster.version + 1, Timestamp(0));
    let key = custos_host::fleet::key_file::read_key(&dir.join("fleet.key")).unwrap();
    fs::write(dir.join("roster"), encode(&Signed::new(roster, &key))).unwrap();
    mesh.start_all(&NODES);
    mesh.kill("n4");
    mesh.start("n4");
    mesh.wait_for_alert("unclean-restart", "n4");
    // Only its invitation is sure to find the others up, and the first rounds are minutes away.
    wait_until("n4 is audited", || mesh.report("n4")["last_audit"].is_string());

    let page = mesh.browse("", "thousand");
    assert!(rows(&page, "fleet").len() == 200 && page.contains("1 to 200 of 1000") && page.len() < 200 << 10);
    assert!(rows(&page, "fleet").iter().take(5).any(|row| row.starts_with("n4") && row.contains("unclean-restart")));
    assert!(rows(&mesh.browse("?page=99", "thousand-end"), "fleet")[199].starts_with("x000"));
    assert_eq!(rows(&mesh.browse("?q=WEB-04", "thousand-search"), "fleet").len(), 10);
}
