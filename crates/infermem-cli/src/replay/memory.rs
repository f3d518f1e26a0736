//! How much of this machine's memory a replay takes, so that it can be refused before it starts.
//!
//! The manager keeps every cached token, in rows that each hold one run of blocks. So its memory
//! follows the cache's size, up to what the trace can fill. The estimates here are of address space,
//! which is what `ulimit -v` counts, and they err on the high side: a vector that has just doubled
//! has twice the room that it uses.

use infermem::{Device, kv::Group};

use super::{Setup, groups};
use crate::request_trace::Request;

/// The manager's runs have this many tokens, in from 1 to 16 blocks.
const RUN_TOKENS: usize = 256;
/// Besides its tokens and block ids, a run has a node, and places in the eviction queues.
const RUN_BYTES: usize = 256;
/// The manager reserves rows for twice its pool, up to about this much.
const MOST_RESERVED_BYTES: usize = 1 << 30;
/// The manager remembers this many evicted tokens, or as many as its cache holds if that is more.
const HISTORY_TOKENS: usize = 28_000_000;
const HISTORY_BYTES_PER_RUN: usize = 128;
/// A request's entry in the trace, and what is worked out for it once.
const REQUEST_BYTES: usize = 128;

const DEFAULT_LIMIT_BYTES: usize = 3 << 30;

/// `--memory-limit`, or its defaults.
#[derive(Clone, Copy, Debug)]
pub struct MemoryLimit {
    /// For the sizes that a report chooses, and the replays that it runs at once.
    pub usual_bytes: usize,
    /// For one replay at a size that the user gave.
    pub most_bytes: usize,
}

impl MemoryLimit {
    pub(super) fn new(flag: Option<u64>) -> Self {
        if let Some(bytes) = flag {
            let bytes = bytes.try_into().unwrap_or(usize::MAX);
            return Self { usual_bytes: bytes, most_bytes: bytes };
        }
        let free = Device::host().memory_info().map_or(usize::MAX, |info| info.free_bytes);
        #[cfg(target_os = "linux")]
        let free = (rustix::process::getrlimit(rustix::process::Resource::As).current)
            .map_or(free, |limit| free.min(limit as usize));
        // The rest is for the program, its threads and their allocators.
        let most_bytes = free / 5 * 4;
        Self { usual_bytes: most_bytes.min(DEFAULT_LIMIT_BYTES), most_bytes }
    }
}

/// What a trace can put in a cache.
#[derive(Debug)]
pub(super) struct Demand {
    /// A pool of this many blocks never evicts.
    pub(super) fill_blocks: usize,
    /// The most blocks that one request holds at once.
    pub(super) largest_blocks: usize,
    pub(super) trace_bytes: usize,
    longest_tokens: usize,
    total_tokens: usize,
    num_requests: usize,
    /// Running totals of the blocks and rows of cached requests, those with most rows a block first.
    blocks_and_rows: Vec<(usize, usize)>,
}

impl Demand {
    pub(super) fn new(setup: &Setup, requests: &[Request], shared_tokens: &[usize]) -> Self {
        let Setup { ref groups, block_size, schedule, .. } = *setup;
        let length =
            |request: &Request| request.input_tokens + request.num_steps(schedule.prompts_only);
        let longest_tokens = requests.iter().map(length).max().unwrap_or(0);
        let largest_blocks =
            groups::most_blocks(groups, block_size, schedule.step_tokens, longest_tokens);

        // A prompt may compute again what is cached, and so hold it twice for a while.
        let mut fill_blocks = 2 * largest_blocks;
        let mut blocks_and_rows = Vec::new();
        for (request, shared) in requests.iter().zip(shared_tokens) {
            let new_blocks = length(request) / block_size - shared / block_size;
            fill_blocks +=
                groups.iter().map(|&g| most_added(g, new_blocks, block_size)).sum::<usize>();
            if new_blocks > 0 {
                // New runs start where a prompt parts from another, and where its output starts.
                let num_rows = new_blocks.min(new_blocks / run_blocks(block_size) + 4);
                blocks_and_rows.push((least_kept(groups, new_blocks, block_size), num_rows));
            }
        }
        blocks_and_rows.sort_unstable_by(|a, b| (a.0 * b.1).cmp(&(b.0 * a.1)));
        let mut totals = (0, 0);
        for entry in &mut blocks_and_rows {
            totals = (totals.0 + entry.0, totals.1 + entry.1);
            *entry = totals;
        }
        Self {
            fill_blocks,
            largest_blocks,
            trace_bytes: REQUEST_BYTES * requests.len(),
            longest_tokens,
            total_tokens: requests.iter().map(length).sum(),
            num_requests: requests.len(),
            blocks_and_rows,
        }
    }

