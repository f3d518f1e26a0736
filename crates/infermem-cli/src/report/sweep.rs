//! Replays of one trace at many capacities, and the answer that they give.

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use infermem::kv::MAX_BLOCKS;
use rayon::prelude::*;

use super::{ladder, words::Count};
use crate::{
    replay::{self, Policy, Report, Traffic},
    trace::Request,
};

/// The default comes first, and wins a tie.
pub const POLICIES: [Policy; 2] = [Policy::Adaptive, Policy::Lru];
/// The percentage of an infinite cache's hits that counts as enough.
pub const ENOUGH_PERCENT: u64 = 90;

pub struct Sweep {
    /// A replay in a pool so large that nothing is evicted.
    pub ceiling: Report,
    /// By capacity, and then in the order of [`POLICIES`]. There is at least one of each.
    pub runs: Vec<Report>,
}

impl Sweep {
    /// Tries `capacities`, or if there are none, those that suit the trace.
    pub fn run(
        traffic: &Traffic,
        requests: &[Request],
        mut capacities: Vec<usize>,
    ) -> Result<Self> {
        let useful = ladder::useful_tokens(requests, traffic.block_size, traffic.prompts_only);
        let max_tokens = MAX_BLOCKS.saturating_mul(traffic.block_size);
        ensure!(
            *useful.end() <= max_tokens,
            "the trace has about {} different tokens, and a pool holds up to {MAX_BLOCKS} blocks: \
             use a larger --block-size or a shorter trace",
            Count(*useful.end())
        );
        let is_automatic = capacities.is_empty();
        if is_automatic {
            capacities.extend(ladder::across(&useful).iter().map(|&step| step.min(max_tokens)));
        }
        capacities.sort_unstable();
        capacities.dedup();

        // It draws nothing unless standard error is a terminal.
        let progress = ProgressBar::new(1 + (POLICIES.len() * capacities.len()) as u64)
            .with_style(ProgressStyle::with_template("replaying {wide_bar} {pos}/{len} {elapsed}")?)
            .with_finish(ProgressFinish::AndClear);
        progress.tick();
        let replay_one = |policy, capacity_tokens| {
            let options = traffic.options(policy, capacity_tokens);
            let report = replay::replay(&mut options.manager()?, requests, &options);
            progress.inc(1);
            report
        };
        let replay_all = |capacities: &[usize]| -> Result<Vec<Report>> {
            let jobs = capacities.iter().flat_map(|&tokens| POLICIES.map(|p| (p, tokens)));
            let jobs = Vec::from_iter(jobs).into_par_iter().with_max_len(1);
            jobs.map(|(policy, tokens)| replay_one(policy, tokens)).collect()
        };
        let (ceiling, runs) =
            rayon::join(|| replay_one(Policy::Lru, *useful.end()), || replay_all(&capacities));
        let mut sweep = Self { ceiling: ceiling?, runs: runs? };

        // The answer deserves finer steps than the rest of the curve.
        if is_automatic
            && let Some(high) = sweep.enough().map(|run| run.capacity_tokens)
            && let Some(&low) = capacities.iter().rfind(|&&tokens| tokens < high)
        {
            let finer = ladder::between(low, high);
            progress.inc_length((POLICIES.len() * finer.len()) as u64);
            sweep.runs.extend(replay_all(&finer)?);
            sweep.runs.sort_by_key(|run| run.capacity_tokens);
        }
        Ok(sweep)
    }

    pub fn runs_of(&self, policy: Policy) -> impl Iterator<Item = &Report> + Clone {
        self.runs.iter().filter(move |run| run.policy == policy)
    }

    /// The smallest run that serves every request and has `percent` of the ceiling's hits.
    pub fn smallest_with(&self, percent: u64, policy: Option<Policy>) -> Option<&Report> {
        self.runs.iter().find(|run| {
            policy.is_none_or(|policy| run.policy == policy)
                && run.rejected == 0
                && 100 * run.hit_tokens >= percent * self.ceiling.hit_tokens
        })
    }

    /// The answer, under whichever policy needs less.
    pub fn enough(&self) -> Option<&Report> {
        self.smallest_with(ENOUGH_PERCENT, None)
    }
}
