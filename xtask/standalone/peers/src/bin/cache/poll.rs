//! What a step costs when many requests wait for a tier.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use infermem::tier::{self, Block, BlockPool, HostStore, Key, Medium, Store};
use infermem::{DType, Device, KvCache, KvLayout, Prompt, Sequence};
use peers::medians;

use crate::Args;
use crate::engine::{self, BLOCK_SIZE, FINGERPRINT, PATIENCE, thread_nanos};

/// More than a refusal stands for, so that the steps in which loads are worked out anew count too.
const NUM_STEPS: usize = 504;
const NUM_WAITERS: usize = 100;

/// A store whose reads wait while its gate is locked.
#[derive(Debug)]
struct Gated(HostStore, Mutex<()>);

impl Store for Gated {
    fn medium(&self) -> Medium {
        Medium::Remote
    }

    fn contains(&self, keys: &[Key]) -> tier::Result<Vec<bool>> {
        self.0.contains(keys)
    }

    fn get(&self, keys: &[Key], pool: &BlockPool) -> tier::Result<Vec<Option<Block>>> {
        drop(self.1.lock());
        self.0.get(keys, pool)
    }

    fn put(&self, blocks: &[(Key, Block)], evicted: &mut Vec<Key>) -> tier::Result<()> {
        self.0.put(blocks, evicted)
    }

    fn clear(&self) -> tier::Result<()> {
        self.0.clear()
    }

    fn resident_bytes(&self) -> usize {
        self.0.resident_bytes()
    }
}

pub fn run(args: &Args) -> Result<()> {
    race(args, "kv/poll-loads", [4000, 400], 10.0, loads)?;
    race(args, "kv/poll-waiters", [32_000, 3200], 1.0, waiters)
}

/// Compares a step at two sizes, of which the larger should take `expected` times as long.
fn race(
    args: &Args,
    name: &str,
    [large, small]: [usize; 2],
    expected: f64,
    step_nanos: fn(usize) -> Result<f64>,
) -> Result<()> {
    let contestants: [&mut dyn FnMut() -> Result<f64>; 2] =
        [&mut || step_nanos(large), &mut || step_nanos(small)];
    let [ours, theirs] = medians(args.rounds.get(), |&nanos| nanos / 1e6, contestants)?;
    let detail =
        format!("a step takes {:.3} ms at {large}, and {:.3} at {small}", ours / 1e6, theirs / 1e6);
    peers::Report { json: args.json }.ratio(name, "a tenth", expected * theirs / ours, &detail);
    Ok(())
}

/// An empty cache of `num_blocks`, whose store has `prompts`.
fn stored(prompts: &[Vec<u32>], num_blocks: usize) -> Result<(KvCache, Arc<Gated>)> {
    let store = Arc::new(Gated(HostStore::new(1 << 20), Mutex::default()));
    let layout = KvLayout::new(1, 1, 1, DType::BF16).with_block_size(BLOCK_SIZE);
    let builder = KvCache::builder(&Device::host(), layout).num_blocks(num_blocks);
    let mut cache = builder.fingerprint(FINGERPRINT).tier(Arc::clone(&store)).build()?;
    for tokens in prompts {
        let sequence = cache.admit(Prompt::new(tokens))?;
        engine::prefill(&mut cache, &sequence, tokens, Duration::ZERO)?;
        cache.release(sequence)?;
    }
    cache.flush(PATIENCE)?;
    cache.evict_idle(usize::MAX);
    Ok((cache, store))
}

fn admit_all<'a>(
    cache: &mut KvCache,
    prompts: impl Iterator<Item = &'a Vec<u32>>,
) -> Result<Vec<Sequence>> {
    let sequences =
        prompts.map(|tokens| cache.admit(Prompt::new(tokens))).collect::<Result<_, _>>()?;
    engine::idle(cache, Duration::ZERO)?;
    Ok(sequences)
}

/// The mean time of a step that polls every one of `sequences`, none of which may get ready.
fn steps(cache: &mut KvCache, sequences: &[Sequence]) -> Result<f64> {
    let mut start = 0.0;
    // The first step starts the loads.
    for step in 0..=NUM_STEPS {
        start = if step == 1 { thread_nanos() } else { start };
        cache.advance(Duration::ZERO);
        for sequence in sequences {
            ensure!(
                !cache.poll_load(sequence).is_ok_and(|it| it.is_ready()),
                "a request did not wait"
            );
        }
    }
    Ok((thread_nanos() - start) / NUM_STEPS as f64)
}

fn loads(num_loads: usize) -> Result<f64> {
    let prompts = Vec::from_iter((0..num_loads as u32).map(|token| vec![token; BLOCK_SIZE + 1]));
    let (mut cache, store) = stored(&prompts, 2 * num_loads)?;
    let sequences = admit_all(&mut cache, prompts.iter())?;
    let _gate = store.1.lock();
    steps(&mut cache, &sequences)
}

fn waiters(num_tokens: usize) -> Result<f64> {
    let (prompts, num_blocks) = ([vec![1; num_tokens + 1]], num_tokens / BLOCK_SIZE + 1);
    let (mut cache, _store) = stored(&prompts, num_blocks)?;
    let sequences = admit_all(&mut cache, prompts.iter().cycle().take(NUM_WAITERS))?;
    let running = cache.admit(Prompt::new(&[2]))?;
    cache.reserve(&running, num_tokens)?;
    steps(&mut cache, &sequences)
}
