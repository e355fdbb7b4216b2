//! The gateway's own duties, before a stand-in file server.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::sync::{Arc, Mutex};

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};

use super::{header, names};
use crate::investigation::case::FLEET;
use crate::support::harness::{Mesh, json_lines, wait_until};
use crate::support::web_server::serve;

type Files = Arc<Mutex<BTreeMap<String, Vec<u8>>>>;

fn file_server(more: &str) -> (Mesh, Files) {
    let (mut mesh, files) = (Mesh::for_gateway(&["n1"]), Files::default());
    let served = Arc::clone(&files);
    serve(&mesh.back(), move |request| {
        let (mut files, (method, path)) = (served.lock().unwrap(), request.line.split_once(' ').unwrap());
        match method {
            "PUT" => (files.insert(path.into(), request.body).map_or(201, |_| 204), Vec::new()),
            _ => files.get(path).map_or((404, Vec::new()), |content| (200, content.clone())),
        }
    });
    mesh.configure_gateway(&format!("module = 'webdav'\nsettle = '200ms'\n{more}"));
    mesh.start_gateway();
    mesh.wait_until_sealing(true);
    (mesh, files)
}

#[test]
fn the_demo_catches_its_provider() {
    Mesh::empty().expect("custos-gateway demo", 0, "a file's content is stale or altered");
}

#[test]
fn a_response_names_a_record_that_is_durable_and_holds_no_content_or_credential() {
    let (mut mesh, _) = file_server("");
    let put =
        mesh.client(None).put(mesh.url("/a")).header("Authorization", "Bearer s3cret").send("private words").unwrap();
    mesh.kill("n1");
    mesh.start("n1");
    assert_eq!(header(&put, "custos-record").rsplit_once('/').unwrap().0, "n1/service");
    mesh.run("custos-reconstruct fetch --dir admin --node n1 --source service --output out.log");
    let sealed = fs::read_to_string(mesh.path("out.log")).unwrap();
    let named: usize = header(&put, "custos-record").rsplit('/').next().unwrap().parse().unwrap();
    assert_eq!(json_lines(sealed.as_bytes())[named - 1]["rows"]["effects"][0]["value"], "13");
    assert!(!sealed.contains("s3cret") && !sealed.contains("private"));
}

#[test]
fn large_bodies_stream_and_a_changed_byte_in_one_alerts_even_across_a_crash_and_a_rebuild() {
    const BYTES: usize = 96 << 20;
    let (mut mesh, files) = file_server("");
    let download = |mesh: &Mesh| {
        let response = mesh.client(None).get(mesh.url("/large")).call().unwrap();
        assert!(header(&response, "custos-record").starts_with("n1/service/"));
        assert_eq!(
            std::io::copy(&mut response.into_body().into_reader().by_ref(), &mut std::io::sink()).unwrap(),
            BYTES as u64
        );
    };
    assert_eq!(mesh.client(None).put(mesh.url("/large")).send(vec![7; BYTES]).unwrap().status(), 201);
    download(&mesh);
    assert!(mesh.violations().is_empty() && mesh.peak_memory_mib("gateway") < 64);

    mesh.kill("gateway");
    files.lock().unwrap().get_mut("/large").unwrap()[BYTES / 2] = 8;
    fs::remove_dir_all(mesh.path("gateway")).unwrap();
    mesh.start_gateway();
    wait_until("it misses its database", || mesh.page_of_gateway("/health").contains("custos-gateway rebuild"));
    wait_until("it has learnt anew", || !mesh.page_of_gateway("/health").contains("nothing is judged"));
    assert!(mesh.ask_for_check().starts_with("unknown"));
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --source service --format json --output all.json");
    mesh.expect("custos-gateway rebuild --config gateway.toml all.json", 2, "stop it first");
    mesh.stop("gateway");
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --source service --format json --output all.json");
    let settings = fs::read_to_string(mesh.path("gateway.toml")).unwrap();
    fs::write(mesh.path("other.toml"), settings.replace("webdav", "git")).unwrap();
    mesh.expect("custos-gateway rebuild --config other.toml all.json", 2, "of the module webdav, not git");
    mesh.expect("custos-gateway rebuild --config gateway.toml all.json", 0, "0 violations");
    mesh.start_gateway();
    mesh.wait_until_sealing(true);
    download(&mesh);
    assert_eq!(names(&mesh.violations()), ["a file's content is stale or altered"]);
    assert_eq!(mesh.wait_for_alert("invariant-broken", "n1")["severity"], "critical");
    mesh.expect(&format!("custos-reconstruct check {FLEET} case"), 0, "`--gateway service` checks those");
}

