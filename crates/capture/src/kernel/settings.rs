//! The settings and the rules, as `bpf/shared.h` has them.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::maps::lpm_trie::Key;
use aya::maps::{HashMap, LpmTrie, MapData};

use crate::config::{Calls, Config, Pattern, RULE_BYTES, number_of};

const CALLS_FOR_EACH_ABI: usize = 1024;
const RING_OPERATIONS: usize = 128;
pub(super) type Settings = [u8; 8 + 2 * RING_OPERATIONS + 2 * CALLS_FOR_EACH_ABI];

const RECORD: u8 = 1;
/// What the programs must know of some calls, listed or not.
const TREATMENTS: [(u8, &str); 4] = [
    (1 << 1, "execve execveat"),
    (1 << 2, "exit exit_group"),
    (1 << 3, "write pwrite64"),
    (1 << 4, "writev pwritev pwritev2"),
];

/// Operations of io_uring by their numbers, and the calls that do the same. Any other counts as `io_uring_enter`.
const RING_CALLS: [(&[usize], &str); 24] = [
    (&[1, 60], "readv"),
    (&[2, 61], "writev"),
    (&[3], "fsync"),
    (&[4, 22, 49], "read"),
    (&[5, 23], "write"),
    (&[9, 48], "sendmsg"),
    (&[10], "recvmsg"),
    (&[13], "accept4"),
    (&[16], "connect"),
    (&[17], "fallocate"),
    (&[18, 28], "openat"),
    (&[19], "close"),
    (&[21], "statx"),
    (&[26, 47], "sendto"),
    (&[27], "recvfrom"),
    (&[30], "splice"),
    (&[35], "renameat"),
    (&[36], "unlinkat"),
    (&[37], "mkdirat"),
    (&[38], "symlinkat"),
    (&[39], "linkat"),
    (&[45], "socket"),
    (&[55], "ftruncate"),
    (&[56], "bind"),
];

const IGNORED: u8 = 1;
const WANTED: u8 = 2;

pub(super) fn encode(config: &Config, calls: &Calls, version: u32) -> Result<Settings> {
    let (ignore, only) = (&config.ignore, &config.only);
    let options = [
        !config.logs.is_empty(),
        config.network,
        ignore.paths.len() + only.paths.len() > 0,
        !only.paths.is_empty(),
        ignore.users.len() + only.users.len() > 0,
        !only.users.is_empty(),
        ignore.cgroups.len() + only.cgroups.len() > 0,
        !only.cgroups.is_empty(),
    ];
    let options = options.iter().rev().fold(0u16, |bits, is_set| bits << 1 | u16::from(*is_set));
    let number = |name: &str| (number_of(name).unwrap_or(0) as u16).to_ne_bytes();
    let ring_call = |operation: usize| {
        let known = RING_CALLS.iter().find(|(operations, _)| operations.contains(&operation));
        number(known.map_or("io_uring_enter", |(_, name)| name))
    };
    let mut treatments = [0; 2 * CALLS_FOR_EACH_ABI];
    let fixed = TREATMENTS.map(|(treatment, names)| (treatment, Calls::of(names)));
    for (treatment, calls) in fixed.iter().map(|(treatment, calls)| (*treatment, calls)).chain([(RECORD, calls)]) {
        let indexes = calls.numbers().chain(calls.numbers_for_32_bits().map(|number| CALLS_FOR_EACH_ABI + number));
        indexes.for_each(|index| treatments[index] |= treatment);
    }
    let ring_calls = Vec::from_iter((0..RING_OPERATIONS).flat_map(ring_call));
    let fields = [&version.to_ne_bytes()[..], &options.to_ne_bytes(), &number("execve"), &ring_calls, &treatments];
    Ok(fields.concat().as_slice().try_into()?)
}

/// The new rules go in before the old ones leave, so one that stays never lapses.
pub(super) fn set_names(
    trie: &mut LpmTrie<MapData, [u8; RULE_BYTES], u8>,
    ignored: &[Pattern],
    wanted: &[Pattern],
) -> Result<()> {
    let mut rules = BTreeMap::new();
    for (patterns, verdict) in [(ignored, IGNORED), (wanted, WANTED)] {
        for prefix in patterns.iter().flat_map(Pattern::prefixes) {
            let text = std::array::from_fn(|index| prefix.as_bytes().get(index).copied().unwrap_or(0));
            rules.insert((prefix.len() as u32 * 8, text), verdict);
        }
    }
    rules.iter().try_for_each(|((bits, text), verdict)| trie.insert(&Key::new(*bits, *text), verdict, 0))?;
    let present = trie.keys().collect::<Result<Vec<_>, _>>()?;
    let mut stale = present.iter().filter(|key| !rules.contains_key(&(key.prefix_len(), key.data())));
    Ok(stale.try_for_each(|key| trie.remove(key))?)
}

pub(super) fn set_users(users: &mut HashMap<MapData, u32, u8>, config: &Config) -> Result<()> {
    let ignored = config.ignore.users.iter().map(|user| (*user, IGNORED));
    let rules = BTreeMap::from_iter(ignored.chain(config.only.users.iter().map(|user| (*user, WANTED))));
    rules.iter().try_for_each(|(user, verdict)| users.insert(user, verdict, 0))?;
    let present = users.keys().collect::<Result<Vec<_>, _>>()?;
    Ok(present.iter().filter(|user| !rules.contains_key(user)).try_for_each(|user| users.remove(user))?)
}
