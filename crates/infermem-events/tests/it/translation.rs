//! The fields that routers read.

use infermem_events::{BlockHash, BlockHasher, BlockStored, ExtraKey, KvEvent, Translator};
use infermem_kv::{Adapter, Group, KvManager, Media, Prompt};
use serde_json::{json, to_value};

use crate::{BLOCK_SIZE, compute, manager, subscriber::Subscriber};

pub fn stored(events: Vec<KvEvent>) -> Vec<BlockStored> {
    let stored = |event| if let KvEvent::BlockStored(it) = event { Some(it) } else { None };
    events.into_iter().filter_map(stored).collect()
}

#[test]
fn keys_are_untagged_and_repeated_in_each_block_that_they_apply_to() {
    let mut kv = manager(8);
    let (adapter, tokens) = (Adapter::new("sql", b"1"), [9; 16]);
    let media = [Media::new(2..9, &[0xab; 32]), Media::new(10..12, b"sound")];
    compute(&mut kv, Prompt::new(&tokens).adapter(&adapter).media(&media).salt(b"tenant"));

    let [event] = &stored(Translator::new(&kv).translate(kv.drain_events()))[..] else { panic!() };
    let image = "ab".repeat(32);
    let expected = json!([
        ["sql", [image, 2], "tenant"],
        ["sql", [image, -2]],
        ["sql", [image, -6], ["sound", 2]],
        ["sql"],
    ]);
    assert_eq!(to_value(&event.extra_keys).unwrap(), expected);
    assert_eq!((event.lora_name.as_deref(), &event.token_ids[..]), (Some("sql"), &tokens[..]));
}

#[test]
fn with_draft_layers_a_block_has_the_tokens_and_media_just_after_it() {
    let mut kv = KvManager::builder(8, BLOCK_SIZE).draft_depth(2).events(true).build().unwrap();
    let (tokens, media) = (Vec::from_iter(0..14), [Media::new(5..7, b"image")]);
    compute(&mut kv, Prompt::new(&tokens).media(&media));
    let events: Vec<_> = kv.drain_events().collect();

    let [event] = &stored(Translator::new(&kv).translate(events.clone()))[..] else { panic!() };
    assert_eq!(json!(event.lookahead_token_ids), json!([[4, 5], [8, 9], [12, 13]]));
    assert_eq!(json!(event.extra_keys), json!([[["image", 5]], [["image", 1]], null]));

    // Dynamo's queries know nothing of drafts.
    let for_dynamo = stored(Translator::new(&kv).with_dynamo_keys(true).translate(events));
    let has_keys = for_dynamo[0].extra_keys.iter().flatten().map(Option::is_some);
    assert_eq!(Vec::from_iter(has_keys), [false, true, false]);
}

#[test]
fn each_version_of_an_adapter_can_have_its_own_path() {
    let (mut kv, versions) = (manager(8), [b"1", b"2"].map(|it| Adapter::new("sql", it)));
    let mut translator = Translator::new(&kv).with_adapter_path("sql", "old");
    translator.set_adapter_path(&versions[1], "new");
    for (adapter, path) in versions.iter().zip(["old", "new"]) {
        compute(&mut kv, Prompt::new(&[1; 4]).adapter(adapter));
        let key = ExtraKey::Lora { name: "sql".into(), path: path.into() };
        let expected = BlockHash::Int(BlockHasher::default().hash(None, &[1; 4], &[key]).to_u64());
        assert_eq!(stored(translator.translate(kv.drain_events()))[0].block_hashes, [expected]);
    }
}

#[test]
fn each_layer_group_says_what_kind_it_is() {
    let groups = [
        Group::Window { window_tokens: 6 },
        Group::Full,
        Group::Recurrent { checkpoint_tokens: 4 },
    ];
    let mut kv = KvManager::builder(32, BLOCK_SIZE).groups(groups).events(true).build().unwrap();
    let seq = kv.admit(Prompt::new(&[1; 8])).unwrap();
    for _ in 0..2 {
        kv.reserve(&seq, 4).unwrap();
        let _ = kv.take_copies();
        kv.commit(&seq, &[1; 4]).unwrap();
    }
    let mut events = stored(Translator::new(&kv).translate(kv.drain_events()));
    events.retain(|event| event.parent_block_hash.is_none());
    events.sort_by_key(|event| event.group_idx);
    let kinds = events
        .iter()
        .map(|it| json!([it.group_idx, it.kv_cache_spec_kind, it.kv_cache_spec_sliding_window]));
    assert_eq!(
        json!(kinds.collect::<Vec<_>>()),
        json!([[0, "sliding_window", 6], [1, "full_attention", null], [2, "mamba", null]])
    );
}

#[test]
fn a_block_of_a_reloaded_adapter_is_removed_with_its_last_copy() {
    let mut kv = manager(2);
    let (mut translator, mut subscriber) = (Translator::new(&kv), Subscriber::default());
    for weights in [b"old", b"new"] {
        compute(&mut kv, Prompt::new(&[1; 4]).adapter(&Adapter::new("sql", weights)));
    }
    subscriber.apply(translator.translate(kv.drain_events()));
    assert_eq!((kv.block_counts().idle, subscriber.count("GPU")), (2, 1));

    let seq = kv.admit(Prompt::new(&[2; 8])).unwrap();
    for (num_slots, num_left) in [(4, 1), (4, 0)] {
        kv.reserve(&seq, num_slots).unwrap();
        subscriber.apply(translator.translate(kv.drain_events()));
        assert_eq!((kv.block_counts().idle, subscriber.count("GPU")), (num_left, num_left));
    }
}

#[test]
fn private_blocks_are_never_published() {
    let mut kv = manager(8);
    let (mut translator, media) = (Translator::new(&kv), [Media::new(1..3, b"image")]);
    let seq = kv.admit(Prompt::new(&[1; 4]).media(&media).salt(b"tenant")).unwrap();
    kv.reserve(&seq, 3).unwrap();
    kv.commit(&seq, &[1; 3]).unwrap();
    kv.truncate(&seq, 2).unwrap();
    for _ in 0..3 {
        kv.reserve(&seq, 4).unwrap();
        kv.commit(&seq, &[1; 4]).unwrap();
    }
    kv.release(seq).unwrap();
    let events: Vec<_> = kv.drain_events().collect();
    assert!(!events.is_empty());
    assert_eq!(translator.translate(events), []);
}

#[test]
fn a_translator_that_starts_late_skips_what_it_cannot_hash() {
    let mut kv = manager(8);
    compute(&mut kv, Prompt::new(&[1; 4]));
    kv.drain_events().for_each(drop);
    compute(&mut kv, Prompt::new(&[1; 12]));
    compute(&mut kv, Prompt::new(&[2; 4]));
    let [event] = &stored(Translator::new(&kv).translate(kv.drain_events()))[..] else { panic!() };
    assert_eq!(event.token_ids, [2; 4]);
}
