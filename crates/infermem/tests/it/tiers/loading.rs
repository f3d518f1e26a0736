//! Prefixes that come back from tiers in good health.

use std::task::Poll;
use std::time::Duration;

use infermem::kv::{self, Event};
use infermem::tier::{HostStore, Medium, TierStats};
use infermem::{KvError, Layer, Metadata};
use rstest::rstest;

use super::rig::*;
use super::store::{Call, Fault, HANG, TestStore};
use crate::{device, once, seeded};

#[rstest]
fn every_kind_of_model_goes_on_from_a_tier(
    #[values(FULL, WINDOW, RECURRENT)] layers: [Layer; 2],
    #[values(1, 2)] num_shards: usize,
) {
    seeded(|| {
        let (store, prompt) = (TestStore::disk(), tokens(1, 30));
        let devices = Vec::from_iter((0..num_shards).map(|_| device()));
        let builder = || builder_on(&devices, layout().with_layers(layers), 24).tier(store.clone());
        Rig::new(builder()).persist(&prompt[..21]);

        // In batches of one block.
        let mut rig = Rig::new(builder().staging_bytes(1));
        let seq = rig.ask(&prompt);
        assert_eq!(rig.loaded(&seq, &prompt), 20);
        let needed_blocks = match layers {
            FULL => 5,
            WINDOW => 5 + 2,
            _ => 5 + 1,
        };
        assert_eq!(rig.tier_stats()[0].loaded_blocks, needed_blocks * num_shards as u64);
        rig.compute(&seq, &prompt);
        rig.check(&seq, &prompt);
        assert_eq!((rig.stats().hit_tokens, rig.hit(&prompt[..21])), (20, 20));
    });
}

#[test]
fn a_store_in_host_memory_that_copies_its_blocks_serves_a_load_of_many_batches() {
    seeded(|| {
        let (store, prompt) = (TestStore::new(Medium::Host), tokens(1, 81));
        let builder = || builder(24).tier(store.clone());
        Rig::new(builder()).persist(&prompt);
        assert_eq!(Rig::new(builder().staging_bytes(1)).hit(&prompt), 80);
    });
}

#[test]
fn a_block_with_one_damaged_shard_is_a_miss() {
    seeded(|| {
        let store = TestStore::disk();
        let rig = || Rig::new(builder_on(&[device(), device()], layout(), 4).tier(store.clone()));
        rig().persist(P);
        store.damage(3);
        assert_eq!(rig().hit(P), 4);
    });
}

#[rstest]
fn a_load_can_be_cancelled_at_each_stage(#[values(0, 1, 2, 3, 4)] stage: usize) {
    seeded(|| {
        let store = store_with(P);
        let mut rig = Rig::new(builder(6).staging_bytes(1).tier(store.clone()));
        let hold = (stage == 4).then(|| rig.main_stream().hold().unwrap());
        match stage {
            0 => store.set(Call::Contains, HANG),
            2 | 3 => store.set(Call::Get, Fault::HangAfter(stage - 2)),
            _ => {}
        }
        let seq = if stage < 2 { rig.ask(P) } else { rig.start_load(P) };
        match stage {
            1 => rig.settle(),
            3 => rig.until(|cache| (cache.tier_stats()[0].loaded_blocks == 1).then_some(())),
            _ => {}
        }
        assert_eq!(rig.reserve(&seq, 1), Err(KvError::Loading));
        assert_eq!(rig.cancel_load(&seq), Ok(0));
        rig.compute(&seq, P);
        drop(hold);
        store.recover();
        rig.settle();
        rig.check(&seq, P);
        assert_eq!(rig.poll_load(&seq), Ok(Poll::Ready(9)));
        rig.release(seq).unwrap();
        rig.assert_at_rest();
    });
}

#[test]
fn two_requests_for_one_prefix_load_it_once() {
    seeded(|| {
        let (store, longer) = (store_with(&tokens(1, 13)), tokens(1, 14));
        let mut rig = Rig::over(&store, 4);
        store.set(Call::Get, HANG);
        let (first, second) = (rig.start_load(P), rig.ask(&longer));
        rig.until(|cache| (cache.tier_stats()[0].wanted_blocks == 5).then_some(()));
        assert_eq!((rig.poll_load(&second), rig.block_counts().held), (Ok(Poll::Pending), 2));
        store.recover();
        assert_eq!((rig.loaded(&second, &longer), rig.loaded(&first, P)), (12, 8));
        assert_eq!((store.count(Call::Get), rig.block_counts().held), (3, 3));
    });
}

#[test]
fn a_request_takes_over_a_shared_load_that_is_cancelled() {
    seeded(|| {
        let store = store_with(P);
        let mut rig = Rig::over(&store, 4);
        store.set(Call::Get, HANG);
        let (first, second) = (rig.start_load(P), rig.ask(P));
        assert_eq!(rig.poll_load(&second), Ok(Poll::Pending));
        rig.release(first).unwrap();
        store.recover();
        assert_eq!(rig.loaded(&second, P), 8);
    });
}

#[test]
fn a_load_waits_for_room() {
    once(|| {
        let mut rig = Rig::over(&store_with(P), 4);
        let (running, seq) = (rig.prefill(&tokens(50, 9)), rig.ask(P));
        rig.settle();
        assert!(matches!(rig.poll_load(&seq), Err(KvError::OutOfBlocks { needed_blocks: 2, .. })));
        rig.release(running).unwrap();
        assert_eq!(rig.loaded(&seq, P), 8);
    });
}

