//! The numbers that the plugin gives its records, whichever way they go to the node.

#[derive(Clone, Copy)]
pub(super) struct Numbering {
    pub(super) run: u64,
    /// What turns the plugin's own count of a record into its number in the spool.
    pub(super) shift: u64,
}
