//! A fuzz target for each parser that takes outside input, with seeds that the project's own code makes.
//!
//! A fuzzer cannot forge a signature or a checksum. So most targets sign or frame their input themselves, as a member
//! that root has taken could, and the code behind the check is reached too.

#![allow(clippy::unwrap_used, reason = "a panic is how a fuzzer reports")]

mod evidence;
mod files;
mod hosts;
mod messages;
mod text;

pub struct Target {
    pub name: &'static str,
    /// Panics on a finding. Says whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($module:ident::$run:ident, $seeds:ident;)*) => {
        pub const TARGETS: &[Target] = &[$(Target { name: stringify!($run), run: $module::$run, seeds: $module::$seeds }),*];
    };
}

targets! {
    evidence::roster, rosters;
    evidence::terms, all_terms;
    evidence::block, blocks;
    evidence::encrypted, encrypted_blocks;
    evidence::bundle, bundles;
    evidence::proof, proofs;
    evidence::excerpt, excerpts;
    hosts::pass, passes;
    hosts::change, changes;
    messages::wire, messages;
    messages::enclave, calls;
    files::segment, segments;
    files::state, states;
    files::spool, spools;
    files::ring, rings;
    text::signs, signed_records;
    text::syslog, syslog_streams;
    text::journal, journal_exports;
    text::audit, audit_records;
    text::fields, audit_lines;
    text::config, configs;
    text::typed, typed_values;
}

#[cfg(test)]
mod tests {
    use super::TARGETS;

    #[test]
    fn every_seed_is_accepted_and_no_simple_change_to_one_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        for target in TARGETS {
            let seeds = (target.seeds)();
            assert!(!seeds.is_empty(), "{}", target.name);
            for (index, seed) in seeds.into_iter().enumerate() {
                assert!((target.run)(&seed), "seed {index} of {} is refused", target.name);
                for _ in 0..20 {
                    let (mut changed, place) = (seed.clone(), random.usize(..seed.len()));
                    changed[place] = random.u8(..);
                    (target.run)(&changed);
                    (target.run)(&seed[..place]);
                }
            }
        }
    }
}
