//! What real engines do: tables that only grow, early publishing, draft layers, late keys and more.

use std::{num::NonZeroUsize, time::Duration};

use rstest::rstest;

use super::{harness::*, mirror::Mirror};
use crate::{BlockId, Group, KvError, Media, Metadata, Prompt, Retention, Sequence, Slots};

/// Prepares a step, and gives the blocks to clear.
fn prepare(kv: &mut Pool, sequence: &Sequence) -> Vec<usize> {
    let mut metadata = Vec::from_iter(kv.groups().iter().map(|_| Metadata::new()));
    kv.prepare([sequence], &mut metadata).unwrap().clears.iter().map(|b| b.index()).collect()
}

#[rstest]
fn equal_prompts_that_run_together_keep_their_tables(
    #[values(Group::Full, window(16))] group: Group,
) {
    let mut kv = Pool::with(8, |builder| builder.groups([group]).append_only(true));
    let both = [(); 2].map(|()| kv.admit(Prompt::new(P)).unwrap());
    both.iter().for_each(|seq| kv.reserve(seq, 9).unwrap());
    let before = both.each_ref().map(|seq| kv.table(seq, 0));
    both.iter().for_each(|seq| kv.commit(seq, P).unwrap());
    assert_eq!(both.each_ref().map(|seq| kv.table(seq, 0)), before);
    assert_eq!((kv.block_counts().held, kv.hit(P)), (6, 8));

    both.into_iter().for_each(|seq| kv.release(seq).unwrap());
    assert_eq!((kv.block_counts().idle, kv.hit(P)), (2, 8));
}

#[rstest]
fn computing_a_cached_prompt_again_takes_no_more_than_its_size(
    #[values(false, true)] publishes: bool,
) {
    let (mut kv, tokens) = (Pool::with(12, |builder| builder.append_only(true)), tokens(0, 41));
    kv.cache(&tokens);
    let seq = kv.admit(Prompt::new(&tokens).max_hit_tokens(0)).unwrap();
    for chunk in tokens.chunks(8) {
        kv.reserve(&seq, chunk.len()).unwrap();
        let table = kv.table(&seq, 0);
        if publishes {
            kv.publish(&seq, chunk).unwrap();
        }
        prepare(&mut kv, &seq);
        kv.commit(&seq, chunk).unwrap();
        assert_eq!((kv.block_counts().held, kv.table(&seq, 0)), (table.len(), table));
    }
    assert_eq!(kv.hit(&tokens), 40);
}

#[test]
fn an_append_only_table_survives_rollback_and_forks() {
    let mut kv = Pool::with(5, |builder| builder.append_only(true));
    let seq = kv.prefill(Prompt::new(&P[..6]));
    kv.reserve_with(&seq, Slots::new(0).drafts(4)).unwrap();
    kv.rollback(&seq).unwrap();
    let fork = kv.fork(&seq).unwrap();
    assert_eq!(kv.step(&seq, &P[6..]).len(), 1);
    assert_eq!((kv.table(&seq, 0), kv.table(&fork, 0)), (vec![1, 2, 3], vec![1, 4]));
    assert_eq!(kv.truncate(&seq, 6), Err(KvError::AppendOnly { num_tokens: 6 }));

    let (_, lease) = kv.lease_sequence(&seq).unwrap();
    assert_eq!(kv.reserve(&seq, 1), Err(KvError::Leased));
    kv.end_lease(lease).unwrap();
    assert_eq!((kv.step(&seq, &[0]), kv.table(&seq, 0)), (vec![], vec![1, 2, 3]));
}

