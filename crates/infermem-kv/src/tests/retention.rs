//! What is evicted first, and what the engine can do about it.

use std::time::Duration;

use super::harness::*;
use crate::{Event, KvError, Prompt, Retention};

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[test]
fn lru_evicts_the_oldest_sequence_from_its_tail() {
    let mut kv = Pool::new(7);
    let (a, b) = (tokens(100, 13), tokens(200, 13));
    kv.cache(&a[..12]);
    kv.cache(&b[..12]);
    kv.cache(&a);
    kv.cache(&tokens(300, 8));
    assert_eq!((kv.hit(&a), kv.hit(&b)), (12, 8));
}

#[test]
fn a_lower_priority_goes_first_however_recent() {
    let mut kv = Pool::new(5);
    let other = tokens(100, 9);
    kv.cache_with(Prompt::new(P), Retention::new().priority(1));
    kv.cache_with(Prompt::new(P), Retention::new().priority(-1));
    kv.cache(&other);
    kv.cache(&tokens(200, 12));
    assert_eq!((kv.hit(P), kv.hit(&other)), (8, 0));
}

#[test]
fn blocks_expire_unless_another_sequence_wants_them_longer() {
    let mut kv = Pool::new(8);
    kv.cache_with(Prompt::new(P), Retention::new().time_to_live(seconds(10)));
    kv.advance(seconds(5));
    kv.cache_with(Prompt::new(&P[..5]), Retention::new().time_to_live(seconds(10)));
    for (now, expected) in [(9, 8), (10, 4), (14, 4), (15, 0)] {
        kv.advance(seconds(now));
        assert_eq!(kv.hit(P), expected, "at {now} s");
    }
    assert_eq!(kv.block_counts().free, 8);
}

#[test]
fn a_pinned_prefix_outlives_its_time_to_live() {
    let mut kv = Pool::new(8);
    kv.cache_with(Prompt::new(P), Retention::new().time_to_live(seconds(1)));
    let pinned = kv.pin(Prompt::new(P)).unwrap();
    kv.advance(Duration::MAX);
    assert_eq!(kv.hit(P), 8);
    kv.unpin(pinned).unwrap();
    assert_eq!(kv.hit(P), 0);
}

#[test]
fn a_finished_conversation_goes_first_but_its_shared_start_does_not() {
    let mut kv = Pool::new(7);
    let oldest = tokens(100, 5);
    let chat = |first, len| [&P[..4], &tokens(first, len)].concat();
    kv.cache(&oldest);
    kv.cache(&chat(200, 5));
    kv.cache(&chat(300, 5));
    kv.cache_with(Prompt::new(&chat(300, 9)), Retention::new().will_not_return());
    kv.cache(&tokens(400, 16));
    assert_eq!([&oldest, &chat(200, 5), &chat(300, 9)].map(|prompt| kv.hit(prompt)), [4, 8, 4]);
}

#[test]
fn probing_and_admitting_without_starting_do_not_count_as_use() {
    let mut kv = Pool::new(5);
    let newer = tokens(100, 9);
    kv.cache(P);
    kv.cache(&newer);
    assert_eq!(kv.hit(P), 8);
    kv.cache(&tokens(200, 12));
    assert_eq!((kv.hit(P), kv.hit(&newer)), (0, 8));
}

#[test]
fn reset_forgets_everything_or_says_what_is_in_use() {
    let mut kv = Pool::with(8, |builder| builder.events(true));
    let seq = kv.prefill(Prompt::new(P));
    let pinned = kv.pin(Prompt::new(P)).unwrap();
    assert_eq!(kv.reset(), Err(KvError::InUse { num_sequences: 1, num_pins: 1, num_transfers: 0 }));
    assert_eq!(kv.hit(P), 8);

    kv.release(seq).unwrap();
    kv.unpin(pinned).unwrap();
    kv.reset().unwrap();
    assert_eq!((kv.hit(P), kv.block_counts().free), (0, 8));
    assert!(matches!(
        kv.drain_events().collect::<Vec<_>>()[..],
        [Event::Stored { .. }, Event::Cleared]
    ));
}

#[test]
fn a_priority_ends_with_its_own_time_to_live() {
    for (now, expected) in [(9, (8, 0)), (10, (0, 8))] {
        let (mut kv, other) = (Pool::new(5), tokens(100, 9));
        kv.cache_with(Prompt::new(P), Retention::new().priority(1).time_to_live(seconds(10)));
        kv.cache(P);
        kv.cache(&other);
        kv.advance(seconds(now));
        assert_eq!(kv.hit(P), 8);
        kv.cache(&tokens(200, 12));
        assert_eq!((kv.hit(P), kv.hit(&other)), expected, "at {now} s");
    }
}

#[test]
fn a_finished_conversation_leaves_a_raised_priority_alone() {
    let mut kv = Pool::new(4);
    kv.cache_with(Prompt::new(&P[..4]), Retention::new().priority(1));
    kv.cache_with(Prompt::new(P), Retention::new().will_not_return());
    kv.cache(&tokens(100, 4));
    kv.cache(&tokens(200, 12));
    assert_eq!(kv.hit(P), 4);
}
