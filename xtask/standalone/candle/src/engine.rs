//! One request at a time, on a `KvCache` with a disk tier.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use infermem::{KvCache, Metadata, Prompt, Sequence, tier::DiskStore};

use crate::{model::Model, pool::Pool};

pub const BLOCK_SIZE: usize = 16;
/// So few that later requests evict the blocks of earlier ones.
const NUM_BLOCKS: usize = 32;
/// A prompt is computed in chunks, which need not end where blocks do.
const CHUNK_TOKENS: usize = 100;
const DISK_BYTES: u64 = 1 << 30;

pub struct Engine {
    model: Model,
    pool: Pool,
    pub cache: KvCache,
    clock: Instant,
    /// Blocks that the cache has copied for a fork.
    pub num_copies: usize,
}

pub struct Completion {
    pub num_hit_tokens: usize,
    pub output: Vec<u32>,
}

impl Engine {
    pub fn new(model: Model, disk: &Path) -> Result<Self> {
        let (pool, cache) = Pool::new(model.layout().with_block_size(BLOCK_SIZE), NUM_BLOCKS)?;
        let cache = cache.fingerprint(&model.fingerprint).tier(DiskStore::open(disk, DISK_BYTES)?);
        Ok(Self { model, pool, cache: cache.build()?, clock: Instant::now(), num_copies: 0 })
    }

    /// Decodes greedily.
    pub fn complete(&mut self, prompt: &[u32], num_tokens: usize) -> Result<Completion> {
        let seq = self.cache.admit(Prompt::new(prompt))?;
        while self.cache.poll_load(&seq)?.is_pending() {
            self.cache.wait(Duration::from_millis(10));
            self.cache.advance(self.clock.elapsed());
        }
        let num_hit_tokens = self.cache.num_committed(&seq)?;
        let mut output = Vec::new();
        for chunk in prompt[num_hit_tokens..].chunks(CHUNK_TOKENS) {
            output = vec![self.step(&seq, chunk)?];
        }

        // As one of several samples would, so that the cache has to copy the prompt's last block.
        let sample = self.cache.fork(&seq)?;
        while output.len() < num_tokens {
            output.push(self.step(&sample, &output[output.len() - 1..])?);
        }
        self.cache.release(sample)?;
        self.cache.release(seq)?;
        self.cache.flush(Duration::from_secs(60))?;
        Ok(Completion { num_hit_tokens, output })
    }

    /// Computes a sequence's next tokens, and gives the likeliest one after them.
    fn step(&mut self, seq: &Sequence, tokens: &[u32]) -> Result<u32> {
        self.cache.advance(self.clock.elapsed());
        let start = self.cache.num_committed(seq)?;
        self.cache.reserve(seq, tokens.len())?;

        let width = (start + tokens.len()).div_ceil(BLOCK_SIZE);
        let (mut table, mut slots) = (vec![0; width], vec![0; tokens.len()]);
        let mut metadata =
            Metadata::new().block_tables_u32(&mut table, width).slot_mapping(&mut slots);
        self.num_copies += self.cache.prepare([seq], &mut metadata)?.copies.len();

        let past = self.pool.read(&self.cache, &table, start)?;
        let (next, new) = self.model.forward(tokens, start, past)?;
        self.pool.write(&self.cache, &slots, &new)?;

        // Only now can other requests reuse these tokens, and the disk save them.
        self.cache.commit(seq, tokens)?;
        Ok(next)
    }
}
