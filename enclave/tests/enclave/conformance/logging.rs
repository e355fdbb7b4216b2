use custos_enclave::{Batch, MAX_SOURCES, Refusal};
use custos_evidence::block_key::ChainCache;
use custos_evidence::header::Flags;
use custos_testkit::{TIME, name, span};
use serde_bytes::Bytes;

use super::{LOAD, peers};

fn one_record(source: &str) -> Batch<'static> {
    Batch { source: name(source), time: TIME, lengths: &[1], data: b"x" }
}

#[test]
fn only_a_start_without_a_stop_is_unclean() {
    let node = &mut peers(1, 1).nodes[0];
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
fn the_host_cannot_flag_an_ordinary_block_as_doubtful() {
    let node = &mut peers(1, 1).nodes[0];
    node.append("audit", &[b"x"]);
    assert_eq!(node.commit(Flags::RECOVERED.with(Flags::UNCLEAN, true)).unchecked().flags, Flags::NONE);
}

#[test]
fn record_numbers_go_on_from_the_last_durable_block() {
    let node = &mut peers(1, 1).nodes[0];
    node.log(&[b"1", b"2"]);
    assert_eq!(node.append("audit", &[b"lost in the crash"]), span(3, 3));
    node.boot();
    assert_eq!(node.append("audit", &[b"3"]), span(3, 3));
}

#[test]
fn with_a_full_disk_the_head_stays_durable_and_says_what_waits() {
    let mut mesh = peers(1, 1);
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
    assert_eq!(peers(1, 1).nodes[0].enclave.commit(Flags::NONE).unwrap_err(), Refusal::OutOfOrder);
}

#[test]
fn sources_have_a_limit_that_spares_those_in_use() {
    let node = &mut peers(1, 1).nodes[0];
    (0..MAX_SOURCES).for_each(|index| assert!(node.enclave.append(one_record(&format!("s{index}"))).is_ok()));
    assert_eq!(node.enclave.append(one_record("one-more")), Err(Refusal::TooManySources));
    assert_eq!(node.enclave.append(one_record("s7")), Ok(span(2, 2)));
}

#[test]
fn damaged_state_is_refused_and_good_state_opens_once() {
    let (sealed, mut enclave) = (peers(1, 1).nodes[0].sealed.clone(), LOAD(0));
    assert_eq!(enclave.progress(), Err(Refusal::OutOfOrder));
    // The first 560 bytes of an SGX seal are its header, with the lengths that a host could lie about.
    for place in [0, 8, 512, 515, 528, 531, 550, sealed.len() - 1] {
        let mut damaged = sealed.clone();
        damaged[place] ^= 0x40;
        assert_eq!(enclave.start(Bytes::new(&damaged)).unwrap_err(), Refusal::CannotUnseal, "byte {place}");
        assert_eq!(enclave.start(Bytes::new(&sealed[..place])).unwrap_err(), Refusal::CannotUnseal, "cut at {place}");
    }
    assert_eq!(enclave.start(Bytes::new(&sealed)).unwrap().boot, 2);
    assert_eq!(enclave.start(Bytes::new(&sealed)).unwrap_err(), Refusal::OutOfOrder);
}
