//! Running the commands and daemons, and what goes wrong on a host.

pub(crate) mod bad_input;
pub(crate) mod commands;
pub(crate) mod damage;
pub(crate) mod demo;
pub(crate) mod erasure;
pub(crate) mod monitoring;
pub(crate) mod page;
pub(crate) mod power_loss;
pub(crate) mod restarts;
pub(crate) mod restore;
pub(crate) mod sgx;
