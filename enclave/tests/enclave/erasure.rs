//! What the enclave's own fields keep of erased keys. `crates/dev/e2e` searches a whole daemon.

use custos_enclave::{Batch, Enclave, Gate, Sealed};
use custos_evidence::Digest;
use custos_evidence::header::Flags;
use custos_testkit::seeds::OpenState;
use custos_testkit::{TIME, TestFleet, TestPlatform, memory, name};
use serde_bytes::Bytes;

#[test]
fn no_field_keeps_a_key_from_which_a_past_period_follows() {
    let opened = |sealed: &[u8]| OpenState::decode(&Sealed::split(sealed).0[size_of::<Digest>()..]);
    let first = TestFleet::of_peers(1, 1).nodes.remove(0).sealed;
    let mut enclave = Box::new(Enclave::new(TestPlatform(fastrand::Rng::with_seed(1))));
    enclave.start(Bytes::new(&first)).unwrap();
    let start = &raw const *enclave as u64;
    let fields = start..start + size_of_val(&*enclave) as u64;
    // From period 4,032 on there is no next group to prepare, and at 4,096 two levels change.
    for period in 3..=4097 {
        enclave.append(Batch { source: name("audit"), time: TIME, lengths: &[1], data: b"x" }).unwrap();
        let sealed = enclave.commit(Flags::NONE).unwrap().sealed;
        enclave.confirm().unwrap();
        if [3, 64, 65, 4032, 4033, 4096, 4097].contains(&period) {
            let (fields, current) = ([memory::read(std::process::id(), fields.clone())], opened(&sealed));
            assert_eq!(current.period, period);
            assert!(!memory::search(&fields, &[("its key".into(), current.leaf)]).is_empty());
            let erased = opened(&first).erased_by(&current);
            memory::assert_absent(&fields, &erased[erased.len().saturating_sub(1000)..]);
        }
    }
}
