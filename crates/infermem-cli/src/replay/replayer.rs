//! Replays of one trace in caches of any size, within the memory limit.

use anyhow::{Result, bail};
use infermem::kv::{KvManager, MAX_BLOCKS};

use super::{
    Misses, Outcome, Policy, Report, Setup, Size, engine, memory::Demand, setup::MAX_HOST_BLOCKS,
};
use crate::{
    request_trace::{self, Request},
    size::Bytes,
};

/// What one replay tries.
#[derive(Clone, Copy, Debug)]
pub struct Cache {
    pub policy: Policy,
    pub pool: Size,
    pub host: Size,
}

pub struct Replayer<'a> {
    pub setup: &'a Setup,
    requests: &'a [Request],
    shared_tokens: Vec<usize>,
    demand: Demand,
}

impl<'a> Replayer<'a> {
    pub fn new(setup: &'a Setup, requests: &'a [Request]) -> Self {
        let shared_tokens = request_trace::shared_tokens(requests);
        let demand = Demand::new(setup, requests, &shared_tokens);
        Self { setup, requests, shared_tokens, demand }
    }

    /// A pool of this many blocks never evicts, so a larger one is replayed as one of this size.
    pub fn fill_blocks(&self) -> usize {
        self.demand.fill_blocks
    }

    /// The least pool that rejects no request.
    pub fn largest_request_blocks(&self) -> usize {
        self.demand.largest_blocks
    }

    /// What `--memory-limit` leaves for the replays that run at one time.
    pub fn spare_bytes(&self) -> usize {
        self.setup.memory_limit.usual_bytes.saturating_sub(self.demand.trace_bytes)
    }

    /// The most memory that a replay takes.
    pub fn bytes(&self, pool_blocks: usize, host_blocks: usize) -> usize {
        self.demand.replay_bytes(self.setup, pool_blocks.min(self.fill_blocks()), host_blocks)
    }

    /// The largest pool that can be replayed, up to what the trace can fill.
    pub fn most_pool_blocks(&self) -> usize {
        self.most_that_fit(MAX_BLOCKS, |blocks| self.bytes(blocks, 0))
    }

    /// The same for host memory beside a pool.
    pub fn most_host_blocks(&self, pool_blocks: usize) -> usize {
        self.most_that_fit(MAX_HOST_BLOCKS, |blocks| self.bytes(pool_blocks, blocks))
    }

    fn most_that_fit(&self, max_blocks: usize, bytes: impl Fn(usize) -> usize) -> usize {
        let (mut low, mut high) = (0, max_blocks.min(self.fill_blocks()));
        while low < high {
            let middle = high - (high - low) / 2;
            (low, high) = if bytes(middle) <= self.spare_bytes() {
                (middle, high)
            } else {
                (low, middle - 1)
            };
        }
        low
    }

    /// Whether a report may choose to try this.
    pub fn fits(&self, pool: Size, host: Size) -> bool {
        self.bytes(pool.blocks, host.blocks) <= self.spare_bytes()
    }

    /// Refuses a replay that would pass the memory limit even alone.
    pub fn check(&self, pool: Size, host: Size) -> Result<()> {
        let bytes = self.bytes(pool.blocks, host.blocks) + self.demand.trace_bytes;
        if bytes > self.setup.memory_limit.most_bytes {
            bail!(
                "replaying this trace in a cache of {} tokens may take {} of memory, and \
                 --memory-limit is {}: raise the limit, or use a smaller cache or a larger \
                 --block-size",
                pool.tokens.saturating_add(host.tokens),
                Bytes(bytes as u64),
                Bytes(self.setup.memory_limit.most_bytes as u64),
            );
        }
        Ok(())
    }

    pub fn run(&self, cache: Cache) -> Result<Report> {
        let (Cache { policy, pool, host }, setup) = (cache, self.setup);
        self.check(pool, host)?;
        let num_blocks = pool.blocks.min(self.fill_blocks());
        let mut builder = KvManager::builder(num_blocks, setup.block_size)
            .groups(setup.groups.iter().copied())
            .host_blocks(host.blocks);
        if let Some(tokens) = self.demand.history_tokens(setup.block_size, num_blocks + host.blocks)
        {
            builder = builder.history_tokens(tokens.min(MAX_BLOCKS * setup.block_size));
        }
        let mut kv = policy.apply(builder).build()?;
        Ok(Report::new(cache, engine::run(&mut kv, self.requests, setup.schedule, None)?))
    }

    /// What a cache that never evicts gives. It is worked out from the trace, with no replay, and so
    /// the caller says how many tokens such a cache misses for lack of a recurrent checkpoint.
    pub fn infinite_cache(&self, outside_window: u64) -> Outcome {
        let block_size = self.setup.block_size;
        let (mut input_tokens, mut cached, mut unaligned) = (0, 0, 0);
        for (request, shared) in self.requests.iter().zip(&self.shared_tokens) {
            // A hit is whole blocks, and the last token is always computed.
            let servable = (request.input_tokens - 1) / block_size * block_size;
            let hit = servable.min(shared / block_size * block_size);
            input_tokens += request.input_tokens as u64;
            cached += hit as u64;
            if hit == servable && hit > 0 {
                unaligned += (request.input_tokens - hit) as u64;
            }
        }
        let (hit_tokens, cold) =
            (cached.saturating_sub(outside_window), input_tokens - cached - unaligned);
        Outcome {
            requests: self.requests.len(),
            input_tokens,
            hit_tokens,
            device_hit_tokens: hit_tokens,
            hit_rate: hit_tokens as f64 / input_tokens as f64,
            miss_tokens: Misses { cold, evicted: 0, unaligned, outside_window },
            ..Outcome::default()
        }
    }
}
