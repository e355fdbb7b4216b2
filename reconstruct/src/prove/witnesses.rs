//! How far a proof goes past its last record, to take in the receipts of witnesses.

use custos_evidence::audit::MAX_PAGE_BLOCKS;

/// Each witness and each header on the way to its receipt adds some hundred bytes.
pub(super) const MAX_WITNESSES: usize = 3;
const MAX_LATER_HEADERS: usize = 16;

/// With the receipts of so many `witnesses`, and so many `later_headers`, is one more header worth its room?
pub(super) fn reaches_further(witnesses: usize, later_headers: usize) -> bool {
    // The first witness is worth a larger proof, and no receipt covers more than a page.
    let reach = if witnesses == 0 { MAX_PAGE_BLOCKS } else { MAX_LATER_HEADERS };
    witnesses < MAX_WITNESSES && later_headers < reach
}
