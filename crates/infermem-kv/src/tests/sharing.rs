//! Sequences that share blocks: requests that arrive together, forks and truncation.

use super::harness::*;
use crate::{BlockCopy, BlockId, KvError, Media, Prompt, Slots};

fn copy(source: u32, destination: u32) -> BlockCopy {
    BlockCopy { source: BlockId(source), destination: BlockId(destination) }
}

#[test]
fn a_waiting_sequence_finds_what_was_committed_since_its_admission() {
    let mut kv = Pool::new(8);
    let waiting = kv.admit(Prompt::new(P)).unwrap();
    let first = kv.prefill(Prompt::new(P));
    assert_eq!(kv.refresh(&waiting, Prompt::new(P)), Ok(8));
    assert_eq!(kv.table(&waiting, 0), kv.table(&first, 0)[..2]);

    kv.reserve(&waiting, 1).unwrap();
    assert_eq!(kv.refresh(&waiting, Prompt::new(P)), Err(KvError::AlreadyStarted));
}

#[test]
fn a_duplicate_block_is_kept_until_the_step_that_reads_it_is_committed() {
    let mut kv = Pool::new(8);
    let late = kv.admit(Prompt::new(&P[..4])).unwrap();
    kv.reserve(&late, 4).unwrap();
    let early = kv.prefill(Prompt::new(&P[..4]));

    kv.reserve(&late, 1).unwrap();
    kv.commit(&late, &P[..4]).unwrap();
    assert_eq!(kv.table(&late, 0)[0], kv.table(&early, 0)[0]);
    assert_eq!(kv.block_counts().held, 3);
    kv.commit(&late, &[5]).unwrap();
    assert_eq!(kv.block_counts().held, 2);
}

#[test]
fn forks_take_no_blocks_and_the_last_to_write_needs_no_copy() {
    let mut kv = Pool::new(8);
    let parent = kv.prefill(Prompt::new(&P[..6]));
    let forks = [(); 2].map(|()| kv.fork(&parent).unwrap());
    assert_eq!(kv.block_counts().held, 2);

    for seq in [&parent, &forks[0], &forks[1]] {
        kv.reserve(seq, 1).unwrap();
    }
    assert_eq!(kv.take_copies(), [copy(2, 3), copy(2, 4)]);
    assert_eq!(kv.table(&forks[1], 0), [1, 2]);
}

#[test]
fn a_write_to_a_shared_block_in_a_full_pool_is_refused() {
    let mut kv = Pool::new(3);
    let parent = kv.prefill(Prompt::new(&P[..6]));
    let (fork, _other) = (kv.fork(&parent).unwrap(), kv.prefill(Prompt::new(&[100])));
    assert!(kv.reserve(&fork, 1).unwrap_err().is_retryable());
    assert_eq!((kv.table(&fork, 0), kv.pending_copies()), (vec![1, 2], &[][..]));

    kv.release(parent).unwrap();
    assert_eq!(kv.step(&fork, &[7]), []);
}

#[test]
fn a_step_whose_copies_were_never_taken_cannot_be_committed() {
    let mut kv = Pool::new(8);
    let parent = kv.prefill(Prompt::new(&P[..6]));
    let fork = kv.fork(&parent).unwrap();
    kv.reserve(&fork, 2).unwrap();
    assert_eq!(kv.commit(&fork, &[7]), Err(KvError::CopiesNotTaken));
    kv.release(fork).unwrap();
    assert_eq!(kv.pending_copies(), [], "the copy goes with its destination");
}

#[test]
fn a_sequence_with_a_step_under_way_cannot_fork() {
    let mut kv = Pool::new(8);
    let seq = kv.prefill(Prompt::new(P));
    kv.reserve(&seq, 2).unwrap();
    assert_eq!(kv.fork(&seq), Err(KvError::Uncommitted { reserved_slots: 2 }));
}

#[test]
fn forks_share_even_with_the_prefix_cache_off() {
    let mut kv = Pool::with(8, |builder| builder.prefix_cache(false));
    let parent = kv.prefill(Prompt::new(P));
    let fork = kv.fork(&parent).unwrap();
    assert_eq!((kv.hit(P), kv.block_counts().held), (0, 3));
    kv.release(parent).unwrap();
    kv.release(fork).unwrap();
    assert_eq!((kv.hit(P), kv.block_counts().free), (0, 8));
}

#[test]
fn truncating_into_a_cached_block_copies_it_before_writing() {
    let mut kv = Pool::new(8);
    kv.cache(P);
    let seq = kv.prefill(Prompt::new(P));
    kv.truncate(&seq, 6).unwrap();
    assert_eq!(kv.step(&seq, &[70, 80, 90]), [copy(2, 3)]);
    assert_eq!(kv.hit(P), 8);
    assert_eq!(kv.hit(&[1, 2, 3, 4, 5, 6, 70, 80, 90]), 8);
}

#[test]
fn blocks_cut_off_are_freed_if_nobody_else_used_them() {
    let mut kv = Pool::new(8);
    let seq = kv.prefill(Prompt::new(P));
    let too_long = KvError::CannotTruncate { num_tokens: 10, possible_tokens: 9 };
    assert_eq!(kv.truncate(&seq, 10), Err(too_long));
    kv.truncate(&seq, 4).unwrap();
    assert_eq!((kv.block_counts().free, kv.hit(P)), (7, 4));
}

#[test]
fn lookahead_takes_blocks_but_no_slots() {
    let mut kv = Pool::new(3);
    let seq = kv.admit(Prompt::new(P)).unwrap();
    kv.reserve_with(&seq, Slots::new(2).lookahead(7)).unwrap();
    assert_eq!((kv.num_reserved(&seq), kv.num_available_blocks()), (Ok(2), 0));
    kv.reserve(&seq, 7).unwrap();

    kv.rollback(&seq).unwrap();
    kv.reserve_with(&seq, Slots::new(0).lookahead(9)).unwrap();
    assert_eq!(kv.refresh(&seq, Prompt::new(P)), Err(KvError::AlreadyStarted));
}

#[test]
fn a_sequence_alone_is_never_told_to_wait() {
    let mut kv = Pool::new(3);
    let seq = kv.prefill(Prompt::new(&tokens(1, 12)));
    kv.truncate(&seq, 10).unwrap();
    assert_eq!(kv.reserve(&seq, 1), Err(KvError::StepTooLarge { needed_blocks: 4, num_blocks: 3 }));
}

#[test]
fn what_replaces_truncated_media_is_never_taken_for_it() {
    let (mut kv, cat) = (Pool::new(8), [Media::new(4..8, b"cat")]);
    let parent = kv.prefill(Prompt::new(P).media(&cat));
    let fork = kv.fork(&parent).unwrap();
    kv.truncate(&fork, 4).unwrap();
    kv.step(&fork, &P[4..]);
    assert_ne!(kv.table(&fork, 0)[1], kv.table(&parent, 0)[1]);
    assert_eq!(kv.hit(P), 4);
}
