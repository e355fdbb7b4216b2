//! What root can do to a stopped node's folder, with full knowledge of the formats.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use custos_enclave::Watermark;
use custos_evidence::block::{Block, compress, decompress};
use custos_evidence::block_key::BlockKey;
use custos_evidence::body::{self, MAX_BODY_BYTES, Run, Summarizer, push_length};
use custos_evidence::encoding::{Version, decode, encode};
use custos_evidence::header::SignedHeader;
use custos_evidence::lot::{Lot, Opening, Pool};
use custos_evidence::{BlockSigned, Digest, Name, NodeId};
use custos_store::{StateFile, Store};
use custos_testkit::name;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

pub(crate) fn id(node: &str) -> NodeId {
    NodeId { name: name(node), generation: 1 }
}

/// A block taken apart.
#[derive(Clone)]
pub(crate) struct Opened {
    pub(crate) header: SignedHeader,
    pub(crate) body: Vec<u8>,
}

impl Opened {
    pub(crate) fn new(encoded: &[u8]) -> Self {
        let block: Block<'_> = decode(encoded).unwrap();
        Self { body: decompress(block.compressed_body, MAX_BODY_BYTES).unwrap(), header: block.header }
    }

    pub(crate) fn encoded(&self) -> Vec<u8> {
        encode(&Block { header: self.header.clone(), compressed_body: &compress(&self.body).unwrap() })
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
    }
}

/// Writes the blocks of `origin` anew, with good checksums, in `folder` ("log" or "replicas") of the node in `dir`.
/// Everything else in that folder is dropped, but for its notes.
pub(crate) fn rewrite(dir: &Path, folder: &str, origin: &str, change: impl FnOnce(&mut Vec<Opened>)) {
    let (from, to) = (tempfile::tempdir_in(dir).unwrap(), tempfile::tempdir_in(dir).unwrap());
    fs::rename(dir.join(folder), from.path().join("log")).unwrap();
    let (real, forged) = (Store::open(from.path()).unwrap().log, Store::open(to.path()).unwrap().log);
    let read = |number| real.read(&id(origin), number).unwrap().ok().map(|block| Opened::new(&block));
    let last = real.highest_header(&id(origin)).unwrap().map_or(0, |header| header.unchecked().number);
    let mut blocks: Vec<Opened> = (1..=last).filter_map(read).collect();
    change(&mut blocks);
    blocks.iter().for_each(|block| forged.put(&decode(&block.encoded()).unwrap()).unwrap());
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
    pool: Pool,
    are_lots_drawn: bool,
    pub(crate) closed_lots: Vec<Lot>,
}

impl StolenState {
    const PURPOSE: &[u8] = b"custos/sealed-state";

    pub(crate) fn take(dir: &Path) -> Self {
        decode(&Self::unseal(dir, &StateFile::open(&dir.join("state")).unwrap().unwrap().1)).unwrap()
    }

    pub(crate) fn unseal(dir: &Path, sealed: &[u8]) -> Vec<u8> {
        let (nonce, secret) = sealed.split_first_chunk().unwrap();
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
