//! A committed disk store and hand-off stream of format 1, which every later version must read. A
//! cache wrote them, so they pin the digests, the keys and the order of a block's bytes as well.

use std::fs::File;
use std::path::Path;
use std::task::Poll;
use std::time::Duration;
use std::{fs, slice};

use infermem::device::Buffer;
use infermem::kv::{Adapter, Media};
use infermem::tier::DiskStore;
use infermem::wire::{FrameReader, FrameWriter};
use infermem::{DType, Device, KvCache, KvLayout, Prompt, Sequence};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/disk-format-1");
const HANDOFF: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/handoff-format-1.bin");
const PATIENCE: Duration = Duration::from_secs(60);
/// Three whole blocks, and the token that is always computed.
const TOKENS: [u32; 13] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 70_000, 13];

fn cache(dir: &Path, fingerprint: &[u8]) -> KvCache {
    let layout = KvLayout::new(2, 2, 4, DType::F16).with_block_size(4);
    KvCache::sharded(&[Device::host(), Device::host()], layout)
        .num_blocks(8)
        .fingerprint(fingerprint)
        .tier(DiskStore::open(dir, 1 << 20).unwrap())
        .build()
        .unwrap()
}

/// The same tokens with no key, and with every kind.
fn for_each_prompt(mut visit: impl FnMut(Prompt<'_>, u64)) {
    let (adapter, media) = (Adapter::new("adapter", b"weights"), Media::new(5..7, b"image"));
    let plain = Prompt::new(&TOKENS);
    visit(plain, 1);
    visit(plain.adapter(&adapter).salt(b"salt").media(slice::from_ref(&media)), 2);
}

/// Each tensor's part of the first three blocks, with the bytes that belong there.
fn pieces(cache: &KvCache, sequence: &Sequence, seed: u64) -> Vec<(Buffer, Vec<u8>)> {
    let (mut pieces, mut state) = (Vec::new(), seed);
    // Spelled out, since a crate's generator may change.
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    for block in &cache.block_table(sequence, 0).unwrap()[..3] {
        for (shard, layer) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            for tensor in cache.tensors(shard, layer) {
                let len = tensor.block_stride_bytes();
                let piece = tensor.buffer().slice(block.index() * len..(block.index() + 1) * len);
                pieces.push((piece.unwrap(), (0..len).map(|_| next()).collect()));
            }
        }
    }
    pieces
}

fn admit(cache: &mut KvCache, prompt: Prompt<'_>) -> Sequence {
    let sequence = cache.admit(prompt).unwrap();
    loaded(cache, sequence)
}

fn loaded(cache: &mut KvCache, sequence: Sequence) -> Sequence {
    while cache.poll_load(&sequence).unwrap().is_pending() {
        assert!(cache.wait(PATIENCE));
        cache.advance(Duration::ZERO);
    }
    sequence
}

fn compute(cache: &mut KvCache, prompt: Prompt<'_>, seed: u64) -> Sequence {
    let sequence = admit(cache, prompt);
    cache.reserve(&sequence, TOKENS.len()).unwrap();
    for (piece, bytes) in pieces(cache, &sequence, seed) {
        piece.map_mut(|piece| piece.copy_from_slice(&bytes)).unwrap();
    }
    cache.commit(&sequence, &TOKENS).unwrap();
    sequence
}

fn assert_bytes(cache: &KvCache, sequence: &Sequence, seed: u64) {
    for (piece, bytes) in pieces(cache, sequence, seed) {
        assert_eq!(piece.map(<[u8]>::to_vec).unwrap(), bytes);
    }
}

#[test]
fn a_store_of_format_1_serves_its_model_the_right_bytes_and_no_other_model() {
    let dir = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(FIXTURE).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), dir.path().join(entry.file_name())).unwrap();
    }
    for (fingerprint, num_cached) in [(&b"fixture"[..], 12), (b"another", 0)] {
        let mut cache = cache(dir.path(), fingerprint);
        for_each_prompt(|prompt, seed| {
            let sequence = admit(&mut cache, prompt);
            assert_eq!(cache.num_committed(&sequence).unwrap(), num_cached);
            if num_cached > 0 {
                assert_bytes(&cache, &sequence, seed);
            }
            cache.release(sequence).unwrap();
        });
    }
}

#[test]
fn a_hand_off_of_format_1_gives_its_tokens_keys_and_bytes() {
    let (dir, mut stream) =
        (tempfile::tempdir().unwrap(), FrameReader::new(File::open(HANDOFF).unwrap()));
    let mut cache = cache(dir.path(), b"fixture");
    for_each_prompt(|prompt, seed| {
        assert_eq!(cache.probe(prompt), Ok(0));
        let (sequence, tokens) = cache.import(&stream.read().unwrap().unwrap()).unwrap();
        let sequence = loaded(&mut cache, sequence);
        assert_eq!((&tokens[..], cache.num_committed(&sequence)), (&TOKENS[..], Ok(13)));
        assert_bytes(&cache, &sequence, seed);
        assert_eq!(cache.probe(prompt), Ok(12));
        cache.release(sequence).unwrap();
    });
}

#[test]
#[ignore = "it wrote the fixture, and shows how to write that of a later format"]
fn write_the_disk_fixture() {
    assert!(!Path::new(FIXTURE).exists(), "a committed fixture never changes");
    let mut cache = cache(Path::new(FIXTURE), b"fixture");
    for_each_prompt(|prompt, seed| {
        let sequence = compute(&mut cache, prompt, seed);
        cache.release(sequence).unwrap();
    });
    cache.flush(PATIENCE).unwrap();
}

#[test]
#[ignore = "it wrote the fixture, and shows how to write that of a later format"]
fn write_the_hand_off_fixture() {
    let (dir, mut stream) =
        (tempfile::tempdir().unwrap(), FrameWriter::new(File::create_new(HANDOFF).unwrap()));
    let mut cache = cache(dir.path(), b"fixture");
    for_each_prompt(|prompt, seed| {
        let sequence = compute(&mut cache, prompt, seed);
        let export = cache.export(&sequence, PATIENCE).unwrap();
        cache.release(sequence).unwrap();
        loop {
            match cache.poll_export(&export).unwrap() {
                Poll::Ready(message) => break stream.write(&message).unwrap(),
                Poll::Pending => assert!(cache.wait(PATIENCE)),
            }
        }
    });
}
