//! Tiers keep what can be hit: whole prefixes from their start, and the windows and states at their ends.

use std::collections::HashSet;

use infermem::events::{KvEvent, Translator};
use infermem::{DType, KvCacheBuilder, KvLayout, Layer, Prompt};
use rstest::rstest;

use super::handoff::export;
use super::rig::*;
use super::store::TestStore;
use super::test_tier::{Kind, TestTier};
use crate::{device, once, seeded};

/// With no checkpoints but those at a prompt's end and at its junctions.
fn builder_with(layers: [Layer; 2], num_blocks: usize) -> KvCacheBuilder {
    builder_on(&[device()], layout().with_layers(layers).with_checkpoint_tokens(2048), num_blocks)
}

#[rstest]
fn a_full_tier_loses_a_prompt_from_its_end(
    #[values(Kind::Host, Kind::SharedHost, Kind::Disk)] kind: Kind,
) {
    once(|| {
        let tier = TestTier::new(kind, 1000, BLOCK_BYTES);
        let (mut rig, prompts) =
            (Rig::dry(tier.under(builder(601))), [prompt_of(0, 600), prompt_of(1, 410)]);
        for prompt in &prompts {
            rig.persist(prompt);
            rig.displace();
        }
        assert_eq!(rig.tier_stats()[0].evicted_blocks, 10);
        assert_eq!(rig.hit(&prompts[0]) / BLOCK_SIZE, 590);
    });
}

#[rstest]
#[case::in_use_over_a_disk(Kind::Disk, false)]
#[case::pinned_over_a_disk(Kind::Disk, true)]
#[case::in_use_over_host_memory(Kind::SharedHost, false)]
fn a_prompt_that_never_leaves_the_device_survives_a_restart(
    #[case] kind: Kind,
    #[case] is_pinned: bool,
) {
    once(|| {
        let (tier, hot) = (TestTier::new(kind, 10_000, BLOCK_BYTES), prompt_of(0, 200));
        let mut rig = Rig::dry(tier.under(builder(2000)));
        rig.persist(&hot);
        let pin = is_pinned.then(|| rig.pin(Prompt::new(&hot).salt(b"")).unwrap());
        for number in 1..=44 {
            rig.run(&prompt_of(number, 250));
            rig.settle();
            assert_eq!(rig.probe(Prompt::new(&hot).salt(b"")), Ok(800));
            if !is_pinned {
                rig.run(&hot);
            }
        }
        rig.flush(PATIENCE).unwrap();
        assert!(rig.tier_stats()[0].evicted_blocks >= 1200, "{:?}", rig.tier_stats());
        drop((pin, rig));
        assert_eq!(Rig::dry(tier.under(builder(2000))).hit(&hot), 800);
    });
}

#[rstest]
#[case::a_restart(1, 1)]
#[case::some_keys_expire(6, 3)]
#[case::a_restart_just_before_the_flush(11, 1)]
fn a_flush_repairs_a_store_that_forgot(
    #[case] after_turn: usize,
    #[case] one_in: usize,
    #[values(FULL, WINDOW, RECURRENT)] layers: [Layer; 2],
) {
    once(|| {
        let store = TestStore::disk();
        let engine = || Rig::new(builder_with(layers, 128).tier(store.clone()));
        let mut rig = engine();
        for turn in 1..=11 {
            rig.run(&prompt_of(0, 2 * turn));
            if turn == after_turn {
                rig.flush(PATIENCE).unwrap();
                store.forget(store.keys().into_iter().step_by(one_in));
            }
        }
        rig.flush(PATIENCE).unwrap();
        assert_eq!(engine().hit(&prompt_of(0, 22)), 88);
    });
}

#[test]
fn a_store_that_forgot_is_repaired_by_use_alone() {
    seeded(|| {
        let store = TestStore::disk();
        let mut rig = Rig::over(&store, 16);
        rig.persist(&prompt_of(0, 4));
        store.forget(store.keys());
        rig.run(&prompt_of(0, 8));
        rig.until(|_| (store.len() == 8).then_some(()));
        assert_eq!(Rig::over(&store, 16).hit(&prompt_of(0, 8)), 32);
    });
}

