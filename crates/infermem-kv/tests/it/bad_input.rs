use infermem_kv::{Foreign, Group, KvError, KvManager, Media, Metadata, Prompt, Slots};
use rstest::rstest;

#[rstest]
#[case(0, 16, vec![Group::Full], "num_blocks is 0")]
#[case(usize::MAX, 16, vec![Group::Full], "must be from 1 to 67108864")]
#[case(8, 0, vec![Group::Full], "block_size is 0")]
#[case(8, 16, vec![], "the number of groups is 0")]
#[case(8, 16, vec![Group::Window { window_tokens: 0 }], "window_tokens is 0")]
#[case(8, 16, vec![Group::Recurrent { checkpoint_tokens: 24 }], "not a multiple of block size 16")]
fn a_bad_setting_is_named(
    #[case] num_blocks: usize,
    #[case] block_size: usize,
    #[case] groups: Vec<Group>,
    #[case] expected: &str,
) {
    let error = KvManager::builder(num_blocks, block_size).groups(groups).build().unwrap_err();
    assert!(error.to_string().contains(expected), "{error}");
}

#[test]
fn bad_prompts_are_refused() {
    let mut kv = KvManager::new(8, 4).unwrap();
    assert_eq!(kv.admit(Prompt::new(&[])), Err(KvError::EmptyPrompt));
    for span in [1..1, 1..3] {
        let refused = kv.admit(Prompt::new(&[1, 2]).media(&[Media::new(span, b"")]));
        assert!(matches!(refused, Err(KvError::BadMediaSpan { num_tokens: 2, .. })));
    }
}

#[test]
fn absurd_reservations_are_refused_at_once() {
    let mut kv = KvManager::new(8, 4).unwrap();
    let seq = kv.admit(Prompt::new(&[1])).unwrap();
    let huge = Slots::new(usize::MAX).drafts(usize::MAX).lookahead(usize::MAX);
    assert!(matches!(kv.reserve_with(&seq, huge), Err(KvError::TooLong { .. })));
    assert!(matches!(kv.reserve(&seq, 1 << 30), Err(KvError::NeverFits { .. })));
    assert!(matches!(kv.commit(&seq, &[1]), Err(KvError::NotReserved { .. })));
    assert!(matches!(kv.block_table(&seq, 1), Err(KvError::NoSuchGroup { .. })));
}

#[test]
fn another_managers_handles_are_refused_and_handed_back() {
    let [mut ours, mut theirs] = [(); 2].map(|()| KvManager::new(8, 4).unwrap());
    let _same_slot = ours.admit(Prompt::new(&[1])).unwrap();
    let seq = theirs.admit(Prompt::new(&[1])).unwrap();
    let pinned = theirs.pin(Prompt::new(&[1])).unwrap();

    assert_eq!(ours.reserve(&seq, 1), Err(KvError::ForeignHandle));
    assert_eq!(ours.commit(&seq, &[]), Err(KvError::ForeignHandle));
    assert_eq!(ours.prepare([&seq], &mut Metadata::new()), Err(KvError::ForeignHandle));
    let Foreign(seq) = ours.release(seq).unwrap_err();
    let Foreign(pinned) = ours.unpin(pinned).unwrap_err();
    theirs.release(seq).unwrap();
    theirs.unpin(pinned).unwrap();
}
