use custos_evidence::block::{VerifiedBlock, compress, transfer_digest};
use custos_evidence::envelope::{BodyKey, EncryptedBody, Envelope};
use custos_evidence::finding::{Finding, Kind, is_tampering};
use custos_evidence::header::Flags;
use custos_evidence::keyring::{Keyring, MAX_WRAPS};
use custos_evidence::reading::{Cause, ReadKeys, Reading};
use custos_evidence::stored::{IntactBlock, ReceivedBlock, StoredBlock};
use custos_evidence::wrap::{UnwrapKey, WrapKey};
use custos_evidence::{Digest, Error, SecretKey};
use custos_testkit::{TIME, TestFleet, secrets};

fn bytes<const N: usize>(digits: &str) -> [u8; N] {
    hex::decode(digits).unwrap().try_into().unwrap()
}

/// Block 2 of `n0` is encrypted.
fn encrypting() -> TestFleet {
    let mut mesh = TestFleet::of_peers(2, 1);
    mesh.begin_epoch();
    mesh.nodes[0].log(&[b"a secret\n"]);
    mesh
}

fn read(mesh: &TestFleet, reader: &SecretKey, number: u64) -> Reading {
    let (keys, node) = (ReadKeys::of(reader, &mesh.fleet).unwrap(), &mesh.nodes[0]);
    keys.read(node.block(number), &node.id, number, &mesh.fleet, &mut Default::default()).unwrap()
}

/// An audit hashes a block in another way than the other checks do, and must come to the same.
fn hold(mesh: &TestFleet, encoded: &[u8]) -> Result<(), Error> {
    let (node, received) = (&mesh.nodes[0].id, ReceivedBlock::hash(encoded));
    assert_eq!(*received.transfer_digest(), transfer_digest(encoded));
    let checked = IntactBlock::verify(encoded, node, 2, &mesh.fleet, &mut Default::default()).map(drop);
    assert_eq!(received.verify(node, 2, &mesh.fleet, &mut Default::default(), None).map(drop), checked);
    checked
}

/// RFC 9180, appendix A.2.1: the base mode's setup, and its first encryption.
#[test]
fn wrapping_gives_the_rfcs_vectors() {
    let (private, public) =
        UnwrapKey::derive(&bytes("1ac01f181fdf9f352797655161c58b75c656a6cc2716dcb66372da835542e1df").into());
    assert_eq!(public, WrapKey(bytes("4310ee97d88cc1f088a5576c77ab0cf5c3ac797f3d95139c6c84b5429c59662a")));
    let ephemeral = bytes("909a9b35d3dc4713a5e72a4da274b55d3d3821a37e5d099e74a647db583a904b").into();
    let (info, aad, plain) = (b"Ode on a Grecian Urn", b"Count-0", *b"Beauty is truth, truth beauty");
    let mut text = plain;
    let capsule = public.seal(&mut text, info, aad, &ephemeral).unwrap();
    assert_eq!(capsule.encapsulated_key, bytes("1afa08d3dec047a643885163f1180476fa7ddb54c6a8029ea33f95796bf2ac4a"));
    assert_eq!(
        hex::encode([&text[..], &capsule.tag].concat()),
        "1c5250d8034ec2b784ba2cfd69dbdb8af406cfe3ff938e131f0def8c8b60b4db21993c62ce81883d2dd1b51a28"
    );
    assert_eq!(private.open(&mut text.clone(), &capsule, b"another use", aad), None);
    assert_eq!((private.open(&mut text, &capsule, info, aad), text), (Some(()), plain));
}

#[test]
fn nothing_is_wrapped_to_a_point_of_small_order() {
    assert!(WrapKey([0; 32]).wrap(&[1; 32].into(), b"", &[2; 32].into()).is_err());
}

#[test]
fn a_reader_gets_a_block_of_the_released_format_and_nobody_else_does() {
    let mesh = encrypting();
    let Reading::Block(block) = read(&mesh, &mesh.reader_key, 2) else { panic!("it is not read") };
    let verify = |encoded| VerifiedBlock::verify(encoded, &mesh.nodes[0].id, 2, &mesh.fleet, &mut Default::default());
    assert!(verify(block.encoded()).unwrap().body().unwrap().ends_with(b"a secret\n"));
    // This is how release 0.1 sees it.
    assert_eq!(verify(mesh.nodes[0].block(2)).err(), Some(Error::NewerFormat(2)));
    assert!(
        matches!(read(&mesh, &SecretKey::from_seed(&[9; 32]), 2), Reading::Unread(it) if matches!(it.cause, Cause::NoKey))
    );
    assert!(hold(&mesh, block.encoded()).is_err_and(|error| !is_tampering(&error)));
}

#[test]
fn a_holder_takes_any_changed_or_missing_byte_for_tampering() {
    let mesh = encrypting();
    let genuine = mesh.nodes[0].block(2);
    assert_eq!(hold(&mesh, genuine), Ok(()));
    for place in 1..genuine.len() {
        let mut changed = genuine.to_vec();
        changed[place] ^= 1;
        for bad in [&changed[..], &genuine[..place]] {
            assert!(hold(&mesh, bad).is_err_and(|error| is_tampering(&error)), "byte {place}");
        }
    }
}

