//! The peer: NVIDIA Dynamo's `kvbm-logical`, driven as cheaply as its public API allows.
//!
//! It uses `BlockManager` directly, since `RequestSequence` is quadratic on long prompts, with the
//! LRU back end, no frequency tracker, batched registration, and hashes taken straight from slices.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use dynamo_tokens::compute_block_hash_for_tokens;
use infermem_cli::request_trace::Request;
use kvbm_logical::{BlockManager, BlockRegistry, ImmutableBlock, MutableBlock, SequenceHash};

use crate::{
    kv::{BLOCK_SIZE, Decoder},
    sample::Sample,
};

#[derive(Clone)]
struct Tier;

fn manager(num_blocks: usize) -> Result<BlockManager<Tier>> {
    let builder = BlockManager::builder().block_count(num_blocks).block_size(BLOCK_SIZE);
    Ok(builder.registry(BlockRegistry::builder().build()).with_lru_backend().build()?)
}

fn chain(parent: Option<SequenceHash>, block: &[u32]) -> SequenceHash {
    let hash = compute_block_hash_for_tokens(block, 0);
    parent.map_or_else(|| SequenceHash::root(hash), |parent| parent.extend(hash))
}

struct Sequence {
    blocks: Vec<ImmutableBlock<Tier>>,
    last_hash: Option<SequenceHash>,
    open: Option<MutableBlock<Tier>>,
    tail: Vec<u32>,
}

impl Sequence {
    /// Runs a prompt, and tells how many of its tokens were cached.
    fn prefill(
        manager: &BlockManager<Tier>,
        tokens: &[u32],
        hashes: &mut Vec<SequenceHash>,
    ) -> Option<(Self, usize)> {
        hashes.clear();
        for block in tokens.chunks_exact(BLOCK_SIZE) {
            hashes.push(chain(hashes.last().copied(), block));
        }
        let mut blocks = manager.match_blocks(&hashes[..(tokens.len() - 1) / BLOCK_SIZE]);
        let num_hit = blocks.len();
        let mut fresh = manager.allocate_blocks(tokens.len().div_ceil(BLOCK_SIZE) - num_hit)?;
        let tail = tokens[hashes.len() * BLOCK_SIZE..].to_vec();
        let open = fresh.pop_if(|_| !tail.is_empty());
        let staged = fresh
            .into_iter()
            .zip(&hashes[num_hit..])
            .map(|(block, &hash)| block.stage(hash, BLOCK_SIZE).ok());
        blocks.extend(manager.register_blocks(staged.collect::<Option<_>>()?));
        Some((Self { blocks, last_hash: hashes.last().copied(), open, tail }, num_hit * BLOCK_SIZE))
    }

    fn decode(&mut self, manager: &BlockManager<Tier>, token: u32) -> Option<()> {
        if self.open.is_none() {
            self.open = manager.allocate_blocks(1)?.pop();
        }
        self.tail.push(token);
        if self.tail.len() == BLOCK_SIZE {
            let hash = *self.last_hash.insert(chain(self.last_hash, &self.tail));
            self.blocks
                .push(manager.register_block(self.open.take()?.stage(hash, BLOCK_SIZE).ok()?));
            self.tail.clear();
        }
        Some(())
    }

    /// Last block first, so that LRU evicts from the tail.
    fn release(self) {
        self.blocks.into_iter().rev().for_each(drop);
    }
}

pub fn replay(requests: &[Request], capacity_tokens: usize) -> Result<Sample> {
    let manager = manager(capacity_tokens / BLOCK_SIZE)?;
    let (mut tokens, mut hashes) = (Vec::new(), Vec::new());
    let (mut elapsed, mut hit_tokens, mut input_tokens, mut num_blocks) = (Duration::ZERO, 0, 0, 0);
    for request in requests {
        request.write_prompt(&mut tokens);
        let start = Instant::now();
        let (sequence, hit) =
            Sequence::prefill(&manager, &tokens, &mut hashes).context("a prompt does not fit")?;
        sequence.release();
        elapsed += start.elapsed();
        hit_tokens += hit;
        input_tokens += tokens.len();
        num_blocks += tokens.len().div_ceil(BLOCK_SIZE);
    }
    let hit_rate = Some(hit_tokens as f64 / input_tokens as f64);
    Ok(Sample { nanos: elapsed.as_nanos() as f64 / num_blocks as f64, hit_rate })
}

pub struct Batch {
    manager: BlockManager<Tier>,
    sequences: Vec<Sequence>,
}

impl Decoder for Batch {
    fn new(num_blocks: usize) -> Result<Self> {
        Ok(Self { manager: manager(num_blocks)?, sequences: Vec::new() })
    }

    fn add(&mut self, prompt: &[u32]) -> Result<()> {
        self.sequences
            .push(Sequence::prefill(&self.manager, prompt, &mut Vec::new()).context("no room")?.0);
        Ok(())
    }

    fn step(&mut self, token: u32) -> Result<()> {
        self.sequences
            .iter_mut()
            .try_for_each(|sequence| sequence.decode(&self.manager, token))
            .context("no room")
    }

    fn release_all(&mut self) -> Result<()> {
        self.sequences.drain(..).for_each(Sequence::release);
        Ok(())
    }
}
