//! A worker that reports late, or goes silent and comes back.

use std::task::Poll;
use std::time::Duration;

use infermem::tier::Error;
use rstest::rstest;

use super::engine::{Engine, empty_stores, stores_with};
use super::rig::{P, PATIENCE, TIMEOUT, prompt_of};
use super::store::{Call, HANG};
use crate::once;

#[rstest]
fn a_load_waits_for_the_last_ranks_report(#[values(0, 1)] late: usize) {
    once(|| {
        let mut engine = Engine::over(&stores_with(P));
        let seq = engine.plan_load(P);
        engine.ranks[late].is_muted = true;
        engine.wait_for(|it| it.stats().loaded_blocks == 2);
        engine.pass(TIMEOUT - Duration::from_millis(1));
        assert_eq!(engine.kv.poll_load(&seq), Ok(Poll::Pending));

        engine.ranks[late].is_muted = false;
        assert_eq!(engine.loaded(&seq, P), 8);
        engine.release_last(seq);
    });
}

#[rstest]
fn requests_go_on_without_a_silent_rank_whose_load_keeps_its_blocks(#[values(0, 1)] silent: usize) {
    once(|| {
        let mut engine = Engine::over(&stores_with(P));
        let seq = engine.plan_load(P);
        // It starts the load, whose read returns only when other requests have the rest of the pool.
        engine.stores[silent].set(Call::Get, HANG);
        engine.ranks[silent].is_muted = true;
        engine.exchange();
        engine.stores[silent].await_hang(Call::Get);
        engine.ranks[silent].is_stalled = true;
        engine.pass(TIMEOUT);
        assert_eq!(engine.kv.poll_load(&seq), Ok(Poll::Ready(0)));
        assert!(!engine.stats().is_healthy);
        engine.kv.release(seq).unwrap();

        let other = prompt_of(1, 13);
        let seq = engine.ask(&other);
        assert_eq!(engine.kv.poll_load(&seq), Ok(Poll::Ready(0)));
        engine.compute(&seq, &other).unwrap();
        assert_eq!((engine.kv.num_available_blocks(), engine.kv.num_transfers()), (0, 1));

        engine.stores[silent].recover();
        (engine.ranks[silent].is_stalled, engine.ranks[silent].is_muted) = (false, false);
        engine.wait_for(|it| it.kv.num_available_blocks() == 2 && it.stats().is_healthy);
        engine.check(&seq, &other);
        engine.release_last(seq);
        engine.scribble();
        assert_eq!(engine.run(P), 8);
    });
}

#[test]
fn a_lookup_that_a_rank_never_answers_ends_with_the_timeout() {
    once(|| {
        let mut engine = Engine::over(&stores_with(P));
        engine.ranks[1].is_stalled = true;
        let seq = engine.ask(P);
        engine.wait_for(|it| it.stats().found_blocks == 2);
        assert_eq!(engine.kv.poll_load(&seq), Ok(Poll::Pending));
        engine.pass(TIMEOUT);
        assert_eq!(engine.kv.poll_load(&seq), Ok(Poll::Ready(0)));
        engine.compute(&seq, P).unwrap();

        engine.ranks[1].is_stalled = false;
        engine.check(&seq, P);
        engine.release_last(seq);
    });
}

#[test]
fn the_blocks_of_a_save_are_not_reused_before_a_late_rank_has_copied_them() {
    once(|| {
        let mut engine = Engine::over(&empty_stores());
        let (seq, _) = engine.prefill(P);
        engine.ranks[1].is_stalled = true;
        engine.kv.release(seq).unwrap();
        engine.wait_for(|it| it.stats().saved_blocks == 2);
        engine.pass(2 * TIMEOUT);
        engine.scribble();
        assert_eq!(engine.num_held(), 2);

        engine.ranks[1].is_stalled = false;
        engine.assert_at_rest();
        engine.stores[1].await_len(2);
        assert_eq!(Engine::over(&engine.stores).run(P), 8);
    });
}

#[test]
fn a_flush_that_a_rank_does_not_answer_fails_and_can_be_retried() {
    once(|| {
        let mut engine = Engine::over(&empty_stores());
        engine.run(P);
        engine.ranks[1].is_stalled = true;
        engine.kv.start_flush();
        engine.wait_for(|it| it.stats().saved_blocks == 2);
        engine.pass(PATIENCE);
        assert!(engine.kv.is_flushing());
        let error = engine.kv.finish_flush(PATIENCE).unwrap_err();
        assert!(matches!(error.cause, Error::TimedOut(_)), "{error}");

        engine.ranks[1].is_stalled = false;
        engine.flush().unwrap();
        assert_eq!(engine.stores.each_ref().map(|store| store.num_durable()), [2, 2]);
        engine.assert_at_rest();
    });
}
