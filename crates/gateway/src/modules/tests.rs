use hyper::{Request, Response};
use serde_json::json;

use super::*;

const LISTING: &str = r#"<?xml version="1.0"?><d:multistatus xmlns:d="DAV:">
<d:response><d:href>https://host/dav/a%20b/</d:href><d:propstat><d:prop><d:resourcetype><d:collection/></d:resourcetype></d:prop>
<d:status>HTTP/1.1 200 OK</d:status></d:propstat></d:response>
<d:response><d:href>/dav/a%20b/x&amp;%FF</d:href><d:propstat><d:prop><d:resourcetype/><d:getcontentlength>7</d:getcontentlength>
</d:prop><d:status>HTTP/1.1 200 OK</d:status></d:propstat></d:response></d:multistatus>"#;

fn packets(lines: &[&str]) -> Vec<u8> {
    let packet = |line: &&str| if line.is_empty() { "0000".into() } else { format!("{:04x}{line}", line.len() + 4) };
    String::from_iter(lines.iter().map(packet)).into()
}

fn id(digit: char) -> String {
    digit.to_string().repeat(40)
}

/// Gives the rows of both stages.
fn exchange(module: &dyn Module, line: &str, sent: &[u8], status: u16, body: &[u8]) -> Result<Value, Refusal> {
    let (method, path) = line.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(path).body(()).unwrap().into_parts().0;
    let mut watch = module.watch(&request)?.unwrap();
    let mut rows = watch.on_request(sent, true)?.unwrap();
    let head = Response::builder().status(status).body(()).unwrap().into_parts().0;
    rows.extend(watch.on_response(&Answer { head: &head, body, download: None, upload: None })?);
    Ok(json!(rows))
}

fn git() -> Git {
    Git::new(&["refs/pull/*".into()]).unwrap()
}

fn push() -> (Vec<u8>, Vec<u8>) {
    let first = format!("{} {} refs/heads/a\0 report-status side-band-64k", id('0'), id('1'));
    let (second, hidden) =
        (format!("{} {} refs/heads/b\n", id('2'), id('0')), format!("{} {} refs/pull/1", id('2'), id('3')));
    let report =
        String::from_utf8(packets(&["unpack ok\n", "ok refs/heads/a\n", "ng refs/heads/b declined\n", ""])).unwrap();
    let (start, end) = report.split_at(20);
    let answer = packets(&[&format!("\x01{start}"), "\x02ok refs/heads/b\n", &format!("\x01{end}"), ""]);
    ([packets(&[&first, &second, &hidden, ""]), b"PACK".into()].concat(), answer)
}

#[test]
fn a_push_is_judged_by_the_report_and_not_by_its_status_or_a_hooks_words() {
    let (sent, answer) = push();
    let expected = json!({
        "updates": [{"repo": "/x/r", "ref": "refs/heads/a", "old": "", "new": id('1')}, {"repo": "/x/r", "ref": "refs/heads/b", "old": id('2'), "new": ""}],
        "results": [{"repo": "/x/r", "ref": "refs/heads/a", "ok": true}, {"repo": "/x/r", "ref": "refs/heads/b", "ok": false}],
    });
    for path in ["/x/r.git", "//x/%72", "/x/r/.git"] {
        assert_eq!(exchange(&git(), &format!("POST {path}/git-receive-pack"), &sent, 200, &answer).unwrap(), expected);
    }
    assert_eq!(exchange(&git(), "POST /r/git-receive-pack", &sent, 502, b"").unwrap().get("results"), None);
    assert_eq!(exchange(&git(), "POST /x/../r/git-receive-pack", &sent, 200, &answer).unwrap_err().status, 400);
}

#[test]
fn a_listing_covers_only_the_prefixes_that_were_asked_for_and_head_counts_as_its_branch() {
    let sent =
        packets(&["command=ls-refs\n", "ref-prefix HEAD\n", "ref-prefix refs/tags/v\n", "ref-prefix refs/tags/\n", ""]);
    let answer = packets(&[
        &format!("{} HEAD symref-target:refs/heads/main\n", id('9')),
        &format!("{} refs/tags/v peeled:{}\n", id('1'), id('2')),
        "",
    ]);
    let rows = exchange(&git(), "POST /r/git-upload-pack", &sent, 200, &answer).unwrap();
    let [whole, other] = &rows["listings"].as_array().unwrap()[..] else { unreachable!("{rows}") };
    assert_eq!((&whole["low"], &whole["refs"]), (&json!("refs/tags/"), &json!({"refs/tags/v": id('1')})));
    assert_eq!(*other, json!({"repo": "/r", "refs": {"refs/heads/main": id('9')}}));

    let dumb = format!("{}\trefs/heads/main\n", id('1'));
    assert_eq!(
        exchange(&git(), "GET /r/info/refs?service=git-upload-pack", b"", 200, dumb.as_bytes()).unwrap_err().status,
        502
    );
}

