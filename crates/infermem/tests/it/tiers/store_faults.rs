//! A tier that misbehaves costs hits and nothing else, and is used again when it recovers.

use std::task::Poll;
use std::thread;
use std::time::Duration;

use infermem::device::Tracked;
use infermem::tier::{HostStore, Medium};
use infermem::{Device, KvCacheBuilder, Prompt};
use rstest::rstest;

use super::rig::*;
use super::store::{Call, Fault, HANG, TestStore};
use crate::{backend, once, seeded};

#[rstest]
fn a_bad_answer_costs_only_that_hit(
    #[values(Call::Contains, Call::Get)] call: Call,
    #[values(Fault::Fail, Fault::Panic, Fault::Nonsense)] fault: Fault,
) {
    once(|| {
        let (long, unknown) = (tokens(1, 13), tokens(50, 9));
        let store = store_with(&long);
        let mut rig = Rig::over(&store, 8);
        store.set(call, fault);
        let is_lying = (call, fault) == (Call::Contains, Fault::Nonsense);
        assert_eq!(rig.hit(&long), if is_lying { 4 } else { 0 });
        assert_eq!(rig.hit(&unknown), 0);
        rig.assert_at_rest();
        assert_eq!(rig.tier_stats()[0].is_healthy, fault == Fault::Nonsense);

        store.recover();
        rig.pass(TIMEOUT);
        assert!(rig.tier_stats()[0].is_healthy);
        assert_eq!(rig.hit(&long), 12);
    });
}

#[rstest]
fn requests_go_on_past_a_tier_that_hangs(#[values(Call::Contains, Call::Get)] call: Call) {
    seeded(|| {
        let (stuck, below) = (store_with(P), store_with(P));
        let mut rig = Rig::new(builder(4).tier(stuck.clone()).tier(below));
        stuck.set(call, HANG);
        let seq = if call == Call::Get { rig.start_load(P) } else { rig.ask(P) };
        stuck.await_hang(call);
        rig.until(|cache| (cache.tier_stats()[1].found_blocks == 2).then_some(()));
        assert_eq!(rig.poll_load(&seq), Ok(Poll::Pending));
        rig.pass(TIMEOUT);
        assert!(rig.loaded(&seq, P) <= 8);
        rig.release(seq).unwrap();
        rig.assert_at_rest();
        assert!(!rig.tier_stats()[0].is_healthy);

        rig.scribble();
        let num_asked = stuck.count(Call::Contains);
        assert_eq!((rig.hit(P), stuck.count(Call::Contains)), (8, num_asked));

        stuck.recover();
        rig.until(|cache| cache.tier_stats()[0].is_healthy.then_some(()));
        rig.scribble();
        assert_eq!((rig.hit(P), rig.tier_stats()[0].loaded_blocks), (8, 2));
    });
}

#[test]
fn a_load_keeps_what_the_other_tiers_gave() {
    seeded(|| {
        let prompt = tokens(1, 17);
        let (good, stuck) = (store_with(P), store_with(&prompt));
        let mut rig = Rig::new(builder(8).tier(good).tier(stuck.clone()));
        stuck.set(Call::Get, HANG);
        let seq = rig.start_load(&prompt);
        stuck.await_hang(Call::Get);
        rig.until(|cache| (cache.tier_stats()[0].loaded_blocks == 2).then_some(()));
        rig.pass(TIMEOUT);
        assert_eq!((rig.loaded(&seq, &prompt), rig.block_counts().held), (8, 2));
        stuck.recover();
    });
}

#[test]
fn a_block_found_in_a_tier_that_has_since_failed_comes_from_the_next() {
    once(|| {
        let (prompt, failing) = (tokens(1, 13), store_with(P));
        let mut rig = Rig::new(builder(8).tier(failing.clone()).tier(store_with(&prompt)));
        let seq = rig.ask(&prompt);
        rig.settle();
        failing.set(Call::Get, Fault::Fail);
        assert_eq!(rig.hit(P), 0);
        assert_eq!(rig.loaded(&seq, &prompt), 12);
    });
}

#[test]
fn a_request_does_not_wait_behind_a_queue_of_slow_answers() {
    once(|| {
        let store = TestStore::disk();
        let mut rig = Rig::over(&store, 4);
        store.set(Call::Contains, HANG);
        let queue = Vec::from_iter((0..8).map(|_| rig.ask(P)));
        for _ in 0..3 {
            store.await_hang(Call::Contains);
            rig.pass(TIMEOUT * 3 / 4);
            assert!(rig.tier_stats()[0].is_healthy);
            _ = rig.poll_load(&queue[7]).unwrap();
            store.set(Call::Contains, Fault::HangAfter(1));
        }
        assert_eq!(rig.poll_load(&queue[7]), Ok(Poll::Ready(0)));
        store.recover();
    });
}

