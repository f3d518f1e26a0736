//! Stored blocks are found by their digests, so the encoding must never change.

use infermem_kv::{Adapter, KvManager, Media, Prompt};

fn digests(prompt: Prompt<'_>) -> Vec<String> {
    let mut kv = KvManager::builder(4, 20).num_tiers(1).build().unwrap();
    let seq = kv.admit(prompt).unwrap();
    let wanted = kv.expect_load(&seq, prompt).unwrap().unwrap();
    wanted.names().iter().map(|name| format!("{:?}", name.digest)).collect()
}

/// The answers are from Python's `hashlib`. A block's is SHA-256 of the last digest (at first 32
/// zeros), the number of tokens and the tokens as `u32`, and for each key a letter, a `u64` length
/// and its bytes: `A` and `W` for an adapter, `S` for a salt, and `P` (two `u64`) and `M` for media.
/// Numbers are little-endian.
#[test]
fn digests_match_known_answers() {
    let tokens = Vec::from_iter((0..41).map(|index| 70_000 * index));
    assert_eq!(
        digests(Prompt::new(&tokens)),
        [
            "0991a03d546a0776573212c6fc637261967c37442500c215ba42a8a65595da2f",
            "87bc9f7d901e807dcddee40448e4b961e05981fde21f692a68d740c2e2ba554c"
        ]
    );
    let (adapter, media) = (Adapter::new("sql", b"weights"), [Media::new(22..30, b"image")]);
    assert_eq!(
        digests(Prompt::new(&tokens).adapter(&adapter).salt(b"tenant").media(&media)),
        [
            "390983325b61068b5dfabdeff666f45029ced5fc13e5e36133e42f510e78fdda",
            "eca896bc9e8ebd53b60d34ce4a3e8705a05529700451c762f0e7cff703a5dfe1"
        ]
    );
}
