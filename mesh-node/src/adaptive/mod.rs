//! Adaptive auditing: a vital sign loads the full audit rules, and quiet takes them away again.
//!
//! Changing rules takes a privilege that the daemon must not have, so a helper does it. All that the daemon can tell
//! the helper is that it saw a sign. So whoever takes the daemon can neither choose a rule nor have one removed.

mod auditctl;
mod helper;
mod link;
mod reports;
mod rule_file;
mod suppression;
mod switchboard;

use custos_sources::vitals::Sign;
pub(crate) use helper::{Options, run};
pub(crate) use link::{AdaptiveStatus, Link, Settings};
use serde::{Deserialize, Serialize};

const DEFAULT_RUN_DIR: &str = "/run/custos-adaptive";
const SOCKET_FILE: &str = "socket";
const MAX_LINE_BYTES: u64 = 16 << 10;

/// From the daemon, a line of JSON each.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Told {
    Sign(Sign),
    /// The reports up to this one are committed.
    Sealed(u64),
}

/// From the helper, likewise. Whatever was not confirmed comes again on the next connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Report {
    version: u32,
    /// Rising. A report without one only says how things stand, and is not sealed.
    id: Option<u64>,
    time: String,
    rules: Level,
    cause: String,
    error: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Level {
    Baseline,
    Full,
}

impl Level {
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Full { "full" } else { "baseline" }
    }
}
