//! The checks. A store may forget blocks, but here it has no cause to while it has room.

use std::thread;

use super::Samples;
use crate::{Key, Medium, Result, Store};

const BLOCK_BYTES: usize = 1000;
const ROOMY_BYTES: usize = 16 << 20;
const TIGHT_BYTES: usize = 64 * BLOCK_BYTES;

/// A name, the store's budget, and the check.
pub(super) type Check = (&'static str, usize, fn(&dyn Store) -> Result<()>);

macro_rules! checks {
    ($($check:ident: $budget:expr),* $(,)?) => { &[$((stringify!($check), $budget, $check)),*] };
}

pub(super) const CHECKS: &[Check] = checks![
    an_empty_store_misses: ROOMY_BYTES,
    empty_batches_do_nothing: ROOMY_BYTES,
    answers_come_in_the_order_of_the_keys: ROOMY_BYTES,
    every_byte_of_a_key_counts: ROOMY_BYTES,
    blocks_of_any_size_live_side_by_side: ROOMY_BYTES,
    a_block_of_another_size_is_a_miss: ROOMY_BYTES,
    a_large_batch_comes_back_whole: ROOMY_BYTES,
    a_second_put_takes_no_room: ROOMY_BYTES,
    blocks_are_copied_or_held: ROOMY_BYTES,
    get_serves_the_pools_device_and_keeps_none_of_its_blocks: ROOMY_BYTES,
    an_empty_pool_is_an_error_that_loses_nothing: ROOMY_BYTES,
    clearing_forgets_and_leaves_it_usable: ROOMY_BYTES,
    a_full_store_keeps_the_newest_and_names_what_it_evicts: TIGHT_BYTES,
    blocks_in_use_outlast_cold_ones: TIGHT_BYTES,
    a_block_larger_than_the_budget_costs_no_other: TIGHT_BYTES,
    threads_get_only_right_bytes: TIGHT_BYTES,
];

pub(super) const ORDER_CHECKS: &[Check] = checks![
    a_prompt_is_lost_from_its_end: 1000 * BLOCK_BYTES,
    prompts_that_share_a_start_stay_prefixes: 1000 * BLOCK_BYTES,
];

fn an_empty_store_misses(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    assert_eq!(store.contains(&samples.keys(0..3))?, [false; 3]);
    assert_eq!(samples.served(store, 0..3)?, []);
    Ok(())
}

fn empty_batches_do_nothing(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    assert_eq!(samples.put(store, [])?, []);
    assert_eq!(store.contains(&[])?, []);
    assert_eq!(samples.served(store, [])?, []);
    store.flush()
}

fn answers_come_in_the_order_of_the_keys(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    assert_eq!(samples.put(store, [1, 2, 4])?, []);
    let asked = [4, 0, 1, 4, 3, 2];
    for _ in ["before a flush", "after it"] {
        assert_eq!(store.contains(&samples.keys(asked))?, [true, false, true, true, false, true]);
        assert_eq!(samples.served(store, asked)?, [4, 1, 4, 2]);
        store.flush()?;
    }
    Ok(())
}

fn every_byte_of_a_key_counts(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    samples.put(store, [0])?;
    let near = Vec::from_iter((0..32).map(|index| {
        let mut bytes = *samples.key(0).as_bytes();
        bytes[index] ^= 1;
        Key::from_bytes(bytes)
    }));
    assert_eq!(store.contains(&near)?, [false; 32]);
    assert!(store.get(&near, &samples.pool(32)?)?.iter().all(Option::is_none));
    Ok(())
}

fn blocks_of_any_size_live_side_by_side(store: &dyn Store) -> Result<()> {
    let sizes = [1, 17, 4096, 4097, (1 << 20) + 3].map(Samples::new);
    for number in 0..2 {
        sizes.iter().try_for_each(|samples| samples.put(store, [number]).map(drop))?;
    }
    for samples in sizes {
        assert_eq!(samples.served(store, 0..3)?, [0, 1], "{samples:?}");
    }
    Ok(())
}

fn a_block_of_another_size_is_a_miss(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    for (number, block_bytes) in [BLOCK_BYTES - 1, BLOCK_BYTES + 1].into_iter().enumerate() {
        samples.put(store, [number])?;
        let found = store.get(&[samples.key(number)], &Samples::new(block_bytes).pool(1)?)?;
        assert!(matches!(found[..], [None]), "it was served as {block_bytes} bytes");
    }
    Ok(())
}

fn a_large_batch_comes_back_whole(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(64);
    samples.put(store, 0..1500)?;
    assert_eq!(store.contains(&samples.keys(0..1500))?, [true; 1500]);
    assert_eq!(samples.served(store, 0..1500)?, Vec::from_iter(0..1500));
    Ok(())
}

fn a_second_put_takes_no_room(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    samples.put(store, [0, 1, 0])?;
    let used_bytes = store.used_bytes();
    assert!(used_bytes.is_none_or(|used| used >= 2 * BLOCK_BYTES as u64), "{used_bytes:?}");
    assert_eq!(samples.put(store, [1, 0])?, []);
    assert_eq!(store.used_bytes(), used_bytes);
    assert_eq!(samples.served(store, 0..2)?, [0, 1]);
    Ok(())
}

/// A cache sizes its pool by `resident_bytes`, and fills each block anew once it is free.
fn blocks_are_copied_or_held(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    let pool = samples.pool(1)?;
    let block = pool.take()?;
    block.write(|bytes| bytes.copy_from_slice(&samples.bytes(0)))?;
    store.put(&[(samples.key(0), block)], &mut Vec::new())?;
    match pool.take() {
        Ok(block) => block.write(|bytes| bytes.fill(0))?,
        Err(_) => assert!(store.resident_bytes() >= BLOCK_BYTES, "it holds a block unannounced"),
    }
    assert_eq!(samples.served(store, [0])?, [0]);
    Ok(())
}

fn get_serves_the_pools_device_and_keeps_none_of_its_blocks(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    samples.put(store, [0, 2])?;
    let pool = samples.pool(3)?;
    let found = Vec::from_iter(store.get(&samples.keys(0..3), &pool)?.into_iter().flatten());
    assert_eq!(found.len(), 2);
    assert!(found.iter().all(|block| block.buffer().device() == pool.device()));
    drop(found);
    pool.take_many(3).map(drop)
}

fn an_empty_pool_is_an_error_that_loses_nothing(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    samples.put(store, [0])?;
    let pool = samples.pool(1)?;
    let _taken = pool.take()?;
    // A store that serves the very block that it was given needs none.
    if let Ok(found) = store.get(&[samples.key(0)], &pool) {
        assert!(matches!(found[..], [Some(_)]), "a lack of blocks passed for a miss");
    }
    assert_eq!(samples.served(store, [0])?, [0]);
    Ok(())
}

fn clearing_forgets_and_leaves_it_usable(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    samples.put(store, 0..3)?;
    store.clear()?;
    let served = samples.served(store, 0..3)?;
    if store.medium() != Medium::Remote {
        assert_eq!(served, []);
        assert_eq!(store.contains(&samples.keys(0..3))?, [false; 3]);
        assert!(store.used_bytes().is_none_or(|used| used < BLOCK_BYTES as u64));
    }
    samples.put(store, 2..4)?;
    store.flush()?;
    assert_eq!(samples.served(store, 2..4)?, [2, 3]);
    Ok(())
}

fn a_full_store_keeps_the_newest_and_names_what_it_evicts(store: &dyn Store) -> Result<()> {
    let (samples, mut evicted) = (Samples::new(BLOCK_BYTES), Vec::new());
    for first in (0..200).step_by(4) {
        evicted.extend(samples.put(store, first..first + 4)?);
        let used_bytes = store.used_bytes();
        assert!(used_bytes.is_none_or(|used| used <= TIGHT_BYTES as u64), "{used_bytes:?}");
    }
    let served = samples.served(store, 0..200)?;
    assert!(served.ends_with(&Vec::from_iter(168..200)), "it kept only {served:?}");
    let mut gone = samples.keys((0..200).filter(|number| !served.contains(number)));
    assert!(!store.contains(&gone)?.contains(&true), "it claims blocks that it does not serve");
    assert!(evicted.iter().all(|key| gone.contains(key)), "it named a block that it still has");
    // A server evicts without a word.
    if store.medium() != Medium::Remote {
        gone.sort();
        evicted.sort();
        assert_eq!(evicted, gone);
    }
    Ok(())
}

fn blocks_in_use_outlast_cold_ones(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    samples.put(store, 0..8)?;
    for first in (8..300).step_by(4) {
        assert_eq!(store.contains(&samples.keys(0..8))?, [true; 8], "after {first} blocks");
        samples.put(store, first..first + 4)?;
    }
    assert_eq!(samples.served(store, 0..8)?, Vec::from_iter(0..8));
    Ok(())
}

fn a_block_larger_than_the_budget_costs_no_other(store: &dyn Store) -> Result<()> {
    let (small, large) = (Samples::new(BLOCK_BYTES), Samples::new(2 * TIGHT_BYTES));
    small.put(store, 0..3)?;
    // It may be refused, dropped at once, or kept by a store that has no budget.
    _ = large.put(store, [0]);
    large.served(store, [0])?;
    assert!(store.used_bytes().is_none_or(|used| used <= TIGHT_BYTES as u64));
    assert_eq!(small.served(store, 0..3)?, [0, 1, 2]);
    Ok(())
}

fn threads_get_only_right_bytes(store: &dyn Store) -> Result<()> {
    let samples = Samples::new(BLOCK_BYTES);
    let work = |thread: usize| {
        let mut num_served = 0;
        for round in 0..40 {
            // The threads' blocks overlap, and are more than a tight store has room for.
            let numbers = 3 * round + thread..3 * round + thread + 4;
            samples.put(store, numbers.clone())?;
            store.contains(&samples.keys(numbers.clone()))?;
            num_served +=
                samples.served(store, numbers.start.saturating_sub(8)..numbers.end)?.len();
            if round % 16 == thread {
                store.flush()?;
            }
        }
        assert!(num_served > 0, "nothing was served");
        Ok(())
    };
    thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || work(thread)));
        let end = |thread: thread::ScopedJoinHandle<'_, Result<()>>| {
            thread.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
        };
        threads.into_iter().try_for_each(end)
    })
}