#[rstest]
fn publishing_gives_nothing_back(#[values(false, true)] is_prepared: bool) {
    let (mut kv, prompt) = (Pool::with_groups(6, [window(4)]), tokens(1, 21));
    let seq = kv.admit(Prompt::new(&prompt)).unwrap();
    kv.reserve(&seq, 21).unwrap();
    if is_prepared {
        prepare(&mut kv, &seq);
    }
    kv.publish(&seq, &prompt).unwrap();
    assert_eq!((kv.hit(&prompt), kv.num_available_blocks()), (20, 0));
    assert_eq!(kv.table(&seq, 0), [1, 2, 3, 4, 5, 6]);

    let num_tokens = kv.prepare([&seq], &mut Metadata::new()).unwrap().num_tokens;
    assert_eq!(num_tokens, if is_prepared { 0 } else { 21 });
    assert_eq!(kv.commit(&seq, &[1, 2, 0]), Err(KvError::NotAsPublished { position: 2 }));
    kv.commit(&seq, &prompt).unwrap();
    assert_eq!(kv.num_available_blocks(), 4);
}

#[test]
#[expect(deprecated, reason = "leases of unsaved blocks must keep working")]
fn blocks_published_for_a_step_that_never_runs_reach_nobody() {
    let mut kv = Pool::with(8, |builder| builder.num_tiers(1));
    let seq = kv.admit(Prompt::new(P)).unwrap();
    kv.reserve(&seq, 9).unwrap();
    kv.publish(&seq, P).unwrap();
    let reader = kv.admit(Prompt::new(P)).unwrap();
    assert!(kv.begin_save(0, 8).is_none() && kv.lease_unsaved(0, 8).is_none());

    kv.release(seq).unwrap();
    assert_eq!(kv.reserve(&reader, 1), Err(KvError::Invalidated { valid_tokens: 0 }));
    assert!(kv.hit(P) == 0 && kv.lease_unsaved(0, 8).is_none());
}

#[test]
fn a_bound_on_the_hit_holds_for_one_request_only() {
    let (mut kv, prompt, image) = (Pool::new(8), tokens(1, 13), [Media::new(4..10, b"cat")]);
    kv.cache(&prompt[..5]);
    let prompt = Prompt::new(&prompt).media(&image);
    assert_eq!([4, 3, 0].map(|bound| kv.hit_with(prompt.max_hit_tokens(bound))), [4, 0, 0]);
    kv.cache_with(prompt.max_hit_tokens(0), Retention::new());
    assert_eq!(kv.hit_with(prompt), 12);
}

#[rstest]
fn no_hit_ends_inside_a_bidirectional_span(
    #[values(Group::Full, window(6), RECURRENT)] group: Group,
) {
    let (mut kv, image) =
        (Pool::with_groups(32, [group]), [Media::new(4..14, b"cat").bidirectional()]);
    let question = |first, len| [tokens(1, 14), tokens(first, len)].concat();
    kv.cache_with(Prompt::new(&question(100, 1)).media(&image), Retention::new());
    let second = question(200, 7);
    assert_eq!(kv.hit_with(Prompt::new(&second).media(&image)), 4);

    let seq = kv.prefill(Prompt::new(&second).media(&image));
    let (transcript, _lease) = kv.lease_sequence(&seq).unwrap();
    assert_eq!(transcript.media(), Ok(image.to_vec()));
    assert_eq!(kv.hit_with(Prompt::new(&question(200, 11)).media(&image)), 20);
}

#[test]
fn a_draft_layers_block_belongs_to_the_token_after_it() {
    let mut kv = Pool::with(16, |builder| builder.draft_depth(1));
    let prompt = |next| [tokens(1, 4), tokens(next, 6)].concat();
    let first = kv.prefill(Prompt::new(&prompt(50)));
    assert_eq!(kv.hit(&prompt(60)), 0);
    let second = kv.prefill(Prompt::new(&prompt(60)));
    assert_ne!(kv.table(&first, 0)[0], kv.table(&second, 0)[0]);

    for (next, earlier) in [(50, &first), (60, &second)] {
        let again = kv.admit(Prompt::new(&prompt(next))).unwrap();
        assert_eq!(kv.table(&again, 0), kv.table(earlier, 0)[..2]);
    }
}

