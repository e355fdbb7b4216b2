//! A host that sends the byte interface anything, in any order, and keeps every state and receipt that it has seen.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use custos_enclave::{Batch, Boundary, Enclave, Platform, Refusal, Reply, Request, Watermark};
use custos_evidence::audit::{Custody, Loss, Offer, Receipt};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::header::{Flags, Header};
use custos_evidence::roster::Backend;
use custos_evidence::{Digest, NodeId, PublicKey, Signature, Signed, Statement};
use custos_testkit::{TIME, TestFleet, name, seeded, span};
use proptest::prelude::*;
use proptest::sample::Index;
use serde_bytes::Bytes;
use zeroize::Zeroizing;

const REPLICAS: usize = 2;

/// Sealing that really hides: the host gets only the hash of each state.
struct Vault {
    states: Arc<Mutex<BTreeMap<Digest, Vec<u8>>>>,
    random: fastrand::Rng,
}

impl Platform for Vault {
    fn backend(&self) -> Backend {
        Backend::Software
    }

    fn fill_random(&mut self, bytes: &mut [u8]) -> Result<(), Refusal> {
        self.random.fill(bytes);
        Ok(())
    }

    fn seal(&mut self, secret: &[u8]) -> Result<Vec<u8>, Refusal> {
        self.states.lock().unwrap().insert(Digest::of(&[secret]), secret.to_vec());
        Ok(Digest::of(&[secret]).0.to_vec())
    }

    fn unseal(&mut self, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>, Refusal> {
        let state = sealed.try_into().ok().and_then(|hash| self.states.lock().unwrap().get(&Digest(hash)).cloned());
        state.map(Zeroizing::new).ok_or(Refusal::CannotUnseal)
    }
}

/// The identity key, every seed of the block key, and the key of an open lot.
fn secrets_in(state: &[u8]) -> Vec<[u8; 32]> {
    use custos_evidence::lot::Opening;
    type Level = (PublicKey, Signature, Vec<Signature>, [u8; 32]);
    type Chain = (u64, [Level; 6], [u8; 32], Option<custos_evidence::header::SignedHeader>, BTreeMap<String, u64>);
    type Front = (u8, Digest, NodeId, [u8; 32], (u64, u64), Watermark, Chain);
    type OpenLot = (Option<custos_evidence::BlockSigned<Opening>>, [u8; 32]);
    let ((front, (opening, one_time_key)), _) =
        custos_evidence::encoding::decode_prefix::<(Front, OpenLot)>(state).unwrap();
    let (_, _, _, identity, _, _, (_, levels, leaf, ..)) = front;
    levels.iter().map(|level| level.3).chain([identity, leaf]).chain(opening.map(|_| one_time_key)).collect()
}

#[derive(Debug, Clone)]
enum Move {
    Raw(Vec<u8>),
    /// A new enclave, from any state so far, perhaps damaged.
    Restart {
        state: Index,
        damage: Option<Index>,
    },
    Append,
    Commit {
        stop: bool,
    },
    Confirm,
    /// Append, commit and confirm, so that there are blocks to sign for.
    Block,
    Reseal,
    Invite,
    Respond {
        auditor: usize,
        first: u64,
        count: u64,
        lost: bool,
    },
    Receipt {
        auditor: usize,
        first: u64,
        count: u64,
        forgery: Option<u8>,
    },
    /// An offer and its receipt.
    Audit {
        auditor: usize,
        count: u64,
    },
    CloseLot {
        is_commit_stuck: bool,
    },
    Replay(Index),
    /// An earlier request with one byte changed.
    Mutate(Index, Index, u8),
}

fn any_move() -> impl Strategy<Value = Move> {
    let range = || (1..4usize, 1..4u64, 1..5u64);
    prop_oneof![
        1 => prop::collection::vec(prop_oneof![0..20u8, any::<u8>()], 0..60).prop_map(Move::Raw),
        1 => (any::<Index>(), prop::option::weighted(0.2, any::<Index>())).prop_map(|(state, damage)| Move::Restart { state, damage }),
        1 => Just(Move::Append),
        2 => prop::bool::weighted(0.1).prop_map(|stop| Move::Commit { stop }),
        1 => Just(Move::Confirm),
        2 => Just(Move::Block),
        1 => Just(Move::Reseal),
        1 => Just(Move::Invite),
        2 => (range(), any::<bool>()).prop_map(|((auditor, first, count), lost)| Move::Respond { auditor, first, count, lost }),
        2 => range().prop_map(|(auditor, count, _)| Move::Audit { auditor, count }),
        1 => any::<bool>().prop_map(|is_commit_stuck| Move::CloseLot { is_commit_stuck }),
        6 => (range(), prop::option::of(0..3u8)).prop_map(|((auditor, first, count), forgery)| Move::Receipt { auditor, first, count, forgery }),
        3 => any::<Index>().prop_map(Move::Replay),
        4 => any::<(Index, Index, u8)>().prop_map(|(request, place, byte)| Move::Mutate(request, place, byte)),
    ]
}

struct Host {
    /// Node 0 lives in `boundary`. The others are its honest auditors.
    mesh: TestFleet,
    boundary: Boundary<Vault>,
    vault: Arc<Mutex<BTreeMap<Digest, Vec<u8>>>>,
    states: Vec<Vec<u8>>,
    requests: Vec<Vec<u8>>,
    replies: Vec<u8>,
    /// By the boot's nonce and the block's number.
    headers: BTreeMap<([u8; 16], u64), Header>,
    /// The log as the running enclave has it, block 1 first.
    chain: Vec<Header>,
    /// Who has truly signed for each block, by its header's digest.
    signers: BTreeMap<Digest, BTreeSet<usize>>,
    highest_watermark: u64,
}

impl Host {
    fn new() -> Self {
        let (mesh, vault) = (TestFleet::of_peers(4, REPLICAS as u32), Arc::default());
        let mut platform = Vault { states: Arc::clone(&vault), random: fastrand::Rng::with_seed(0) };
        let (secret, public) = custos_enclave::Sealed::split(&mesh.nodes[0].sealed);
        let states = vec![[&platform.seal(&secret[32..]).unwrap(), public].concat()];
        let (boundary, (requests, replies, headers, signers)) =
            (Boundary::new(Enclave::new(platform)), Default::default());
        let chain = vec![mesh.nodes[0].head()];
        let mut host =
            Self { chain, mesh, boundary, vault, states, requests, replies, headers, signers, highest_watermark: 0 };
        host.see(&host.mesh.nodes[0].head());
        host.restart(host.states[0].clone());
        host
    }

