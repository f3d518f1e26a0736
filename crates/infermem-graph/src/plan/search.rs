//! Spends a budget of work on making a packing lower.

use std::collections::BinaryHeap;

use fastrand::Rng;

use super::{
    exact,
    problem::{Packing, Problem},
    reorder::Reorder,
    restarts::Restarts,
};

/// Works on whichever independent part is highest, until the work is spent or that part is as low
/// as some part has to be. No choice depends on the budget, so a larger one is never worse.
pub(super) fn improve(problem: &Problem, packing: Packing, mut work: u64) -> Packing {
    let mut bound_bytes = problem.max_load_bytes();
    if packing.peak_bytes == bound_bytes {
        return packing;
    }
    let mut offsets = packing.offsets.into_iter();
    let mut parts: Vec<_> = problem.parts().map(|part| Part::new(part, &mut offsets)).collect();
    let mut highest: BinaryHeap<_> = parts.iter().map(|p| p.best.peak_bytes).zip(0..).collect();
    let mut rng = Rng::with_seed(0);
    while let Some(mut top) = highest.peek_mut()
        && top.0 > bound_bytes
        && work > 0
    {
        let part: &mut Part = &mut parts[top.1];
        work = work.saturating_sub(part.attempt(&mut bound_bytes, work, &mut rng));
        top.0 = part.best.peak_bytes;
    }
    Packing {
        peak_bytes: highest.peek().map_or(0, |top| top.0),
        offsets: parts.into_iter().flat_map(|part| part.best.offsets).collect(),
    }
}

/// The work of starting an attempt, however small the part.
const WORK_PER_ATTEMPT: u64 = 500;

/// Items that collide with none in any other part.
struct Part {
    problem: Problem,
    best: Packing,
    /// Made on the first attempt, which most parts never get.
    methods: Option<Box<Methods>>,
}

struct Methods {
    reorder: Reorder,
    restarts: Restarts,
    /// The work that reordering gets before the exact search has another turn.
    credit: u64,
}

impl Part {
    fn new(problem: Problem, offsets: impl Iterator<Item = u64>) -> Self {
        let offsets: Vec<_> = offsets.take(problem.items.len()).collect();
        let best = Packing { peak_bytes: problem.tops(&offsets).max().unwrap_or(0), offsets };
        Self { problem, best, methods: None }
    }

    /// Tries once to lower the part or to raise the bound, and returns the work done.
    fn attempt(&mut self, bound_bytes: &mut u64, max_work: u64, rng: &mut Rng) -> u64 {
        let Self { problem, best, methods } = self;
        let Methods { reorder, restarts, credit } = &mut **methods.get_or_insert_with(|| {
            // An exact search takes quadratic time to place every item once, so on a large part it
            // waits until reordering has had as much.
            let credit = problem.items.len() as u64 * exact::work_per_move(problem);
            Box::new(Methods {
                reorder: Reorder::new(problem),
                restarts: Restarts::new(problem),
                credit,
            })
        });
        if *credit > 0 {
            let work = WORK_PER_ATTEMPT + reorder.attempt(problem, best, *bound_bytes, rng);
            *credit = credit.saturating_sub(work);
            work
        } else {
            let work =
                WORK_PER_ATTEMPT + restarts.attempt(problem, best, bound_bytes, max_work, rng);
            *credit = work / 2;
            work
        }
    }
}
