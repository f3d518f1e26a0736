//! Faults that production KV caches have had.

use rstest::rstest;

use super::{harness::*, mirror::Mirror};
use crate::{Adapter, Event, KvError, Media, Metadata, Prompt, Retention, Slots};

#[test]
fn colliding_hashes_never_serve_other_tokens() {
    let mut kv = Pool::new(16);
    kv.index.tree.force_collisions = true;
    // The first child is found without hashing, so cache more than one.
    for first in [21, 1, 31] {
        kv.cache(&[first, 2, 3, 4, 5]);
    }
    assert_eq!(kv.hit(&[6, 7, 8, 9, 5]), 0);
    assert_eq!(kv.hit_with(Prompt::new(&[1, 2, 3, 4, 5]).salt(b"x")), 0);
    assert_eq!(kv.hit(&[1, 2, 3, 4, 5]), 4);
}

#[test]
fn keys_of_different_kinds_do_not_run_together() {
    let mut kv = Pool::new(16);
    let x = Adapter::new("x", b"");
    kv.cache_with(Prompt::new(P).adapter(&x), Retention::new());
    assert_eq!(kv.hit_with(Prompt::new(P).salt(b"x")), 0);
    assert_eq!(kv.hit_with(Prompt::new(P).adapter(&Adapter::new("", b"x"))), 0);
    assert_eq!(kv.hit_with(Prompt::new(P).adapter(&x).salt(b"")), 0);
    assert_eq!(kv.hit(P), 0);
    assert_eq!(kv.hit_with(Prompt::new(P).adapter(&x)), 8);
}

#[test]
fn an_adapter_reloaded_with_other_weights_misses() {
    let mut kv = Pool::new(16);
    let (old, new) = (Adapter::new("sql", b"old"), Adapter::new("sql", b"new"));
    kv.cache_with(Prompt::new(P).adapter(&old), Retention::new());
    assert_eq!(kv.hit_with(Prompt::new(P).adapter(&new)), 0);
    assert_eq!(kv.hit_with(Prompt::new(P).adapter(&old)), 8);
}

#[test]
fn other_media_under_the_same_placeholders_shares_only_what_comes_before() {
    let mut kv = Pool::new(16);
    let (cat, dog) = ([Media::new(5..8, b"cat")], [Media::new(5..8, b"dog")]);
    kv.cache_with(Prompt::new(P).media(&cat), Retention::new());
    assert_eq!(kv.hit_with(Prompt::new(P).media(&dog)), 4);
    assert_eq!(kv.hit_with(Prompt::new(P).media(&[Media::new(6..9, b"cat")])), 4);
    assert_eq!(kv.hit(P), 4);
    assert_eq!(kv.hit_with(Prompt::new(P).media(&cat)), 8);
}

#[test]
fn blocks_are_visible_only_after_commit() {
    let mut kv = Pool::new(4);
    for (num_committed, expected) in [(0, 0), (6, 4)] {
        let seq = kv.admit(Prompt::new(P)).unwrap();
        kv.reserve(&seq, 9).unwrap();
        assert_eq!(kv.hit(P), 0);
        kv.commit(&seq, &P[..num_committed]).unwrap();
        kv.release(seq).unwrap();
        assert_eq!(kv.hit(P), expected);
    }
}

#[test]
fn evicted_blocks_leave_the_index() {
    let mut kv = Pool::new(3);
    kv.cache(P);
    let other = kv.admit(Prompt::new(&tokens(100, 12))).unwrap();
    kv.reserve(&other, 12).unwrap();
    assert_eq!(kv.hit(P), 0);
}

#[test]
fn a_fully_cached_prompt_still_computes_a_token_in_a_block_of_its_own() {
    let mut kv = Pool::new(4);
    let first = kv.prefill(Prompt::new(&P[..8]));
    let second = kv.admit(Prompt::new(&P[..8])).unwrap();
    assert_eq!(kv.num_committed(&second), Ok(4));

    kv.reserve(&second, 4).unwrap();
    let mut slots = [0; 4];
    kv.prepare([&second], &mut Metadata::new().slot_mapping(&mut slots)).unwrap();
    let shared = kv.table(&first, 0);
    assert!(slots.iter().all(|&slot| slot >= 4 && !shared.contains(&(slot as usize / 4))));
}

#[rstest]
fn a_fork_in_a_window_gives_every_block_back(#[values(false, true)] fork_first: bool) {
    let mut kv = Pool::with_groups(8, [window(8)]);
    let parent = kv.prefill(Prompt::new(&tokens(1, 12)));
    let fork = kv.fork(&parent).unwrap();
    kv.step(&parent, &tokens(100, 5));
    kv.step(&fork, &tokens(200, 5));
    for sequence in if fork_first { [fork, parent] } else { [parent, fork] } {
        kv.release(sequence).unwrap();
    }
    assert_eq!(kv.num_available_blocks(), 8);
}

#[test]
fn a_pinned_block_is_unavailable_until_unpinned() {
    let mut kv = Pool::new(4);
    kv.cache(&P[..5]);
    let pinned = kv.pin(Prompt::new(&P[..4])).unwrap();
    assert_eq!((pinned.num_tokens(), kv.num_available_blocks()), (4, 3));
    kv.unpin(pinned).unwrap();

    let seq = kv.prefill(Prompt::new(&tokens(100, 16)));
    let mut ids = kv.table(&seq, 0);
    ids.sort_unstable();
    assert_eq!(ids, [1, 2, 3, 4]);
}