    /// How many evicted tokens the manager need remember, if that is fewer than it would by default.
    pub(super) fn history_tokens(&self, block_size: usize, cached_blocks: usize) -> Option<usize> {
        let enough = (self.fill_blocks * block_size).max(HISTORY_TOKENS);
        (cached_blocks * block_size > enough).then_some(enough)
    }

    /// The most that one replay takes, besides the trace.
    pub(super) fn replay_bytes(
        &self,
        setup: &Setup,
        pool_blocks: usize,
        host_blocks: usize,
    ) -> usize {
        let (block_size, num_groups) = (setup.block_size, setup.groups.len());
        let (run_blocks, cached_blocks) = (run_blocks(block_size), pool_blocks + host_blocks);
        let num_places = 1 + usize::from(host_blocks > 0);

        let row_bytes = RUN_BYTES + 4 * run_blocks * (block_size + 1 + num_places * num_groups);
        let beyond = self.blocks_and_rows.partition_point(|&(blocks, _)| blocks < cached_blocks);
        let totals = self.blocks_and_rows.get(beyond).or(self.blocks_and_rows.last());
        let num_rows = totals.map_or(0, |&(_, rows)| rows);
        let most_reserved = MOST_RESERVED_BYTES / (4 * run_blocks * (block_size + num_groups + 8));
        let num_reserved = (2 * pool_blocks / run_blocks + 16).min(most_reserved);
        let index_bytes = num_reserved.max(2 * num_rows) * row_bytes;

        let history_tokens = self.history_tokens(block_size, cached_blocks);
        let history_tokens =
            history_tokens.unwrap_or(HISTORY_TOKENS.max(cached_blocks * block_size));
        let history_bytes = history_tokens / (run_blocks * block_size) * HISTORY_BYTES_PER_RUN;

        // Counts of owners, lists of free blocks and, for windows and states, lists of idle ones.
        let bytes_per_block =
            if setup.groups.iter().all(|group| group.keeps_every_block()) { 16 } else { 40 };
        let block_bytes = bytes_per_block * pool_blocks + 16 * host_blocks.min(self.fill_blocks);

        // A running sequence has a table for each group, and a buffer for its last block's tokens.
        let num_running = setup.schedule.concurrency.min(self.num_requests).min(pool_blocks);
        let running_blocks =
            (num_running * self.longest_tokens).min(self.total_tokens) / block_size;
        let running_bytes = 8 * num_groups * (running_blocks + 256 * num_running)
            + num_running * (512 + 8 * block_size);
        // One prompt at a time is written out, and may be loaded from host memory.
        let prompt_bytes = 16 * self.longest_tokens + 128 * (num_places - 1) * self.largest_blocks;
        let queue_bytes = 64 * self.num_requests;

        index_bytes + history_bytes + block_bytes + running_bytes + prompt_bytes + queue_bytes
    }
}

fn run_blocks(block_size: usize) -> usize {
    1 << (RUN_TOKENS / block_size).clamp(1, 16).ilog2()
}

/// The most blocks of a group that a request takes, if `new_blocks` of its own are new to the cache.
fn most_added(group: Group, new_blocks: usize, block_size: usize) -> usize {
    match group {
        // Besides the regular checkpoints, there are a few near a prompt's ends, and the state itself.
        Group::Recurrent { checkpoint_tokens } => new_blocks * block_size / checkpoint_tokens + 6,
        Group::Cross => 0,
        _ => new_blocks + 2,
    }
}

/// The fewest blocks with which a request's `new_blocks` are still worth keeping in the index.
fn least_kept(groups: &[Group], new_blocks: usize, block_size: usize) -> usize {
    let of_group = |&group: &Group| match groups::window_tokens(group) {
        _ if group.keeps_every_block() => new_blocks,
        _ if groups.iter().any(|other| other.keeps_every_block()) => 0,
        Some(tokens) => new_blocks.min(tokens.div_ceil(block_size)),
        None => 1,
    };
    groups.iter().map(of_group).sum()
}
