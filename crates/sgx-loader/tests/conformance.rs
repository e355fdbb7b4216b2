//! The core's conformance suite, against the real enclave. `cargo xtask enclave-test` runs it.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

#[path = "../../../enclave/tests/enclave/conformance/mod.rs"]
mod conformance;

const LOAD: custos_testkit::Load = |_| custos_sgx_loader::load_embedded().unwrap();

#[test]
fn the_enclave_reports_on_the_keys_that_it_made() {
    let identity = custos_testkit::identity(0, custos_evidence::roster::Role::Peer, Default::default());
    assert!(LOAD(0).create(identity.clone(), Some(serde_bytes::Bytes::new(&[0; 511]))).is_err());
    let created = LOAD(0).create(identity, Some(serde_bytes::Bytes::new(&[0; 512]))).unwrap();
    // The report's data is the last field of its body of 384 bytes.
    assert_eq!(created.report.unwrap()[320..384], created.enrolment.unchecked().report_data());
}
