//! Running the commands and daemons, and what goes wrong on a host.

pub(crate) mod bad_input;
pub(crate) mod commands;
mod coverage;
pub(crate) mod damage;
mod day_two;
pub(crate) mod demo;
mod doctor;
pub(crate) mod erasure;
pub(crate) mod monitoring;
pub(crate) mod page;
pub(crate) mod power_loss;
pub(crate) mod restarts;
pub(crate) mod restore;
pub(crate) mod sgx;
