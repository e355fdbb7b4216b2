//! What root can do to a stopped node's folder, with full knowledge of the formats.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use custos_enclave::Sealed;
use custos_enclave::Watermark;
use custos_evidence::block::{VerifiedBlock, compress};
use custos_evidence::block_key::BlockKey;
use custos_evidence::body::{self, Run, Summarizer, push_length};
use custos_evidence::encoding::{Version, decode, encode};
use custos_evidence::envelope::{BodyKey, EncryptedBody, Envelope, hash_ciphertext};
use custos_evidence::header::SignedHeader;
use custos_evidence::keyring::Epoch;
use custos_evidence::lot::{Lot, Opening, Pool};
use custos_evidence::reading::{ReadKeys, Reading};
use custos_evidence::stored::StoredBlock;
use custos_evidence::{BlockSigned, Digest, Fleet, Name, NodeId, SecretKey, Signed, Span, Statement};
use custos_host::fleet::fleet_file::{FleetFile, read_roster};
use custos_host::fleet::key_file::read_key;
use custos_store::{StateFile, Store};
use custos_testkit::name;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

pub(crate) fn id(node: &str) -> NodeId {
    NodeId { name: name(node), generation: 1 }
}

/// The fleet in the folder `admin`, and what its first reader can open.
pub(crate) struct AsReader {
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) key: SecretKey,
    keys: ReadKeys,
}

impl AsReader {
    pub(crate) fn of(admin: &Path) -> Self {
        let fleet = read_roster(admin, &FleetFile::read(&admin.join("fleet.toml")).unwrap().id()).unwrap().fleet;
        let key = read_key(&admin.join("reader.key")).unwrap();
        Self { keys: ReadKeys::of(&key, &fleet).unwrap(), fleet, key }
    }

    pub(crate) fn read(&self, encoded: &[u8], origin: &NodeId, number: u64) -> Result<VerifiedBlock, String> {
        match self.keys.read(encoded, origin, number, &self.fleet, &mut Default::default()) {
            Ok(Reading::Block(block)) => Ok(*block),
            other => Err(format!("{other:?}")),
        }
    }
}

/// A block taken apart. Root cannot decrypt one, but may know its records from elsewhere, so the tests let it.
#[derive(Clone)]
pub(crate) struct Opened {
    pub(crate) header: SignedHeader,
    /// Neither compressed nor encrypted.
    pub(crate) body: Vec<u8>,
    /// What a changed body is encrypted with. The block's own key is gone.
    pub(crate) key: BodyKey,
    genuine_body: Vec<u8>,
    pub(crate) stored_body: Vec<u8>,
}

impl Opened {
    fn new(encoded: &[u8], reader: &AsReader) -> Self {
        let StoredBlock { header, body: stored_body } = StoredBlock::decode(encoded).unwrap();
        // An earlier attack may have spoiled it.
        let read = reader.read(encoded, &header.unchecked().node, header.unchecked().number);
        let body = read.map(|block| block.body().unwrap()).unwrap_or_default();
        Self { header, genuine_body: body.clone(), body, key: BodyKey([7; 32].into()), stored_body: stored_body.into() }
    }

    /// Brings `stored_body` up to date with `body`. Without the key of some period, the envelope stays the old one.
    fn pack(&mut self, signer: Option<&BlockKey>) {
        if self.body == self.genuine_body && signer.is_none() {
            return;
        }
        self.genuine_body.clone_from(&self.body);
        let compressed = compress(&self.body).unwrap();
        if !self.header.unchecked().is_encrypted() {
            self.stored_body = compressed;
            return;
        }
        let ciphertext = self.key.encrypt(compressed, [7; 12]).unwrap();
        let mut envelope = EncryptedBody::decode(&self.stored_body).unwrap().envelope;
        if let Some(signer) = signer {
            let (header, ciphertext_hash) = (self.header.unchecked().digest(), hash_ciphertext(&ciphertext));
            envelope =
                Signed::new(Envelope { header, ciphertext_hash, ..envelope.unchecked().clone() }, &signer.period_key());
        }
        self.stored_body = EncryptedBody { envelope, ciphertext: &ciphertext }.encode();
    }

    /// Signs an envelope for the body as it is now, with the keys of a state that was stolen before the commit.
    pub(crate) fn envelop_again(&mut self, stolen: &StolenState) {
        self.key = stolen.body_key.clone();
        self.pack(Some(&stolen.key));
    }

    /// For a block of one run. The new body is well formed in every way.
    pub(crate) fn change_records(&mut self, change: impl FnOnce(&mut Vec<&[u8]>)) {
        let old = std::mem::take(&mut self.body);
        let (salt_key, mut runs) = body::parse(&old).unwrap();
        let run = runs.next().unwrap().unwrap();
        assert!(runs.next().is_none());
        let (mut records, mut lengths) = (run.records().collect(), Vec::new());
        change(&mut records);
        records.iter().for_each(|record| push_length(&mut lengths, record.len()));
        self.body = salt_key.to_vec();
        Run { lengths: &lengths, data: &records.concat(), ..run }.append_to(&mut self.body);
    }

