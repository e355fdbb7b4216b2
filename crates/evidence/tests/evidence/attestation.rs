//! A real quote from SGX hardware: the sample that the `dcap-qvl` crate ships, read from Cargo's copy of that crate.

use std::path::PathBuf;

use custos_evidence::attestation::{Attestation, check_certificate_chain};
use custos_evidence::encoding::encode;
use custos_evidence::enrolment::Enrolment;
use custos_evidence::roster::{Backend, EnclavePolicy, Generation, Role};
use custos_evidence::{Digest, Error, SecretKey, Signed, Timestamp};
use custos_testkit::{TestFleet, identity};

const DAY: u64 = 86_400_000_000;
/// 2025-07-01, when the sample's collateral was current.
const THEN: Timestamp = Timestamp(1_751_328_000_000_000);
const MEASUREMENT: &str = "33d8736db756ed4997e04ba358d27833188f1932ff7b1d156904d3f560452fbb";
const SIGNER: &str = "815f42f11cf64430c30bab7816ba596a1da0130c3b028b673133a66cf9a3e0e6";
const TCB_STATE: &str = "ConfigurationAndSWHardeningNeeded";
const MEASUREMENT_AT: usize = 112;
const REPORT_DATA_AT: usize = 368;

fn sample(file: &str) -> Vec<u8> {
    let home =
        std::env::var_os("CARGO_HOME").map_or_else(|| std::env::home_dir().unwrap().join(".cargo"), PathBuf::from);
    let registries = home.join("registry/src").read_dir().unwrap();
    let mut copies = registries.map(|registry| registry.unwrap().path().join("dcap-qvl-0.7.1/sample").join(file));
    copies.find_map(|path| std::fs::read(path).ok()).unwrap_or_else(|| panic!("Cargo has no copy of dcap-qvl 0.7.1"))
}

fn attestation(change: impl FnOnce(&mut Vec<u8>)) -> Attestation {
    let mut quote = sample("sgx_quote");
    change(&mut quote);
    Attestation::new(quote, String::from_utf8(sample("sgx_quote_collateral.json")).unwrap())
}

fn allowing_the_sample() -> EnclavePolicy {
    EnclavePolicy {
        measurements: vec![MEASUREMENT.parse().unwrap()],
        tcb_states: vec![TCB_STATE.into()],
        ..EnclavePolicy::default()
    }
}

/// A software key that claims to be in an enclave.
fn impostor(mesh: &TestFleet) -> Signed<Enrolment> {
    let (key, it) = (SecretKey::from_seed(&[3; 32]), identity(9, Role::Peer, *mesh.fleet.id()));
    let (identity_key, block_key) = (key.public(), key.public());
    let (fleet, node, role, transport_key) = (it.fleet, it.node, it.role, it.transport_key);
    Signed::new(
        Enrolment {
            fleet,
            node,
            role,
            backend: Backend::Sgx,
            addresses: vec![],
            transport_key,
            identity_key,
            block_key,
        },
        &key,
    )
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, words: &str) {
    let reason = result.unwrap_err().to_string();
    assert!(reason.contains(words), "{reason}");
}

#[test]
fn the_real_quote_verifies() {
    let attested = attestation(|_| {}).verify(THEN).unwrap();
    assert_eq!(
        [attested.measurement.to_string(), attested.signer.to_string(), attested.tcb_state.clone()],
        [MEASUREMENT, SIGNER, TCB_STATE]
    );
    let mut its_own_data = [0; 64];
    its_own_data[..13].copy_from_slice(b"Hello, world!");
    assert_eq!(
        (attested.check_binding(&its_own_data), attested.check_policy(&allowing_the_sample())),
        (Ok(()), Ok(()))
    );
}

#[test]
fn a_quote_that_was_made_without_a_certificate_service_is_known_by_its_form() {
    const ENCRYPTED_PLATFORM_ID: u8 = 3;
    let mut quote = sample("sgx_quote");
    assert_eq!(check_certificate_chain(&quote), Ok(()));
    // Two bytes of type and four of size come before the chain.
    let type_at = quote.windows(10).position(|bytes| bytes == b"-----BEGIN").unwrap() - 6;
    assert_eq!(std::mem::replace(&mut quote[type_at], ENCRYPTED_PLATFORM_ID), 5);
    assert_refused(check_certificate_chain(&quote), "libsgx-dcap-default-qpl");
    assert_refused(check_certificate_chain(&[]), "no certificate chain");
}