#[test]
fn media_that_arrives_after_admission_is_cached_exactly() {
    let (mut kv, prompt) = (Pool::new(8), tokens(1, 13));
    let [cat, dog] = [b"cat", b"dog"].map(|digest| [Media::new(6..10, digest)]);
    let seq = kv.prefill(Prompt::new(&prompt[..6]));
    let late = kv.add_media(&seq, &[Media::new(5..10, b"cat")]);
    assert_eq!(late, Err(KvError::LateMedia { start: 5, num_tokens: 6 }));
    kv.add_media(&seq, &cat).unwrap();
    kv.step(&seq, &prompt[6..]);
    let hits = [&cat[..], &dog, &[]].map(|media| kv.hit_with(Prompt::new(&prompt).media(media)));
    assert_eq!(hits, [12, 4, 4]);
}

#[test]
fn prompts_of_embeddings_share_the_blocks_that_they_agree_in() {
    let [token_bytes, block_size] = [2, 4].map(|n| NonZeroUsize::new(n).unwrap());
    let spans = |changed: usize| {
        let bytes: [u8; 26] = std::array::from_fn(|at| u8::from(at == changed));
        Media::embeddings(0, &bytes, token_bytes, block_size)
    };
    let mut kv = Pool::new(8);
    kv.cache_with(Prompt::new(&[0; 13]).media(&spans(99)), Retention::new());
    let hits = [99, 16, 15, 0].map(|at| kv.hit_with(Prompt::new(&[0; 13]).media(&spans(at))));
    assert_eq!((hits, kv.hit(&[0; 13])), ([12, 8, 4, 0], 0));
}

#[test]
fn dropped_handles_are_released_by_the_next_advance() {
    let mut kv = Pool::new(8);
    let tasks = [1, 100].map(|first| kv.prefill(Prompt::new(&tokens(first, 16))));
    let pin = kv.pin(Prompt::new(P)).unwrap();
    std::thread::spawn(move || drop((tasks, pin))).join().unwrap();
    assert_eq!(kv.num_available_blocks(), 0);
    kv.advance(Duration::ZERO);
    assert_eq!((kv.num_available_blocks(), kv.stats().dropped_sequences, kv.hit(P)), (8, 2, 8));
    kv.reset().unwrap();
}

#[rstest]
fn part_of_a_step_stays_in_the_same_blocks(
    #[values(Group::Full, window(4), RECURRENT)] group: Group,
) {
    let mut kv = Pool::with_groups(16, [Group::Full, group]);
    let seq = kv.prefill(Prompt::new(&P[..3]));
    kv.reserve(&seq, 7).unwrap();
    let before = kv.table(&seq, 0);
    kv.truncate(&seq, 5).unwrap();
    assert_eq!((kv.num_reserved(&seq), &kv.table(&seq, 0)[..]), (Ok(5), &before[..2]));
    prepare(&mut kv, &seq);
    kv.commit(&seq, &P[3..5]).unwrap();
}

#[rstest]
fn bad_blocks_leave_the_index_with_all_after_them(#[values(0, 1)] group: usize) {
    let mut kv = Pool::with(16, |builder| builder.groups([Group::Full, window(32)]).events(true));
    let (prompt, mut mirror) = (tokens(1, 17), Mirror::default());
    let branch = [&prompt[..8], &tokens(100, 5)].concat();
    kv.cache(&branch);
    let seq = kv.prefill(Prompt::new(&prompt));
    let bad = [kv.block_table(&seq, group).unwrap()[1], BlockId::NULL, BlockId(999)];
    kv.invalidate(&bad);
    mirror.catch_up(&mut kv);
    assert_eq!((kv.hit(&prompt), kv.hit(&branch), mirror.len()), (4, 4, 1));
    assert_eq!(kv.reserve(&seq, 1), Err(KvError::Invalidated { valid_tokens: 4 }));

    kv.truncate(&seq, 4).unwrap();
    assert_eq!(kv.block_counts().free, 14);
    kv.step(&seq, &prompt[4..]);
    assert_eq!(kv.hit(&prompt), 16);
}

