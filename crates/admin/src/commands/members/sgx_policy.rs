//! `custos-admin sgx-policy`.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use custos_evidence::Digest;
use custos_evidence::roster::EnclavePolicy;
use custos_host::cli::terminal::{self, list};

use crate::commands::signing::{KeyOption, change_roster};
use crate::folder::Folder;

/// Intel's names, without `Revoked`.
const TCB_STATES: [&str; 6] = [
    "UpToDate",
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("enclaves").multiple(true))]
pub(crate) struct Options {
    /// Allow this build of the enclave (MRENCLAVE). May be repeated
    #[arg(long = "measurement", value_name = "HEX", group = "enclaves")]
    measurements: Vec<Digest>,
    /// Allow every build of the enclave that this key signed (MRSIGNER). May be repeated
    #[arg(long = "signer", value_name = "HEX", group = "enclaves")]
    signers: Vec<Digest>,
    /// The lowest security version (ISVSVN) allowed under a signer [default: 1]
    #[arg(long, value_name = "N", requires = "signers")]
    min_security_version: Option<u16>,
    /// Allow platforms in this state as well as UpToDate. May be repeated
    #[arg(long = "tcb-state", value_name = "STATE", requires = "enclaves", ignore_case = true, value_parser = tcb_state_parser())]
    tcb_states: Vec<String>,
    #[command(flatten)]
    key: KeyOption,
}

pub(crate) fn run(folder: &Folder, options: Options) -> Result<()> {
    let Options { measurements, signers, min_security_version, tcb_states, key } = options;
    folder.config()?;
    if !measurements.is_empty() || !signers.is_empty() {
        let default = EnclavePolicy::default();
        let policy = EnclavePolicy {
            measurements: sorted(measurements),
            signers: sorted(signers),
            min_security_version: min_security_version.unwrap_or(default.min_security_version),
            tcb_states: sorted([default.tcb_states, tcb_states].concat()),
            ..default
        };
        let mut earlier = EnclavePolicy::default();
        let changed = change_roster(folder, key.to("sgx-policy"), |roster| {
            earlier = std::mem::replace(&mut roster.enclave_policy, policy);
            Ok(())
        })?;
        if let Some(signed) = changed {
            let roster = signed.fleet.roster();
            terminal::note(format_args!(
                "Signed roster version {}. It replaces this policy:\n{}\n",
                roster.version,
                describe(&earlier)
            ));
            if roster.enclave_policy.min_security_version < earlier.min_security_version
                && !roster.enclave_policy.signers.is_empty()
            {
                terminal::note(
                    "Warning: older enclaves may enrol again. Repeat this with --min-security-version to keep them out.",
                );
            }
        }
    }
    terminal::print(describe(&folder.roster()?.fleet.roster().enclave_policy))
}

fn describe(policy: &EnclavePolicy) -> String {
    if policy.measurements.is_empty() && policy.signers.is_empty() {
        return "No SGX enclave may enrol yet. Allow one with --measurement or --signer.".into();
    }
    let measurements = policy.measurements.iter().map(|measurement| format!("Measurement  {measurement}\n"));
    let signers = policy
        .signers
        .iter()
        .map(|signer| format!("Signer       {signer}, from security version {}\n", policy.min_security_version));
    format!("{}TCB states   {}", measurements.chain(signers).collect::<String>(), list(&policy.tcb_states, usize::MAX))
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort_unstable();
    items.dedup();
    items
}

fn tcb_state_parser() -> impl TypedValueParser<Value = String> {
    let spell = |typed: String| {
        TCB_STATES.iter().find(|state| state.eq_ignore_ascii_case(&typed)).map_or(typed, |state| (*state).into())
    };
    PossibleValuesParser::new(TCB_STATES).map(spell)
}
