//! Growing and shrinking the pool.

use super::harness::*;
use crate::Prompt;

#[test]
fn growing_adds_blocks_and_keeps_what_is_cached() {
    let mut kv = Pool::new(3);
    let seq = kv.prefill(Prompt::new(P));
    kv.resize(5).unwrap();
    kv.step(&seq, &tokens(100, 11));
    assert_eq!(
        (kv.table(&seq, 0), kv.num_storage_blocks(), kv.hit(P)),
        (vec![1, 2, 3, 4, 5], 6, 8)
    );
}

#[test]
fn shrinking_evicts_the_high_blocks_and_whatever_follows_them() {
    let mut kv = Pool::new(4);
    let (low, chat) = (kv.prefill(Prompt::new(&tokens(100, 3))), tokens(1, 17));
    let seq = kv.prefill(Prompt::new(&chat[..12]));
    kv.release(low).unwrap();
    kv.step(&seq, &chat[12..16]);
    assert_eq!(kv.table(&seq, 0), [2, 3, 4, 1]);
    kv.release(seq).unwrap();

    kv.resize(3).unwrap();
    assert_eq!((kv.hit(&chat[..12]), kv.block_counts().free, kv.num_storage_blocks()), (8, 1, 4));
}

#[test]
fn held_blocks_stay_where_they_are_and_leave_at_a_later_call() {
    let mut kv = Pool::new(8);
    let early = kv.prefill(Prompt::new(&tokens(100, 16)));
    let late = kv.prefill(Prompt::new(&P[..3]));
    kv.release(early).unwrap();

    kv.resize(2).unwrap();
    assert_eq!((kv.table(&late, 0), kv.num_blocks(), kv.num_storage_blocks()), (vec![5], 3, 6));
    kv.step(&late, &P[3..]);
    assert_eq!(kv.table(&late, 0), [5, 1, 2]);
    kv.release(late).unwrap();
    kv.resize(2).unwrap();
    assert_eq!((kv.num_blocks(), kv.num_storage_blocks()), (2, 3));
    assert!(kv.resize(0).is_err());
}
