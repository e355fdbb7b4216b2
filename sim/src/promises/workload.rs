//! What the hosts do all through a storm.

use std::time::Duration;

use custos_protocol::replication::{Share, Storage};

use crate::world::{World, seconds};

pub(super) const STORM: Duration = Duration::from_secs(200);

pub(super) const LONGEST_TROUBLE_S: u64 = 70;

/// Starts a host, which logs until the storm is over. One in four keeps little of its own log.
pub(super) fn put_to_work(world: &mut World, host: usize) {
    if world.random.u8(..4) == 0 {
        world.hosts[host].storage = Storage { own_copy: Some(Share::Bytes(20 << 10)), ..Storage::default() };
    }
    world.every(seconds(7), move |world| {
        if world.now < STORM + seconds(LONGEST_TROUBLE_S) {
            let record = format!("n{host} at {:?}\n", world.now);
            world.log(host, record.as_bytes());
        }
    });
    world.start(host);
}
