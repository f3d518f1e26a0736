//! A tier with no room left still serves the start of what was used last.

use rstest::rstest;

use super::handoff::export;
use super::rig::*;
use super::test_tier::{Kind, TestTier};
use crate::once;

#[rstest]
fn a_prompt_larger_than_its_tier_keeps_its_start(
    #[values(Kind::Host, Kind::SharedHost, Kind::Disk)] kind: Kind,
    #[values(150, 300)] num_blocks: usize,
) {
    once(|| {
        let (tier, prompt) = (TestTier::new(kind, 100, BLOCK_BYTES), prompt_of(0, num_blocks));
        let mut rig = Rig::dry(tier.under(builder(num_blocks + 1)));
        rig.persist(&prompt);
        rig.displace();
        let hit_blocks = rig.hit(&prompt) / BLOCK_SIZE;
        assert!(hit_blocks >= 90, "{hit_blocks} of the tier's 100 blocks can be hit");
    });
}

/// A pool of 256 blocks and host memory for 1,024, both full, and the last prompt that they were given.
fn full() -> (Rig, Vec<u32>) {
    let host = TestTier::new(Kind::Host, 1024, BLOCK_BYTES);
    let mut rig = Rig::dry(host.under(builder(256).resizable(256)));
    for number in 0..100 {
        rig.run(&prompt_of(number, 16));
        rig.settle();
    }
    (rig, prompt_of(99, 16))
}

#[test]
fn a_full_host_tier_keeps_the_last_prompt_through_a_change_of_weights() {
    once(|| {
        let (mut rig, last) = full();
        rig.reset_to(b"other weights").unwrap();
        rig.reset_to(b"weights").unwrap();
        assert_eq!(rig.hit(&last), 64);
    });
}

#[test]
fn a_change_of_weights_waits_for_a_copy_to_host_memory_that_is_under_way() {
    once(|| {
        let host = TestTier::new(Kind::Host, 64, BLOCK_BYTES);
        let (mut rig, prompt) = (Rig::dry(host.under(builder(32))), prompt_of(0, 16));
        rig.run(&prompt);
        rig.pass(std::time::Duration::ZERO);
        rig.reset_to(b"weights").unwrap();
        assert_eq!(rig.hit(&prompt), 64);
    });
}

#[test]
fn a_full_host_tier_keeps_the_last_prompt_through_a_flush_and_a_shrink() {
    once(|| {
        let (mut rig, last) = full();
        rig.flush(PATIENCE).unwrap();
        rig.until(|cache| cache.resize(1).unwrap().then_some(()));
        assert!(rig.resize(256).unwrap());
        assert_eq!(rig.hit(&last), 64);
    });
}

#[test]
fn a_full_host_tier_keeps_the_last_prompt_through_a_flush_and_a_long_import() {
    once(|| {
        let ((mut rig, last), long) = (full(), prompt_of(100, 254));
        let message = export(builder(256), &long);
        rig.flush(PATIENCE).unwrap();
        let (seq, _) = rig.until(|cache| cache.import(&message).ok());
        assert_eq!(rig.loaded(&seq, &long), long.len());
        rig.release(seq).unwrap();
        rig.settle();
        assert_eq!(rig.hit(&last), 64);
    });
}
