//! Host memory and stores, of which each rank sees only its own.

use std::collections::HashSet;

use infermem::kv::{self, Event};
use infermem::tier::Medium;
use infermem::{DType, KvLayout, Prompt};
use rstest::rstest;

use super::engine::{Engine, config, empty_stores, four_heads, stores_with};
use super::heads::Heads;
use super::rig::{BLOCK_BYTES, BLOCK_SIZE, P, Rig, WINDOW, builder_on, prompt_of};
use super::store::{Call, Fault, TestStore};
use crate::{device, once};

/// The tags that the events since the last call say the disk has gained, and those it has lost.
fn disk_events(engine: &mut Engine) -> (HashSet<u64>, HashSet<u64>) {
    let (mut gained, mut lost) = (HashSet::new(), HashSet::new());
    for event in engine.kv.drain_events() {
        match event {
            Event::Offloaded { medium: kv::Medium::Disk, blocks, .. } => {
                blocks
                    .iter()
                    .for_each(|block| assert!(gained.insert(block.tag), "{block:?} twice"));
            }
            Event::Dropped { medium: kv::Medium::Disk, tags, .. } => lost.extend(tags),
            _ => {}
        }
    }
    (gained, lost)
}

#[rstest]
fn a_flush_leaves_every_ranks_part_for_the_next_engine(
    #[values(four_heads(), four_heads().with_layers(WINDOW))] layout: KvLayout,
    #[values(false, true)] is_shared: bool,
) {
    once(|| {
        let [first, second] = empty_stores();
        let stores = if is_shared { [first.clone(), first] } else { [first, second] };
        let start = || Engine::new(layout.clone(), config(&layout).staging_bytes(1), &stores);
        let (mut engine, prompt) = (start(), prompt_of(0, 6));
        engine.persist(&prompt);
        assert!(stores.iter().all(|store| store.num_durable() == store.len()));
        engine.assert_at_rest();
        assert_eq!(start().run(&prompt), 24);
    });
}

#[test]
fn a_cache_of_two_shards_hits_what_two_workers_have_stored() {
    once(|| {
        let store = TestStore::disk();
        let mut engine = Engine::over(&[store.clone(), store.clone()]);
        engine.persist(P);
        let mut rig = Rig::dry(builder_on(&[device(), device()], four_heads(), 16).tier(store));
        let seq = rig.admit(Prompt::new(P)).unwrap();
        assert_eq!(Heads::new(4).loaded(&mut rig, &seq, P), 8);
    });
}

#[rstest]
fn a_block_that_one_ranks_store_lacks_or_has_damaged_ends_the_hit_for_both(
    #[values(0, 1)] rank: usize,
    #[values(false, true)] is_damaged: bool,
) {
    once(|| {
        let prompt = prompt_of(0, 4);
        let stores = stores_with(&prompt);
        match is_damaged {
            true => stores[rank].damage(2),
            false => stores[rank].forget([stores[rank].keys()[2]]),
        }
        let mut engine = Engine::over(&stores);
        assert_eq!((engine.run(&prompt), engine.stats().unreadable_blocks), (8, is_damaged.into()));
        engine.flush().unwrap();
        engine.assert_at_rest();
        assert_eq!(Engine::over(&stores).run(&prompt), 16);
    });
}

#[rstest]
fn a_flush_tells_of_one_ranks_failure_and_its_retry_mends_that(#[values(0, 1)] rank: usize) {
    once(|| {
        let mut engine = Engine::over(&empty_stores());
        engine.stores[rank].set(Call::Put, Fault::Fail);
        engine.run(P);
        let error = engine.flush().unwrap_err();
        assert!(
            error.medium == Medium::Disk && error.to_string().contains("no space left"),
            "{error}"
        );
        assert_eq!(Engine::over(&engine.stores).run(P), 0);

        engine.stores[rank].recover();
        engine.flush().unwrap();
        assert_eq!(Engine::over(&engine.stores).run(P), 8);
    });
}

#[test]
fn replicated_blocks_are_stored_once_and_reach_both_ranks() {
    once(|| {
        let layout = KvLayout::mla(2, 8, DType::F16).with_block_size(BLOCK_SIZE);
        let (store, prompt) = (TestStore::disk(), prompt_of(0, 4));
        let config = config(&layout).host_bytes(8 * BLOCK_BYTES);
        let start = || Engine::new(layout.clone(), config.clone(), &[store.clone(), store.clone()]);
        let mut engine = start();
        engine.persist(&prompt);
        assert_eq!(store.bytes().len(), 4 * BLOCK_BYTES);

        engine.settle();
        engine.scribble();
        assert_eq!((engine.run(&prompt), engine.stats().loaded_blocks), (16, 8));
        assert_eq!(start().run(&prompt), 16);
    });
}

#[test]
fn routers_hear_of_each_stored_block_once_and_of_its_loss() {
    once(|| {
        let mut engine = Engine::over(&empty_stores());
        engine.persist(P);
        let (saved, lost) = disk_events(&mut engine);
        assert_eq!((saved.len(), lost.len()), (2, 0));

        engine.stores[0].damage(1);
        let mut engine = Engine::over(&engine.stores);
        let seq = engine.ask(P);
        assert_eq!(engine.loaded(&seq, P), 4);
        let (found, lost) = disk_events(&mut engine);
        assert_eq!((found.len(), lost.len(), &found | &lost), (1, 1, saved));
    });
}