/// The number of a prompt's blocks that the store serves, which must be its first.
fn num_hit(store: &dyn Store, prompt: &[usize]) -> Result<usize> {
    let served = Samples::new(BLOCK_BYTES).served(store, prompt.iter().copied())?;
    assert!(prompt.starts_with(&served), "{} blocks are kept, with a gap", served.len());
    Ok(served.len())
}

fn a_prompt_is_lost_from_its_end(store: &dyn Store) -> Result<()> {
    let (samples, [first, second]) = (Samples::new(BLOCK_BYTES), [0..600, 600..1100]);
    samples.put_prompt(store, first.clone())?;
    samples.put_prompt(store, second.clone())?;
    // A store may take a fifth of its budget for itself.
    let num_kept = num_hit(store, &Vec::from_iter(first))?;
    assert!((300..=500).contains(&num_kept), "the first prompt has {num_kept} blocks");
    assert_eq!(num_hit(store, &Vec::from_iter(second))?, 500);
    Ok(())
}

fn prompts_that_share_a_start_stay_prefixes(store: &dyn Store) -> Result<()> {
    let prompt = |number: usize| Vec::from_iter((0..100).chain((number * 1000..).take(170)));
    // The first is put again, and so outlasts the second.
    for number in [1, 2, 3, 4, 1, 5, 6, 7] {
        Samples::new(BLOCK_BYTES).put_prompt(store, prompt(number))?;
    }
    let hits: Vec<_> = (1..=7).map(|n| num_hit(store, &prompt(n))).collect::<Result<_>>()?;
    assert!(matches!(hits[..], [270, 100, _, _, 270, 270, 270]), "{hits:?}");
    Ok(())
}
