//! Development tasks: `cargo xtask <task>`.

mod bench;
mod capture_test;
mod enclave;
mod enclave_test;
mod fuzz;
mod gateway_test;
mod guest_network;
mod guides_test;
mod install_test;
mod instructions;
mod intrusion;
mod isolated;
mod package;
mod peers;
mod release_check;
mod released;
mod servers;
mod system_test;
mod tools;
mod vm_host;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

const USAGE: &str = "\
Usage: cargo xtask <task>

  demo [FILE]           Build custos-admin and run its demo
  package [REVISION]    Build .deb packages in target/debian, from CUSTOS_BIN_DIR if that is set
  dist CPU [REVISION]   Build .deb and .rpm packages and an OCI image in target/dist/CPU, for x86_64 or aarch64 and
                        any glibc from 2.28 on
  system-test [quick]   Install the packages in a Debian guest, and test them beside systemd and auditd
  capture-test          Test custos-capture in that guest's kernel, beside auditd and without it
  gateway-test          Test custos-gateway with real Git and rclone, before nginx and rclone
  release-check [PART...]
                        Run the long checks, or those named: upgrade (a running fleet, from the released commit),
                        index (damage to each of its pages), erasure (old keys in a release build's memory),
                        long (a gigabyte of log, and the paper's figures), servers (rsyslog, OpenSearch and MinIO),
                        intrusion (an intruder's way through three guests), capture (capture-test),
                        gateway (gateway-test), install (what dist builds, SELinux, the chart and the role),
                        guides (each command of docs/guides) and system (the whole system test)
  chaos [SECONDS [SEED [lot|first-come|changing]]]
                        Run ten nodes through faults and attacks, in namespaces of their own [default: 600, lot]
  bench                 Measure Custos beside rsyslog, syslog-ng and journald, and 100 nodes: about 25 minutes
  measure NAME          Run one of the benchmarks that docs/performance.md lists
  fuzz [SECONDS [TARGET]]
                        Fuzz each parser, or one, for so long [default: 180]
  enclave --key FILE    Build and sign the SGX enclave with this RSA key, and print its measurement
  enclave-check         Compile the enclave, and fail if it has an instruction that SGX forbids. Needs no SDK
  enclave-test          Test a real enclave, alone and in a mesh

`enclave` and `enclave-test` read SGX_SDK (default /opt/intel/sgxsdk), SGX_MODE (HW or SIM; default HW) and
SGX_DEBUG (1 for a debug enclave).";

fn main() -> ExitCode {
    match run(&std::env::args_os().skip(1).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run(arguments: &[OsString]) -> Result<()> {
    match (arguments.first().and_then(|task| task.to_str()), arguments.get(1..).unwrap_or_default()) {
        (Some("demo"), rest) => Err(tools::cargo()
            .args(["run", "--locked", "--bin", "custos-admin", "--", "demo"])
            .args(rest)
            .exec()
            .into()),
        (Some("enclave"), [flag, key]) if flag == "--key" => {
            let dir = std::env::var_os("CUSTOS_ENCLAVE_DIR").map_or(tools::root().join("target/enclave"), Into::into);
            enclave::build(&enclave::Sdk::find()?, Path::new(key), &dir)?;
            eprintln!("Next: cargo build --release --package custos-node --features sgx");
            Ok(())
        }
        (Some("package"), revision @ ([] | [_])) => {
            package::build(&revision_in(revision), package::SMALL, &tools::target().join("debian"))?
                .iter()
                .for_each(|path| println!("{}", path.display()));
            Ok(())
        }
        (Some("dist"), [cpu, revision @ ..]) if revision.len() <= 1 => {
            let architecture = package::Architecture::named(&cpu.to_string_lossy())?;
            println!("{}", package::build_for_all(architecture, &revision_in(revision))?.display());
            Ok(())
        }
        (Some("chaos"), rest) if rest.len() <= 3 => {
            let placement = rest.get(2).map_or("lot".into(), |placement| placement.to_string_lossy());
            isolated::chaos(number(rest.first(), 600)?, number(rest.get(1), std::process::id().into())?, &placement)
        }
        (Some("fuzz"), rest) if rest.len() <= 2 => fuzz::run(number(rest.first(), 180)?, rest.get(1)),
        (Some("measure"), [name]) if name == "rules" => system_test::measure_rules(),
        (Some("measure"), [name]) if name == "capture" => capture_test::measure(),
        (Some("measure"), [name]) if name == "gateway" => gateway_test::measure(),
        (Some("gateway-test"), []) => gateway_test::run(),
        (Some("capture-test"), []) => capture_test::run(),
        (Some("measure"), [name]) => isolated::measure(&name.to_string_lossy()),
        (Some("release-check"), parts) => release_check::run(parts),
        (Some("bench"), []) => bench::run(),
        (Some("system-test"), []) => system_test::run(),
        (Some("system-test"), [mode]) if mode == "quick" => system_test::run_quickly(),
        (Some("enclave-check"), []) => enclave::compile(enclave::Mode::Hardware).map(drop),
        (Some("enclave-test"), []) => enclave_test::run(&enclave::Sdk::find()?),
        (Some("help" | "--help" | "-h"), _) => {
            println!("{USAGE}");
            Ok(())
        }
        _ => bail!("that is no task, or it lacks an argument.\n\n{USAGE}"),
    }
}

fn revision_in(arguments: &[OsString]) -> String {
    arguments.first().map_or("1".into(), |revision| revision.to_string_lossy().into())
}

fn number(argument: Option<&OsString>, default: u64) -> Result<u64> {
    argument.map_or(Ok(default), |it| {
        it.to_string_lossy().parse().with_context(|| format!("{} is no whole number", it.display()))
    })
}
