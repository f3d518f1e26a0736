//! A store that answers every call, but late, costs hits and nothing else.

use std::sync::Arc;
use std::time::{Duration, Instant};

use infermem::KvCache;
use infermem::tier::Medium;
use rstest::rstest;

use super::rig::*;
use super::store::{Call, Fault, HANG, TestStore};
use crate::once;

/// Longer than a worker waits for a store that takes nothing, and far shorter than `tier_timeout`.
const DELAY: Duration = Duration::from_millis(300);

#[rstest]
fn a_flush_ends_and_stores_nothing_twice(#[values(Call::Contains, Call::Put)] call: Call) {
    once(|| {
        let store = TestStore::new(Medium::Remote);
        let mut rig = Rig::new(builder(64).staging_bytes(4 * BLOCK_BYTES).tier(store.clone()));
        (0..3).for_each(|number| rig.persist(&prompt_of(number, 18)));
        rig.run(&prompt_of(3, 1));

        store.set(call, Fault::Delay(DELAY));
        let outcome = rig.flush(PATIENCE / 2).map_err(|error| error.to_string());
        store.recover();
        assert_eq!((outcome, store.count(Call::Put)), (Ok(()), 55));
    });
}

/// A cache of 128 blocks, 120 of which are cached and wait for a store that is stepped by hand.
fn behind(store: &Arc<TestStore>) -> Rig {
    let builder = builder(128).resizable(128).staging_bytes(BLOCK_BYTES);
    let mut rig = Rig::dry(builder.tier(store.clone()));
    store.set(Call::Put, HANG);
    rig.run(&prompt_of(0, 120));
    rig
}

/// Lets the store take one block at a time until `is_over`, and tells how many it took.
fn step_until(
    rig: &mut Rig,
    store: &TestStore,
    mut is_over: impl FnMut(&mut KvCache) -> bool,
) -> usize {
    while rig.until_held(store, Call::Put, &mut is_over).is_some() && !is_over(rig) {
        store.set(Call::Put, Fault::HangAfter(1));
    }
    let num_stored = store.len();
    store.recover();
    num_stored
}

#[test]
fn a_store_that_is_behind_leaves_half_of_an_idle_pool_available() {
    once(|| {
        let store = TestStore::disk();
        let (mut rig, mut least) = (behind(&store), usize::MAX);
        step_until(&mut rig, &store, |cache| {
            // A copy holds its prompt too, but only until it ends.
            let start = Instant::now();
            while cache.num_available_blocks() < 64 && start.elapsed() < DELAY / 2 {
                cache.wait(Duration::from_millis(1));
                cache.evict_idle(0);
            }
            least = least.min(cache.num_available_blocks());
            store.len() >= 100
        });
        assert!(least >= 64, "only {least} of 128 blocks were available");
    });
}

#[test]
fn shrinking_does_not_wait_for_a_store_that_is_behind() {
    once(|| {
        let store = TestStore::disk();
        let mut rig = behind(&store);
        let num_stored = step_until(&mut rig, &store, |cache| {
            // Time for a copy that is under way to end.
            std::thread::sleep(Duration::from_millis(5));
            cache.resize(2).unwrap()
        });
        assert!(num_stored <= 16, "the store took {num_stored} blocks first");
    });
}

#[test]
fn uses_of_one_prompt_do_not_pile_up_before_a_busy_store() {
    once(|| {
        let store = TestStore::disk();
        let mut rig = Rig::over(&store, 16);
        rig.persist(P);
        let num_before = store.count(Call::Contains);
        store.set(Call::Contains, HANG);
        (0..2000).for_each(|_| rig.run(P));
        store.recover();
        rig.flush(PATIENCE).unwrap();
        // Each call has the prompt's two keys, and every later save waits behind them all.
        let num_calls = (store.count(Call::Contains) - num_before) / 2;
        assert!(num_calls <= 256, "{num_calls} calls were queued");
    });
}

#[test]
fn a_flush_that_a_failed_check_cuts_short_is_an_error() {
    once(|| {
        let store = TestStore::disk();
        let mut rig = Rig::new(builder(64).staging_bytes(BLOCK_BYTES).tier(store.clone()));
        let prompts = [prompt_of(0, 56), prompt_of(1, 1)];
        let seqs = prompts.each_ref().map(|prompt| rig.ask(prompt));
        seqs.iter().zip(&prompts).for_each(|(seq, prompt)| _ = rig.loaded(seq, prompt));
        for (seq, prompt) in seqs.into_iter().zip(&prompts) {
            rig.compute(&seq, prompt);
            rig.release(seq).unwrap();
        }
        store.set(Call::Contains, Fault::Fail);
        let outcome = rig.flush(PATIENCE);
        assert!(outcome.is_err() || store.len() == 57, "Ok, with {} of 57 blocks", store.len());
    });
}

#[test]
fn a_swap_comes_back_however_short_the_tiers_timeout() {
    once(|| {
        let mut rig = Rig::new(builder(4).swap_bytes(4 * BLOCK_BYTES).tier_timeout(Duration::ZERO));
        let seq = rig.prefill(P);
        let swapped = rig.swap_out(&seq).unwrap();
        rig.release(seq).unwrap();
        rig.scribble();
        let seq = rig.swap_in(&swapped).unwrap();
        assert_eq!(rig.loaded(&seq, P), P.len());
    });
}
