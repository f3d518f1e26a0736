//! Corners of loads and restores that random operations seldom reach.

use rstest::rstest;

use super::harness::{P, Pool, tokens, window};
use crate::{KvError, Media, Prompt};

#[rstest]
fn a_restored_private_sequence_shares_nothing_new_with_its_original(
    #[values(None, Some(0))] source: Option<usize>,
) {
    let (mut pool, media) = (Pool::new(8), [Media::new(4..8, b"image")]);
    let original = pool.prefill(Prompt::new(P).media(&media));
    pool.truncate(&original, 5).unwrap();
    let (transcript, lease) = pool.lease_sequence(&original).unwrap();
    pool.end_lease(lease).unwrap();
    let (restored, load) = pool.begin_restore(&transcript).unwrap();
    pool.finish_load(load, |_| source).unwrap();
    let done = pool.stop_loading(&restored).unwrap();

    // The same placeholders may now stand for different images.
    pool.step(&original, &P[5..]);
    pool.step(&restored, &P[done..]);
    assert_ne!(pool.table(&original, 0)[1], pool.table(&restored, 0)[1]);
}

#[test]
fn a_restore_does_without_a_cached_prefix_that_is_in_its_way() {
    let mut pool = Pool::with_groups(2, [window(5)]);
    pool.cache(&tokens(1, 5));
    assert_eq!(pool.hit(&tokens(1, 14)), 4);
    let transcript = pool.transcribe(Prompt::new(&tokens(1, 14))).unwrap();
    let (restored, load) = pool.begin_restore(&transcript).unwrap();
    pool.finish_load(load, |_| Some(0)).unwrap();
    assert_eq!(pool.stop_loading(&restored), Ok(14));
}

#[test]
fn a_load_that_only_its_own_sequence_is_in_the_way_of_is_not_told_to_wait() {
    let (mut pool, long) = (Pool::with_groups(4, [window(9)]), tokens(1, 29));
    pool.cache(P);
    let waiter = pool.admit(Prompt::new(&long)).unwrap();
    let wanted = pool.expect_load(&waiter, Prompt::new(&long)).unwrap().unwrap();
    pool.cache(&long[..13]);
    let refusal = pool.begin_load(&wanted, |_| true).unwrap_err();
    assert_eq!(refusal, KvError::StepTooLarge { needed_blocks: 5, num_blocks: 4 });
}
