//! Every secret that a block key holds or once held, derived apart from the code under test.

use std::collections::BTreeMap;

use custos_enclave::Watermark;
use custos_evidence::encoding::{Version, decode};
use custos_evidence::header::SignedHeader;
use custos_evidence::keyring::Epoch;
use custos_evidence::lot::{Lot, Opening, Pool};
use custos_evidence::{BlockSigned, Digest, Name, NodeId, PublicKey, SecretKey, Signature, Span};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha512};

pub type Seed = [u8; 32];

/// A sealed state, opened. If that gains a field, decoding this fails, and with it the tests.
#[derive(Serialize, Deserialize)]
pub struct OpenState {
    version: Version<2>,
    fleet: Digest,
    node: NodeId,
    identity_seed: Seed,
    roster_revision: (u64, u64),
    watermark: Watermark,
    pub period: u64,
    levels: [Level; 6],
    pub leaf: Seed,
    last_header: Option<SignedHeader>,
    pub sources: BTreeMap<Name, u64>,
    pub opening: Option<BlockSigned<Opening>>,
    pub one_time_key: Seed,
    pub body_key: Seed,
    plain_blocks: Vec<Span>,
    pool: Pool,
    are_lots_drawn: bool,
    closed_lots: Vec<Lot>,
    epoch: Option<Epoch>,
    terms_revision: (u64, u64),
    certificates: Digest,
}

#[derive(Serialize, Deserialize)]
struct Level {
    key: PublicKey,
    certificate: Signature,
    certificates: Vec<Signature>,
    later_seeds: Seed,
}

impl OpenState {
    pub fn decode(plain: &[u8]) -> Self {
        decode(plain).unwrap()
    }

    /// All that follows from this state and could sign for a period before `current`'s, each with a name.
    ///
    /// It also checks the derivation: the last one has to lead to `current`'s own key.
    pub fn erased_by(&self, current: &Self) -> Vec<(String, Seed)> {
        let mut later = self.levels.each_ref().map(|level| level.later_seeds);
        let (mut erased, mut leaf) = (Vec::new(), self.leaf);
        for period in self.period + 1..=current.period {
            erased.extend(forms_of(&format!("the key of period {}", period - 1), &leaf));
            let top = 5 - (period.trailing_zeros() as usize / 6).min(5);
            for depth in top..6 {
                erased.push((format!("the chain at depth {depth} before period {period}"), later[depth]));
                leaf = derive("child", &later[depth]);
                later[depth] = derive("next", &later[depth]);
                if let Some(below) = later.get_mut(depth + 1) {
                    erased.extend(forms_of(&format!("the key at depth {depth} above period {period}"), &leaf));
                    *below = derive("children", &leaf);
                }
            }
        }
        assert_eq!(SecretKey::from_seed(&derive("sign", &leaf)).public(), current.levels[5].key);
        erased
    }
}

/// A seed, the Ed25519 key made from it, and the two halves into which signing expands that.
fn forms_of(name: &str, seed: &Seed) -> [(String, Seed); 4] {
    let signing = derive("sign", seed);
    let expanded = Sha512::digest(signing);
    [
        (name.into(), *seed),
        (format!("{name}, for signing"), signing),
        (format!("{name}, as a scalar"), expanded[..32].try_into().unwrap()),
        (format!("{name}, for nonces"), expanded[32..].try_into().unwrap()),
    ]
}

fn derive(purpose: &str, seed: &Seed) -> Seed {
    Digest::tagged(&format!("custos/block-key/{purpose}"), seed).0
}