    fn restart(&mut self, sealed: Vec<u8>) {
        let random = fastrand::Rng::with_seed(self.requests.len() as u64 + 100);
        self.boundary = Boundary::new(Enclave::new(Vault { states: Arc::clone(&self.vault), random }));
        self.call(&Request::Start { sealed: Bytes::new(&sealed) });
        self.call(&Request::SetRoster { roster: Bytes::new(&self.mesh.roster.clone()) });
    }

    fn play(&mut self, next: Move) {
        let append = Request::Append { batch: Batch { source: name("audit"), time: TIME, lengths: &[1], data: b"x" } };
        match next {
            Move::Raw(bytes) => self.send(bytes),
            Move::Restart { state, damage } => {
                let mut sealed = state.get(&self.states).clone();
                damage.iter().for_each(|place| *place.get_mut(&mut sealed) ^= 1u8);
                self.restart(sealed);
            }
            Move::Append => self.call(&append),
            Move::Commit { stop } => self.call(&Request::Commit { flags: Flags::NONE.with(Flags::STOP, stop) }),
            Move::Confirm => self.call(&Request::Confirm {}),
            Move::Block => [append, Request::Commit { flags: Flags::NONE }, Request::Confirm {}]
                .iter()
                .for_each(|it| self.call(it)),
            Move::Reseal => self.call(&Request::Reseal {}),
            Move::Invite => self.call(&Request::Invite {}),
            Move::Respond { auditor, first, count, lost } => {
                let offer = match lost {
                    true => Offer::Lost { blocks: span(first, first + count - 1), loss: Loss::Gone },
                    false => Offer::Blocks { first, digests: vec![Digest::default(); count as usize] },
                };
                let challenge = self.mesh.challenge(auditor, 0, None);
                self.call(&Request::Respond { challenge, offer, time: TIME });
            }
            Move::Receipt { auditor, first, count, forgery } => {
                let receipt = self.receipt(auditor, first, count, forgery);
                self.call(&Request::TakeReceipt { receipt });
            }
            Move::Audit { auditor, count } => {
                self.play(Move::Respond { auditor, first: 1, count, lost: true });
                self.play(Move::Receipt { auditor, first: 1, count, forgery: None });
            }
            Move::CloseLot { is_commit_stuck } => {
                self.call(&Request::CloseLot { is_commit_stuck });
                self.call(&Request::ClosedLots { forget_up_to: 0 });
            }
            Move::Replay(request) => self.send(request.get(&self.requests).clone()),
            Move::Mutate(request, place, byte) => {
                let mut bytes = request.get(&self.requests).clone();
                *place.get_mut(&mut bytes) = byte;
                self.send(bytes);
            }
        }
        for request in [Request::SignHead { nonce: [0; 16], time: TIME }, Request::Progress {}] {
            self.call(&request);
            self.requests.pop();
        }
    }

