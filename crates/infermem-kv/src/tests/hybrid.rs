//! Sliding windows and recurrent state.

use super::harness::*;
use crate::{Group, KvError, Prompt, Slots};

#[test]
fn a_window_runs_far_past_the_size_of_the_pool() {
    let mut kv = Pool::with_groups(3, [window(8)]);
    let prompt = tokens(1, 201);
    let seq = kv.admit(Prompt::new(&prompt)).unwrap();
    assert_eq!(
        kv.reserve(&seq, 16),
        Err(KvError::StepTooLarge { needed_blocks: 4, num_blocks: 3 })
    );
    for chunk in prompt.chunks(4) {
        kv.step(&seq, chunk);
    }
    kv.release(seq).unwrap();
    assert_eq!(kv.hit(&prompt), 200);
}

#[test]
fn blocks_behind_a_window_are_evicted_before_older_conversations() {
    let mut kv = Pool::with_groups(48, [Group::Full, window(4)]);
    kv.cache(P);
    let seq = kv.admit(Prompt::new(&tokens(100, 128))).unwrap();
    for chunk in tokens(100, 128).chunks(4) {
        kv.step(&seq, chunk);
    }
    assert!(kv.stats().evicted_blocks > 0);
    assert_eq!(kv.hit(P), 8);
}

#[test]
fn the_window_where_prompts_diverge_is_kept_once_one_has_missed_there() {
    let mut kv = Pool::with_groups(96, [Group::Full, window(4)]);
    let prompt = |first| [tokens(1, 8), tokens(first, 53)].concat();
    let recycle_spare_blocks = |kv: &mut Pool, count: usize| {
        let seq = kv.admit(Prompt::new(&[0])).unwrap();
        let num_slots = (kv.block_counts().free + count).div_ceil(2) * 4;
        kv.reserve(&seq, num_slots).unwrap();
        kv.release(seq).unwrap();
    };
    kv.cache(&prompt(100));
    recycle_spare_blocks(&mut kv, 4);
    assert_eq!(kv.hit(&prompt(200)), 0);

    kv.cache(&prompt(200));
    assert_eq!(kv.stats().outside_window_tokens, 8);
    recycle_spare_blocks(&mut kv, 4);
    assert_eq!(kv.hit(&prompt(300)), 8);
}

#[test]
fn a_recurrent_hit_ends_at_a_checkpoint_and_starts_from_a_copy_of_it() {
    let mut kv = Pool::with_groups(32, [Group::Full, RECURRENT]);
    let prompt = tokens(1, 30);
    kv.cache(&prompt);
    assert_eq!([10, 17, 28, 29].map(|len| kv.hit(&prompt[..len])), [0, 16, 16, 28]);

    let seq = kv.admit(Prompt::new(&prompt)).unwrap();
    let checkpoint = kv.table(&seq, 1);
    let copies = kv.step(&seq, &prompt[28..]);
    assert_eq!(copies.iter().map(|copy| copy.source.index()).collect::<Vec<_>>(), checkpoint);
    assert_ne!(kv.table(&seq, 1), checkpoint);
}

#[test]
fn a_checkpoint_is_asked_for_where_a_prompt_diverges_from_an_earlier_one() {
    let mut kv = Pool::with_groups(32, [Group::Full, RECURRENT]);
    let prompt = |first| [tokens(1, 8), tokens(first, 13)].concat();
    kv.cache(&prompt(100));
    let seq = kv.admit(Prompt::new(&prompt(200))).unwrap();
    assert_eq!((kv.num_committed(&seq), kv.next_checkpoint(&seq)), (Ok(0), Ok(Some(8))));
    kv.cache(&prompt(200));
    assert_eq!(kv.hit(&prompt(300)), 8);
}

#[test]
fn a_final_state_at_a_block_boundary_becomes_a_checkpoint() {
    let mut kv = Pool::with_groups(8, [RECURRENT]);
    let seq = kv.prefill(Prompt::new(&P[..3]));
    kv.step(&seq, &P[3..8]);
    kv.release(seq).unwrap();
    assert_eq!((kv.hit(P), kv.block_counts().idle), (8, 1));
}

#[test]
fn accepting_drafts_picks_the_state_after_the_last_accepted() {
    let mut kv = Pool::with_groups(8, [RECURRENT]);
    let seq = kv.prefill(Prompt::new(&P[..2]));
    kv.reserve_with(&seq, Slots::new(1).drafts(3)).unwrap();
    let states = kv.table(&seq, 0);
    assert_eq!(kv.reserve(&seq, 1), Err(KvError::Uncommitted { reserved_slots: 4 }));
    assert_eq!(kv.take_copies(), []);
    kv.commit(&seq, &P[2..5]).unwrap();
    kv.rollback(&seq).unwrap();
    assert_eq!((kv.table(&seq, 0), kv.block_counts().held), (vec![states[2]], 1));
}

#[test]
fn a_recurrent_state_goes_back_only_to_a_checkpoint() {
    let mut kv = Pool::with_groups(32, [Group::Full, RECURRENT]);
    let seq = kv.prefill(Prompt::new(&tokens(1, 30)));
    let refusal =
        |num_tokens, possible_tokens| Err(KvError::CannotTruncate { num_tokens, possible_tokens });
    kv.reserve(&seq, 1).unwrap();
    assert_eq!(kv.rollback(&seq), Ok(()), "the step was never handed out");
    kv.reserve(&seq, 1).unwrap();
    assert_eq!(kv.take_copies(), []);
    assert_eq!(kv.rollback(&seq), refusal(30, 28));
    assert_eq!(kv.truncate(&seq, 21), refusal(21, 16));
    kv.truncate(&seq, 16).unwrap();
    assert_eq!(kv.block_counts().held, 5);
}

#[test]
fn a_pin_protects_the_prompt_itself_and_longer_ones() {
    for group in [window(4), RECURRENT] {
        let mut kv = Pool::with_groups(10, [Group::Full, group]);
        let prompt = tokens(1, 17);
        kv.cache(&prompt[..16]);
        let _pinned = kv.pin(Prompt::new(&prompt[..16])).unwrap();
        let other = kv.admit(Prompt::new(&[100])).unwrap();
        while kv.reserve(&other, 4).is_ok() {}
        assert_eq!((kv.block_counts().idle, kv.hit(&prompt[..16]), kv.hit(&prompt)), (0, 12, 16));
    }
}

#[test]
fn a_prompt_that_fills_the_pool_runs_without_its_checkpoint() {
    let mut kv = Pool::with_groups(4, [Group::Full, RECURRENT]);
    kv.cache(&P[..8]);
    assert_eq!(kv.hit(P), 0);
    kv.cache(P);
}
