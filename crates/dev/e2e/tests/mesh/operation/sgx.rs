//! The `sgx` back end as its users meet it.

use std::fs;

use custos_evidence::enrolment::Enrolment;
use custos_evidence::roster::Backend;
use custos_evidence::{SecretKey, Signed};
use custos_host::fleet::enrol_file::EnrolFile;

use crate::support::harness::{Mesh, QUICK};
use crate::support::intruder::StolenState;

#[test]
fn a_build_without_sgx_says_so_and_never_falls_back() {
    let mut mesh = Mesh::enrolled(QUICK, &["n1"]);
    mesh.expect(
        "custos-node init --dir n2 --name n2 --fleet admin/fleet.toml --backend sgx",
        2,
        "built without SGX support",
    );
    assert!(!mesh.path("n2").exists());
    fs::write(mesh.path("n1/state/backend"), "sgx\n").unwrap();
    mesh.expect("custos-node run --dir n1", 2, "built without SGX support");
    fs::write(mesh.path("n1/state/backend"), "software\n").unwrap();
    mesh.start("n1");
}

#[test]
fn claiming_sgx_takes_a_quote_that_verifies() {
    let mesh = Mesh::enrolled(QUICK, &[]);
    mesh.init_node("n1");
    let (honest, stolen) =
        (EnrolFile::read(&mesh.path("n1/enrol.json")).unwrap().request, StolenState::take(&mesh.path("n1")));
    let claim = |backend, quote| {
        let request = Enrolment { backend, ..honest.unchecked().clone() };
        EnrolFile::new(Signed::new(request, &SecretKey::from_seed(&stolen.identity_seed)), quote, None, None)
            .write(&mesh.path("claim.json"))
            .unwrap();
    };
    fs::write(mesh.path("collateral.json"), "{}").unwrap();
    claim(Backend::Sgx, None);
    mesh.expect("custos-admin enrol --dir admin claim.json", 2, "has no quote");
    claim(Backend::Sgx, Some(vec![0; 4600]));
    mesh.expect("custos-admin enrol --dir admin claim.json", 2, "needs --collateral");
    mesh.expect("custos-admin enrol --dir admin claim.json --collateral collateral.json", 2, "collateral is not");
    claim(Backend::SgxDebug, None);
    mesh.expect("custos-admin enrol --dir admin --collateral n1/enrol.json claim.json", 2, "collateral is not");
    mesh.expect(
        "custos-admin enrol --dir admin claim.json",
        0,
        "listed as sgx-debug, which protects no more than software",
    );
}

#[test]
fn the_policy_is_replaced_whole_and_repeating_it_changes_nothing() {
    let (mesh, hash) = (Mesh::enrolled(QUICK, &[]), "AB".repeat(32));
    mesh.expect("custos-admin sgx-policy --dir admin", 0, "No SGX enclave may enrol");
    let by_signer = format!("custos-admin sgx-policy --dir admin --signer {hash} --tcb-state swhardeningneeded");
    mesh.expect(&by_signer, 0, "SWHardeningNeeded, UpToDate");
    let roster = fs::read(mesh.path("admin/roster")).unwrap();
    mesh.ok(&by_signer);
    mesh.expect(&format!("{by_signer} --tcb-state Revoked"), 2, "possible values");
    mesh.expect("custos-admin sgx-policy --dir admin --measurement abc", 2, "64 hex digits");
    assert_eq!(fs::read(mesh.path("admin/roster")).unwrap(), roster);
    mesh.ok(&format!("{by_signer} --min-security-version 2"));
    mesh.expect(&by_signer, 0, "older enclaves may enrol again");
    let policy = mesh.ok(&format!("custos-admin sgx-policy --dir admin --measurement {hash}")).stdout;
    assert!(!String::from_utf8(policy).unwrap().contains("Signer"));
}

mod with_an_enclave {
    use super::*;
    use crate::support::harness::{audit_log, files_under, wait_until};
    use crate::support::intruder::rewrite;

    const MIXED: [&str; 4] = ["n1 --backend sgx", "n2 --backend sgx", "n3", "n4"];

