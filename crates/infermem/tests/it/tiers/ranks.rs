//! Shards and ranks: whose heads a stored block has, and hand-off between other numbers of them.

use infermem::model::{Array, LayerSpec, Span};
use infermem::tier::HostStore;
use infermem::{BuildError, DType, KvCacheBuilder, KvFormat, KvLayout};
use rstest::rstest;

use super::handoff::export;
use super::heads::{Heads, STATE_HEADS};
use super::rig::*;
use super::test_tier::{Kind, TestTier};
use crate::{device, once, seeded};

fn sharded(layout: &KvLayout, num_shards: usize) -> KvCacheBuilder {
    builder_on(&Vec::from_iter((0..num_shards).map(|_| device())), layout.clone(), 16)
}

/// With two heads, a block takes 256 bytes on each of two or more shards.
fn with_heads(num_heads: usize) -> KvLayout {
    KvLayout::new(2, num_heads, 8, DType::F16).with_block_size(BLOCK_SIZE)
}

/// A block takes 256 bytes.
fn mla() -> KvLayout {
    KvLayout::mla(2, 16, DType::F16).with_block_size(BLOCK_SIZE)
}

/// Shards divide its states further than its K and V, so each number of them groups the layers
/// differently.
fn hybrid() -> KvLayout {
    let attention = LayerSpec::new(Span::Full, [Array::kv(2, 8, DType::F16)]);
    let state =
        LayerSpec::new(Span::Recurrent, [Array::per_block("state", &[STATE_HEADS, 4], DType::F32)]);
    let layout = KvLayout::from_specs(vec![state; 6].into_iter().chain([attention]))
        .with_block_size(BLOCK_SIZE);
    let num_groups = |num_shards| layout.sharding(num_shards).unwrap().placement().groups().len();
    assert_eq!([2, 4, 8].map(num_groups), [4, 3, 2]);
    layout
}

#[rstest]
fn a_shards_layout_with_no_rank_is_refused_a_keyed_store(
    #[values(Kind::SharedHost, Kind::Disk, Kind::Test)] kind: Kind,
) {
    once(|| {
        let builder = sharded(&with_heads(2).shard(2).unwrap(), 1);
        let error = TestTier::new(kind, 16, 256).under(builder).build().unwrap_err();
        assert!(matches!(error, BuildError::NoRank), "{error}");
    });
}

#[rstest]
fn each_rank_loads_its_own_heads_from_a_store_that_all_share(
    #[values(with_heads(2), with_heads(8).with_layers(WINDOW), hybrid())] layout: KvLayout,
    #[values(Kind::SharedHost, Kind::Disk, Kind::Test)] kind: Kind,
) {
    once(|| {
        let (tier, shard) = (TestTier::new(kind, 64, 1024), layout.shard(2).unwrap());
        let process = |rank| Rig::dry(tier.under(sharded(&shard, 1).rank(rank)));
        let heads = |rank| Heads::new(layout.num_kv_heads()).of_rank(rank, 2);
        for rank in 0..2 {
            let mut rig = process(rank);
            assert_eq!(heads(rank).hit(&mut rig, P), 0);
            heads(rank).persist(&mut rig, P);
        }
        assert_eq!([0, 1].map(|rank| heads(rank).hit(&mut process(rank), P)), [8, 8]);
    });
}

#[test]
fn a_shards_layout_needs_no_rank_for_host_memory_of_its_own() {
    seeded(|| {
        let builder = sharded(&with_heads(2).shard(2).unwrap(), 1).tier(HostStore::new(16 * 256));
        let (mut rig, heads) = (Rig::dry(builder), Heads::new(2).of_rank(1, 2));
        heads.persist(&mut rig, P);
        rig.displace();
        rig.fill(0);
        assert_eq!(heads.hit(&mut rig, P), 8);
    });
}

#[rstest]
#[case::mla(mla(), 1024)]
#[case::two_heads(with_heads(2), 2048)]
fn a_replicated_block_is_stored_once(
    #[case] layout: KvLayout,
    #[case] stored_bytes: usize,
    #[values(Kind::Host, Kind::SharedHost, Kind::Disk, Kind::Test)] kind: Kind,
) {
    once(|| {
        // It has no room for a second copy.
        let tier = TestTier::new(kind, stored_bytes / 256, 256);
        let (heads, prompt) = (Heads::new(layout.num_kv_heads()), prompt_of(0, 4));
        let mut rig = Rig::dry(tier.under(sharded(&layout, 4)));
        heads.persist(&mut rig, &prompt);
        assert_eq!(rig.tier_stats()[0].saved_bytes, stored_bytes as u64);

        // Every shard gets it back, in blocks that hold something else by then.
        rig.displace();
        rig.fill(0);
        assert_eq!(heads.hit(&mut rig, &prompt), 16);
    });
}

#[rstest]
#[case::nhd(with_heads(8))]
#[case::hnd(with_heads(8).with_format(KvFormat::Hnd))]
#[case::repeated_heads(with_heads(2))]
#[case::mla(mla())]
#[case::window(with_heads(8).with_layers(WINDOW))]
#[case::hybrid(hybrid())]
fn a_hand_off_to_another_number_of_shards_puts_every_head_in_its_place(
    #[case] layout: KvLayout,
    #[values((4, 2), (2, 8))] counts: (usize, usize),
) {
    once(|| {
        let heads = Heads::new(layout.num_kv_heads());
        let mut to = Rig::dry(sharded(&layout, counts.1));
        // The second finds its first block cached.
        for prompt in [tokens(1, 10), [tokens(1, 5), tokens(50, 5)].concat()] {
            let mut from = Rig::dry(sharded(&layout, counts.0));
            let (seq, _) = heads.prefill(&mut from, &prompt);
            let (seq, imported) = to.import(&from.message_of(&seq)).unwrap();
            assert_eq!((imported, heads.loaded(&mut to, &seq, &prompt)), (prompt, 10));
            to.release(seq).unwrap();
        }
        to.assert_at_rest();
    });
}

#[test]
fn a_state_whose_heads_are_unknown_goes_to_no_other_number_of_shards() {
    once(|| {
        let layout = layout().with_layers(RECURRENT);
        let mut to = Rig::new(sharded(&layout, 1));
        let error = to.import(&export(sharded(&layout, 2), P)).unwrap_err();
        assert!(error.to_string().contains("shards") && !error.is_retryable(), "{error}");
        to.assert_at_rest();
    });
}
