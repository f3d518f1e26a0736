//! More saves, loads and lookups than a store can take at once. Time is the engine's clock, and the
//! stores are stepped by hand.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use infermem::tier::Medium;
use infermem::{DType, KvCache, KvError, KvLayout, Sequence};
use rstest::rstest;

use super::rig::*;
use super::store::{Call, Fault, HANG, TestStore};
use crate::{device, once};

/// Twelve prompts of 256 blocks of 16 tokens, in steps of 128 blocks.
fn run_3072_blocks(rig: &mut Rig, mut after_step: impl FnMut(&mut Rig)) {
    for number in 0..12 {
        rig.run_in_steps(&tokens(1 + (number << 16), 4096), 2048, &mut after_step);
    }
}

/// Its blocks have 16 tokens and `BLOCK_BYTES`.
fn small_model() -> KvLayout {
    KvLayout::new(1, 1, 2, DType::F16)
}

/// The staging memory holds 32 blocks in both cases, a quarter of a step.
#[rstest]
#[case::scaled(small_model(), Some(32 * BLOCK_BYTES))]
#[ignore = "takes 2 GiB"]
#[case::llama_3_8b(KvLayout::new(32, 8, 128, DType::BF16), None)]
fn a_store_that_has_time_gets_every_block_with_one_advance_a_step(
    #[case] layout: KvLayout,
    #[case] staging_bytes: Option<usize>,
) {
    once(|| {
        let store = TestStore::without_bytes();
        let builder = builder_on(&[device()], layout, 1024).tier(store.clone());
        let mut rig =
            Rig::dry(staging_bytes.into_iter().fold(builder, |b, len| b.staging_bytes(len)));
        let mut num_blocks = 0;
        run_3072_blocks(&mut rig, |rig| {
            rig.advance(Duration::ZERO);
            num_blocks += 128;
            store.await_len(num_blocks);
        });
        rig.flush(PATIENCE).unwrap();
        let stats = rig.tier_stats()[0];
        assert_eq!((stats.saved_blocks, stats.unsaved_blocks), (3072, 0));
    });
}

#[test]
fn blocks_that_are_evicted_before_a_store_gets_them_are_counted() {
    once(|| {
        let store = TestStore::disk();
        let builder = builder_on(&[device()], small_model(), 1024).staging_bytes(32 * BLOCK_BYTES);
        let mut rig = Rig::dry(builder.tier(store.clone()));
        store.set(Call::Put, HANG);
        run_3072_blocks(&mut rig, |rig| rig.advance(Duration::ZERO));
        store.recover();
        rig.flush(PATIENCE).unwrap();
        let (stats, num_stored) = (rig.tier_stats()[0], store.len() as u64);
        assert!((1..=1536).contains(&num_stored), "{stats:?}");
        assert_eq!((stats.saved_blocks, stats.unsaved_blocks), (num_stored, 3072 - num_stored));
    });
}

#[rstest]
fn what_a_slow_store_gets_can_be_hit(#[values(2, 4)] times_slower: usize) {
    const PROMPT_BLOCKS: usize = 96;
    const STEP_BLOCKS: usize = 16;
    once(|| {
        let prompts = Vec::from_iter((0..32).map(|number| prompt_of(number, PROMPT_BLOCKS)));
        let store = TestStore::disk();
        let mut rig = Rig::dry(builder(512).staging_bytes(16 * BLOCK_BYTES).tier(store.clone()));
        store.set(Call::Put, HANG);
        let mut credit_blocks = 0;
        for prompt in &prompts {
            rig.run_in_steps(
                &prompt[..PROMPT_BLOCKS * BLOCK_SIZE],
                STEP_BLOCKS * BLOCK_SIZE,
                |rig| {
                    rig.pass(Duration::from_millis(10));
                    credit_blocks += STEP_BLOCKS / times_slower;
                    while let Some(keys) =
                        rig.until_held(&store, Call::Put, |cache| !cache.is_transferring())
                        && keys.len() <= credit_blocks
                    {
                        credit_blocks -= keys.len();
                        store.set(Call::Put, Fault::HangAfter(1));
                    }
                },
            );
        }

        let (num_saved, most) = (store.len(), prompts.len() * PROMPT_BLOCKS / times_slower);
        let mut other = Rig::dry(builder(4096).tier(store.clone()));
        let num_hit: usize = prompts.iter().map(|prompt| other.hit(prompt) / BLOCK_SIZE).sum();
        store.recover();
        assert!((most * 3 / 4..=most).contains(&num_saved), "{num_saved} of {most} are saved");
        assert!(10 * num_hit >= 9 * num_saved, "{num_hit} of {num_saved} can be hit");
    });
}