#[test]
fn a_changed_measurement_is_refused() {
    assert_refused(attestation(|quote| quote[MEASUREMENT_AT] ^= 1).verify(THEN), "does not verify");
    let for_another_build = EnclavePolicy { measurements: vec![Digest([1; 32])], ..allowing_the_sample() };
    assert_refused(attestation(|_| {}).verify(THEN).unwrap().check_policy(&for_another_build), MEASUREMENT);
}

#[test]
fn a_quote_for_other_keys_is_refused_by_the_administrator_and_by_a_third_party() {
    let mesh = TestFleet::of_peers(1, 1);
    let (signed, mut roster, borrowed) = (impostor(&mesh), mesh.fleet.roster().clone(), attestation(|_| {}));
    let request = signed.unchecked();
    let rebound = attestation(|quote| quote[REPORT_DATA_AT..][..64].copy_from_slice(&request.report_data()));
    roster.enclave_policy = allowing_the_sample();
    for (attestation, words) in [(&borrowed, "other keys"), (&rebound, "does not verify")] {
        assert_refused(
            roster.admit(&signed, THEN, |policy| {
                attestation.check_for(request, policy, THEN).map(|_| attestation.digest())
            }),
            words,
        );
    }
    assert_eq!(roster.nodes.len(), 1);

    // A careless administrator lets it in all the same.
    roster.admit(&signed, THEN, |_| Ok(borrowed.digest())).unwrap();
    let generation: &Generation = &roster.nodes[1].generations[0];
    let recheck = |attestation: &Attestation| {
        Attestation::recheck(&encode(attestation), mesh.fleet.id(), &request.node, generation)
    };
    assert_refused(recheck(&borrowed), "other keys");
    assert_refused(recheck(&rebound), "not the one that the roster names");
}

#[test]
fn expired_collateral_is_refused() {
    assert_refused(attestation(|_| {}).verify(Timestamp(THEN.0 + 60 * DAY)), "get fresh collateral");
    assert_refused(attestation(|_| {}).verify(Timestamp(THEN.0 - 60 * DAY)), "does not verify");
}

#[test]
fn a_signer_allows_only_its_product_and_version_on_allowed_platforms() {
    let attested = attestation(|_| {}).verify(THEN).unwrap();
    let by_signer = EnclavePolicy {
        measurements: vec![],
        signers: vec![SIGNER.parse().unwrap()],
        product: 0,
        min_security_version: 0,
        ..allowing_the_sample()
    };
    assert_eq!(attested.check_policy(&by_signer), Ok(()));
    assert_refused(attested.check_policy(&EnclavePolicy { product: 1, ..by_signer.clone() }), "wants product 1");
    assert_refused(
        attested.check_policy(&EnclavePolicy { min_security_version: 1, ..by_signer.clone() }),
        "at version 1 or later",
    );
    assert_refused(
        attested.check_policy(&EnclavePolicy { tcb_states: vec!["UpToDate".into()], ..by_signer }),
        "INTEL-SA-00615",
    );
    assert_refused(attested.check_policy(&EnclavePolicy::default()), "neither");
}

#[test]
fn other_things_than_an_sgx_quote_are_refused() {
    for length in [0, 47, 436, 2000] {
        assert_refused(attestation(|quote| quote.truncate(length)).verify(THEN), "does not verify");
    }
    let tdx = Attestation::new(sample("tdx_quote"), String::from_utf8(sample("tdx_quote_collateral.json")).unwrap());
    assert_refused(tdx.verify(THEN), "TDX");
    assert_refused(Attestation::new(sample("sgx_quote"), "{}".into()).verify(THEN), "collateral is not");
}

#[test]
fn no_roster_lists_sgx_without_an_attestation() {
    let mesh = TestFleet::of_peers(1, 1);
    let mut roster = mesh.fleet.roster().clone();
    roster.nodes[0].generations[0].backend = Backend::Sgx;
    assert_refused(
        custos_evidence::Fleet::open(&encode(&Signed::new(roster, &mesh.fleet_key)), mesh.fleet.id()),
        "attestation",
    );
}
