//! In-memory fleets of real enclave cores. Only tests use this crate.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

pub mod memory;
pub mod seeds;

use custos_enclave::{Batch, Boundary, Created, Enclave, Gate, Identity, Keying, Platform, Refusal, Remote, Started};
use custos_evidence::audit::{Challenge, Custody, Offer, Receipt, Response};
use custos_evidence::block::{compress, transfer_digest};
use custos_evidence::block_key::BlockKey;
use custos_evidence::body::{Run, push_length};
use custos_evidence::encoding::{decode, decode_prefix, encode};
use custos_evidence::enrolment::Enrolment;
use custos_evidence::envelope::{EncryptedBody, hash_ciphertext};
use custos_evidence::header::{BlockId, Flags, Header, SignedHeader};
use custos_evidence::lot::Lot;
use custos_evidence::roster::{Backend, Node, Parameters, Party, Role, Roster};
use custos_evidence::stored::StoredBlock;
use custos_evidence::terms::{Placement, Terms};
use custos_evidence::{
    Digest, Fleet, Name, NodeId, PublicKey, SecretKey, Signed, SignedRoster, Span, Statement, Timestamp,
};
use proptest::test_runner::{Config, RngSeed};
use serde_bytes::Bytes;
use zeroize::Zeroizing;

pub const TIME: Timestamp = Timestamp(1_700_000_000_000_000);

