//! Runs many short exact searches, since one that goes wrong early rarely recovers.

use std::cmp::Reverse;

use fastrand::Rng;

use super::{
    exact::{self, Heuristics, Limits, Outcome},
    problem::{Packing, Problem},
};

/// The dead ends that the shortest searches may meet.
const MIN_DEAD_ENDS: u64 = 50;

/// The work of ranking an item and setting up a search for it.
const WORK_PER_ITEM: u64 = 50;

/// Searches take turns at two goals: the lower bound, which is often easier than a looser capacity
/// because it prunes harder, and a random step down from the best so far.
pub(super) struct Restarts {
    /// One for each goal.
    heuristics_by_goal: [Heuristics; 2],
    num_searches: u64,
    grain_bytes: u64,
}

impl Restarts {
    pub fn new(problem: &Problem) -> Self {
        let heuristics = || Heuristics {
            ranks: vec![0; problem.items.len()],
            failures: vec![0.0; problem.loads.len()],
        };
        Self {
            heuristics_by_goal: [heuristics(), heuristics()],
            num_searches: 0,
            grain_bytes: problem.grain_bytes(),
        }
    }

    /// Runs one search, which may lower `best` or raise `bound_bytes`. Returns the work done.
    pub fn attempt(
        &mut self,
        problem: &Problem,
        best: &mut Packing,
        bound_bytes: &mut u64,
        max_work: u64,
        rng: &mut Rng,
    ) -> u64 {
        let (round, goal) = (self.num_searches / 2, self.num_searches % 2);
        self.num_searches += 1;
        let gap_bytes = best.peak_bytes - *bound_bytes;
        let step_bytes = if goal == 0 { gap_bytes } else { 1 + (gap_bytes >> rng.u32(1..=6)) };
        let on_grain = |bytes| bytes - bytes % self.grain_bytes;
        let capacity_bytes = on_grain(best.peak_bytes - step_bytes).max(*bound_bytes);

        let heuristics = &mut self.heuristics_by_goal[goal as usize];
        heuristics.failures.iter_mut().for_each(|failures| *failures /= 2.0);
        rank(problem, &mut heuristics.ranks, rng);
        let limits = Limits { dead_ends: MIN_DEAD_ENDS * luby(round + 1), work: max_work };
        let (outcome, work) = exact::fit(problem, capacity_bytes, heuristics, limits);
        match outcome {
            Outcome::Fits(packing) => *best = packing,
            Outcome::Impossible => *bound_bytes = on_grain(capacity_bytes) + self.grain_bytes,
            Outcome::GaveUp => {}
        }
        work + WORK_PER_ITEM * problem.items.len() as u64
    }
}

/// Ranks items by length, or now and then by area, and shuffles neighbours.
fn rank(problem: &Problem, ranks: &mut [u32], rng: &mut Rng) {
    let order = if rng.u32(..4) == 0 {
        problem.order_by(|_, item| Reverse(item.area()))
    } else {
        problem.order_by(|_, item| Reverse((item.num_sections(), item.size_bytes)))
    };
    let max_shift = rng.u32(..=order.len() as u32 / 8);
    for (rank, index) in (0..).zip(order) {
        ranks[index as usize] = rank + rng.u32(..=max_shift);
    }
}

/// Term `position` of 1, 1, 2, 1, 1, 2, 4, …, which gives searches of each length equal time.
fn luby(mut position: u64) -> u64 {
    while !(position + 1).is_power_of_two() {
        position -= (1 << position.ilog2()) - 1;
    }
    position.div_ceil(2)
}