    /// Stands between the node and Intel's runtime, and loses the enclave once when a file appears.
    const SUSPEND: &str = r#"
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <unistd.h>
        int sgx_ecall(unsigned long enclave, int index, const void *ocalls, void *arguments) {
            static int is_lost;
            int (*real)(unsigned long, int, const void *, void *) = dlsym(RTLD_NEXT, "sgx_ecall");
            is_lost |= unlink("suspend") == 0;
            return is_lost ? 0x0004 : real(enclave, index, ocalls, arguments);
        }"#;

    fn label() -> String {
        std::env::var("CUSTOS_SGX_LABEL").unwrap_or_else(|_| panic!("run this with `cargo xtask enclave-test`"))
    }

    #[test]
    #[ignore = "needs Intel's SGX SDK; `cargo xtask enclave-test` runs it"]
    fn a_mixed_mesh_goes_through_feed_restart_tampering_and_fetch() {
        let (label, log, mut mesh) = (label(), audit_log(), Mesh::enrolled(QUICK, &MIXED));
        assert!(!mesh.path("n1/state/sealing.key").exists());
        mesh.start("n1");
        mesh.feed("n1", "audit", &log, "");
        mesh.feed("n1", "evidence", b"login mallory\nsudo by mallory\n", "");
        let edited = mesh.status("n1")["blocks"].as_u64().unwrap();
        mesh.stop("n1");
        rewrite(&mesh.path("n1"), "log", "n1", |log| {
            log[edited as usize - 1].change_records(|records| records.truncate(1))
        });
        let plain = |path: &std::path::PathBuf| fs::read(path).unwrap().windows(8).any(|window| window == b"evidence");
        assert!(!files_under(&mesh.path("n1/state")).iter().any(plain), "the state is not encrypted");

        mesh.start_all(&MIXED);
        mesh.feed("n3", "audit", b"from a software node\n", "--wait replicated");
        mesh.wait_until_settled("n1");
        assert_eq!(mesh.lasting_alerts(), ["tampered n1"]);
        mesh.kill("n1");
        mesh.start("n1");
        mesh.feed("n1", "audit", b"after the kill\n", "--wait replicated");
        mesh.wait_for_alert("unclean-restart", "n1");
        assert_eq!(
            [mesh.report("n1")["backend"].take(), mesh.report("n3")["backend"].take()],
            [label.as_str(), "software"]
        );
        wait_until("the enclave has audited others", || mesh.status("n2")["replica_bytes"].as_u64() > Some(0));

        ["n1", "n3"].iter().for_each(|node| mesh.kill(node));
        mesh.expect(
            "custos-reconstruct fetch --dir admin --node n1 --source audit --output out.log --bundle case.custos",
            1,
            "",
        );
        assert!(fs::read(mesh.path("out.log")).unwrap() == [log.as_slice(), b"after the kill\n"].concat());
        let verdict = mesh
            .expect(
                "custos-reconstruct verify --fleet admin/fleet.toml case.custos",
                1,
                &format!("tampered, block {edited}"),
            )
            .text();
        assert!(verdict.contains(&format!("{label}: ")) && verdict.contains("counts as software"), "{verdict}");
    }

    #[test]
    #[ignore = "needs Intel's SGX SDK; `cargo xtask enclave-test` runs it"]
    fn an_enclave_that_is_lost_gives_one_unclean_restart() {
        let (_, mut mesh) = (label(), Mesh::enrolled(QUICK, &MIXED));
        mesh.spawn("n1", Some(SUSPEND));
        mesh.wait_for_daemon("n1");
        mesh.start_all(&MIXED);
        mesh.feed("n1", "audit", b"before\n", "");

        fs::write(mesh.path("suspend"), "").unwrap();
        mesh.wait_for_alert("unclean-restart", "n1");
        mesh.feed("n1", "audit", b"after\n", "--wait replicated");
        mesh.wait_for_audits("n1", 5);
        assert_eq!(
            (mesh.status("n1")["boot"].take(), mesh.lasting_alerts()),
            (2.into(), vec!["unclean-restart n1".into()])
        );
        mesh.stop("n1");
        assert_eq!(mesh.fetch("n1", "audit", 0).stdout, b"before\nafter\n");
    }
}
