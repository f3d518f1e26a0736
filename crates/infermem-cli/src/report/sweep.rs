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
const NEARLY_ALL_PERCENT: u64 = 99;
/// The percentages for which the least capacity is sought.
pub const TARGETS: [u64; 3] = [50, ENOUGH_PERCENT, NEARLY_ALL_PERCENT];
/// The sizes that span the whole range.
const NUM_COARSE_SIZES: usize = 8;
/// The rounds of finer sizes that follow those.
const NUM_ROUNDS: usize = 4;
const SIZES_A_ROUND: usize = 2;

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
        let num_sizes = NUM_COARSE_SIZES + NUM_ROUNDS * SIZES_A_ROUND;
        runner.expect(1 + POLICIES.len() * if sizes.is_empty() { num_sizes } else { sizes.len() });
        let mut sweep = Self::probe(runner)?;
        if sizes.is_empty() {
            sweep.span(runner)?;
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

    /// Tries pools from the least that holds any one request to one that never evicts.
    fn span(&mut self, runner: &Runner<'_>) -> Result<()> {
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
        self.add(runner, ladder::spread(&sizes, NUM_COARSE_SIZES))?;
        if most.blocks < fill.blocks && self.nearly_all_tokens().is_none() {
            self.limit = Some(most);
        }
        Ok(())
    }

    /// Halves some gaps between the sizes tried: first those below enough, then those below the other
    /// targets, and otherwise the widest.
    fn refine(&mut self, runner: &Runner<'_>) -> Result<()> {
        let gap = |pair: &[Report]| {
            let (low, high) = (pair[0].capacity_tokens, pair[1].capacity_tokens);
            let is_answer = |target| {
                let answers = POLICIES.map(|policy| self.smallest_with(target, policy));
                answers.iter().flatten().any(|run| run.capacity_tokens == high)
            };
            let rank = (!is_answer(ENOUGH_PERCENT), !TARGETS.into_iter().any(is_answer));
            Some((rank, 100 * low / high, ladder::between(low, high)?))
        };
        let mut gaps = Vec::from_iter(self.runs.windows(2).filter_map(gap));
        gaps.sort_unstable();
        let size = |step| runner.replayer.setup.size(Capacity::Tokens(step), Place::Device);
        self.add(runner, gaps.into_iter().take(SIZES_A_ROUND).map(|(.., step)| size(step)))
    }

    fn add(&mut self, runner: &Runner<'_>, pools: impl IntoIterator<Item = Size>) -> Result<()> {
        self.runs.extend(runner.run(pools.into_iter().map(|pool| (pool, Size::default())))?);
        self.runs.sort_by_key(|run| run.capacity_tokens);
        Ok(())
    }

    /// A run's hits as a part of all the prompt tokens. Its own rate leaves out the requests that it
    /// rejects, and so can pass the ceiling's.
    pub fn share_of_trace(&self, run: &Report) -> f64 {
        run.hit_tokens as f64 / self.ceiling.input_tokens as f64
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