#[test]
fn a_long_listing_is_cut_into_ranges_that_leave_no_name_out() {
    let lines =
        Vec::from_iter((0..20_000).map(|number| format!("{} refs/tags/{number}\n", id('1'))).chain([String::new()]));
    let answer = packets(&Vec::from_iter(lines.iter().map(String::as_str)));
    let rows = exchange(&git(), "GET /r/info/refs?service=git-upload-pack", b"", 200, &answer).unwrap();
    let rows = rows["listings"].as_array().unwrap();
    assert!(rows.len() > 5 && rows[0]["low"] == "" && rows.windows(2).all(|two| two[0]["high"] == two[1]["low"]));
    assert_eq!(rows.iter().map(|row| row["refs"].as_object().unwrap().len()).sum::<usize>(), 20_000);
}

#[test]
fn a_folders_entries_are_read_however_their_names_are_spelled() {
    let webdav = Webdav::new("/dav").unwrap();
    let rows = exchange(&webdav, "PROPFIND /dav//a%20b", b"", 207, LISTING.as_bytes()).unwrap();
    assert_eq!(
        (&rows["listings"][0]["folder"], &rows["listings"][0]["entries"]),
        (&json!("/dav/a b/"), &json!({"x&\\xff": "7"}))
    );
    assert_eq!(exchange(&webdav, "PROPFIND /dav/other", b"", 207, LISTING.as_bytes()).unwrap_err().status, 502);
}

#[test]
fn no_damaged_message_panics() {
    let ((sent, answer), webdav, mut random) = (push(), Webdav::new("/").unwrap(), fastrand::Rng::with_seed(1));
    let mut damage = |sound: &[u8]| {
        let mut bytes = sound[..random.usize(sound.len() / 2..=sound.len())].to_vec();
        let at = random.usize(..bytes.len());
        bytes[at] = random.u8(..);
        bytes
    };
    let mut refused = 0;
    for _ in 0..5000 {
        let results = [
            exchange(&git(), "POST /r/git-receive-pack", &damage(&sent), 200, &answer),
            exchange(&git(), "POST /r/git-receive-pack", &sent, 200, &damage(&answer)),
            exchange(&git(), "GET /r/info/refs?service=git-upload-pack", b"", 200, &damage(&sent)),
            exchange(&webdav, "PROPFIND /dav/a%20b", b"", 207, &damage(LISTING.as_bytes())),
        ];
        refused += results.iter().filter(|result| result.is_err()).count();
    }
    assert!(refused > 10_000);
}

#[test]
fn a_push_cannot_hide_a_command_in_a_certificate_or_go_without_a_report() {
    let command = format!("{} {} refs/heads/a\n", id('1'), id('2'));
    let (start, end) = command.split_at(50);
    let signed =
        packets(&["push-cert\0 report-status", "certificate version 0.1\n\n", start, end, "push-cert-end\n", ""]);
    let rows = exchange(&git(), "POST /r/git-receive-pack", &signed, 502, b"").unwrap();
    assert_eq!(rows["updates"][0]["new"], id('2'));
    assert_eq!(
        exchange(&git(), "POST /r/git-receive-pack", &packets(&[&command, ""]), 200, b"").unwrap_err().status,
        400
    );
    assert_eq!(exchange(&git(), "GET /r/info/refs?xservice=", b"", 200, b"0000").unwrap_err().status, 403);
}

#[test]
fn a_refused_request_erases_no_knowledge_and_an_odd_success_reaches_no_client() {
    let webdav = Webdav::new("/").unwrap();
    for (line, status) in [("POST /", 405), ("FOO /", 501), ("DELETE /", 403), ("PUT /a", 400)] {
        assert_eq!(exchange(&webdav, line, b"", status, b"").unwrap().get("effects"), None, "{line}");
    }
    for (line, status) in [("PUT /a", 201), ("PUT /a", 202), ("GET /a", 203), ("GET /a", 206)] {
        assert_eq!(exchange(&webdav, line, b"", status, b"").unwrap_err().status, 502, "{line}");
    }
    assert_eq!(exchange(&webdav, "GET /a/", b"", 404, b"").unwrap(), json!({}));
    let allows = |location| is_same_resource(&"/r/info/refs?s".parse().unwrap(), Some("here"), location);
    assert!(
        allows("https://here/r.git/info/refs?s")
            && !["/old/info/refs?s", "//there/r/info/refs?s", "/r/info/refs?t"].into_iter().any(allows)
    );
}