#[test]
fn a_step_lists_the_new_blocks_that_it_does_not_fill() {
    let mut kv = Pool::with_groups(8, [Group::Full, RECURRENT]);
    let seq = kv.admit(Prompt::new(&P[..2])).unwrap();
    let mut step = |num_tokens| {
        kv.reserve(&seq, num_tokens).unwrap();
        let (clears, table) = (prepare(&mut kv, &seq), kv.table(&seq, 0));
        Vec::from_iter(clears.iter().map(|block| table.iter().position(|b| b == block).unwrap()))
    };
    assert_eq!([1, 1, 7, 3, 4].map(&mut step), [vec![0], vec![], vec![2], vec![], vec![]]);
}

#[rstest]
fn a_long_prompt_is_secured_if_its_chunks_fit(
    #[values((window(8), 4, 11), (window(6), 8, 12), (Group::Chunked { chunk_tokens: 8 }, 4, 10))]
    (group, chunk, num_blocks): (Group, usize, usize),
) {
    let (mut kv, prompt) = (Pool::with_groups(num_blocks, [Group::Full, group]), tokens(1, 32));
    let [seq, rival] = [&prompt[..], &[0]].map(|tokens| kv.admit(Prompt::new(tokens)).unwrap());
    kv.reserve_with(&seq, Slots::new(chunk).lookahead(32 - chunk)).unwrap();
    kv.commit(&seq, &prompt[..chunk]).unwrap();
    for chunk in prompt.chunks(chunk).skip(1) {
        assert!(kv.reserve(&rival, 1).unwrap_err().is_retryable());
        kv.step(&seq, chunk);
    }
}

#[test]
fn idle_blocks_are_evicted_while_others_are_held() {
    let mut kv = Pool::new(8);
    kv.cache(P);
    let _running = kv.prefill(Prompt::new(&tokens(100, 9)));
    assert_eq!((kv.evict_idle(1), kv.hit(P)), (1, 4));
    assert_eq!((kv.evict_idle(usize::MAX), kv.hit(P), kv.hit(&tokens(100, 9))), (1, 0, 8));
}

#[test]
fn a_batchs_common_prefix_is_the_blocks_that_all_share() {
    let mut kv = Pool::with_groups(32, [Group::Full, window(64)]);
    let [a, b, c] = [tokens(1, 14), tokens(1, 15), [tokens(1, 6), tokens(100, 9)].concat()]
        .map(|prompt| kv.prefill(Prompt::new(&prompt)));
    let common = |batch: &[&Sequence], group| kv.common_prefix_tokens(batch.iter().copied(), group);
    assert_eq!([common(&[&a, &b], 0), common(&[&a, &b, &c], 0)], [Ok(12), Ok(4)]);
    assert_eq!([common(&[], 0), common(&[&a, &b], 1)], [Ok(0), Ok(0)]);
}

#[test]
fn a_kernels_pages_may_be_a_fraction_of_the_block() {
    let mut kv = Pool::with_groups(8, [window(2)]);
    let seq = kv.prefill(Prompt::new(&P[..8]));
    kv.reserve(&seq, 1).unwrap();
    let refusal = kv.prepare([&seq], &mut Metadata::new().page_size(3)).unwrap_err();
    assert_eq!(refusal, KvError::UnalignedPage { page_size: 3, block_size: 4 });

    let (mut table, mut slots, mut indptr, mut indices, mut last) =
        ([9; 7], [9], [9; 2], [9; 6], [9]);
    let metadata =
        Metadata::new().page_size(2).block_tables(&mut table, 7).slot_mapping(&mut slots);
    kv.prepare([&seq], &mut metadata.flashinfer(&mut indptr, &mut indices, &mut last)).unwrap();
    assert_eq!((table, slots), ([0, 0, 4, 5, 6, 7, 0], [12]));
    assert_eq!((indptr, indices, last), ([0, 5], [0, 0, 4, 5, 6, 0], [1]));
}