#[test]
fn a_cache_can_be_resized_around_a_load() {
    seeded(|| {
        let (prompt, store) = (tokens(1, 25), store_with(&tokens(1, 25)));
        let mut rig = Rig::new(builder(2).resizable(16).tier(store.clone()));
        assert!(rig.resize(8).unwrap());
        store.set(Call::Get, HANG);
        let seq = rig.start_load(&prompt);
        assert!(!rig.resize(2).unwrap());
        rig.resize(16).unwrap();
        store.recover();
        assert_eq!(rig.loaded(&seq, &prompt), 24);
        rig.release(seq).unwrap();
        assert!(rig.resize(3).unwrap());
        assert_eq!(rig.hit(P), 8);
    });
}

#[rstest]
fn a_host_tier_that_keeps_evicting_never_runs_out_of_pinned_blocks(
    #[values(1, 2)] num_shards: usize,
) {
    once(|| {
        let devices = Vec::from_iter((0..num_shards).map(|_| device()));
        let builder = builder_on(&devices, layout(), 8).staging_bytes(2 * BLOCK_BYTES);
        // With two shards, it ends in the middle of a block.
        let host = HostStore::new(5 * BLOCK_BYTES + BLOCK_BYTES / 2);
        let mut rig = Rig::new(builder.tier(host).tier(TestStore::disk()));
        let mut rng = fastrand::Rng::with_seed(1);
        (0..100).for_each(|_| rig.run(&tokens(100 * rng.u32(..6), rng.u32(5..20))));
        rig.flush(PATIENCE).unwrap();
        let stats = rig.tier_stats();
        let has_lost_none = |tier: &TierStats| tier.unsaved_blocks <= tier.missed_blocks;
        assert!(stats.iter().all(|tier| tier.errors == 0 && has_lost_none(tier)), "{stats:?}");
        assert!(stats[0].evicted_blocks > 50 && stats[1].loaded_blocks > 20, "{stats:?}");
    });
}

#[test]
fn statistics_add_up_and_events_name_the_tier() {
    once(|| {
        let builder = builder(4).events(true).tier(HostStore::new(2 * BLOCK_BYTES));
        let mut rig = Rig::new(builder.tier(TestStore::new(Medium::Remote)));
        rig.persist(P);
        rig.persist(&tokens(50, 9));
        rig.settle();
        let (mut offloaded, mut dropped) = (Vec::new(), Vec::new());
        for event in rig.drain_events() {
            match event {
                Event::Offloaded { medium, blocks, .. } => {
                    offloaded.extend(blocks.iter().map(|block| (medium, block.tag)))
                }
                Event::Dropped { medium, tags, .. } => {
                    dropped.extend(tags.iter().map(|&tag| (medium, tag)))
                }
                _ => {}
            }
        }
        let [host, remote] = [kv::Medium::Host, kv::Medium::Remote].map(|medium| [medium; 2]);
        let media = Vec::from_iter(offloaded.iter().map(|&(medium, _)| medium));
        assert_eq!(
            (&media[..], &dropped[..]),
            ([host, remote, host, remote].as_flattened(), &offloaded[..2])
        );

        // The first hit also brings it back to the host.
        for _ in 0..2 {
            rig.scribble();
            assert_eq!(rig.hit(P), 8);
            rig.flush(PATIENCE).unwrap();
        }
        let stats = rig.tier_stats();
        let counts = stats.iter().map(|tier| {
            assert_eq!(tier.loaded_bytes, tier.loaded_blocks * BLOCK_BYTES as u64);
            assert_eq!(tier.saved_bytes, tier.saved_blocks * BLOCK_BYTES as u64);
            [
                tier.wanted_blocks,
                tier.found_blocks,
                tier.loaded_blocks,
                tier.saved_blocks,
                tier.evicted_blocks,
            ]
        });
        assert_eq!(Vec::from_iter(counts), [[8, 2, 2, 6, 4], [6, 2, 2, 4, 0]]);
        assert_eq!(
            (stats[0].medium, stats[0].used_bytes),
            (Medium::Host, Some(2 * BLOCK_BYTES as u64))
        );
    });
}

#[test]
fn decoding_allocates_nothing_between_block_boundaries() {
    once(|| {
        let builder = builder_on(&[device()], layout().with_block_size(64), 4).events(true);
        let mut rig = Rig::new(builder.tier(HostStore::new(1 << 16)).tier(TestStore::disk()));
        let seq = rig.ask(&[7; 65]);
        rig.loaded(&seq, &[]);
        rig.reserve(&seq, 65).unwrap();
        rig.prepare([&seq], &mut Metadata::new()).unwrap();
        rig.commit(&seq, &[7; 65]).unwrap();
        rig.flush(PATIENCE).unwrap();
        let heap = allocation_counter::measure(|| {
            for step in 0..62 {
                rig.advance(Duration::from_millis(step));
                rig.reserve(&seq, 1).unwrap();
                rig.prepare([&seq], &mut Metadata::new()).unwrap();
                rig.commit(&seq, &[7]).unwrap();
            }
        });
        assert_eq!((heap.count_total, rig.tier_stats()[1].saved_blocks), (0, 1));
    });
}