/// Property tests run the same cases every time. `PROPTEST_RNG_SEED` picks others.
pub fn seeded(cases: u32) -> Config {
    let default = Config::default();
    let rng_seed = if default.rng_seed == RngSeed::Random { RngSeed::Fixed(2020) } else { default.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, ..default }
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn span(first: u64, last: u64) -> Span {
    Span::new(first, last).unwrap()
}

/// What the keyring draws its secrets from.
pub fn secrets(seed: u64) -> impl FnMut() -> Result<Zeroizing<[u8; 32]>, custos_evidence::Error> {
    let mut random = fastrand::Rng::with_seed(seed);
    move || Ok(Zeroizing::new(std::array::from_fn(|_| random.u8(..))))
}

/// Seeded randomness, and sealing that detects damage but hides nothing, as from a thief with root.
pub struct TestPlatform(pub fastrand::Rng);

impl Platform for TestPlatform {
    fn backend(&self) -> Backend {
        Backend::Software
    }

    fn fill_random(&mut self, bytes: &mut [u8]) -> Result<(), Refusal> {
        self.0.fill(bytes);
        Ok(())
    }

    fn seal(&mut self, secret: &[u8]) -> Result<Vec<u8>, Refusal> {
        Ok([&Digest::of(&[secret]).0, secret].concat())
    }

    fn unseal(&mut self, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>, Refusal> {
        let intact = sealed.split_first_chunk().filter(|(check, secret)| Digest::of(&[secret]).0 == **check);
        intact.map(|(_, secret)| Zeroizing::new(secret.to_vec())).ok_or(Refusal::CannotUnseal)
    }
}

/// Gives an enclave that has not been started, with randomness from this seed if it takes any.
pub type Load = fn(u64) -> Box<dyn Gate + Send>;

pub const DIRECTLY: Load = |seed| Box::new(Enclave::new(TestPlatform(fastrand::Rng::with_seed(seed))));

/// The same code on both sides as with SGX, without the ecall between.
pub const THROUGH_BYTES: Load = |seed| {
    let mut boundary = Boundary::new(Enclave::new(TestPlatform(fastrand::Rng::with_seed(seed))));
    Box::new(Remote(move |request: &[u8], reply: &mut [u8]| Ok(boundary.exchange(request, reply))))
};

/// What node `n<index>` is created with.
pub fn identity(index: usize, role: Role, fleet: Digest) -> Identity {
    let node = NodeId { name: name(&format!("n{index}")), generation: 1 };
    let transport_key = SecretKey::from_seed(&Digest::of(&[node.name.as_str().as_bytes()]).0).public();
    Identity { fleet, node, role, addresses: vec![], transport_key, epoch: None }
}

/// Lists so many more peers, with the longest names and long addresses. They have no enclaves.
pub fn add_strangers(roster: &mut Roster, count: usize) {
    let model = roster.nodes[0].clone();
    roster.nodes.extend((0..count).map(|index| Node {
        name: name(&format!("x{index:063}")),
        role: Role::Peer,
        addresses: vec![format!("{index:090}.example.org:7401").parse().unwrap()],
        transport_key: PublicKey(Digest::of(&[&index.to_be_bytes()]).0),
        ..model.clone()
    }));
}

/// An enclave and an honest host whose disk is memory.
pub struct TestNode {
    pub id: NodeId,
    pub enclave: Box<dyn Gate + Send>,
    pub sealed: Vec<u8>,
    /// Encoded, block 1 first.
    pub blocks: Vec<Vec<u8>>,
    /// What its clock says, which stands still.
    pub time: Timestamp,
    roster: Vec<u8>,
    open_runs: Vec<u8>,
    random: fastrand::Rng,
    load: Load,
}

impl TestNode {
    /// One that has not been started, with its request to be enrolled.
    pub fn create(identity: Identity, seed: u64) -> (Self, Signed<Enrolment>) {
        Self::loaded(DIRECTLY, identity, seed)
    }

    fn loaded(load: Load, identity: Identity, seed: u64) -> (Self, Signed<Enrolment>) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (id, mut enclave) = (identity.node.clone(), load(random.u64(..)));
        let Created { enrolment, sealed, .. } = enclave.create(identity, None).unwrap();
        let (blocks, roster, open_runs) = Default::default();
        (Self { id, enclave, sealed: sealed.to_vec(), blocks, time: TIME, roster, open_runs, random, load }, enrolment)
    }

    /// Its first start, in a fleet that has terms and a register too.
    pub fn start_under(&mut self, roster: &SignedRoster) {
        self.enclave = (self.load)(self.random.u64(..));
        self.enclave.start(Bytes::new(&self.sealed)).unwrap();
        self.enclave.take_roster(roster).unwrap();
        self.append("custos", &[b"{\"event\":\"start\"}\n"]);
        self.commit(Flags::NONE);
    }

    /// Starts a new enclave from `sealed` and commits its start block. Open records are lost, as in a crash.
    pub fn boot(&mut self) -> Started {
        self.enclave = (self.load)(self.random.u64(..));
        let started = self.enclave.start(Bytes::new(&self.sealed)).unwrap();
        self.enclave.set_roster(Bytes::new(&self.roster)).unwrap();
        self.blocks.truncate(started.last_header.as_ref().map_or(0, |last| last.unchecked().number as usize));
        self.open_runs.clear();
        self.append("custos", &[b"start\n"]);
        self.commit(Flags::NONE);
        started
    }

    pub fn stop(&mut self) -> SignedHeader {
        self.append("custos", &[b"stop\n"]);
        self.commit(Flags::STOP)
    }

    pub fn append(&mut self, source: &str, records: &[&[u8]]) -> Span {
        let (source, data, mut lengths) = (name(source), records.concat(), Vec::new());
        records.iter().for_each(|record| push_length(&mut lengths, record.len()));
        let (lengths, data) = (lengths.as_slice(), data.as_slice());
        let numbers = self.enclave.append(Batch { source: source.clone(), time: self.time, lengths, data }).unwrap();
        Run { source, first_number: numbers.first(), time: self.time, lengths, data }.append_to(&mut self.open_runs);
        numbers
    }

    pub fn commit(&mut self, flags: Flags) -> SignedHeader {
        self.commit_with(flags, |compressed, Keying { key, nonce }| key.encrypt(compressed, nonce).unwrap())
    }

    /// If the block is encrypted, `encrypt` makes the ciphertext of its compressed body.
    pub fn commit_with(&mut self, flags: Flags, encrypt: impl FnOnce(Vec<u8>, Keying) -> Vec<u8>) -> SignedHeader {
        let committed = self.enclave.commit(flags).unwrap();
        let mut body =
            compress(&[committed.salt_key.as_slice(), &std::mem::take(&mut self.open_runs)].concat()).unwrap();
        if committed.header.unchecked().is_encrypted() {
            let ciphertext = encrypt(body, self.enclave.body_key().unwrap());
            let envelope = self.enclave.sign_envelope(hash_ciphertext(&ciphertext)).unwrap();
            body = EncryptedBody { envelope, ciphertext: &ciphertext }.encode();
        }
        self.blocks.push(StoredBlock { header: committed.header.clone(), body: &body }.encode());
        self.sealed = committed.sealed.to_vec();
        self.enclave.confirm().unwrap();
        committed.header
    }

    /// Commits one block of `audit` records.
    pub fn log(&mut self, records: &[&[u8]]) -> SignedHeader {
        self.append("audit", records);
        self.commit(Flags::NONE)
    }

    /// Starts again from a state in which an intruder has set the count of `source`'s records.
    pub fn renumber(&mut self, source: &str, records: u64) {
        let (secret, public) = custos_enclave::Sealed::split(&self.sealed);
        let mut state = seeds::OpenState::decode(&secret[size_of::<Digest>()..]);
        state.sources.insert(name(source), records);
        self.sealed = [&TestPlatform(self.random.fork()).seal(&encode(&state)).unwrap(), public].concat();
        self.boot();
    }

    /// Has a key that is still in its first period go on as if so many times 2^24 blocks had been written, and starts
    /// again. From then on `blocks` is of no use.
    pub fn skip_blocks(&mut self, times: u64) {
        type Front = (u8, Digest, NodeId, [u8; 32], (u64, u64), custos_enclave::Watermark);
        let (secret, public) = custos_enclave::Sealed::split(&self.sealed);
        let plain = &secret[size_of::<Digest>()..secret.len() - size_of::<Digest>()];
        let ((front, mut key, _), rest): ((Front, BlockKey, Option<SignedHeader>), _) = decode_prefix(plain).unwrap();
        key.attach_certificates(public).unwrap();
        for time in 1..=times {
            // At the last period under one of its upper keys, a key goes on to that one's sibling.
            let encoded = encode(&key);
            let levels = decode_prefix::<u64>(&encoded).unwrap().1;
            key = decode::<BlockKey>(&[&encode(&((time << 24) - 1)), levels].concat()).unwrap().next().unwrap();
        }
        let state = [&encode(&(front, key.next().unwrap(), None::<SignedHeader>)), rest].concat();
        self.sealed = TestPlatform(self.random.fork()).seal(&state).unwrap();
        self.enclave = (self.load)(self.random.u64(..));
        self.enclave.start(Bytes::new(&self.sealed)).unwrap();
        self.enclave.set_roster(Bytes::new(&self.roster)).unwrap();
    }

    pub fn block(&self, number: u64) -> &[u8] {
        &self.blocks[number as usize - 1]
    }

    pub fn stored(&self, number: u64) -> StoredBlock<'_> {
        StoredBlock::decode(self.block(number)).unwrap()
    }

    pub fn header(&self, number: u64) -> SignedHeader {
        self.stored(number).header
    }

    pub fn head(&self) -> Header {
        self.header(self.blocks.len() as u64).unchecked().clone()
    }

    /// Closes the open lot, and gives it.
    pub fn close_lot(&mut self) -> Lot {
        self.enclave.close_lot(false).unwrap();
        self.enclave.closed_lots(0).unwrap().lots.pop().unwrap()
    }

    /// Offers whatever is due, as it stands in `blocks`.
    pub fn respond(&mut self, challenge: &Signed<Challenge>) -> Response {
        let offer = self.enclave.due(challenge.clone()).unwrap().map_or(Offer::Nothing, |due| Offer::Blocks {
            first: due.first(),
            digests: due.numbers().map(|number| transfer_digest(self.block(number))).collect(),
        });
        self.enclave.respond(challenge.clone(), offer, self.time).unwrap()
    }
}

