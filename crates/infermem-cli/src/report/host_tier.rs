//! What each size of host memory adds to one budget on the device.

use std::iter;

use anyhow::Result;

use super::{
    ladder,
    runner::{POLICIES, Runner},
    sweep::Sweep,
};
use crate::replay::{Capacity, Place, Replayer, Report, Setup, Size};

const NUM_SIZES: usize = 6;
/// How many times the smallest size goes into the largest. Much of the gain often comes early.
const RANGE: usize = 64;

/// The size of the pool on the device, and where it came from.
#[derive(Clone, Copy)]
pub struct Budget {
    pub size: Size,
    /// How it was chosen, unless it was given.
    pub rule: Option<&'static str>,
}

impl Budget {
    /// For a user who gave none, but may have given `capacities` to try.
    pub fn choose(replayer: &Replayer<'_>, in_flight: Size, capacities: &[Size]) -> Self {
        let holding = capacities.iter().filter(|size| size.blocks >= in_flight.blocks).min();
        let (size, rule) = match (holding, capacities.iter().max()) {
            (Some(&size), _) => {
                (size, "the least --capacity-tokens that holds the requests in flight")
            }
            (None, Some(&size)) => (size, "the largest --capacity-tokens"),
            (None, None) => {
                let twice = 2 * in_flight.blocks;
                let round = round_sizes(replayer.setup, Place::Device, twice, twice).pop();
                match round.filter(|&size| replayer.fits(size, size)) {
                    Some(size) => (size, "about twice what the requests in flight need"),
                    None => (in_flight, "what the requests in flight need"),
                }
            }
        };
        Self { size, rule: Some(rule) }
    }
}

pub struct HostTier {
    pub budget: Budget,
    /// By the size of host memory, from none on, and then in the order of [`POLICIES`].
    pub runs: Vec<Report>,
    /// The largest size that `--memory-limit` allowed, if a larger one would have been tried.
    pub limit: Option<Size>,
}

impl HostTier {
    /// Tries `sizes`, or if there are none, round ones up to where the `sweep` had nearly all the hits.
    pub fn run(
        runner: &Runner<'_>,
        sweep: &Sweep,
        budget: Budget,
        mut sizes: Vec<Size>,
    ) -> Result<Self> {
        let (replayer, setup, pool) = (&runner.replayer, runner.replayer.setup, budget.size);
        let mut limit = None;
        if sizes.is_empty() {
            let ample = sweep.nearly_all_tokens().unwrap_or(sweep.ceiling.capacity_tokens);
            let ample = setup.size(Capacity::Tokens(ample), Place::Host).blocks;
            let most = replayer.most_host_blocks(pool.blocks);
            let least = pool.blocks.min(ample.min(most) / RANGE).max(1);
            sizes = round_sizes(setup, Place::Host, least, ample);
            if most < ample.min(replayer.fill_blocks()) {
                limit = Some(setup.size_of_blocks(most, Place::Host));
            }
            sizes.retain(|&size| replayer.fits(pool, size));
            sizes = ladder::spread(&sizes, NUM_SIZES);
        }
        sizes.retain(|size| size.blocks > 0);
        sizes.sort_unstable();
        sizes.dedup_by_key(|size| size.tokens);
        runner.expect(POLICIES.len() * (1 + sizes.len()));
        let hosts = iter::once(Size::default()).chain(sizes);
        let mut runs = runner.run(hosts.map(|host| (pool, host)))?;
        for run in &mut runs {
            run.outcome.hit_rate = sweep.share_of_trace(run);
        }
        Ok(Self { budget, runs, limit })
    }

    /// For each size, each policy's run, and the points of hit rate that it has over no host memory.
    pub fn rows(&self) -> impl Iterator<Item = [(&Report, f64); 2]> {
        self.runs.chunks(POLICIES.len()).map(|runs| {
            [0, 1].map(|at| (&runs[at], 100.0 * (runs[at].hit_rate - self.runs[at].hit_rate)))
        })
    }
}

/// Sizes from `least_blocks` until one has `most_blocks`, round in bytes if those are known.
fn round_sizes(setup: &Setup, place: Place, least_blocks: usize, most_blocks: usize) -> Vec<Size> {
    let [least, most] =
        [least_blocks, most_blocks].map(|blocks| setup.size_of_blocks(blocks, place));
    let capacities: Vec<_> = match least.bytes.zip(most.bytes) {
        Some((least, most)) => {
            let steps = ladder::across(ladder::round_bytes(), least as usize..=most as usize);
            steps.into_iter().map(|bytes| Capacity::Bytes(bytes as u64)).collect()
        }
        None => {
            let steps = ladder::across(ladder::round_tokens(), least.tokens..=most.tokens);
            steps.into_iter().map(Capacity::Tokens).collect()
        }
    };
    capacities.into_iter().map(|capacity| setup.size(capacity, place)).collect()
}
