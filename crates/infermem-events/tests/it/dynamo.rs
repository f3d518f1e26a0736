//! Keys as Dynamo reads them. `cargo xtask conformance dynamo` gives them to its real indexer.

use infermem_events::{BlockStored, Translator};
use infermem_kv::{Adapter, Group, KvManager, Media, Medium, Prompt};
use serde_json::json;

use crate::{BLOCK_SIZE, compute, manager, translation::stored};

fn for_dynamo(kv: &mut KvManager) -> Vec<BlockStored> {
    stored(Translator::new(kv).with_dynamo_keys(true).translate(kv.drain_events()))
}

#[test]
fn salts_and_media_are_marked_and_hashes_stay_the_same() {
    let mut kv = manager(8);
    let adapter = Adapter::new("sql", b"1");
    let media = [Media::new(2..5, &[0xab; 32]), Media::new(6..8, b"sound")];
    compute(&mut kv, Prompt::new(&[9; 12]).adapter(&adapter).media(&media).salt(b"tenant"));
    let events: Vec<_> = kv.drain_events().collect();
    let [plain, marked] = [false, true].map(|dynamo_keys| {
        stored(Translator::new(&kv).with_dynamo_keys(dynamo_keys).translate(events.clone()))
    });

    // A digest gives its start, and any other id its XXH3.
    let [image, sound] = ["abababababababab", "c9a20b3ef12e2ec5"].map(|id| format!("{id:0<64}"));
    let expected = json!([
        ["sql", [image, 2], "dynamo-cache-salt:tenant"],
        ["sql", [image, -2], [sound, 2]],
        ["sql"],
    ]);
    assert_eq!(json!(marked[0].extra_keys), expected);
    assert_eq!(marked[0].block_hashes, plain[0].block_hashes);
}

#[test]
fn a_salt_that_looks_marked_is_not_taken_for_another() {
    let mut kv = manager(8);
    compute(&mut kv, Prompt::new(&[9; 4]).salt(b"dynamo-cache-salt:tenant"));
    let expected = json!([["dynamo-cache-salt:dynamo-cache-salt:tenant"]]);
    assert_eq!(json!(for_dynamo(&mut kv)[0].extra_keys), expected);
}

#[test]
fn an_event_that_continues_a_sequence_repeats_its_salt() {
    let mut kv = manager(8);
    let mut translator = Translator::new(&kv).with_dynamo_keys(true);
    for num_tokens in [8, 16] {
        compute(&mut kv, Prompt::new(&vec![9; num_tokens]).salt(b"tenant"));
        let [event] = &stored(translator.translate(kv.drain_events()))[..] else { panic!() };
        assert_eq!(event.parent_block_hash.is_some(), num_tokens == 16);
        assert_eq!(json!(event.extra_keys), json!([["dynamo-cache-salt:tenant"], null]));
    }
}

#[test]
fn blocks_that_no_query_can_name_are_left_out() {
    let (mut kv, unnamed) = (manager(32), Adapter::new("", b"1"));
    // The longer prompts add blocks that have no keys of their own.
    for tokens in [&[9; 8][..], &[9; 12]] {
        let prompt = Prompt::new(tokens);
        for prompt in [prompt.salt(b""), prompt.salt(&[0xff]), prompt.adapter(&unnamed)] {
            compute(&mut kv, prompt);
        }
    }
    assert_eq!((for_dynamo(&mut kv), kv.block_counts().idle), (vec![], 9));
}

#[test]
fn a_store_is_said_to_have_only_full_attention() {
    let groups = [Group::Window { window_tokens: 8 }, Group::Full];
    let builder = KvManager::builder(8, BLOCK_SIZE).groups(groups);
    let mut kv = builder.events(true).num_tiers(1).build().unwrap();
    compute(&mut kv, Prompt::new(&[1; 4]));
    crate::save(&mut kv, 8, &[Medium::Disk], |at| at as u64);

    let events: Vec<_> = kv.drain_events().collect();
    let groups_in_storage = |dynamo_keys| {
        let mut translator = Translator::new(&kv).with_dynamo_keys(dynamo_keys);
        let mut events = stored(translator.translate(events.clone()));
        events.retain(|event| event.medium.as_deref() == Some("STORAGE"));
        events.sort_by_key(|event| event.group_idx);
        Vec::from_iter(events.iter().filter_map(|event| event.group_idx))
    };
    assert_eq!([false, true].map(groups_in_storage), [vec![0, 1], vec![1]]);
}