/// Nodes `n0`, `n1` and so on, enrolled and started, with one reader called `admin`.
pub struct TestFleet {
    pub fleet: Fleet,
    pub roster: Vec<u8>,
    pub fleet_key: SecretKey,
    pub reader_key: SecretKey,
    pub nodes: Vec<TestNode>,
}

impl TestFleet {
    pub fn of_peers(count: usize, replicas: u32) -> Self {
        Self::new(&vec![Role::Peer; count], Parameters { replicas, ..Parameters::default() })
    }

    pub fn new(roles: &[Role], parameters: Parameters) -> Self {
        Self::loaded(DIRECTLY, roles, parameters)
    }

    pub fn loaded(load: Load, roles: &[Role], parameters: Parameters) -> Self {
        let (fleet_key, reader_key) = (SecretKey::from_seed(&[1; 32]), SecretKey::from_seed(&[2; 32]));
        let fleet_id = fleet_key.public().fleet_id();
        let mut roster = Roster::new(fleet_key.public(), parameters, TIME);
        roster.readers.push(Party { name: name("admin"), key: reader_key.public(), revoked: false, addresses: vec![] });
        let mut nodes = Vec::new();
        for (index, &role) in roles.iter().enumerate() {
            let (node, enrolment) = TestNode::loaded(load, identity(index, role, fleet_id), index as u64);
            // On hardware the suite tests the enclave, not its quote.
            roster.admit(&enrolment, TIME, |_| Ok(Digest::default())).unwrap();
            nodes.push(node);
        }
        let roster = roster.sign(&fleet_key);
        for node in &mut nodes {
            node.roster.clone_from(&roster);
            node.boot();
        }
        Self { fleet: Fleet::open(&roster, &fleet_id).unwrap(), roster, fleet_key, reader_key, nodes }
    }

