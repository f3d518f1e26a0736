//! A trace's prompts through `KvCache`, with blocks so small that only the bookkeeping counts.

use anyhow::{Result, ensure};
use infermem::{
    DType, Device, KvCache, KvCacheBuilder, KvLayout, Prompt,
    events::Publisher,
    tier::{DiskStore, HostStore, Store},
};
use infermem_cli::request_trace::Request;
use peers::medians;

use crate::{
    Args,
    engine::{self, BLOCK_SIZE, FINGERPRINT, thread_nanos},
    router::Router,
};

const DEVICE_BLOCKS: usize = 3_000_000 / BLOCK_SIZE;
const TIER_BLOCKS: usize = 10_000_000 / BLOCK_SIZE;
/// K and V of one layer, with one 16-bit element a token.
const BLOCK_BYTES: usize = 4 * BLOCK_SIZE;
/// What a block takes of its file's tables, rounded up.
const DISK_ENTRY_BYTES: usize = 66;

#[derive(Clone, Copy)]
struct Sample {
    nanos_a_block: f64,
    hit_rate: f64,
}

pub fn host(args: &Args, requests: &[Request]) -> Result<()> {
    let mut ours = || with_tier(HostStore::new(TIER_BLOCKS * BLOCK_BYTES), requests);
    race(args, "kv/replay-host", 3.0, requests, &mut ours)
}

pub fn disk(args: &Args, requests: &[Request]) -> Result<()> {
    race(args, "kv/replay-disk", 4.0, requests, &mut || {
        let folder = tempfile::tempdir_in(&args.dir)?;
        let budget_bytes = TIER_BLOCKS * (BLOCK_BYTES + DISK_ENTRY_BYTES);
        with_tier(DiskStore::open(folder.path(), budget_bytes as u64)?, requests)
    })
}

pub fn events(args: &Args, requests: &[Request]) -> Result<()> {
    race(args, "kv/replay-events", 4.0, requests, &mut || {
        let mut cache = builder().events(true).build()?;
        let mut publisher = Publisher::bind(&cache, "tcp://127.0.0.1:0")?;
        let router = Router::subscribe(&mut publisher)?;
        let sample = replay(&mut cache, Some(&mut publisher), requests)?;

        // Counting the blocks evicts them, which the router is not told.
        let num_cached = cache.evict_idle(usize::MAX);
        drop(cache.drain_events());
        cache.reset()?;
        publisher.publish(cache.drain_events())?;
        let num_known = router.num_blocks()?;
        ensure!(num_known == num_cached, "the router knows {num_known} blocks of {num_cached}");
        Ok(sample)
    })
}

fn race(
    args: &Args,
    name: &str,
    max_times: f64,
    requests: &[Request],
    ours: &mut dyn FnMut() -> Result<Sample>,
) -> Result<()> {
    let mut plain = || replay(&mut builder().build()?, None, requests);
    let contestants: [&mut dyn FnMut() -> Result<Sample>; 2] = [ours, &mut plain];
    let samples = medians(args.rounds.get(), |it| it.nanos_a_block, contestants)?;
    let [ours, plain] = samples
        .map(|it| format!("{:.1} ns a block, {:.2}% hits", it.nanos_a_block, 100.0 * it.hit_rate));
    let detail = format!("ours {ours}; theirs {plain}");
    args.report(name, samples.map(|it| it.nanos_a_block), max_times, &detail);
    Ok(())
}

fn builder() -> KvCacheBuilder {
    let layout = KvLayout::new(1, 1, 1, DType::BF16).with_block_size(BLOCK_SIZE);
    KvCache::builder(&Device::host(), layout).num_blocks(DEVICE_BLOCKS).fingerprint(FINGERPRINT)
}

fn with_tier(store: impl Store, requests: &[Request]) -> Result<Sample> {
    let mut cache = builder().tier(store).build()?;
    let sample = replay(&mut cache, None, requests)?;
    ensure!(cache.tier_stats()[0].loaded_blocks > 0, "the tier served no block");
    Ok(sample)
}

fn replay(
    cache: &mut KvCache,
    mut publisher: Option<&mut Publisher>,
    requests: &[Request],
) -> Result<Sample> {
    let (mut tokens, mut nanos) = (Vec::new(), 0.0);
    let (mut num_blocks, mut num_tokens, mut num_hit) = (0, 0, 0);
    for request in requests {
        request.write_prompt(&mut tokens);
        num_tokens += tokens.len();
        num_blocks += tokens.len().div_ceil(BLOCK_SIZE);

        let start = thread_nanos();
        cache.advance(request.arrival);
        let sequence = cache.admit(Prompt::new(&tokens))?;
        num_hit += engine::prefill(cache, &sequence, &tokens, request.arrival)?;
        cache.release(sequence)?;
        engine::idle(cache, request.arrival)?;
        if let Some(publisher) = &mut publisher {
            publisher.publish(cache.drain_events())?;
        }
        nanos += thread_nanos() - start;
    }
    let hit_rate = num_hit as f64 / num_tokens as f64;
    Ok(Sample { nanos_a_block: nanos / num_blocks as f64, hit_rate })
}