#[test]
fn rejected_drafts_are_neither_held_nor_reusable() {
    let mut kv = Pool::new(4);
    let seq = kv.prefill(Prompt::new(&P[..6]));
    kv.reserve_with(&seq, Slots::new(0).drafts(7)).unwrap();
    assert_eq!(kv.block_counts().held, 4);
    kv.commit(&seq, &P[6..7]).unwrap();
    kv.rollback(&seq).unwrap();
    assert_eq!(kv.block_counts().held, 2);
    assert_eq!(kv.hit(P), 4);
}

#[test]
fn a_prefix_whose_small_window_was_recycled_misses() {
    let mut kv = Pool::with_groups(11, [window(8), window(32)]);
    let seq = kv.prefill(Prompt::new(&tokens(1, 20)));
    assert_eq!(kv.table(&seq, 0)[..3], [0, 0, 0]);
    assert_eq!(kv.hit(P), 8, "blocks behind the window serve hits until they are recycled");

    let other = kv.admit(Prompt::new(&[100])).unwrap();
    kv.reserve(&other, 8).unwrap();
    assert_eq!(kv.block_counts().idle, 0);
    assert_eq!(kv.hit(P), 0);
    kv.release(other).unwrap();
    kv.release(seq).unwrap();
    assert_eq!(kv.hit(P), 0);
}

#[test]
fn never_fitting_is_told_from_not_fitting_now() {
    let mut kv = Pool::new(3);
    let error = kv.admit(Prompt::new(&tokens(1, 13))).unwrap_err();
    assert_eq!(error, KvError::NeverFits { needed_blocks: 4, num_blocks: 3 });
    assert!(!error.is_retryable());

    let holder = kv.prefill(Prompt::new(&[100]));
    let seq = kv.admit(Prompt::new(&tokens(1, 12))).unwrap();
    let error = kv.reserve(&seq, 12).unwrap_err();
    assert_eq!(error, KvError::OutOfBlocks { needed_blocks: 3, available_blocks: 2 });
    assert!(error.is_retryable());

    kv.release(holder).unwrap();
    kv.reserve(&seq, 12).unwrap();
    assert_eq!(kv.reserve(&seq, 1), Err(KvError::NeverFits { needed_blocks: 4, num_blocks: 3 }));
}

#[test]
fn no_removal_is_announced_while_a_copy_remains() {
    let (mut kv, mut mirror) = (Pool::with(2, |builder| builder.events(true)), Mirror::default());
    let [a, b] = [(); 2].map(|()| kv.admit(Prompt::new(&P[..4])).unwrap());
    for seq in [&a, &b] {
        kv.reserve(seq, 4).unwrap();
    }
    for seq in [&a, &b] {
        kv.commit(seq, &P[..4]).unwrap();
    }
    kv.release(a).unwrap();
    let other = kv.admit(Prompt::new(&tokens(100, 8))).unwrap();
    kv.reserve(&other, 4).unwrap();
    assert!(matches!(kv.index.events.pending[..], [Event::Stored { .. }]));
    mirror.catch_up(&mut kv);
    assert_eq!(mirror.hit(&kv, Prompt::new(&P[..5])), 4);

    kv.release(b).unwrap();
    kv.reserve(&other, 4).unwrap();
    assert!(matches!(kv.index.events.pending[..], [Event::Removed { .. }]));
    mirror.catch_up(&mut kv);
    assert_eq!(mirror.len(), 0);
}

#[test]
fn padding_names_no_real_block_and_leaves_nothing_of_the_last_step() {
    let mut kv = Pool::new(16);
    let batch: Vec<_> = (0..8).map(|row| kv.prefill(Prompt::new(&tokens(row * 10, 5)))).collect();
    let (mut tables, mut slots, mut positions, mut lens) = ([0; 16], [0; 8], [0; 8], [0; 8]);
    let (mut cu_q, mut cu_k) = ([0; 9], [0; 9]);
    let (mut indptr, mut indices, mut last_page_len) = ([0; 9], [0; 16], [0; 8]);
    let mut metadata = Metadata::new()
        .block_tables(&mut tables, 2)
        .slot_mapping(&mut slots)
        .positions(&mut positions)
        .context_lens(&mut lens)
        .cu_seqlens_q(&mut cu_q)
        .cu_seqlens_k(&mut cu_k)
        .flashinfer(&mut indptr, &mut indices, &mut last_page_len);
    for rows in [&batch[..], &batch[..5]] {
        rows.iter().for_each(|seq| kv.reserve(seq, 1).unwrap());
        kv.prepare(rows, &mut metadata).unwrap();
        rows.iter().for_each(|seq| kv.commit(seq, &[0]).unwrap());
    }

    assert_eq!(slots, [10, 18, 26, 34, 42, -1, -1, -1]);
    assert_eq!(tables, [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 0, 0, 0, 0, 0]);
    assert_eq!(indices, tables);
    assert_eq!(positions, [6, 6, 6, 6, 6, 0, 0, 0]);
    assert_eq!(lens, [7, 7, 7, 7, 7, 0, 0, 0]);
    assert_eq!(cu_q, [0, 1, 2, 3, 4, 5, 5, 5, 5]);
    assert_eq!(cu_k, [0, 7, 14, 21, 28, 35, 35, 35, 35]);
    assert_eq!(indptr, [0, 2, 4, 6, 8, 10, 10, 10, 10]);
    assert_eq!(last_page_len, [3, 3, 3, 3, 3, 1, 1, 1]);
}
