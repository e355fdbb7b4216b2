//! What the commands share of their host, by job.

pub mod cli;
pub mod fleet;
pub mod monitoring;
pub mod os;

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, anyhow};
use custos_evidence::Timestamp;
use ring::rand::{SecureRandom, SystemRandom};

/// Where the administrator's folder is unless `--dir` says otherwise.
pub const DEFAULT_ADMIN_DIR: &str = "/var/lib/custos-admin";
/// In the administrator's folder: the key with which `custos-reconstruct` connects and seals bundles.
pub const READER_KEY_FILE: &str = "reader.key";

/// The wall clock. Only statements use it; every timer runs on the monotonic clock.
pub fn now() -> Timestamp {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().into()
}

pub fn fill_random(bytes: &mut [u8]) -> Result<()> {
    SystemRandom::new().fill(bytes).map_err(|_| anyhow!("the kernel gave no random bytes"))
}

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    fill_random(&mut bytes)?;
    Ok(bytes)
}