    /// Makes the header match the body, and signs it with `key`.
    pub(crate) fn sign_again(&mut self, key: &BlockKey) {
        let (salt_key, runs) = body::parse(&self.body).unwrap();
        let mut summarizer = Summarizer::new(salt_key);
        runs.for_each(|run| assert!(summarizer.add(&run.unwrap()).is_ok()));
        let header = custos_evidence::header::Header { body: summarizer.summary(), ..self.header.unchecked().clone() };
        self.header = SignedHeader::new(header, key);
        self.pack(Some(key));
    }
}

/// Writes the blocks of `origin` anew, with good checksums, in `folder` ("log" or "replicas") of the node in `dir`.
/// Everything else in that folder is dropped, but for its notes.
pub(crate) fn rewrite(dir: &Path, folder: &str, origin: &str, change: impl FnOnce(&mut Vec<Opened>)) {
    let (from, to) = (tempfile::tempdir_in(dir).unwrap(), tempfile::tempdir_in(dir).unwrap());
    fs::rename(dir.join(folder), from.path().join("log")).unwrap();
    let (real, forged) = (Store::open(from.path()).unwrap().log, Store::open(to.path()).unwrap().log);
    let reader = AsReader::of(&dir.with_file_name("admin"));
    let read = |number| real.read(&id(origin), number).unwrap().ok().map(|block| Opened::new(&block, &reader));
    let last = real.highest_header(&id(origin)).unwrap().map_or(0, |header| header.unchecked().number);
    let mut blocks: Vec<Opened> = (1..=last).filter_map(read).collect();
    change(&mut blocks);
    for mut block in blocks {
        block.pack(None);
        forged.put(&StoredBlock { header: block.header, body: &block.stored_body }).unwrap();
    }
    real.notes_after(Default::default(), usize::MAX).unwrap().0.iter().for_each(|note| forged.put_note(note).unwrap());
    fs::rename(to.path().join("log"), dir.join(folder)).unwrap();
}

/// Every secret of a software node. If the sealed state gains a field, decoding this fails, and with it the test.
#[derive(Serialize, Deserialize)]
pub(crate) struct StolenState {
    version: Version<2>,
    pub(crate) fleet: Digest,
    pub(crate) node: NodeId,
    pub(crate) identity_seed: [u8; 32],
    roster_revision: (u64, u64),
    watermark: Watermark,
    pub(crate) key: BlockKey,
    pub(crate) last_header: Option<SignedHeader>,
    pub(crate) sources: BTreeMap<Name, u64>,
    pub(crate) opening: Option<BlockSigned<Opening>>,
    pub(crate) one_time_seed: [u8; 32],
    pub(crate) body_key: BodyKey,
    plain_blocks: Vec<Span>,
    pool: Pool,
    are_lots_drawn: bool,
    pub(crate) closed_lots: Vec<Lot>,
    pub(crate) epoch: Option<Epoch>,
    terms_revision: (u64, u64),
}

impl StolenState {
    const PURPOSE: &[u8] = b"custos/sealed-state";

    pub(crate) fn take(dir: &Path) -> Self {
        let sealed = StateFile::open(&dir.join("state")).unwrap().unwrap().1;
        let (mut state, _): (Self, custos_evidence::Digest) = decode(&Self::unseal(dir, &sealed)).unwrap();
        state.key.attach_certificates(Sealed::split(&sealed).1).unwrap();
        state
    }

    pub(crate) fn unseal(dir: &Path, sealed: &[u8]) -> Vec<u8> {
        let (nonce, secret) = Sealed::split(sealed).0.split_first_chunk().unwrap();
        let (nonce, mut secret) = (Nonce::assume_unique_for_key(*nonce), secret.to_vec());
        sealing_key(dir).open_in_place(nonce, Aad::from(Self::PURPOSE), &mut secret).unwrap().to_vec()
    }

    pub(crate) fn put_back(&self, dir: &Path) {
        let (nonce, mut secret) = (Nonce::assume_unique_for_key([7; 12]), encode(self));
        sealing_key(dir).seal_in_place_append_tag(nonce, Aad::from(Self::PURPOSE), &mut secret).unwrap();
        StateFile::open(&dir.join("state"))
            .unwrap()
            .unwrap()
            .0
            .replace(&[&[7; 12], secret.as_slice()].concat())
            .unwrap();
    }
}

fn sealing_key(dir: &Path) -> LessSafeKey {
    let key = custos_host::fleet::key_file::read_secret(&dir.join("state/sealing.key")).unwrap();
    LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, key.as_slice()).unwrap())
}
