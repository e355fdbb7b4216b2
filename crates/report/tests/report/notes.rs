//! What counts of a batch.

use super::*;

#[test]
fn the_collector_sees_a_fork_that_no_single_auditor_does() {
    let mut world = World::settled(3, 1);
    let snapshot = (world.mesh.nodes[0].stop(), world.mesh.nodes[0].sealed.clone()).1;
    for auditor in [1, 2] {
        world.mesh.nodes[0].sealed.clone_from(&snapshot);
        world.mesh.nodes[0].boot();
        (0..auditor * 4).for_each(|_| drop(world.mesh.nodes[0].log(&[b"x"])));
        world.audit(auditor);
    }
    assert_eq!(world.alerts(), [(AlertKind::Fork, true)]);
    assert!(!world.report.dossier(&world.mesh.nodes[0].id).findings.is_empty());
}

#[test]
fn notes_count_only_from_where_the_collector_stands() {
    let mut world = World::new(2, 1);
    let note = Note::Receipt { receipt: world.mesh.receipt(1, 0, span(1, 1)), last: world.mesh.nodes[0].header(1) };
    let (sender, now) = (world.mesh.nodes[1].id.clone(), world.now());
    for (from, reached, ranges) in [(Cursor([1; 3]), Cursor::default(), 0), (Cursor::default(), Cursor([2; 3]), 1)] {
        let batch = NoteBatch { from, to: Cursor([2; 3]), notes: vec![note.clone()], observations: vec![] };
        world.report.handle_batch(&sender, batch, &world.mesh.fleet, now);
        assert_eq!((world.report.cursor(&sender), world.ranges(9).len()), (reached, ranges));
    }
}

#[test]
fn a_receipt_from_one_that_has_seen_only_a_head_does_not_count() {
    use custos_evidence::encoding::{decode, encode};
    const SIGNATURES: usize = 6 * 96 + 64;
    let mut world = World::new(2, 1);
    let challenge = world.mesh.challenge(1, 0, None);
    let head = world.mesh.nodes[0].respond(&challenge).head;
    let (genuine, of_head) = (encode(&world.mesh.nodes[0].header(1)), encode(&head));
    let borrowed = [&genuine[..genuine.len() - SIGNATURES], &of_head[of_head.len() - SIGNATURES..]].concat();
    let (sender, now) = (world.mesh.nodes[1].id.clone(), world.now());
    for (last, refused, copies) in [(borrowed, 1, 0), (genuine, 0, 1)] {
        let note = Note::Receipt { receipt: world.mesh.receipt(1, 0, span(1, 1)), last: decode(&last).unwrap() };
        let (from, observations) = (world.report.cursor(&sender), vec![Observation::Head(head.clone())]);
        let batch = NoteBatch { from, to: Cursor([copies + 1; 3]), notes: vec![note], observations };
        assert_eq!(world.report.handle_batch(&sender, batch, &world.mesh.fleet, now).len(), refused);
        let views = world.report.view(world.mesh.fleet.node(&name("n0")).unwrap(), 9, &world.mesh.fleet);
        assert_eq!(views[0].ranges[0].copies as u64, copies);
    }
}

#[test]
fn a_note_about_an_unknown_node_comes_again_and_a_head_of_one_holds_up_nothing() {
    let mut world = World::new(3, 1);
    let (response, receipt) = world.mesh.audit(1, 0);
    let note = Note::Receipt { receipt: receipt.unwrap(), last: world.mesh.nodes[0].header(1) };
    world.mesh.change_roster(|roster| roster.nodes.retain(|node| node.name != name("n0")));
    let (sender, to) = (world.mesh.nodes[1].id.clone(), Cursor([1, 0, 0]));
    let mut moves_on = |notes, observations| {
        let (batch, now) = (NoteBatch { from: Cursor::default(), to, notes, observations }, world.now());
        assert_eq!(world.report.handle_batch(&sender, batch, &world.mesh.fleet, now).len(), 1);
        world.report.cursor(&sender) == to
    };
    assert!(!moves_on(vec![note], vec![]));
    assert!(moves_on(vec![], vec![Observation::Head(response.head)]));
}

#[test]
fn a_rewritten_file_is_one_alert_however_its_header_comes() {
    let mut world = World::settled(3, 2);
    world.mesh.nodes[0].append("custos", &[b"replaced\n"]);
    let header = world.mesh.nodes[0].commit(custos_evidence::header::Flags::REWRITTEN);
    world.audit(1);
    assert_eq!(world.alerts(), [(AlertKind::SourceRewritten, true)]);
    let now = world.now().wall;
    world.report.alerts().acknowledge(&[1], now).unwrap();
    world.audit(2);
    world.send(0, vec![], vec![Observation::Milestone(header)]);
    assert_eq!(world.alerts(), [(AlertKind::SourceRewritten, false)]);
    assert!(world.report.dossier(&world.mesh.nodes[0].id).findings.is_empty(), "released readers could not decode one");
}
