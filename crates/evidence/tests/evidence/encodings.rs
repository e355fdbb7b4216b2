use custos_evidence::audit::{Challenge, Custody, Offer, Receipt, Response};
use custos_evidence::block::Block;
use custos_evidence::body::{self, MAX_RECORD_BYTES, Run, push_length};
use custos_evidence::encoding::{decode, decode_versioned, encode};
use custos_evidence::finding::Finding;
use custos_evidence::{Address, Digest, Error, Name, NodeId, Signed, Span, Timestamp};
use custos_testkit::{TIME, TestFleet, name, seeded, span};
use proptest::prelude::*;

fn any_node() -> impl Strategy<Value = NodeId> {
    ("[a-z0-9][a-z0-9._-]{0,63}", any::<u32>()).prop_map(|(text, generation)| NodeId { name: name(&text), generation })
}

fn any_receipt() -> impl Strategy<Value = Receipt> {
    (any_node(), any_node(), 1..1u64 << 40, 0..1000u64, any::<Option<[u8; 32]>>(), any::<u64>()).prop_map(
        |(auditor, origin, first, more, hash, time)| Receipt {
            fleet: Digest([9; 32]),
            auditor,
            origin,
            origin_boot: [7; 16],
            blocks: span(first, first + more),
            custody: hash.map_or(Custody::LossNoted, |hash| Custody::Held { before: Digest(hash), last: Digest(hash) }),
            time: Timestamp(time),
        },
    )
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn a_value_survives_both_spellings(receipt in any_receipt()) {
        prop_assert_eq!(&decode::<Receipt>(&encode(&receipt)).unwrap(), &receipt);
        prop_assert_eq!(serde_json::from_str::<Receipt>(&serde_json::to_string(&receipt).unwrap()).unwrap(), receipt);
    }

    #[test]
    fn a_value_has_one_encoding(receipt in any_receipt(), place: prop::sample::Index, byte: u8, edit in 0..3) {
        let mut bytes = encode(&receipt);
        let place = place.index(bytes.len());
        match edit {
            0 => bytes[place] ^= byte | 1,
            1 => bytes.insert(place + 1, byte),
            _ => bytes.truncate(place),
        }
        prop_assert_ne!(decode::<Receipt>(&bytes), Ok(receipt));
    }

    #[test]
    fn whatever_decodes_encodes_to_the_same_bytes(bytes in prop::collection::vec(0..4u8, 0..80)) {
        prop_assert!(decode::<Offer>(&bytes).ok().is_none_or(|offer| encode(&offer) == bytes));
        prop_assert!(decode::<Response>(&bytes).is_err() && decode::<Finding>(&bytes).is_err());
    }

    #[test]
    fn records_come_out_of_a_body_as_they_went_in(
        records in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..300), 1..20),
        first_number in 1..1u64 << 50,
    ) {
        let (data, mut lengths, mut bytes) = (records.concat(), Vec::new(), vec![0; 32]);
        records.iter().for_each(|record| push_length(&mut lengths, record.len()));
        let run = Run { source: name("audit"), first_number, time: TIME, lengths: &lengths, data: &data };
        run.append_to(&mut bytes);
        prop_assert_eq!(&bytes[32..], encode(&run));
        prop_assert_eq!(run.encoded_size(), bytes.len() - 32);
        let parsed: Vec<Run<'_>> = body::parse(&bytes).unwrap().1.map(Result::unwrap).collect();
        prop_assert_eq!(parsed[0].numbers().unwrap().count(), records.len() as u64);
        prop_assert_eq!(parsed[0].records().collect::<Vec<_>>(), records);
    }
}

#[test]
fn the_example_in_the_manual_holds() {
    let body = [[1; 32].as_slice(), b"\x01s\x07\xac\x02\x02\x02\x01\x03a\nb"].concat();
    let (salt_key, runs) = body::parse(&body).unwrap();
    let mut summarizer = body::Summarizer::new(salt_key);
    assert_eq!(runs.map(|run| summarizer.add(&run.unwrap()).unwrap()).collect::<Vec<_>>(), [span(7, 8)]);
    let root = summarizer.summary().root.to_string();
    assert!(include_str!("../../../../docs/formats.md").contains(&root), "{root}");
}

#[test]
fn other_spellings_of_a_value_are_refused() {
    assert_eq!(decode::<u64>(&[5]), Ok(5));
    assert_eq!(decode::<u64>(&[0x85, 0]), Err(Error::Malformed));
    assert_eq!(decode::<Name>(b"\x03WEB"), Err(Error::Malformed));
    for ends in [(0, 1), (2, 1), (1, u64::MAX)] {
        assert_eq!(decode::<Span>(&encode(&(ends.0 as u64, ends.1))), Err(Error::Malformed));
    }
}

#[test]
fn lengths_must_cut_the_data_exactly_and_keep_to_the_limit() {
    let numbers = |lengths: &[u8], size: usize| {
        Run { source: name("a"), first_number: 1, time: TIME, lengths, data: &vec![0; size] }.numbers().ok()
    };
    assert_eq!(numbers(&[2, 0, 1], 3), Some(span(1, 3)));
    assert_eq!(numbers(&[0x80, 0x80, 0x40], MAX_RECORD_BYTES), Some(span(1, 1)));
    assert_eq!(numbers(&[0x81, 0x80, 0x40], MAX_RECORD_BYTES + 1), None);
    for (lengths, size) in [(&[][..], 0), (&[2], 3), (&[4], 3), (&[0x83, 0], 3), (&[0x80], 0)] {
        assert_eq!(numbers(lengths, size), None, "{lengths:?}");
    }
}

#[test]
fn a_later_format_is_named_as_such() {
    let mut mesh = TestFleet::of_peers(2, 1);
    let (mut block, mut challenge) = (mesh.nodes[0].block(1).to_vec(), encode(&mesh.challenge(0, 1, None)));
    (block[0], challenge[0]) = (2, 9);
    assert_eq!(decode_versioned::<Block<'_>>(&block), Err(Error::NewerFormat(2)));
    assert_eq!(decode_versioned::<Signed<Challenge>>(&challenge), Err(Error::NewerFormat(9)));
}

#[test]
fn names_and_addresses_are_read_as_people_type_them() {
    assert_eq!(" Web-1 ".parse::<Name>().unwrap().as_str(), "web-1");
    for bad in ["", "-x", "../x", "a b", "a\u{1b}[2J", "=cmd", &"x".repeat(65)] {
        assert!(bad.parse::<Name>().unwrap_err().to_string().chars().all(|c| !c.is_control()), "{bad:?}");
    }
    assert_eq!(" Log.Example.ORG:7401".parse::<Address>().unwrap().as_str(), "log.example.org:7401");
    assert!("[::1]:7401".parse::<Address>().is_ok());
    for bad in ["host", "host:0", "host:70000", ":1", "::1:7401", "a/b:1"] {
        assert!(bad.parse::<Address>().is_err(), "{bad}");
    }
}
