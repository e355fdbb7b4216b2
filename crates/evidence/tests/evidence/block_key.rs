use custos_evidence::block_key::{BlockKey, ChainCache};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::header::{Header, SignedHeader};
use custos_evidence::{BlockSigned, PublicKey};
use custos_testkit::{TestFleet, seeded};
use proptest::prelude::*;

fn header_numbered(number: u64) -> Header {
    static SAMPLE: std::sync::LazyLock<Header> =
        std::sync::LazyLock::new(|| TestFleet::of_peers(1, 1).nodes[0].header(1).unchecked().clone());
    Header { number, ..SAMPLE.clone() }
}

fn key_at(seed: &[u8; 32], period: u64) -> (BlockKey, PublicKey) {
    let (key, public) = BlockKey::generate(seed);
    ((0..period).fold(key, |key, _| key.next().unwrap()), public)
}

fn verifies(header: &SignedHeader, public: &PublicKey, cache: &mut ChainCache) -> bool {
    let with_cache = header.verify_with(public, cache).is_ok();
    assert_eq!(
        with_cache,
        header.verify_with(public, &mut ChainCache::default()).is_ok(),
        "the cache changed an answer"
    );
    with_cache
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_key_signs_for_its_own_period_and_no_other(seed: [u8; 32], period in 0..200u64, other in 0..200u64) {
        let ((key, public), cache) = (key_at(&seed, period), &mut ChainCache::default());
        prop_assert!(verifies(&BlockSigned::new(header_numbered(period), &key), &public, cache));
        for claimed in [other, period ^ 1, period ^ 64, period + (1 << 30), period + (1 << 36), u64::MAX] {
            prop_assert_eq!(verifies(&BlockSigned::new(header_numbered(claimed), &key), &public, cache), claimed == period);
        }
    }

    #[test]
    fn a_stored_key_holds_no_earlier_periods_secret(seed: [u8; 32], period in 1..140u64) {
        let (mut key, _) = BlockKey::generate(&seed);
        let mut secrets = vec![seed.to_vec()];
        for _ in 0..period {
            secrets.push(encode(&key).rchunks(32).next().unwrap().to_vec());
            key = key.next().unwrap();
        }
        let stored = encode(&key);
        prop_assert!(!stored.windows(32).any(|window| secrets.iter().any(|secret| secret == window)));
        prop_assert_eq!(encode(&decode::<BlockKey>(&stored).unwrap().next().unwrap()), encode(&key.next().unwrap()));
    }

    #[test]
    fn any_changed_bit_of_a_signed_header_fails(seed: [u8; 32], places: [prop::sample::Index; 16], bit in 0..8u8) {
        let ((key, public), cache) = (key_at(&seed, 3), &mut ChainCache::default());
        let header = BlockSigned::new(header_numbered(3), &key);
        prop_assert!(verifies(&header, &public, cache));
        for place in places {
            let mut bytes = encode(&header);
            *place.get_mut(&mut bytes) ^= 1u8 << bit;
            prop_assert!(!decode(&bytes).is_ok_and(|changed| verifies(&changed, &public, cache)));
        }
    }
}

#[test]
fn every_period_verifies_across_the_turn_of_two_levels() {
    let (mut key, public) = BlockKey::generate(&[7; 32]);
    let cache = &mut ChainCache::default();
    for period in 0..64 * 64 + 2 {
        assert_eq!(key.period(), period);
        assert!(BlockSigned::new(header_numbered(period), &key).verify_with(&public, cache).is_ok(), "{period}");
        assert!(encode(&key).len() < 25_600);
        key = key.next().unwrap();
    }
}

#[test]
fn work_done_ahead_gives_the_same_keys() {
    let (mut key, _) = BlockKey::generate(&[7; 32]);
    let mut groundwork = custos_evidence::block_key::Groundwork::default();
    for period in 0..4300 {
        if period % 200 < 150 {
            key.prepare(&mut groundwork);
        }
        let (plain, prepared) = (key.next().unwrap(), key.next_with(&mut groundwork).unwrap());
        assert!(custos_evidence::encoding::encode(&plain) == custos_evidence::encoding::encode(&prepared), "{period}");
        key = prepared;
    }
}
