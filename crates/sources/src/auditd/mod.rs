//! auditd's records, by way of a spool on disk.
//!
//! auditd starts the plugin long before the daemon, and keeps it running through the daemon's restarts. So the plugin
//! only ever writes the spool, and the daemon only ever reads it. The plugin numbers every record that it gets, and
//! a jump in those numbers is the count of what was dropped, whatever the reason.
//!
//! While both run, the daemon also gets each record over a socket, and by those numbers takes whichever comes first.

mod direct;
mod kernel;
mod numbering;
mod overflow;
mod plugin;
mod position;
mod reader;
pub(crate) mod serials;
pub(crate) mod spool;
mod sweeper;
mod writer;

use std::path::Path;

pub use kernel::{KernelAudit, KernelWatch, Probe, leave_kernel_unwatched, read_kernel_watch, watch_kernel};
pub use plugin::{PluginHost, run_plugin};
pub(crate) use reader::SpoolReader;
pub use spool::is_plugin_running;

use crate::Remark;

/// There is one spool, so the position under this key belongs to whichever source reads it.
pub const POSITION_KEY: &[u8] = position::KEY;
/// Marks the rules that adaptive auditing loads and removes.
pub const ADAPTIVE_KEY: &str = "custos-adaptive";
pub const DEFAULT_SPOOL_BYTES: u64 = 256 << 20;

pub(crate) fn check(spool: &Path) -> Vec<Remark> {
    vec![if is_plugin_running(spool) {
        Remark::Fact("the plugin is running".into())
    } else {
        Remark::Warning(NO_PLUGIN.into())
    }]
}

const NO_PLUGIN: &str = "the plugin is not running; check that auditd runs and that its plugins.d/custos.conf is \
                         active, then run `auditctl --signal HUP`";
