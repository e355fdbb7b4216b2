use custos_evidence::Error;
use custos_evidence::block::{Block, VerifiedBlock, compress, decompress};
use custos_evidence::block_key::ChainCache;
use custos_evidence::body::MAX_BODY_BYTES;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::header::Flags;
use custos_testkit::{TestFleet, name, span};

fn verify(mesh: &TestFleet, block: &[u8], number: u64) -> Result<VerifiedBlock, Error> {
    VerifiedBlock::verify(block, &mesh.nodes[0].id, number, &mesh.fleet, &mut ChainCache::default())
}

pub(crate) fn with_body(block: &[u8], change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let block: Block<'_> = decode(block).unwrap();
    let mut body = decompress(block.compressed_body, MAX_BODY_BYTES).unwrap();
    change(&mut body);
    encode(&Block { header: block.header, compressed_body: &compress(&body).unwrap() })
}

#[test]
fn a_block_gives_back_its_records_with_their_numbers() {
    let mut mesh = TestFleet::of_peers(1, 1);
    mesh.nodes[0].log(&[b"one\n"]);
    mesh.nodes[0].append("audit", &[b"two\r\n", b""]);
    mesh.nodes[0].append("syslog", &[b"\0\xff\x1d"]);
    mesh.nodes[0].append("audit", &[b"four"]);
    mesh.nodes[0].commit(Flags::NONE);

    let block = verify(&mesh, mesh.nodes[0].block(3), 3).unwrap();
    assert_eq!(block.sources(), [(name("audit"), span(2, 4)), (name("syslog"), span(1, 1))]);
    let mut records = Vec::new();
    let keep = |run: custos_evidence::body::Run<'_>| {
        records.extend(run.records().map(<[u8]>::to_vec));
        Ok::<(), Error>(())
    };
    block.for_each_run(keep).unwrap();
    assert_eq!(records, [b"two\r\n".as_slice(), b"", b"\0\xff\x1d", b"four"]);
}

#[test]
fn every_byte_of_a_body_is_bound_by_the_header() {
    let mut mesh = TestFleet::of_peers(1, 1);
    mesh.nodes[0].append("audit", &[b"alpha\n", b"beta\n"]);
    mesh.nodes[0].append("other", &[b"gamma\n"]);
    let length = mesh.nodes[0].commit(Flags::NONE).unchecked().body.length as usize;
    for place in 0..length {
        let changed = with_body(mesh.nodes[0].block(2), |body| body[place] ^= 1);
        assert_eq!(verify(&mesh, &changed, 2).unwrap_err(), Error::BodyMismatch, "byte {place}");
    }
}

#[test]
fn a_body_that_expands_past_its_signed_length_is_refused() {
    let mesh = TestFleet::of_peers(1, 1);
    let bomb = with_body(mesh.nodes[0].block(1), |body| body.resize(200 << 20, 0));
    assert!(bomb.len() < 20_000);
    assert_eq!(verify(&mesh, &bomb, 1).unwrap_err(), Error::BodyMismatch);
}

#[test]
fn a_block_stands_for_its_own_node_and_number_only() {
    let mut mesh = TestFleet::of_peers(2, 1);
    mesh.nodes[0].log(&[b"x"]);
    assert_eq!(verify(&mesh, mesh.nodes[0].block(2), 1).unwrap_err(), Error::Misplaced);
    assert_eq!(verify(&mesh, mesh.nodes[1].block(1), 1).unwrap_err(), Error::Misplaced);
}

#[test]
fn a_closed_generation_keeps_its_old_blocks_and_gains_none() {
    let mut mesh = TestFleet::of_peers(1, 1);
    let last = mesh.nodes[0].log(&[b"kept"]).unchecked().id();
    mesh.nodes[0].log(&[b"signed with a stolen key"]);
    mesh.change_roster(|roster| roster.nodes[0].generations[0].closed = Some(last));
    assert!(verify(&mesh, mesh.nodes[0].block(2), 2).is_ok());
    assert!(matches!(verify(&mesh, mesh.nodes[0].block(3), 3), Err(Error::PastClosing(_))));
}
