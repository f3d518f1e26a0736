//! One new prompt of a million tokens, for a hybrid model on many devices.

use std::time::Duration;

use anyhow::Result;
use infermem::{DType, Device, KvCache, KvCacheBuilder, KvLayout, Layer, Prompt, tier::DiskStore};
use peers::medians;

use crate::{
    Args,
    engine::{self, BLOCK_SIZE, FINGERPRINT, thread_nanos},
};

const NUM_TOKENS: usize = 1_000_000;
const NUM_SHARDS: usize = 8;
const NUM_GROUPS: usize = 6;

/// The nanoseconds of `admit` alone, and from its start to the end of `commit`.
type Sample = [f64; 2];

pub fn disk(args: &Args) -> Result<()> {
    let ours = || {
        let folder = tempfile::tempdir_in(&args.dir)?;
        admit(builder().tier(DiskStore::open(folder.path(), 1 << 30)?))
    };
    for (index, name) in ["kv/admit-disk", "kv/admit-disk-commit"].into_iter().enumerate() {
        let contestants: [&mut dyn FnMut() -> Result<f64>; 2] =
            [&mut || Ok(ours()?[index]), &mut || Ok(admit(builder())?[index])];
        let nanos = medians(args.rounds.get(), |&nanos| nanos, contestants)?;
        let [ours_ms, plain_ms] = nanos.map(|nanos| nanos / 1e6);
        args.report(name, nanos, 2.0, &format!("ours {ours_ms:.3} ms; theirs {plain_ms:.3} ms"));
    }
    Ok(())
}

/// Five layers with a window to one with full attention, as in Gemma 3.
fn builder() -> KvCacheBuilder {
    let mut layers = [Layer::Window { window_tokens: 1024 }; NUM_GROUPS];
    layers[NUM_GROUPS - 1] = Layer::Full;
    let layout = KvLayout::new(NUM_GROUPS, NUM_SHARDS, 1, DType::BF16).with_layers(layers);
    KvCache::sharded(&vec![Device::host(); NUM_SHARDS], layout.with_block_size(BLOCK_SIZE))
        .num_blocks(NUM_GROUPS * NUM_TOKENS / BLOCK_SIZE)
        .fingerprint(FINGERPRINT)
}

fn admit(builder: KvCacheBuilder) -> Result<Sample> {
    let mut cache = builder.build()?;
    assert_eq!(cache.groups().len(), NUM_GROUPS);
    let tokens = Vec::from_iter(0..NUM_TOKENS as u32);

    let start = thread_nanos();
    let sequence = cache.admit(Prompt::new(&tokens))?;
    let admitted = thread_nanos();
    engine::prefill(&mut cache, &sequence, &tokens, Duration::ZERO)?;
    let committed = thread_nanos();

    cache.release(sequence)?;
    Ok([admitted - start, committed - start])
}
