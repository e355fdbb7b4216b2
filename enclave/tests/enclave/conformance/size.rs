use custos_evidence::body::{MAX_RECORD_BYTES, push_length};
use custos_testkit::{TIME, name};

use super::peers;

#[test]
fn a_roster_of_ten_thousand_nodes_can_be_replaced_again_and_again() {
    let mut mesh = peers(1, 3);
    mesh.change_roster(|roster| custos_testkit::add_strangers(roster, 10_000));
    for _ in 0..3 {
        mesh.change_roster(|_| {});
        assert_eq!(mesh.nodes[0].enclave.draw_round().unwrap().len(), 4);
    }
    mesh.change_roster(|roster| roster.nodes[0].role = custos_evidence::roster::Role::Auditor);
    assert_eq!(mesh.nodes[0].enclave.draw_round().unwrap().len(), 10_000);
}

#[test]
fn a_block_takes_batches_up_to_its_limit_and_then_refuses_them_whole() {
    let (mut mesh, data, mut lengths) = (peers(1, 1), vec![b'x'; MAX_RECORD_BYTES], Vec::new());
    push_length(&mut lengths, data.len());
    let batch = custos_enclave::Batch { source: name("audit"), time: TIME, lengths: &lengths, data: &data };
    let taken = (0..9).filter(|_| mesh.nodes[0].enclave.append(batch.clone()).is_ok()).count();
    assert_eq!((taken, mesh.nodes[0].enclave.progress().unwrap().pending), (7, 7));
}