/// Each document has 512 full blocks, and 320 window blocks at its end, out of 3,072 that it computes.
#[rstest]
#[case(Kind::Host, 6)]
#[case(Kind::SharedHost, 6)]
#[case(Kind::Disk, 6)]
#[ignore = "takes seconds in a debug build"]
#[case(Kind::SharedHost, 40)]
fn windows_do_not_flood_a_tier(#[case] kind: Kind, #[case] num_documents: usize) {
    once(|| {
        let pattern = [Layer::Window { window_tokens: 1024 }; 5].into_iter().chain([Layer::Full]);
        let layout = KvLayout::new(6, 1, 2, DType::F16).with_layers(pattern);
        let documents = Vec::from_iter((0..num_documents).map(|number| prompt_of(number, 2048)));
        let num_hit = |builder: KvCacheBuilder| {
            let mut rig = Rig::dry(builder);
            for document in &documents {
                rig.run_in_steps(document, 2048, Rig::settle);
                rig.flush(PATIENCE).unwrap();
            }
            documents.iter().filter(|document| rig.hit(document) == 8192).count()
        };

        // A running document needs blocks that a tier does not.
        let pool = |num_blocks| builder_on(&[device()], layout.clone(), num_blocks);
        let num_blocks = 900 * num_documents;
        assert_eq!(num_hit(pool(num_blocks + 640)), num_documents);
        let tier = TestTier::new(kind, num_blocks, layout.bytes_per_block().unwrap());
        assert_eq!(num_hit(tier.under(pool(2048))), num_documents);
    });
}

#[rstest]
fn a_branch_point_that_only_a_tier_knows_gets_its_state(
    #[values(RECURRENT, WINDOW)] layers: [Layer; 2],
    #[values(Kind::Host, Kind::SharedHost, Kind::Disk, Kind::Test)] kind: Kind,
) {
    once(|| {
        let later_hits = |mut rig: Rig, between: fn(&mut Rig)| {
            let [_, _, third, fourth] = [100, 200, 300, 400].map(|own| {
                let prompt = [tokens(1, 20), tokens(own, 10)].concat();
                let seq = rig.ask(&prompt);
                let hit = rig.loaded(&seq, &prompt);
                rig.compute(&seq, &prompt);
                rig.release(seq).unwrap();
                rig.flush(PATIENCE).unwrap();
                between(&mut rig);
                hit
            });
            [third, fourth]
        };
        assert_eq!(later_hits(Rig::new(builder_with(layers, 64)), |_| ()), [20, 20]);
        let tier = TestTier::new(kind, 64, BLOCK_BYTES);
        assert_eq!(
            later_hits(Rig::new(tier.under(builder_with(layers, 20))), Rig::displace),
            [20, 20]
        );
    });
}

#[test]
fn hybrid_imports_share_their_full_blocks() {
    seeded(|| {
        let mut rig = Rig::new(builder_with(RECURRENT, 9));
        let imported = [(100, 6), (200, 8)].map(|(own, num_held)| {
            let prompt = [tokens(1, 16), tokens(own, 2)].concat();
            let (seq, _) = rig.import(&export(builder_with(RECURRENT, 9), &prompt)).unwrap();
            assert_eq!((rig.loaded(&seq, &prompt), rig.block_counts().held), (18, num_held));
            (seq, prompt)
        });
        for (seq, mut prompt) in imported {
            prompt.push(7);
            rig.compute(&seq, &prompt);
            rig.check(&seq, &prompt);
        }
    });
}

#[rstest]
#[case(Kind::Disk, "STORAGE")]
#[case(Kind::Test, "STORAGE")]
#[case(Kind::SharedHost, "CPU")]
fn routers_hear_of_the_stored_blocks_that_a_restart_finds(
    #[case] kind: Kind,
    #[case] medium: &str,
) {
    once(|| {
        let (tier, prompt) = (TestTier::new(kind, 16, BLOCK_BYTES), prompt_of(0, 3));
        Rig::new(tier.under(builder(4))).persist(&prompt);
        let mut rig = Rig::new(tier.under(builder(4).events(true)));
        let mut translator = Translator::new(&rig);
        assert_eq!(rig.hit(&prompt), 12);
        rig.settle();

        let events = translator.translate(rig.drain_events());
        let hashes_in = |medium: &str| {
            HashSet::<_>::from_iter(events.iter().flat_map(|event| match event {
                KvEvent::BlockStored(stored) if stored.medium.as_deref() == Some(medium) => {
                    &stored.block_hashes[..]
                }
                _ => &[],
            }))
        };
        assert_eq!(hashes_in(medium).len(), 3);
        assert_eq!(hashes_in(medium), hashes_in("GPU"));
    });
}
