//! `cargo xtask bench`: Custos beside the tools that operators have now.

use anyhow::Result;

use crate::isolated;

/// In the order of the table in `docs/performance.md`.
const BENCHMARKS: [&str; 5] = ["enclave", "peers", "hundred", "footprint", "receipts"];

pub(crate) fn run() -> Result<()> {
    BENCHMARKS.into_iter().try_for_each(isolated::measure)
}