#[rstest]
#[case::of_ten_seconds(None, 6)]
#[case::of_its_own(Some(2 * TIMEOUT), 2)]
fn a_slow_load_ends_at_its_deadline_for_all_who_wait_for_it(
    #[case] timeout: Option<Duration>,
    #[case] num_in_time: usize,
) {
    once(|| {
        let prompt = tokens(1, 49);
        let store = store_with(&prompt);
        let builder = builder(16).staging_bytes(1).tier(store.clone());
        let mut rig = Rig::new(timeout.into_iter().fold(builder, KvCacheBuilder::load_timeout));
        store.set(Call::Get, HANG);
        let (first, second) = (rig.start_load(&prompt), rig.ask(&prompt));
        rig.until(|cache| (cache.tier_stats()[0].found_blocks == 24).then_some(()));
        // Each block takes a second and a half.
        for num_loaded in 0..=num_in_time as u64 {
            store.set(Call::Get, Fault::HangAfter(usize::from(num_loaded > 0)));
            store.await_hang(Call::Get);
            rig.until(|cache| (cache.tier_stats()[0].loaded_blocks == num_loaded).then_some(()));
            assert!([&first, &second].iter().all(|seq| rig.poll_load(seq) == Ok(Poll::Pending)));
            rig.pass(TIMEOUT * 3 / 4);
        }
        let polls = [&first, &second].map(|seq| rig.poll_load(seq));
        store.recover();
        assert_eq!(polls.map(Result::unwrap), [Poll::Ready(num_in_time * BLOCK_SIZE); 2]);
        rig.check(&second, &prompt);
    });
}

#[test]
fn questions_do_not_pile_up_without_end() {
    once(|| {
        let store = TestStore::disk();
        let mut rig = Rig::over(&store, 4);
        store.set(Call::Contains, HANG);
        let _first = rig.ask(P);
        store.await_hang(Call::Contains);
        let is_asked = |_: &usize| {
            let seq = rig.ask(P);
            let is_pending = rig.poll_load(&seq).unwrap().is_pending();
            rig.release(seq).unwrap();
            is_pending
        };
        assert_eq!((0..1100).filter(is_asked).count(), 1023);
        store.recover();
    });
}

#[rstest]
fn a_tier_that_takes_nothing_holds_up_neither_blocks_nor_other_tiers(
    #[values(HANG, Fault::Fail, Fault::Panic)] fault: Fault,
) {
    once(|| {
        let (bad, good) = (TestStore::disk(), TestStore::new(Medium::Remote));
        bad.set(Call::Put, fault);
        let builder = builder(4).staging_bytes(3 * BLOCK_BYTES);
        let mut rig = Rig::new(builder.tier(bad.clone()).tier(good.clone()));
        for round in 1..=20 {
            rig.run(&tokens(100 * round, 9));
            rig.until(|cache| {
                (good.len() == 2 * round as usize && cache.num_transfers() == 0).then_some(())
            });
            assert_eq!(rig.block_counts().held, 0);
        }
        rig.pass(TIMEOUT);
        assert_eq!(rig.hit(&tokens(100, 9)), 8);

        bad.recover();
        assert_eq!(rig.flush(PATIENCE).is_ok(), fault == HANG);
        rig.persist(P);
        assert_eq!(Rig::over(&bad, 4).hit(P), 8);
        assert!(bad.count(Call::Put) < 20, "it was given a backlog of {}", bad.count(Call::Put));
    });
}

#[test]
fn a_failing_tier_rests_longer_each_time() {
    once(|| {
        let store = store_with(P);
        let mut rig = Rig::over(&store, 4);
        store.set(Call::Contains, Fault::Fail);
        for _ in 0..100 {
            assert_eq!(rig.hit(P), 0);
            rig.pass(Duration::from_millis(100));
        }
        // At 0, 0.1, 0.3, 0.7, 1.5, 3.1 and 6.3 seconds.
        assert_eq!(rig.tier_stats()[0].errors, 7);
    });
}

#[test]
fn a_read_that_hangs_does_not_keep_a_cache_from_shrinking() {
    once(|| {
        let store = store_with(P);
        let builder = builder(4).resizable(1 << 17).swap_bytes(4 * BLOCK_BYTES);
        let mut rig = Rig::new(builder.tier(store.clone()));
        assert!(rig.resize(1 << 17).unwrap());
        let seq = rig.prefill(&[7]);
        let _swapped = rig.swap_out(&seq).unwrap();
        let export = rig.export(&seq, PATIENCE).unwrap();
        assert!(rig.poll_export(&export).unwrap().is_pending());
        rig.release(seq).unwrap();
        rig.settle();

        store.set(Call::Get, HANG);
        let seq = rig.start_load(P);
        store.await_hang(Call::Get);
        rig.release(seq).unwrap();
        rig.settle();
        assert!(rig.resize(4).unwrap());
        store.recover();
        assert_eq!(rig.hit(P), 8);
    });
}

#[test]
fn dropping_a_cache_in_the_middle_of_everything_leaks_nothing() {
    seeded(|| {
        let (tracked, store) = (Tracked::new(backend()), store_with(P));
        let builder = builder_on(&[Device::new(tracked.clone())], layout(), 16);
        let builder = builder.swap_bytes(4 * BLOCK_BYTES).tier(HostStore::new(4 * BLOCK_BYTES));
        let mut rig = Rig::new(builder.tier(store.clone()));
        let seq = rig.prefill(&tokens(50, 9));
        [Call::Get, Call::Put].into_iter().for_each(|call| store.set(call, HANG));
        let _loading = rig.start_load(P);
        let hold = rig.main_stream().hold().unwrap();
        let (swapped, export) = (rig.swap_out(&seq).unwrap(), rig.export(&seq, PATIENCE).unwrap());
        assert!(rig.poll_export(&export).unwrap().is_pending());
        let _asking = rig.admit(Prompt::new(&tokens(90, 9))).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| drop(rig));
            drop(hold);
            store.recover();
        });
        assert_eq!(swapped.tokens(), tokens(50, 9));
        drop(swapped);
        crate::settle();
        assert!(tracked.leak_report().is_empty(), "{}", tracked.leak_report());
    });
}
