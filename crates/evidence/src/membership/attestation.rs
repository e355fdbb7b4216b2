//! DCAP quotes: Intel's word that a node's keys were made inside a certain enclave.
//!
//! A quote and its collateral take about 19 KB, which is too much for a roster that every node and enclave holds. The
//! roster has their digest, and a bundle carries those of the one node that it is about.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use dcap_qvl::QuoteCollateralV3;
use dcap_qvl::quote::{Quote, Report};
use serde::{Deserialize, Serialize};

use crate::encoding::{Version, decode_versioned, encode};
use crate::enrolment::{Enrolment, report_data};
use crate::roster::{EnclavePolicy, Generation};
use crate::{Digest, Error, NodeId, Timestamp};

pub const MAX_ATTESTATION_BYTES: usize = 2 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attestation {
    version: Version<1>,
    #[serde(with = "serde_bytes")]
    quote: Vec<u8>,
    /// Intel's certificates, revocation lists and TCB tables, as JSON.
    collateral: String,
}

/// What a quote that verifies says. It is never of a debug enclave.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attested {
    pub measurement: Digest,
    pub signer: Digest,
    pub product: u16,
    pub security_version: u16,
    pub tcb_state: String,
    pub advisories: Vec<String>,
    pub report_data: [u8; 64],
}

impl Attestation {
    pub fn new(quote: Vec<u8>, collateral: String) -> Self {
        Self { version: Version, quote, collateral }
    }

    pub fn digest(&self) -> Digest {
        Digest::tagged("custos/attestation", &encode(self))
    }

    /// Checks the quote up to Intel's root certificate, with the collateral as it stood at `time`.
    pub fn verify(&self, time: Timestamp) -> Result<Attested, Error> {
        if self.quote.len() + self.collateral.len() > MAX_ATTESTATION_BYTES - 16 {
            return Err(Error::TooLarge(MAX_ATTESTATION_BYTES));
        }
        let collateral = parse_collateral(&self.collateral)?;
        let verified = dcap_qvl::verify::verify(&self.quote, &collateral, time.0 / 1_000_000).map_err(|error| {
            let reason = format!("{error:#}");
            let cure = if reason.to_lowercase().contains("expired") { "; get fresh collateral" } else { "" };
            Error::invalid(format!("its quote does not verify: {reason}{cure}"))
        })?;
        let Report::SgxEnclave(report) = verified.report else {
            return Err(Error::invalid("its quote is of a TDX guest, not of an SGX enclave"));
        };
        Ok(Attested {
            measurement: Digest(report.mr_enclave),
            signer: Digest(report.mr_signer),
            product: report.isv_prod_id,
            security_version: report.isv_svn,
            tcb_state: verified.status,
            advisories: verified.advisory_ids,
            report_data: report.report_data,
        })
    }

    /// What the administrator does before enrolling the node that `request` describes.
    pub fn check_for(&self, request: &Enrolment, policy: &EnclavePolicy, now: Timestamp) -> Result<Attested, Error> {
        let attested = self.verify(now)?;
        attested.check_binding(&request.report_data())?;
        attested.check_policy(policy).map(|()| attested)
    }

    /// What a third party does: checks that `encoded` is the attestation that the roster names for `node`, that it
    /// held when the node was enrolled, and that it is for the roster's keys.
    pub fn recheck(encoded: &[u8], fleet: &Digest, node: &NodeId, generation: &Generation) -> Result<Attested, Error> {
        let attestation: Self = decode_versioned(encoded)?;
        if generation.attestation != Some(attestation.digest()) {
            return Err(Error::invalid("its attestation is not the one that the roster names"));
        }
        let attested = attestation.verify(generation.enrolled)?;
        attested.check_binding(&report_data(fleet, node, &generation.identity_key, &generation.block_key))?;
        Ok(attested)
    }
}

impl Attested {
    pub fn check_binding(&self, expected: &[u8; 64]) -> Result<(), Error> {
        (self.report_data == *expected).then_some(()).ok_or_else(|| Error::invalid("its quote is for other keys"))
    }

    pub fn check_policy(&self, policy: &EnclavePolicy) -> Result<(), Error> {
        let Self { measurement, signer, product, security_version, tcb_state, .. } = self;
        if !policy.measurements.contains(measurement) {
            if !policy.signers.contains(signer) {
                return Err(Error::invalid(format!(
                    "the fleet allows neither its enclave's measurement, {measurement}, nor its signer, {signer}; \
                     see `custos-admin sgx-policy`"
                )));
            }
            if *product != policy.product || *security_version < policy.min_security_version {
                return Err(Error::invalid(format!(
                    "its enclave is product {product} at security version {security_version}, and the fleet wants \
                     product {} at version {} or later; upgrade the node",
                    policy.product, policy.min_security_version
                )));
            }
        }
        if !policy.tcb_states.contains(tcb_state) {
            return Err(Error::invalid(format!(
                "its platform's TCB state is {tcb_state} ({}), which the fleet does not allow; update its firmware, or \
                 see `custos-admin sgx-policy`",
                self.advisories.join(", ")
            )));
        }
        Ok(())
    }
}

/// Without a certificate service, Intel's library still makes a quote, but one that nobody can verify.
pub fn check_certificate_chain(quote: &[u8]) -> Result<(), Error> {
    let has_chain = Quote::parse(quote).is_ok_and(|quote| quote.raw_cert_chain().is_ok_and(|chain| !chain.is_empty()));
    has_chain.then_some(()).ok_or_else(|| {
        Error::invalid(
            "the quote has no certificate chain, so it could never be enrolled; install libsgx-dcap-default-qpl, and name \
             a certificate service that knows this platform in /etc/sgx_default_qcnl.conf",
        )
    })
}

/// Checks only the form, for collateral that may turn out not to be needed.
pub fn check_collateral(json: &str) -> Result<(), Error> {
    parse_collateral(json).map(drop)
}

fn parse_collateral(json: &str) -> Result<QuoteCollateralV3, Error> {
    serde_json::from_str(json)
        .map_err(|error| Error::invalid(format!("the collateral is not the JSON that dcap-qvl reads: {error}")))
}