#[test]
fn without_the_node_it_refuses_unless_told_to_pass_and_then_the_gap_is_sealed_even_after_a_crash() {
    let (mut mesh, files) = file_server("");
    let put = |mesh: &Mesh, content: &str| mesh.client(None).put(mesh.url("/a")).send(content).unwrap();
    assert_eq!(put(&mesh, "one").status(), 201);
    mesh.stop("n1");
    assert_eq!((put(&mesh, "two").status().as_u16(), &files.lock().unwrap()["/a"][..]), (503, &b"one"[..]));

    mesh.stop("gateway");
    mesh.append("gateway.toml", "when-node-is-down = 'Pass'\n");
    mesh.start_gateway();
    let passed = put(&mesh, "three");
    assert_eq!((passed.status().as_u16(), header(&passed, "custos-record")), (204, String::new()));
    mesh.kill("gateway");
    mesh.start("n1");
    mesh.start_gateway();
    mesh.wait_until_sealing(true);
    mesh.wait_for_alert("records-dropped", "n1");
    wait_until("it judges again", || mesh.ask_for_check().starts_with("ok"));
    assert_eq!(mesh.client(None).get(mesh.url("/a")).call().unwrap().status(), 200);
    assert!(mesh.violations().is_empty() && mesh.ask_for_check().contains("gaps=1"));
    mesh.expect(&format!("custos-reconstruct check {FLEET} case --gateway service"), 1, "unsealed requests");
}

#[test]
fn certificates_change_without_a_restart_and_a_clients_own_is_sealed() {
    let (mut mesh, _) = file_server("");
    let old_client = mesh.client(None);
    mesh.make_certificate("certificate.pem", "key.pem");
    wait_until("the new one is served", || mesh.client(None).get(mesh.url("/a")).call().is_ok());
    assert!(old_client.get(mesh.url("/a")).call().is_err());
    fs::write(mesh.path("key.pem.good"), fs::read(mesh.path("key.pem")).unwrap()).unwrap();
    fs::write(mesh.path("key.pem"), "half written").unwrap();
    wait_until("it has seen that", || mesh.said("gateway").contains("has no private key"));
    assert!(mesh.client(None).get(mesh.url("/a")).call().is_ok());
    fs::rename(mesh.path("key.pem.good"), mesh.path("key.pem")).unwrap();

    let (authority_key, key, mut authority) =
        (KeyPair::generate().unwrap(), KeyPair::generate().unwrap(), CertificateParams::default());
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = authority.self_signed(&authority_key).unwrap();
    let certificate =
        CertificateParams::new(["alice".to_owned()]).unwrap().signed_by(&key, &authority, &authority_key).unwrap();
    for (name, text) in
        [("ca.pem", authority.pem()), ("alice.pem", certificate.pem()), ("alice.key", key.serialize_pem())]
    {
        fs::write(mesh.path(name), text).unwrap();
    }
    mesh.make_certificate("stranger.pem", "stranger.key");
    mesh.stop("gateway");
    mesh.append("gateway.toml", "client-ca = 'ca.pem'\n");
    mesh.start_gateway();
    mesh.wait_until_sealing(true);
    for identity in [None, Some(("stranger.pem", "stranger.key"))] {
        assert!(mesh.client(identity).get(mesh.url("/a")).call().is_err());
    }
    assert_eq!(mesh.client(Some(("alice.pem", "alice.key"))).put(mesh.url("/a")).send("hers").unwrap().status(), 201);
    let sealed = mesh.ok("custos-reconstruct fetch --dir admin --node n1 --source service").text();
    assert!(sealed.contains(&format!("\"client\":\"{}\"", custos_evidence::Digest::of(&[certificate.der()]))));
}

#[test]
fn a_slip_in_the_settings_is_named_with_its_cure() {
    let mesh = Mesh::empty();
    mesh.make_certificate("certificate.pem", "key.pem");
    fs::write(mesh.path("own.sql"), "CREATE TABLE t (time, a);\r\n-- == Invariants\r\n-- never\r\nSELECT time FROM t;")
        .unwrap();
    let route = "module = 'json'\nsql = 'own.sql'\n[[routes]]\nmethod = 'post'\npath = '/x/{id}'\ntable = 't'\n";
    for (more, status, words) in [
        ("module = ' GIT '\r\nhidden-refs = ['refs/pull/*']\r\n".into(), 0, "are valid"),
        (format!("{route}columns = {{ a = 'path:id' }}"), 0, "are valid"),
        ("module = 'svn'".into(), 2, "write git, webdav"),
        ("module = 'webdav'\nhidden-refs = []".into(), 2, "has no key `hidden-refs`"),
        ("module = 'git'\nsettle = '5'".into(), 2, "needs a unit"),
        (format!("{route}columns = {{ b = 1 }}"), 2, "has no column \"b\""),
        (format!("{route}columns = {{ a = 'request:name' }}"), 2, "begins with a slash"),
        (format!("{route}stage = 'request'\ncolumns = {{ a = 'response:' }}"), 2, "no response yet"),
    ] {
        mesh.configure_gateway(&more);
        mesh.expect("custos-gateway check --config gateway.toml", status, words);
    }
    mesh.configure_gateway("module = 'git'");
    let settings = fs::read_to_string(mesh.path("gateway.toml")).unwrap();
    fs::write(mesh.path("other.toml"), settings.replace(&mesh.back(), &mesh.front())).unwrap();
    mesh.expect("custos-gateway check --config other.toml", 2, "is the gateway itself");
    mesh.make_certificate("certificate.pem", "other.key");
    mesh.expect("custos-gateway check --config gateway.toml", 2, "key.pem must have the key of");
}
