use std::collections::BTreeSet;

use custos_enclave::Watermark;
use custos_evidence::NodeId;
use custos_testkit::{name, seeded, span};
use proptest::prelude::*;

const BLOCKS: u64 = 60;

fn auditor(index: usize) -> NodeId {
    NodeId { name: name(&format!("a{index}")), generation: 1 }
}

/// The model: every block's holders, in full.
fn holders() -> Vec<BTreeSet<usize>> {
    vec![BTreeSet::new(); BLOCKS as usize]
}

fn replicated_prefix(holders: &[BTreeSet<usize>], replicas: usize) -> u64 {
    holders.iter().take_while(|holders| holders.len() >= replicas).count() as u64
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn honest_audits_give_each_block_exactly_r_holders(
        replicas in 1..5usize,
        audits in prop::collection::vec((0..6usize, 0..8u64), 0..80),
    ) {
        let (mut watermark, mut holders) = (Watermark::default(), holders());
        for (index, more) in audits {
            let first = watermark.next_for(&auditor(index));
            if first > BLOCKS {
                continue;
            }
            let blocks = span(first, BLOCKS.min(first + more));
            for number in blocks.numbers() {
                let holders = &mut holders[number as usize - 1];
                prop_assert!(holders.len() < replicas && holders.insert(index));
            }
            watermark.record(&auditor(index), blocks, replicas);
            prop_assert_eq!(watermark.level(), replicated_prefix(&holders, replicas));
            prop_assert!(watermark.auditors_above_level() < replicas);
        }
    }

    #[test]
    fn no_order_or_repeat_of_receipts_lifts_it_past_the_truth(
        replicas in 1..5usize,
        receipts in prop::collection::vec((0..6usize, 1..=BLOCKS, 0..30u64), 0..200),
    ) {
        let (mut watermark, mut holders) = (Watermark::default(), holders());
        let mut by_lot = Watermark::default();
        for (index, first, more) in receipts {
            let (blocks, before) = (span(first, BLOCKS.min(first + more)), watermark.level());
            blocks.numbers().for_each(|number| holders[number as usize - 1].extend([index]));
            watermark.record(&auditor(index), blocks, replicas);
            by_lot.record_in_any_order(&auditor(index), blocks, replicas);
            prop_assert!((before..=replicated_prefix(&holders, replicas)).contains(&watermark.level()));
            prop_assert_eq!(by_lot.level(), replicated_prefix(&holders, replicas));
            prop_assert!(watermark.auditors_above_level() < replicas);
        }
    }
}

#[test]
fn a_new_roster_drops_revoked_holders_and_applies_its_r() {
    let mut watermark = Watermark::default();
    watermark.record(&auditor(0), span(1, 9), 3);
    watermark.record(&auditor(1), span(1, 5), 3);
    watermark.apply_roster(0, |_| true);
    assert_eq!(watermark.level(), 0, "with no auditors, nothing is replicated");
    watermark.apply_roster(1, |id| *id != auditor(0));
    assert_eq!(watermark.level(), 5);
}
