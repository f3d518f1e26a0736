//! Every missed token has a reason.

use super::harness::*;
use crate::Prompt;

/// Hit, cold, evicted, outside a window and unaligned tokens of one more request.
fn outcome(kv: &mut Pool, prompt: &[u32]) -> [u64; 5] {
    let read = |kv: &Pool| {
        let s = kv.stats();
        [s.hit_tokens, s.cold_tokens, s.evicted_tokens, s.outside_window_tokens, s.unaligned_tokens]
    };
    let before = read(kv);
    kv.cache(prompt);
    let after = read(kv);
    std::array::from_fn(|index| after[index] - before[index])
}

#[test]
fn misses_are_cold_then_unaligned_then_evicted() {
    let mut kv = Pool::new(3);
    assert_eq!(outcome(&mut kv, P), [0, 9, 0, 0, 0]);
    assert_eq!(outcome(&mut kv, P), [8, 0, 0, 0, 1]);
    assert_eq!(outcome(&mut kv, &P[..8]), [4, 0, 0, 0, 4]);
    kv.cache(&tokens(100, 8));
    assert_eq!(outcome(&mut kv, P), [4, 0, 4, 0, 1]);
    kv.cache(&tokens(200, 12));
    assert_eq!(outcome(&mut kv, &[1, 2, 3, 4, 0, 0, 0, 0, 0]), [0, 5, 4, 0, 0]);
    assert_eq!(outcome(&mut kv, P), [4, 0, 4, 0, 1]);
    assert_eq!(kv.stats().prompt_tokens, 73);
}

#[test]
fn a_prefix_evicted_a_block_at_a_time_is_remembered_whole() {
    let mut kv = Pool::new(40);
    let prompt = tokens(1, 157);
    kv.cache(&prompt);
    let seq = kv.prefill(Prompt::new(&[1000]));
    for token in 0..159 {
        kv.step(&seq, &[token]);
    }
    kv.release(seq).unwrap();
    assert_eq!(outcome(&mut kv, &prompt), [0, 0, 156, 0, 1]);
}

#[test]
fn what_the_history_has_lost_counts_as_cold() {
    let mut kv = Pool::with(3, |builder| builder.history_tokens(0));
    kv.cache(P);
    kv.cache(&tokens(100, 12));
    assert_eq!(outcome(&mut kv, P), [0, 9, 0, 0, 0]);
}

#[test]
fn a_request_that_never_starts_is_not_counted() {
    let mut kv = Pool::new(3);
    kv.cache(P);
    let before = kv.stats();
    assert_eq!(kv.hit(P), 8);
    assert_eq!(kv.stats(), before);
}

#[test]
fn events_are_not_recorded_unless_asked_for() {
    let mut kv = Pool::new(3);
    kv.cache(P);
    kv.cache(&tokens(100, 12));
    assert_eq!(kv.drain_events().len(), 0);
}

#[test]
fn a_new_prompt_shorter_than_a_block_is_cold() {
    assert_eq!(outcome(&mut Pool::new(3), &P[..3]), [0, 3, 0, 0, 0]);
}

#[test]
fn a_preempted_request_is_counted_once() {
    let mut kv = Pool::new(3);
    kv.cache(&P[..5]);
    let before = kv.stats();
    let resumed = kv.prefill(Prompt::new(P).resumed(true));
    kv.release(resumed).unwrap();
    assert_eq!(kv.stats(), before);
}
