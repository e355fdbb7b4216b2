use custos_evidence::bundle::{Account, Encoder, End, Entry, GapCause, PREAMBLE_BYTES, Verdict, Verifier};
use custos_evidence::retention::{Expiry, Hold, Retention, Term};
use custos_evidence::{Error, SecretKey, Timestamp};
use custos_testkit::{TIME, TestFleet, name, span};

fn write(mesh: &TestFleet, entries: &[Entry<'_>], key: &SecretKey) -> Vec<u8> {
    let (mut encoder, mut bytes) = Encoder::begin();
    let opening = [Entry::Roster(&mesh.roster), Entry::Log { node: mesh.nodes[0].id.clone(), first: 1 }];
    opening.iter().chain(entries).for_each(|entry| bytes.extend(encoder.entry(entry)));
    bytes.extend(encoder.seal(name("admin"), TIME, key));
    bytes
}

fn read(mesh: &TestFleet, mut bytes: &[u8]) -> Result<Account, Error> {
    let mut verifier = Verifier::begin(bytes.split_off(..PREAMBLE_BYTES).ok_or(Error::Malformed)?, *mesh.fleet.id())?;
    while !bytes.is_empty() {
        let length = u32::from_be_bytes(bytes.split_off(..4).ok_or(Error::Malformed)?.try_into().unwrap());
        verifier.entry(bytes.split_off(..length as usize).ok_or(Error::Malformed)?)?;
    }
    Ok(verifier.finish()?.0)
}

fn check(mesh: &TestFleet, entries: &[Entry<'_>]) -> Result<Account, Error> {
    read(mesh, &write(mesh, entries, &mesh.reader_key))
}

fn mesh_with_five_blocks() -> TestFleet {
    let mut mesh = TestFleet::of_peers(2, 1);
    (0..4).for_each(|_| drop(mesh.nodes[0].log(&[b"a\n", b"b\n"])));
    mesh
}

#[test]
fn any_changed_dropped_or_appended_byte_fails() {
    let mut mesh = TestFleet::of_peers(2, 1);
    let receipt = mesh.receipt(1, 0, span(1, 1));
    let gap = Entry::Gap { blocks: span(2, 2), cause: GapCause::HolderOffline };
    let bundle = write(&mesh, &[Entry::Block(mesh.nodes[0].block(1)), Entry::Receipt(receipt), gap], &mesh.reader_key);
    assert!(read(&mesh, &bundle).is_ok());
    for place in 0..bundle.len() {
        let mut changed = bundle.clone();
        changed[place] ^= 1;
        assert!(read(&mesh, &changed).is_err(), "changed byte {place}");
        assert!(read(&mesh, &bundle[..place]).is_err(), "cut at {place}");
    }
    assert!(read(&mesh, &[bundle.as_slice(), &[0; 4]].concat()).is_err());
}

#[test]
fn even_its_reader_cannot_drop_a_block_without_naming_the_gap() {
    let mesh = mesh_with_five_blocks();
    let block = |number| Entry::Block(mesh.nodes[0].block(number));
    assert_eq!(check(&mesh, &[block(1), block(2), block(5)]).unwrap_err(), Error::Misplaced);

    let gap = |number| Entry::Gap { blocks: span(number, number), cause: GapCause::NoCopy };
    let account = check(&mesh, &[block(1), block(2), gap(3), gap(4), block(5)]).unwrap();
    let [gap] = account.logs[0].gaps.as_slice() else { panic!("{account:?}") };
    assert_eq!((gap.blocks, gap.records.as_slice()), (span(3, 4), [(name("audit"), span(3, 6))].as_slice()));
}

#[test]
fn records_that_could_lie_in_either_of_two_gaps_are_put_in_neither() {
    let mut mesh = mesh_with_five_blocks();
    mesh.nodes[0].boot();
    mesh.nodes[0].log(&[b"c\n"]);
    mesh.nodes[0].log(&[b"d\n"]);
    let block = |number| Entry::Block(mesh.nodes[0].block(number));
    let gap = |first, last| Entry::Gap { blocks: span(first, last), cause: GapCause::NoCopy };
    let log = check(&mesh, &[block(1), block(2), gap(3, 5), block(6), gap(7, 7), block(8)]).unwrap().logs.remove(0);
    assert!(log.gaps.iter().all(|gap| gap.records.is_empty()));
    assert_eq!(log.unplaced, [(name("audit"), span(3, 9), span(3, 7))]);
    assert_eq!(log.findings.len(), 1, "the unclean start shows though no entry says so");
}

#[test]
fn a_reader_cannot_blame_the_node_or_drop_the_beginning_unnoticed() {
    let mesh = mesh_with_five_blocks();
    for cause in [GapCause::Lost, GapCause::Tampered] {
        assert!(check(&mesh, &[Entry::Gap { blocks: span(1, 1), cause }]).is_err());
    }
    for first in [1, 2] {
        let mut account = Account::default();
        account.begin_log(mesh.nodes[0].id.clone(), first, &mesh.fleet).unwrap();
        assert_eq!(account.is_excerpt(), first > 1);
    }
}

#[test]
fn a_reader_cannot_drop_the_end_of_a_closed_log_unnoticed() {
    let mut mesh = mesh_with_five_blocks();
    let last = mesh.nodes[0].header(2).unchecked().id();
    let mut roster = mesh.fleet.roster().clone();
    roster.nodes[0].generations[0].closed = Some(last);
    mesh.roster = roster.sign(&mesh.fleet_key);
    let blocks = [1, 2].map(|number| Entry::Block(mesh.nodes[0].block(number)));
    assert_eq!([1, 2].map(|count| check(&mesh, &blocks[..count]).unwrap().is_excerpt()), [true, false]);
}

#[test]
fn only_the_true_head_closes_a_log() {
    let mut mesh = mesh_with_five_blocks();
    let head = Entry::Head(mesh.nodes[0].enclave.sign_head([0; 16], TIME).unwrap());
    let mut entries: Vec<_> = mesh.nodes[0].blocks.iter().map(|block| Entry::Block(block)).collect();
    assert!(check(&mesh, &entries).unwrap().logs[0].head.is_none());
    entries.push(head);
    assert!(check(&mesh, &entries).unwrap().logs[0].head.is_some());
    entries.remove(4);
    assert!(check(&mesh, &entries).is_err());
}

#[test]
fn a_bundle_needs_a_readers_seal() {
    let mesh = TestFleet::of_peers(1, 1);
    assert_eq!(read(&mesh, &write(&mesh, &[], &mesh.fleet_key)).unwrap_err(), Error::BadSignature);
    assert!(check(&mesh, &[]).unwrap().is_empty());
}

#[test]
fn a_gap_is_expired_only_if_some_term_let_it_expire() {
    let mut mesh = mesh_with_five_blocks();
    let expiry = Expiry { receipt: mesh.receipt(1, 0, span(1, 2)), last: mesh.nodes[0].header(2) };
    let hour = |count: u64| Timestamp(TIME.0 + count * 3_600_000_000);
    let term = |hours: Option<u64>, since| Term { keep_ms: hours.map(|it| it * 3_600_000), since: hour(since) };
    let hold = |node, since| vec![Hold { node: name(node), since: hour(since) }];
    for (terms, holds, is_due) in [
        (vec![], vec![], false),
        (vec![term(Some(9), 0)], hold("n1", 0), true),
        (vec![term(Some(10), 0)], vec![], false),
        (vec![term(Some(2), 0), term(None, 3)], vec![], true),
        (vec![term(Some(2), 0), term(None, 1)], vec![], false),
        (vec![term(Some(2), 0)], hold("n0", 3), true),
        (vec![term(Some(2), 0)], hold("n0", 1), false),
        (vec![term(Some(2), 4)], hold("n0", 3), false),
    ] {
        let retention = Retention { terms, holds };
        mesh.change_roster(|roster| roster.retention = retention.clone());
        assert_eq!(expiry.is_due(&mesh.fleet, hour(9)), is_due, "{retention:?}");
    }
    let entries =
        |last| [Entry::Expiry(expiry.clone()), Entry::Gap { blocks: span(1, last), cause: GapCause::Expired }];
    mesh.change_roster(|roster| roster.retention = Retention { terms: vec![term(Some(1), 0)], holds: vec![] });
    assert!(check(&mesh, &entries(2)).unwrap_err().to_string().contains("still to be kept"));
    mesh.change_roster(|roster| roster.retention.terms.push(term(Some(0), 0)));
    assert!(
        check(&mesh, &entries(2)).is_ok()
            && check(&mesh, &entries(3)).is_err()
            && check(&mesh, &entries(2)[1..]).is_err()
    );
}

/// Records 1 to 8 are in blocks 2 to 5. Block 7 has one more, numbered as the intruder likes.
fn with_record_numbered(number: u64) -> TestFleet {
    let mut mesh = mesh_with_five_blocks();
    mesh.nodes[0].renumber("audit", number - 1);
    mesh.nodes[0].log(&[b"forged\n"]);
    mesh
}

#[test]
fn a_number_that_is_used_twice_or_left_out_is_a_finding() {
    // Each case has the forged record's number, a block that is absent, and what the finding says.
    for (number, absent, finding) in [
        (9, None, None),
        (11, Some(6), None),
        (3, None, Some("audit record 3 a second time")),
        (8, Some(6), Some("audit record 8 a second time")),
        (3, Some(3), Some("audit record 3 a second time")),
        (11, None, Some("left out the numbers of audit record 9-10")),
        (11, Some(3), Some("left out the numbers of audit record 9-10")),
    ] {
        let mesh = with_record_numbered(number);
        let entry = |block| match Some(block) == absent {
            true => Entry::Gap { blocks: span(block, block), cause: GapCause::NoCopy },
            false => Entry::Block(mesh.nodes[0].block(block)),
        };
        let account = check(&mesh, &Vec::from_iter((1..=7).map(entry))).unwrap();
        assert_eq!(account.verdict() == Verdict::Findings, finding.is_some(), "{number}, {absent:?}: {account:?}");
        let is_named = |words| account.logs[0].findings.values().any(|it| it.detail.contains(words));
        assert!(finding.is_none_or(is_named), "{account:?}");
    }
}

#[test]
fn closing_a_log_in_the_roster_makes_its_end_known_only_after_a_clean_stop() {
    let mut mesh = mesh_with_five_blocks();
    mesh.nodes[0].stop();
    for (last, is_closed, end) in [(6, false, End::Unknown), (5, true, End::Unknown), (6, true, End::Closed)] {
        let mut roster = mesh.fleet.roster().clone();
        roster.nodes[0].generations[0].closed = is_closed.then(|| mesh.nodes[0].header(last).unchecked().id());
        mesh.roster = roster.sign(&mesh.fleet_key);
        let account =
            check(&mesh, &Vec::from_iter((1..=last).map(|it| Entry::Block(mesh.nodes[0].block(it))))).unwrap();
        assert_eq!((account.verdict(), account.end_of(&account.logs[0])), (Verdict::Verified, end));
    }
}

#[test]
fn a_gap_after_a_young_block_does_not_read_as_expired() {
    let mut mesh = TestFleet::of_peers(2, 1);
    mesh.change_roster(|roster| roster.retention.terms.push(Term { keep_ms: Some(3_600_000), since: TIME }));
    mesh.nodes[0].log(&[b"evidence\n"]);
    mesh.nodes.iter_mut().for_each(|node| node.time = Timestamp(TIME.0 / 2));
    let last = mesh.nodes[0].log(&[b"backdated\n"]);
    let expiry = Entry::Expiry(Expiry { receipt: mesh.receipt(1, 0, span(3, 3)), last });
    let gap = Entry::Gap { blocks: span(2, 3), cause: GapCause::Expired };
    let account = check(&mesh, &[Entry::Block(mesh.nodes[0].block(1)), expiry, gap]).unwrap();
    assert_eq!(account.verdict(), Verdict::Incomplete);
}
