//! Rosters, terms, blocks, bundles and proofs.

use std::cell::RefCell;

use custos_evidence::block::{Block, VerifiedBlock, compress, decompress};
use custos_evidence::block_key::BlockKey;
use custos_evidence::body::{self, MAX_BODY_BYTES, Summarizer};
use custos_evidence::bundle::{Encoder, Entry, GapCause, Verifier};
use custos_evidence::delegation::{Addendum, Delegate, Scope};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::excerpt::{Excerpt, Link, Opened, Part, Stretch};
use custos_evidence::finding::Finding;
use custos_evidence::header::{Flags, Header, SignedHeader};
use custos_evidence::key_list::Keys;
use custos_evidence::lot::Draw;
use custos_evidence::proof::{Inclusion, Proof};
use custos_evidence::reading::{Cause, ReadKeys, Reading};
use custos_evidence::retention::{Expiry, Term};
use custos_evidence::roster::{Node, Party, Role, Roster};
use custos_evidence::stored::IntactBlock;
use custos_evidence::terms::{Placement, Terms};
use custos_evidence::{Error, Fleet, SecretKey, Signed, Timestamp};
use custos_testkit::{TIME, TestFleet, name, secrets, span};

thread_local! {
    /// `n0` has six blocks, with a drop and a crash among them.
    pub(crate) static MESH: RefCell<TestFleet> = RefCell::new({
        custos_evidence::remember_signatures();
        let mut mesh = TestFleet::of_peers(4, 2);
        mesh.change_roster(|roster| roster.retention.terms.push(Term { keep_ms: Some(0), since: TIME }));
        let node = &mut mesh.nodes[0];
        (0..2).for_each(|_| drop(node.log(&[b"a\n", &[b'b'; 200]])));
        node.append("custos", &[br#"{"event":"dropped","source":"audit","records":1,"cause":"c","detail":"d"}"#]);
        node.commit(Flags::DROPPED);
        node.boot();
        node.log(&[b"c"]);
        mesh
    });

    /// A fleet in which `n0` has this key, at period 1.
    static THIEF: (Fleet, BlockKey) = MESH.with_borrow(|mesh| {
        let ((key, public), mut roster) = (BlockKey::generate(&[7; 32]), mesh.fleet.roster().clone());
        roster.nodes[0].generations[0].block_key = public;
        (Fleet::open(&encode(&Signed::new(roster, &mesh.fleet_key)), mesh.fleet.id()).unwrap(), key.next().unwrap())
    });
}

pub(crate) fn delegate_key() -> SecretKey {
    SecretKey::from_seed(&[9; 32])
}

/// A roster file, or a roster and an addendum's nodes for the fleet key and the delegate to sign.
pub(crate) fn roster(input: &[u8]) -> bool {
    MESH.with_borrow(|mesh| {
        let signed = decode::<(Roster, Vec<Node>)>(input).map_or(input.to_vec(), |(roster, nodes)| {
            let base = roster.sign(&mesh.fleet_key);
            if nodes.is_empty() { base } else { Addendum::sign_onto(&base, nodes, &delegate_key()).unwrap() }
        });
        let Ok(fleet) = Fleet::open(&signed, mesh.fleet.id()) else { return false };
        assert!(!fleet.supersedes(&fleet) && fleet.joined().all(|node| node.is_active()));
        for node in fleet.active_nodes() {
            assert!(fleet.active(&node.id()).is_some() && fleet.member(&node.transport_key).is_some());
            assert_eq!(fleet.target_count(&node.name), fleet.targets_of(&node.name).count());
            assert!(fleet.replicas_for(&node.name) <= fleet.auditors_of(&node.name).count());
        }
        assert!(fleet.roster().retention.cutoff(TIME) <= Some(TIME));
        true
    })
}

/// A terms file, or terms for the fleet key to sign.
pub(crate) fn terms(input: &[u8]) -> bool {
    MESH.with_borrow(|mesh| {
        let signed = decode::<Terms>(input).map_or(input.to_vec(), |terms| terms.sign(&mesh.fleet, &mesh.fleet_key));
        let mut fleet = mesh.fleet.clone();
        if fleet.set_terms(&signed).is_err() {
            return false;
        }
        ReadKeys::of(&mesh.reader_key, &fleet).unwrap();
        let draw = Draw { key: delegate_key().public(), pool: fleet.pool() };
        for origin in fleet.active_nodes().map(Node::id) {
            let holders = fleet.first_holders(&origin.name, fleet.ranks(&origin, draw).into_iter().flatten());
            assert!(holders.iter().all(|holder| holder.name != origin.name && fleet.has_seat(&holder.name)));
        }
        true
    })
}

pub(crate) fn all_terms() -> Vec<Vec<u8>> {
    MESH.with_borrow(|mesh| {
        let mut terms = Terms::new(*mesh.fleet.id(), Placement::Lot);
        terms.sites.insert(name("n1"), name("berlin"));
        terms.begin_lots(mesh.fleet.active_nodes().map(|node| (node.id(), 1)).collect(), mesh.fleet.roster());
        terms.encryption.is_on = true;
        terms.encryption.plain_nodes.insert(name("n2"));
        terms
            .encryption
            .keyring
            .begin_epoch(mesh.fleet_key.public(), mesh.fleet.roster(), TIME, &mut secrets(1))
            .unwrap();
        vec![encode(&terms), terms.sign(&mesh.fleet, &mesh.fleet_key)]
    })
}

pub(crate) fn rosters() -> Vec<Vec<u8>> {
    MESH.with_borrow(|mesh| {
        let (mut roster, key) = (mesh.fleet.roster().clone(), delegate_key().public());
        let scope = Scope { names: "n*3*".parse().unwrap(), roles: vec![Role::Peer], expires: Timestamp(u64::MAX) };
        roster.collectors.push(Party {
            name: name("c"),
            key,
            revoked: false,
            addresses: vec!["[::1]:7400".parse().unwrap()],
        });
        roster.delegates.push(Delegate { name: name("c"), key, revoked: false, scope });
        let joined = roster.nodes.split_off(3);
        vec![mesh.roster.clone(), encode(&(&roster, &joined)), encode(&(&roster, &joined[..0]))]
    })
}

/// An encoded block, and also a body for a stolen key to sign.
pub(crate) fn block(input: &[u8]) -> bool {
    let (model, is_genuine) = MESH.with_borrow(|mesh| {
        let verified = VerifiedBlock::verify(input, &mesh.nodes[0].id, 2, &mesh.fleet, &mut Default::default());
        assert!(verified.as_ref().ok().is_none_or(|block| body_of(block.encoded()) == body_of(mesh.nodes[0].block(2))));
        (mesh.nodes[0].header(1).unchecked().clone(), verified.is_ok())
    });
    let Ok((salt_key, mut runs)) = body::parse(input) else { return false };
    let mut summarizer = Summarizer::new(salt_key);
    if runs.try_for_each(|run| summarizer.add(&run?).map(drop)).is_err() {
        return is_genuine;
    }
    THIEF.with(|(fleet, key)| {
        let header =
            SignedHeader::new(Header { body: summarizer.summary(), flags: Flags::DROPPED, ..model.clone() }, key);
        let encoded = encode(&Block { header, compressed_body: &compress(input).unwrap() });
        let Ok(block) = VerifiedBlock::verify(&encoded, &model.node, 1, fleet, &mut Default::default()) else {
            return false;
        };
        assert_eq!(
            block.sources().iter().map(|(_, numbers)| numbers.count()).sum::<u64>(),
            block.header().body.records
        );
        let mut account = custos_evidence::bundle::Account::default();
        account.begin_log(model.node.clone(), 1, fleet).and_then(|()| account.add_block(&block)).is_ok()
    })
}

pub(crate) fn blocks() -> Vec<Vec<u8>> {
    MESH.with_borrow(|mesh| {
        mesh.nodes[0].blocks.iter().map(|block| body_of(block)).chain([mesh.nodes[0].block(2).into()]).collect()
    })
}

thread_local! {
    /// Block 2 of `n0` is encrypted.
    static ENCRYPTING: RefCell<(TestFleet, ReadKeys)> = RefCell::new({
        let mut mesh = TestFleet::of_peers(2, 1);
        mesh.begin_epoch();
        mesh.nodes[0].log(&[b"a\n"]);
        let keys = ReadKeys::of(&mesh.reader_key, &mesh.fleet).unwrap();
        (mesh, keys)
    });
}

/// An encoded block, and also what a taken host encrypts in the place of its compressed body.
pub(crate) fn encrypted(input: &[u8]) -> bool {
    ENCRYPTING.with_borrow_mut(|(mesh, keys)| {
        let (node, fleet, cache) = (&mut mesh.nodes[0], &mesh.fleet, &mut Default::default());
        let is_intact = IntactBlock::verify(input, &node.id, 2, fleet, cache).is_ok();
        assert_eq!(is_intact, input == node.block(2));
        assert!(keys.read(input, &node.id, 2, fleet, cache).is_ok() || !is_intact);

        node.append("audit", &[b"b\n"]);
        let header = node.commit_with(Flags::NONE, |_, keying| keying.key.encrypt(input.into(), keying.nonce).unwrap());
        let spoiled = node.blocks.pop().unwrap();
        let reading = keys.read(&spoiled, &node.id, header.unchecked().number, fleet, cache).unwrap();
        let is_proven =
            |cause: &Cause| matches!(cause, Cause::BadBody(it) if it.verify(fleet, &mut Default::default()).is_ok());
        assert!(matches!(reading, Reading::Unread(unread) if is_proven(&unread.cause)), "nonsense is not proven");
        is_intact
    })
}

pub(crate) fn encrypted_blocks() -> Vec<Vec<u8>> {
    ENCRYPTING.with_borrow(|(mesh, _)| vec![mesh.nodes[0].block(2).into()])
}

/// The entries after the roster, for a reader to seal.
pub(crate) fn bundle(input: &[u8]) -> bool {
    let Ok(entries) = decode::<Vec<Entry<'_>>>(input) else { return false };
    MESH.with_borrow(|mesh| {
        let (mut encoder, preamble) = Encoder::begin();
        let verify = || {
            let mut verifier = Verifier::begin(&preamble, *mesh.fleet.id())?;
            [Entry::Roster(&mesh.roster)]
                .iter()
                .chain(&entries)
                .try_for_each(|entry| verifier.entry(&encoder.entry(entry)[4..]).map(drop))?;
            verifier.entry(&encoder.seal(name("admin"), TIME, &mesh.reader_key)[4..])?;
            Ok::<_, Error>(verifier.finish()?.0)
        };
        let Ok(account) = verify() else { return false };
        assert!(!account.has_misconduct(), "an honest node is framed");
        for log in &account.logs {
            let absent: u64 = log.gaps.iter().map(|gap| gap.blocks.count()).sum();
            assert_eq!(log.blocks + absent, log.span().map_or(0, |span| span.count()));
        }
        true
    })
}

pub(crate) fn bundles() -> Vec<Vec<u8>> {
    MESH.with_borrow_mut(|mesh| {
        let (receipt, head) = (mesh.receipt(1, 0, span(1, 2)), mesh.nodes[0].enclave.sign_head([0; 16], TIME).unwrap());
        let node = &mesh.nodes[0];
        let (log, block) = (Entry::Log { node: node.id.clone(), first: 1 }, |number| Entry::Block(node.block(number)));
        let gap = |first, last, cause| Entry::Gap { blocks: span(first, last), cause };
        let (crash, expiry) =
            (Finding::UncleanStart(node.header(5)), Expiry { receipt: receipt.clone(), last: node.header(2) });
        vec![
            encode(&vec![
                log.clone(),
                block(1),
                block(2),
                Entry::Receipt(receipt),
                gap(3, 5, GapCause::NoCopy),
                block(6),
                Entry::Head(head),
            ]),
            encode(&vec![
                log,
                Entry::Finding(crash),
                Entry::Expiry(expiry),
                gap(1, 2, GapCause::Expired),
                block(3),
                block(4),
            ]),
        ]
    })
}

pub(crate) fn proof(input: &[u8]) -> bool {
    MESH.with_borrow(|mesh| {
        let Ok((Proof { inclusion, .. }, _)) = Proof::open(input, mesh.fleet.id()) else { return false };
        let record = (inclusion.source.as_str(), inclusion.number, inclusion.record.as_slice());
        assert_eq!(record, ("audit", 1, &b"a\n"[..]), "a record is proven without its salt");
        true
    })
}

pub(crate) fn excerpt(input: &[u8]) -> bool {
    MESH.with_borrow(|mesh| {
        let Ok((excerpt, _)) = Excerpt::open(input, mesh.fleet.id()) else { return false };
        for it in excerpt.links().flat_map(Link::records) {
            let record = (it.source.as_str(), it.number, it.record.as_slice());
            assert_eq!(record, ("audit", 1, &b"a\n"[..]), "a record is proven without its salt");
        }
        true
    })
}

pub(crate) fn excerpts() -> Vec<Vec<u8>> {
    MESH.with_borrow_mut(|mesh| {
        let (receipt, node) = (mesh.receipt(1, 0, span(1, 3)), &mesh.nodes[0]);
        let block = VerifiedBlock::verify(node.block(2), &node.id, 2, &mesh.fleet, &mut Default::default()).unwrap();
        let opened =
            Opened::choose(&block, |source, number| (source.as_str(), number) == ("audit", 1)).unwrap().unwrap();
        let links = vec![Link::Opened(opened.into()), Link::Passed(node.header(3).unchecked().clone())];
        let keys = Keys::select(&mesh.fleet, &mesh.roster, &[&name("n0"), &name("n1")]).unwrap();
        vec![Excerpt::new(vec![Part { keys, stretches: vec![Stretch { links, receipts: vec![receipt] }] }]).encode()]
    })
}

pub(crate) fn proofs() -> Vec<Vec<u8>> {
    MESH.with_borrow_mut(|mesh| {
        let (receipt, node) = (mesh.receipt(1, 0, span(1, 3)), &mesh.nodes[0]);
        let block = VerifiedBlock::verify(node.block(2), &node.id, 2, &mesh.fleet, &mut Default::default()).unwrap();
        let inclusion = Inclusion::find(&block, &name("audit"), 1).unwrap().unwrap();
        let keys = Keys::select(&mesh.fleet, &mesh.roster, &[&name("n0"), &name("n1")]).unwrap();
        vec![Proof::new(keys, inclusion, vec![node.header(3).unchecked().clone()], vec![receipt]).encode()]
    })
}

fn body_of(encoded: &[u8]) -> Vec<u8> {
    decompress(decode::<Block<'_>>(encoded).unwrap().compressed_body, MAX_BODY_BYTES).unwrap()
}