/// The store reads 2,048 blocks in 4.3 s, so three such loads take longer than `load_timeout`.
#[rstest]
fn loads_take_turns_and_their_time_in_the_queue_is_no_timeout(#[values(1, 3)] num_long: usize) {
    const BLOCK_TIME: Duration = Duration::from_micros(2097);
    once(|| {
        let store = TestStore::disk();
        let engine = || Rig::dry(builder(8192).staging_bytes(32 * BLOCK_BYTES).tier(store.clone()));
        let mut prompts = Vec::from_iter((0..num_long).map(|number| prompt_of(number, 2048)));
        prompts.push(prompt_of(num_long, 1));
        let mut rig = engine();
        prompts.iter().for_each(|prompt| rig.persist(prompt));
        let short_key = store.keys().pop().unwrap();

        let mut rig = engine();
        store.set(Call::Get, HANG);
        let seqs = Vec::from_iter(prompts.iter().map(|prompt| rig.start_load(prompt)));
        let (mut elapsed, mut short_wait) = (Duration::ZERO, None);
        while let Some(keys) =
            rig.until_held(&store, Call::Get, |cache| num_pending(cache, &seqs) == 0)
        {
            let time = BLOCK_TIME * keys.len() as u32;
            rig.pass(time);
            elapsed += time;
            short_wait = short_wait.or(keys.contains(&short_key).then_some(elapsed));
            store.set(Call::Get, Fault::HangAfter(1));
        }
        store.recover();

        assert!(short_wait.is_some_and(|wait| wait < Duration::from_secs(1)), "{short_wait:?}");
        for (seq, prompt) in seqs.iter().zip(&prompts) {
            assert_eq!(rig.poll_load(seq), Ok(Poll::Ready(prompt.len() - 1)));
        }
    });
}

/// Polls each sequence once.
fn num_pending(cache: &mut KvCache, seqs: &[Sequence]) -> usize {
    seqs.iter().filter(|seq| cache.poll_load(seq).unwrap().is_pending()).count()
}

/// Stores this many prompts of one block, and gives them with an engine that has none on its device.
fn stored_prompts(store: &Arc<TestStore>, count: usize) -> (Rig, Vec<Vec<u32>>) {
    let prompts = Vec::from_iter((0..count).map(|number| prompt_of(number, 1)));
    let engine = || Rig::dry(builder(count + 1).tier(store.clone()));
    let mut rig = engine();
    prompts.iter().for_each(|prompt| rig.run(&prompt[..BLOCK_SIZE]));
    rig.flush(PATIENCE).unwrap();
    (engine(), prompts)
}

/// Waits for the sequences, and tells how many got their one block.
fn num_hits(rig: &mut Rig, seqs: &[Sequence]) -> usize {
    rig.until(|cache| (num_pending(cache, seqs) == 0).then_some(()));
    seqs.iter().filter(|seq| rig.num_committed(seq) == Ok(BLOCK_SIZE)).count()
}

#[rstest]
fn every_prompt_of_a_burst_hits(#[values(Medium::Disk, Medium::Remote)] medium: Medium) {
    once(|| {
        let store = TestStore::new(medium);
        let (mut rig, prompts) = stored_prompts(&store, 3000);
        store.set(Call::Contains, HANG);
        let seqs = Vec::from_iter(prompts.iter().map(|prompt| rig.ask(prompt)));
        store.recover();
        assert_eq!(num_hits(&mut rig, &seqs), 3000);
    });
}

/// The least that any of a few steps allocates on this thread, in calls and in bytes. The first steps may
/// have work left over from before.
fn least_heap(mut step: impl FnMut()) -> (u64, u64) {
    let heaps = [(); 3].map(|()| allocation_counter::measure(&mut step));
    heaps.iter().map(|heap| (heap.count_total, heap.bytes_total)).min().unwrap()
}

#[rstest]
fn polling_loads_that_are_under_way_allocates_nothing(#[values(400, 4000)] num_loads: usize) {
    once(|| {
        let store = TestStore::disk();
        let (mut rig, prompts) = stored_prompts(&store, num_loads);
        store.set(Call::Get, HANG);
        let mut seqs = Vec::new();
        for wave in prompts.chunks(400) {
            let first = seqs.len();
            seqs.extend(wave.iter().map(|prompt| rig.ask(prompt)));
            rig.until(|cache| {
                assert_eq!(num_pending(cache, &seqs[first..]), wave.len());
                (cache.block_counts().held == seqs.len()).then_some(())
            });
        }
        let heap = least_heap(|| {
            rig.advance(Duration::ZERO);
            assert_eq!(num_pending(&mut rig, &seqs), num_loads);
        });
        store.recover();
        assert_eq!((heap, num_hits(&mut rig, &seqs)), ((0, 0), num_loads));
    });
}

#[test]
fn polling_a_waiter_on_a_full_pool_costs_the_same_for_any_prompt() {
    let heap_of_a_step = |num_tokens: u32| {
        let (store, document) = (TestStore::disk(), tokens(1, num_tokens + 1));
        let layout = small_model().with_block_size(64);
        let num_blocks = document.len().div_ceil(64);
        let engine =
            || Rig::dry(builder_on(&[device()], layout.clone(), num_blocks).tier(store.clone()));
        engine().persist(&document);

        let mut rig = engine();
        let running = rig.prefill(&tokens(1 << 20, num_tokens + 1));
        rig.flush(PATIENCE).unwrap();
        let waiters = Vec::from_iter((0..100).map(|_| rig.ask(&document)));
        let is_full = |cache: &mut KvCache| {
            let mut polls = waiters.iter().map(|waiter| cache.poll_load(waiter));
            polls.all(|poll| matches!(poll, Err(KvError::OutOfBlocks { .. })))
        };
        rig.settle();
        let heap = least_heap(|| {
            rig.advance(Duration::ZERO);
            assert!(is_full(&mut rig));
        });

        rig.release(running).unwrap();
        waiters
            .iter()
            .for_each(|waiter| assert_eq!(rig.loaded(waiter, &document), num_tokens as usize));
        heap
    };
    once(|| {
        let (short, long) = (heap_of_a_step(3200), heap_of_a_step(32_000));
        assert!(long.0 <= short.0 * 9 / 8 && long.1 <= short.1 * 9 / 8, "{short:?}, then {long:?}");
    });
}
