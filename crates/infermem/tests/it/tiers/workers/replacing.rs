//! A worker that dies, and the one that takes its place.

use std::task::Poll;

use infermem::TransferError;
use infermem::tier::PlanError;
use rstest::rstest;

use super::engine::{Engine, empty_stores, stores_with};
use super::rank::decode;
use super::rig::{P, PATIENCE};
use super::store::Call;
use crate::once;

#[rstest]
fn a_load_fails_with_a_dead_rank_whatever_that_had_reported(
    #[values(0, 1)] dead: usize,
    #[values(false, true)] has_reported: bool,
) {
    once(|| {
        let mut engine = Engine::over(&stores_with(P));
        let seq = engine.plan_load(P);
        engine.ranks[1 - dead].is_stalled = true;
        engine.ranks[dead].is_muted = !has_reported;
        engine.wait_for(|it| {
            it.stores[dead].count(Call::Get) == 2
                && (!has_reported || it.stats().loaded_blocks == 2)
        });
        let stale = engine.kill(dead);

        // The dead worker's last words change nothing, and the other may still write the blocks.
        let stats = engine.stats();
        engine.kv.finish_transfers(stale.iter().map(decode)).unwrap();
        assert_eq!((engine.stats(), engine.kv.num_transfers()), (stats, 1));
        assert_eq!(engine.kv.poll_load(&seq), Ok(Poll::Pending));

        engine.ranks[1 - dead].is_stalled = false;
        assert_eq!(engine.loaded(&seq, P), 0);
        engine.release_last(seq);
        assert_eq!(engine.run(P), 8);
    });
}

#[test]
fn a_load_that_no_rank_has_heard_of_ends_at_once() {
    once(|| {
        let mut engine = Engine::over(&stores_with(P));
        let seq = engine.plan_load(P);
        engine.kill(1);
        assert_eq!((engine.kv.poll_load(&seq), engine.num_held()), (Ok(Poll::Ready(0)), 0));
        assert_eq!(engine.run(P), 8);
    });
}

#[test]
fn all_that_was_in_memory_goes_with_a_rank() {
    once(|| {
        let mut engine = Engine::with_host();
        engine.persist(P);
        engine.scribble();
        let (seq, hit) = engine.prefill(P);
        assert_eq!((hit, engine.stats().loaded_blocks), (8, 4));
        let swapped = engine.kv.swap_out(&seq).unwrap();
        let export = engine.kv.export(&seq, PATIENCE).unwrap();
        engine.flush().unwrap();
        engine.settle();
        engine.stores.iter().for_each(|store| store.forget(store.keys()));

        engine.kill(1);
        assert_eq!(engine.kv.num_valid(&seq), Ok(0));
        assert!(matches!(engine.kv.poll_export(&export), Err(TransferError::Expired)));
        let restored = engine.kv.swap_in(&swapped).unwrap();
        assert_eq!(engine.loaded(&restored, P), 0);
        engine.kv.release(restored).unwrap();
        assert_eq!(engine.run(P), 0);

        engine.kv.truncate(&seq, 0).unwrap();
        engine.compute(&seq, P).unwrap();
        engine.check(&seq, P);
        engine.release_last(seq);
    });
}

#[test]
fn an_export_that_a_rank_dies_in_is_an_error() {
    once(|| {
        let mut engine = Engine::over(&empty_stores());
        let (seq, _) = engine.prefill(P);
        let export = engine.kv.export(&seq, PATIENCE).unwrap();
        engine.kv.release(seq).unwrap();
        engine.ranks[1].is_stalled = true;
        assert!(engine.kv.poll_export(&export).unwrap().is_pending());
        engine.exchange();
        engine.kill(1);
        engine.assert_at_rest();
        let error = engine.kv.poll_export(&export).unwrap_err();
        assert!(error.to_string().contains("rank 1"), "{error}");
    });
}

#[test]
fn a_new_worker_refuses_plans_until_the_scheduler_is_told_of_it() {
    once(|| {
        let mut engine = Engine::over(&empty_stores());
        engine.persist(P);
        engine.respawn(1);
        for _ in 0..2 {
            let plan = engine.kv.take_transfers();
            let started = engine.ranks.each_mut().map(|rank| rank.worker.start(&plan));
            assert_eq!(started, [Ok(()), Err(PlanError::NewWorker)]);
        }
        engine.kv.replace_worker(1).unwrap();
        assert_eq!((engine.run(P), engine.stats().loaded_blocks), (8, 4));
        engine.assert_at_rest();
    });
}

#[test]
fn a_new_worker_does_not_join_on_the_replacement_of_another_rank() {
    once(|| {
        let mut engine = Engine::over(&empty_stores());
        engine.run(P);
        engine.ranks[1].is_stalled = true;
        engine.exchange();
        engine.respawn(1);
        engine.kill(0);
        let plan = engine.kv.take_transfers();
        let started = engine.ranks.each_mut().map(|rank| rank.worker.start(&plan));
        assert_eq!(started, [Ok(()), Err(PlanError::NewWorker)]);
    });
}

#[test]
fn a_replaced_worker_does_not_turn_the_statistics_back() {
    once(|| {
        let mut engine = Engine::with_host();
        engine.persist(P);
        assert_eq!(engine.stats().saved_blocks, 4);
        engine.kill(1);
        assert_eq!(engine.stats().saved_blocks, 4);
    });
}

#[test]
fn a_flush_that_leaves_nothing_out_succeeds_after_a_kill() {
    once(|| {
        let mut engine = Engine::with_host();
        engine.run(P);
        engine.ranks[1].is_stalled = true;
        engine.exchange();
        engine.kill(1);
        engine.persist(P);
    });
}

#[test]
fn a_new_worker_may_report_before_it_is_let_in() {
    once(|| {
        let mut engine = Engine::over(&empty_stores());
        engine.persist(P);
        engine.respawn(1);
        let early = engine.ranks[1].worker.poll();
        engine.kv.finish_transfers([early]).unwrap();
        engine.kv.replace_worker(1).unwrap();
        assert_eq!(engine.run(P), 8);
    });
}
