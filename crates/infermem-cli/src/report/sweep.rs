//! Replays of one trace at many capacities, and the answer that they give.

use anyhow::Result;

use super::{
    ladder,
    runner::{POLICIES, Runner},
};
use crate::replay::{Cache, Capacity, Place, Policy, Report, Size};

/// The percentage of an infinite cache's hits that counts as enough.
pub const ENOUGH_PERCENT: u64 = 90;
/// With this percentage, a larger cache has next to nothing to add.
pub const NEARLY_ALL_PERCENT: u64 = 99;
/// The percentages for which the least capacity is sought, the most important first.
pub const TARGETS: [u64; 3] = [ENOUGH_PERCENT, NEARLY_ALL_PERCENT, 50];
/// The sizes that span the whole range.
const NUM_COARSE_SIZES: usize = 8;
/// The rounds of finer sizes, each of which halves the gap below one target for each policy.
const NUM_ROUNDS: usize = 3;

pub struct Sweep {
    /// What a pool gives that is so large that nothing is evicted.
    pub ceiling: Report,
    /// The most that the requests in flight need at once.
    pub in_flight: Size,
    /// By capacity, and then in the order of [`POLICIES`]. There is at least one of each.
    pub runs: Vec<Report>,
    /// The largest pool that `--memory-limit` allowed, if a larger one would have been tried.
    pub limit: Option<Size>,
}

impl Sweep {
    /// Tries `sizes`, or if there are none, those that suit the trace.
    pub fn run(runner: &Runner<'_>, mut sizes: Vec<Size>) -> Result<Self> {
        let num_sizes = NUM_COARSE_SIZES + NUM_ROUNDS * POLICIES.len();
        runner.expect(1 + POLICIES.len() * if sizes.is_empty() { num_sizes } else { sizes.len() });
        let mut sweep = Self::probe(runner)?;
        if sizes.is_empty() {
            sweep.climb(runner)?;
            (0..NUM_ROUNDS).try_for_each(|_| sweep.refine(runner))?;
        } else {
            sizes.sort_unstable();
            sizes.dedup_by_key(|size| size.tokens);
            sweep.add(runner, sizes)?;
        }
        Ok(sweep)
    }

    /// Finds the ceiling, and what the requests in flight need, with one replay in an ample pool.
    fn probe(runner: &Runner<'_>) -> Result<Self> {
        let (replayer, setup) = (&runner.replayer, runner.replayer.setup);
        let size = |blocks| setup.size_of_blocks(blocks, Place::Device);
        let (least, fill) = (replayer.largest_request_blocks(), replayer.fill_blocks());
        // The trace alone tells what attention can hit. Only the manager knows where it takes
        // checkpoints of a recurrent state, so for those the pool has to keep all that it can.
        let ample = match setup.is_recurrent() {
            true => fill,
            false => fill.min(least.saturating_mul(setup.schedule.concurrency.saturating_add(1))),
        };
        let pool = size(ample.min(replayer.most_pool_blocks()).max(least));
        let probe = runner.run_one(Cache { policy: Policy::Lru, pool, host: Size::default() })?;
        let uncheckpointed =
            if setup.is_recurrent() { probe.miss_tokens.outside_window } else { 0 };
        let infinite = Cache { policy: Policy::Lru, pool: size(fill), host: Size::default() };
        Ok(Self {
            ceiling: Report::new(infinite, replayer.infinite_cache(uncheckpointed)),
            in_flight: size(probe.peak_blocks.max(least)),
            runs: Vec::new(),
            limit: (pool.blocks < ample).then_some(pool),
        })
    }

    /// Tries larger and larger pools, from the least that holds any one request, until both policies
    /// have nearly all the hits.
    fn climb(&mut self, runner: &Runner<'_>) -> Result<()> {
        let (replayer, setup) = (&runner.replayer, runner.replayer.setup);
        let [least, most, fill] = [
            replayer.largest_request_blocks(),
            replayer.most_pool_blocks(),
            replayer.fill_blocks(),
        ]
        .map(|blocks| setup.size_of_blocks(blocks, Place::Device));
        let steps = ladder::across(ladder::round_tokens(), least.tokens..=fill.tokens);
        let sizes = steps.into_iter().map(|step| setup.size(Capacity::Tokens(step), Place::Device));
        let sizes = Vec::from_iter(sizes.filter(|size| size.blocks <= most.blocks || most == fill));
        let sizes = if sizes.is_empty() { vec![least] } else { sizes };

        for sizes in ladder::spread(&sizes, NUM_COARSE_SIZES).chunks(runner.sizes_at_once()) {
            self.add(runner, sizes.iter().copied())?;
            if let Some(tokens) = self.nearly_all_tokens() {
                // More cores have tried more sizes, and the report must not depend on that.
                self.runs.retain(|run| run.capacity_tokens <= tokens);
                return Ok(());
            }
        }
        self.limit = (most.blocks < fill.blocks).then_some(most);
        Ok(())
    }

    /// Tries sizes just below the targets' answers, which deserve finer steps than the rest.
    fn refine(&mut self, runner: &Runner<'_>) -> Result<()> {
        let mut steps = Vec::new();
        for (target, policy) in TARGETS.into_iter().flat_map(|t| POLICIES.map(|p| (t, p))) {
            let step = self.smallest_with(target, policy).and_then(|high| {
                let low =
                    self.runs.iter().rfind(|run| run.capacity_tokens < high.capacity_tokens)?;
                ladder::between(low.capacity_tokens, high.capacity_tokens)
            });
            steps.extend(step.filter(|step| steps.len() < POLICIES.len() && !steps.contains(step)));
        }
        let size = |step| runner.replayer.setup.size(Capacity::Tokens(step), Place::Device);
        self.add(runner, steps.into_iter().map(size))
    }

    fn add(&mut self, runner: &Runner<'_>, pools: impl IntoIterator<Item = Size>) -> Result<()> {
        self.runs.extend(runner.run(pools.into_iter().map(|pool| (pool, Size::default())))?);
        self.runs.sort_by_key(|run| run.capacity_tokens);
        Ok(())
    }

    pub fn runs_of(&self, policy: Policy) -> impl Iterator<Item = &Report> + Clone {
        self.runs.iter().filter(move |run| run.policy == policy)
    }

    /// The smallest run that has room for the requests in flight, and `percent` of the ceiling's hits.
    pub fn smallest_with(&self, percent: u64, policy: Policy) -> Option<&Report> {
        self.runs_of(policy)
            .find(|run| run.had_room() && 100 * run.hit_tokens >= percent * self.ceiling.hit_tokens)
    }

    /// The answer, under whichever policy needs less.
    pub fn enough(&self) -> Option<&Report> {
        let answers = POLICIES.map(|policy| self.smallest_with(ENOUGH_PERCENT, policy));
        answers.into_iter().flatten().min_by_key(|run| run.capacity_tokens)
    }

    /// The capacity from which both policies have nearly all the hits.
    pub fn nearly_all_tokens(&self) -> Option<usize> {
        let [a, b] = POLICIES.map(|policy| self.smallest_with(NEARLY_ALL_PERCENT, policy));
        Some(a?.capacity_tokens.max(b?.capacity_tokens))
    }
}
