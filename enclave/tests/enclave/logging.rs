use custos_enclave::{Batch, Enclave, Gate, MAX_SOURCES, Refusal, Reply, Request};
use custos_evidence::block_key::ChainCache;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::header::Flags;
use custos_testkit::{TIME, TestFleet, TestPlatform, name, span};
use serde_bytes::Bytes;

fn one_record(source: &str) -> Batch<'static> {
    Batch { source: name(source), time: TIME, lengths: &[1], data: b"x" }
}

#[test]
fn only_a_start_without_a_stop_is_unclean() {
    let node = &mut TestFleet::of_peers(1, 1).nodes[0];
    let is_unclean =
        |node: &custos_testkit::TestNode| node.header(node.blocks.len() as u64).unchecked().flags.has(Flags::UNCLEAN);
    assert!(!is_unclean(node));
    node.stop();
    assert_eq!(node.enclave.append(one_record("audit")), Err(Refusal::OutOfOrder));
    assert_eq!((node.boot().boot, is_unclean(node)), (2, false));
    assert_eq!((node.boot().boot, is_unclean(node)), (3, true));
    node.log(&[b"x"]);
    assert!(!is_unclean(node));
}

#[test]
fn record_numbers_go_on_from_the_last_durable_block() {
    let node = &mut TestFleet::of_peers(1, 1).nodes[0];
    node.log(&[b"1", b"2"]);
    assert_eq!(node.append("audit", &[b"lost in the crash"]), span(3, 3));
    node.boot();
    assert_eq!(node.append("audit", &[b"3"]), span(3, 3));
}

#[test]
fn with_a_full_disk_the_head_stays_durable_and_says_what_waits() {
    let mut mesh = TestFleet::of_peers(1, 1);
    let enclave = &mut mesh.nodes[0].enclave;
    enclave.append(one_record("audit")).unwrap();
    enclave.commit(Flags::NONE).unwrap();
    enclave.append(one_record("audit")).unwrap();
    assert_eq!(enclave.commit(Flags::NONE).unwrap_err(), Refusal::OutOfOrder);
    assert_eq!(enclave.reseal().unwrap_err(), Refusal::OutOfOrder);

    for (number, pending) in [(1, 2), (2, 1)] {
        let head = enclave.sign_head([0; 16], TIME).unwrap();
        let head = head.verify(&mesh.fleet, &mut ChainCache::default()).unwrap();
        assert_eq!((head.header.number, head.pending), (number, pending));
        assert_eq!(enclave.confirm().is_ok(), number == 1);
    }
}

#[test]
fn an_idle_logger_commits_no_empty_block() {
    assert_eq!(TestFleet::of_peers(1, 1).nodes[0].enclave.commit(Flags::NONE).unwrap_err(), Refusal::OutOfOrder);
}

#[test]
fn sources_have_a_limit_that_spares_those_in_use() {
    let node = &mut TestFleet::of_peers(1, 1).nodes[0];
    (0..MAX_SOURCES).for_each(|index| assert!(node.enclave.append(one_record(&format!("s{index}"))).is_ok()));
    assert_eq!(node.enclave.append(one_record("one-more")), Err(Refusal::TooManySources));
    assert_eq!(node.enclave.append(one_record("s7")), Ok(span(2, 2)));
}

#[test]
fn the_byte_interface_refuses_damaged_state_and_then_opens_good_state() {
    let sealed = TestFleet::of_peers(1, 1).nodes[0].sealed.clone();
    let mut enclave = Enclave::new(TestPlatform(fastrand::Rng::with_seed(0)));
    let mut start = |sealed: &[u8]| {
        let reply = enclave.call_encoded(&encode(&Request::Start { sealed: Bytes::new(sealed) }));
        decode::<Result<Reply, Refusal>>(&reply).unwrap()
    };
    assert_eq!(start(&sealed[1..]).unwrap_err(), Refusal::CannotUnseal);
    assert!(matches!(start(&sealed), Ok(Reply::Start(started)) if started.boot == 2));
    assert_eq!(start(&sealed).unwrap_err(), Refusal::OutOfOrder);
}