    /// An honest auditor signs only for blocks that exist.
    fn receipt(&mut self, auditor: usize, first: u64, count: u64, forgery: Option<u8>) -> Signed<Receipt> {
        let (head, me) = (self.chain.last().unwrap().clone(), self.mesh.nodes[0].id.clone());
        let blocks = span(first.min(head.number), (first + count - 1).min(head.number));
        let head = if forgery == Some(0) {
            Header { node: self.mesh.nodes[auditor % 3 + 1].id.clone(), ..head }
        } else {
            head
        };
        let signed = self.mesh.nodes[auditor].enclave.sign_receipt(head, blocks, Custody::LossNoted, TIME).unwrap();
        let covered = blocks.numbers().map(|number| self.chain[number as usize - 1].digest());
        match forgery {
            None => covered.for_each(|block| self.signers.entry(block).or_default().extend([auditor])),
            Some(0) => {}
            Some(1) => return Signed::new(signed.unchecked().clone(), &self.mesh.reader_key),
            Some(_) => return Signed::new(Receipt { auditor: me, ..signed.unchecked().clone() }, &self.own_identity()),
        }
        signed
    }

    /// No real host has this. It shows that even the node's own signature is not an auditor's.
    fn own_identity(&self) -> custos_evidence::SecretKey {
        custos_evidence::SecretKey::from_seed(&secrets_in(&self.mesh.nodes[0].sealed[32..])[6])
    }

    fn call(&mut self, request: &Request<'_>) {
        self.send(encode(request));
    }

    fn send(&mut self, request: Vec<u8>) {
        let mut reply = vec![0; self.boundary.exchange(&request, &mut [])];
        self.boundary.exchange(&[], &mut reply);
        self.replies.extend(&reply);
        if request.is_empty() {
            return;
        }
        self.requests.push(request);
        match decode::<Result<Reply, Refusal>>(&reply).unwrap() {
            Ok(Reply::Commit(committed)) => {
                self.states.push(committed.sealed.to_vec());
                self.see(committed.header.unchecked());
            }
            Ok(Reply::Reseal(sealed)) => self.states.push(sealed.to_vec()),
            Ok(Reply::Respond(response)) => self.see(&response.head.unchecked().header),
            Ok(Reply::SignHead(head)) => {
                self.see(&head.unchecked().header);
                let before = |header: &Header| self.headers.values().find(|it| it.digest() == header.previous).cloned();
                self.chain = std::iter::successors(Some(head.unchecked().header.clone()), before).collect();
                self.chain.reverse();
            }
            Ok(Reply::Progress(progress)) if progress.head == self.chain.len() as u64 => {
                let is_replicated = |number: u64| {
                    self.signers
                        .get(&self.chain[number as usize - 1].digest())
                        .is_some_and(|signers| signers.len() >= REPLICAS)
                };
                assert!((1..=progress.watermark).all(is_replicated), "the watermark moved without receipts");
                assert!(progress.watermark <= progress.head);
                self.highest_watermark = self.highest_watermark.max(progress.watermark);
            }
            _ => {}
        }
    }

    fn see(&mut self, header: &Header) {
        let first = self.headers.entry((header.boot.nonce, header.number)).or_insert_with(|| header.clone());
        assert_eq!(first, header, "two headers with one number came from one boot");
    }

    fn leaked_a_secret(&self) -> bool {
        let secrets: BTreeSet<[u8; 32]> =
            self.vault.lock().unwrap().values().flat_map(|state| secrets_in(state)).collect();
        self.replies.windows(32).any(|window| secrets.contains(window))
    }
}

#[test]
fn no_host_gets_a_panic_a_secret_a_second_header_or_a_free_watermark() {
    let totals = Mutex::new((0, 0));
    proptest!(seeded(128), |(moves in prop::collection::vec(any_move(), 20..80))| {
        let mut host = Host::new();
        moves.into_iter().for_each(|next| host.play(next));
        prop_assert!(!host.leaked_a_secret());
        let mut totals = totals.lock().unwrap();
        *totals = (totals.0 + host.headers.len(), totals.1 + usize::from(host.highest_watermark > 0));
    });
    let (headers, risen) = *totals.lock().unwrap();
    assert!(
        headers > 300 && risen > 20,
        "the games did not get far enough to prove much: {headers} headers, {risen} watermarks"
    );
}

#[test]
fn the_search_for_secrets_finds_one_that_is_there() {
    let mut host = Host::new();
    host.replies.extend(host.own_identity().seed());
    assert!(host.leaked_a_secret());
}