    /// Signs the next version of the roster and gives it to every node.
    pub fn change_roster(&mut self, change: impl FnOnce(&mut Roster)) {
        let mut roster = self.fleet.roster().clone();
        change(&mut roster);
        roster.version += 1;
        self.roster = roster.sign(&self.fleet_key);
        self.fleet = Fleet::open(&self.roster, self.fleet.id()).unwrap();
        for node in &mut self.nodes {
            node.roster.clone_from(&self.roster);
            node.enclave.set_roster(Bytes::new(&self.roster)).unwrap();
        }
    }

    /// Has every log draw lots from its next block on, and gives the signed terms.
    pub fn begin_lots(&mut self) -> Vec<u8> {
        let mut terms = Terms::new(*self.fleet.id(), Placement::Lot);
        terms.begin_lots(
            self.nodes.iter().map(|it| (it.id.clone(), it.blocks.len() as u64 + 1)).collect(),
            self.fleet.roster(),
        );
        self.set_terms(terms)
    }

    /// Has every log encrypted to a new epoch from its next block on, and gives the signed terms.
    pub fn begin_epoch(&mut self) -> Vec<u8> {
        let mut terms = self.fleet.terms().cloned().unwrap_or(Terms::new(*self.fleet.id(), Placement::FirstCome));
        self.change_roster(|_| {});
        let (roster, keyring) = (self.fleet.roster(), &mut terms.encryption.keyring);
        keyring.begin_epoch(self.fleet_key.public(), roster, TIME, &mut secrets(roster.version)).unwrap();
        terms.encryption.is_on = true;
        self.set_terms(terms)
    }

    pub fn set_terms(&mut self, terms: Terms) -> Vec<u8> {
        let signed = terms.sign(&self.fleet, &self.fleet_key);
        self.fleet.set_terms(&signed).unwrap();
        self.nodes.iter_mut().for_each(|node| node.enclave.set_terms(Bytes::new(&signed)).unwrap());
        signed
    }

    pub fn challenge(&mut self, auditor: usize, target: usize, known: Option<BlockId>) -> Signed<Challenge> {
        let target = self.nodes[target].id.clone();
        self.nodes[auditor].enclave.sign_challenge(target, known).unwrap()
    }

    pub fn receipt(&mut self, auditor: usize, origin: usize, blocks: Span) -> Signed<Receipt> {
        let origin = &self.nodes[origin];
        let custody = Custody::Held {
            before: origin.header(blocks.first()).unchecked().previous,
            last: origin.header(blocks.last()).unchecked().digest(),
        };
        let head = origin.head();
        let auditor = &mut self.nodes[auditor];
        auditor.enclave.sign_receipt(head, blocks, custody, auditor.time).unwrap()
    }

    /// One whole audit in which both sides are honest.
    pub fn audit(&mut self, auditor: usize, target: usize) -> (Response, Option<Signed<Receipt>>) {
        let challenge = self.challenge(auditor, target, None);
        let response = self.nodes[target].respond(&challenge);
        let receipt = response.offer.span().map(|blocks| self.receipt(auditor, target, blocks));
        if let Some(receipt) = &receipt {
            self.nodes[target].enclave.take_receipt(receipt.clone()).unwrap();
        }
        (response, receipt)
    }
}
