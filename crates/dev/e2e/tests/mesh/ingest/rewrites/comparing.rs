//! What `diff` reads and prints.

use std::fs;
use std::net::UdpSocket;

use serde_json::json;

use super::{bundle, differences};
use crate::ingest::sources::numbered;
use crate::investigation::case::FLEET;
use crate::support::harness::{Mesh, NODES, QUICK, json_lines};

#[test]
fn a_bundle_of_release_0_1_shows_a_rewrite_by_the_lines_that_it_has_twice() {
    let mesh = Mesh::empty();
    fs::write(mesh.path("case"), include_bytes!("data/0.1.0.custos")).unwrap();
    fs::write(mesh.path("fleet.toml"), include_bytes!("data/0.1.0-fleet.toml")).unwrap();
    let diff = |source: &str, text: &str, status| {
        fs::write(mesh.path("found.log"), text).unwrap();
        differences(&mesh, &format!("--fleet fleet.toml case --source {source} found.log"), status)
    };
    // `sed -i` changed three logs that began with "line 0". One more line was then added to the first.
    let five = diff("five", "line 0\nforged\nline 2\nline 4\nline 5\n", 1);
    assert_eq!(five, json!([["edited", "line 1", "forged"], ["deleted", "line 3", null]]));
    assert_eq!(diff("last", &numbered(0..18), 1), json!([["deleted", "line 18", null]]));
    assert_eq!(diff("first", &numbered(1..5), 1), json!([["deleted", "line 0", null]]));
    // The fourth was removed, and begun anew with the same two lines.
    assert_eq!(diff("banner", "#Fields: a\nGET /\nGET /b\n", 0), json!([["rotated-away", null, null]]));
}

#[test]
fn forged_ends_are_printed_and_a_deleted_range_is_one_entry() {
    let mesh = Mesh::running(QUICK, &NODES[..1]);
    mesh.feed("n1", "app", numbered(0..1000).as_bytes(), "");
    bundle(&mesh);
    let diff = format!("custos-reconstruct diff {FLEET} case --source app app.log");
    fs::write(mesh.path("app.log"), format!("before \x1b[2J\n{}{}", numbered(0..1000), numbered(2000..2100))).unwrap();
    let listed = mesh.expect(&diff, 0, "101 outside").text();
    for words in ["  + before ", "  + line 2000\n", "and 80 more lines\n", "  + line 2099\n"] {
        assert!(listed.contains(words) && !listed.contains('\x1b'), "{listed}");
    }
    let rows = json_lines(&mesh.ok(&format!("{diff} --json")).stdout);
    assert_eq!(rows[1]["shown"][19], json!({"line": 1101, "found": {"text": "line 2099"}}));

    let disguised = numbered(0..5) + "forged type=EOE msg=audit(1.000:1): \n" + &numbered(5..1000);
    fs::write(mesh.path("app.log"), disguised).unwrap();
    mesh.expect(&diff, 1, "1 inserted");

    fs::write(mesh.path("app.log"), numbered(0..100) + &numbered(900..1000)).unwrap();
    let listed = String::from_utf8(mesh.expect(&diff, 1, "800 deleted").stdout).unwrap();
    assert!(listed.starts_with("deleted   app.log after line 100, record 101 to record 900: 800 lines\n"), "{listed}");
    assert!(listed.lines().count() == 8 && listed.ends_with("  - line 899\n"), "{listed}");
    assert_eq!(json_lines(&mesh.expect(&format!("{diff} --json"), 1, "").stdout).len(), 800);
}

#[test]
fn utf16_and_packed_files_are_compared_by_their_text() {
    let mesh = Mesh::running(QUICK, &NODES[..1]);
    let text = "one\r\n上午 two\r\nthree\r\n";
    let utf16 = |text: &str, to_bytes: fn(u16) -> [u8; 2]| {
        Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes))
    };
    let forms = [
        ("le", utf16(text, u16::to_le_bytes)),
        ("be", utf16(text, u16::to_be_bytes)),
        ("utf8", text.as_bytes().into()),
    ];
    for (name, bytes) in &forms {
        mesh.feed("n1", name, bytes, "");
        fs::write(mesh.path(name), bytes).unwrap();
    }
    mesh.feed("n1", "app", b"one\ntwo\n", "");
    bundle(&mesh);
    let diff = |source, file, status| differences(&mesh, &format!("{FLEET} case --source {source} {file}"), status);
    fs::write(mesh.path("edited"), utf16(&text.replace("two", "2"), u16::to_le_bytes)).unwrap();
    for (source, _) in &forms {
        forms.iter().for_each(|(file, _)| assert_eq!(diff(*source, *file, 0), json!([]), "{source} with {file}"));
        assert_eq!(diff(source, "edited", 1), json!([["edited", "上午 two", "上午 2"]]));
    }
    let xz = include_bytes!("../../../../../../packed/samples/lines.xz");
    for packed in [&xz[..], include_bytes!("../../../../../../packed/samples/lines.bz2")] {
        fs::write(mesh.path("app.log.gz"), packed).unwrap();
        assert_eq!(diff("app", "app.log.gz", 0), json!([]));
    }
}

#[test]
fn what_rsyslog_wrote_has_no_edit_until_it_is_edited() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
    let table = |source, node| format!("[sources.{source}]\nkind = 'syslog'\nudp = '{}'\n", mesh.address(node));
    mesh.configure(&(table("syslog", "n9") + &table("later", "n8")));
    mesh.start_all(&NODES[..1]);
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let send = |source, node, messages: &[u8]| {
        let messages: Vec<String> = serde_json::from_slice(messages).unwrap();
        messages.iter().for_each(|message| _ = socket.send_to(message.as_bytes(), mesh.address(node)).unwrap());
        mesh.wait_for_records(source, messages.len());
        bundle(&mesh);
    };
    let diff = |text: &[u8], status| {
        fs::write(mesh.path("messages"), text).unwrap();
        differences(&mesh, &format!("{FLEET} case --source syslog --syslog messages"), status)
    };
    let written = include_str!("../../../../cases/syslog-written.log");
    send("syslog", "n9", include_bytes!("../../../../cases/syslog-sent.json"));
    assert_eq!(diff(written.as_bytes(), 0), json!([]));
    for (old, new) in [("a#011b", "a#011c"), ("a#012b", "a"), ("app[3]: two", "app[3]: 2")] {
        assert_eq!(diff(written.replace(old, new).as_bytes(), 1)[0][0], "edited");
    }

    send("later", "n8", &zstd::decode_all(&include_bytes!("data/sent.json.zst")[..]).unwrap());
    for file in [
        &include_bytes!("data/rsyslog-file.log.zst")[..],
        include_bytes!("data/rsyslog-traditional.log.zst"),
        include_bytes!("data/rsyslog-rfc5424.log.zst"),
    ] {
        fs::write(mesh.path("later"), file).unwrap();
        assert_eq!(differences(&mesh, &format!("{FLEET} case --source later --syslog later"), 0), json!([]));
    }
}
