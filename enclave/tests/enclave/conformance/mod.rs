//! What every back end must do. The module that includes this one names the way in as `LOAD`.

mod audits;
mod encryption;
mod logging;
mod lots;
mod size;

use custos_evidence::roster::{Parameters, Role};
use custos_testkit::TestFleet;

use super::LOAD;

fn peers(count: usize, replicas: u32) -> TestFleet {
    TestFleet::loaded(LOAD, &vec![Role::Peer; count], Parameters { replicas, ..Parameters::default() })
}