#[test]
fn a_holder_takes_a_ciphertext_of_any_length_if_its_envelope_names_it() {
    for length in (1..140).chain([100_000]) {
        let mut mesh = TestFleet::of_peers(2, 1);
        mesh.begin_epoch();
        let noise = (0..length).map(|place: u32| Digest::of(&[&place.to_be_bytes()]).0[0]);
        mesh.nodes[0].log(&[&Vec::from_iter(noise)]);
        assert_eq!(hold(&mesh, mesh.nodes[0].block(2)), Ok(()), "{length}");
        let stored = mesh.nodes[0].stored(2);
        let without_ciphertext = EncryptedBody { ciphertext: &[], ..EncryptedBody::decode(stored.body).unwrap() };
        assert!(hold(&mesh, &StoredBlock { body: &without_ciphertext.encode(), ..stored }.encode()).is_err());
    }
}

#[test]
fn a_wrap_opens_for_its_own_header_only() {
    let mut mesh = encrypting();
    let later = mesh.nodes[0].log(&[b"x"]);
    let envelope = EncryptedBody::decode(mesh.nodes[0].stored(2).body).unwrap().envelope.unchecked().clone();
    let key = mesh.fleet.keyring().unwrap().keys_of(&mesh.reader_key).unwrap().remove(&1).unwrap();
    assert!(envelope.open(&key).is_some());
    assert!(Envelope { header: later.unchecked().id().hash, ..envelope }.open(&key).is_none());
}

#[test]
fn one_blocks_key_proves_a_bad_body_and_no_key_frames_a_good_one() {
    let mut mesh = encrypting();
    type Spoiler = fn(Vec<u8>, &BodyKey) -> Vec<u8>;
    let spoilers: [Spoiler; 4] = [
        |_, _| Vec::new(),
        |genuine, _| BodyKey([1; 32].into()).encrypt(genuine, [0; 12]).unwrap(),
        |_, key| key.encrypt(b"not compressed".into(), [0; 12]).unwrap(),
        |_, key| key.encrypt(compress(&[0; 9 << 20]).unwrap(), [0; 12]).unwrap(),
    ];
    for spoil in spoilers {
        mesh.nodes[0].append("audit", &[b"x"]);
        let number = mesh.nodes[0].commit_with(Flags::NONE, |body, it| spoil(body, &it.key)).unchecked().number;
        let Reading::Unread(unread) = read(&mesh, &mesh.reader_key, number) else { panic!("it is read") };
        let Cause::BadBody(finding) = unread.cause else { panic!("{:?}", unread.cause) };
        assert_eq!(finding.verify(&mesh.fleet, &mut Default::default()).unwrap().kind, Kind::Tampered);
    }

    let honest = mesh.nodes[0].stored(2);
    let genuine = EncryptedBody::decode(honest.body).unwrap();
    let epoch_key = mesh.fleet.keyring().unwrap().keys_of(&mesh.reader_key).unwrap().remove(&1).unwrap();
    let true_key = genuine.envelope.unchecked().open(&epoch_key).unwrap();
    let nonsense = true_key.encrypt(b"nonsense".into(), [0; 12]).unwrap();
    let tries = [
        (honest.body.to_vec(), true_key.clone()),
        (honest.body.to_vec(), BodyKey([1; 32].into())),
        (EncryptedBody { ciphertext: &nonsense, ..genuine }.encode(), true_key.clone()),
        (mesh.nodes[0].stored(3).body.to_vec(), true_key),
    ];
    for (body, key) in tries {
        let framing = Finding::BadBody { header: honest.header.clone(), body, key };
        assert!(framing.verify(&mesh.fleet, &mut Default::default()).is_err());
    }
}

#[test]
fn epochs_are_shared_from_one_on_and_only_by_those_who_have_them() {
    let (mesh, mut keyring, mut random) = (TestFleet::of_peers(1, 1), Keyring::default(), secrets(1));
    let [late, later] = [7, 8].map(|byte| SecretKey::from_seed(&[byte; 32]));
    for day in 0..3 {
        let began = TIME.plus(std::time::Duration::from_secs(day * 86_400));
        keyring.begin_epoch(mesh.fleet_key.public(), mesh.fleet.roster(), began, &mut random).unwrap();
    }
    let second = keyring.began(2).unwrap();
    assert_eq!(
        [0, second.0 - 1, second.0, u64::MAX].map(|it| keyring.number_at(custos_evidence::Timestamp(it))),
        [1, 1, 2, 3]
    );
    assert_eq!(keyring.share(&mesh.fleet_key, late.public(), 2, &mut random), Ok(vec![]));
    assert_eq!(keyring.share(&late, later.public(), 1, &mut random), Ok(vec![1]));
    assert_eq!(Vec::from_iter(keyring.keys_of(&later).unwrap().into_keys()), [2, 3]);
    assert!(keyring.extends(&Keyring::default()) && !Keyring::default().extends(&keyring));
}

#[test]
fn a_keyring_past_its_limit_is_refused() {
    let mut mesh = encrypting();
    let (mut terms, mut random) = (mesh.fleet.terms().unwrap().clone(), secrets(2));
    for _ in 0..MAX_WRAPS / 2 {
        terms.encryption.keyring.begin_epoch(mesh.fleet_key.public(), mesh.fleet.roster(), TIME, &mut random).unwrap();
    }
    let signed = terms.sign(&mesh.fleet, &mesh.fleet_key);
    assert!(mesh.fleet.set_terms(&signed).unwrap_err().to_string().contains("at most 10000 keys"));
}
