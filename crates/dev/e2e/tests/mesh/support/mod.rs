//! What the tests are made with.

pub(crate) mod harness;
pub(crate) mod intruder;
pub(crate) mod passing_hosts;
pub(crate) mod past;
pub(crate) mod taken_node;
pub(crate) mod web_server;
