//! Repeats the greedy pass, each time favouring the items that ended up too high. Unlike the exact
//! search, this scales to any number of items.

use std::cmp::Reverse;

use fastrand::Rng;

use super::{
    greedy,
    problem::{Packing, Problem},
};

/// The share of its extra weight that an item keeps from one pass to the next.
const MEMORY: f32 = 0.99;

/// Keeps an area times its weight finite.
const MAX_WEIGHT: f32 = 1e12;

pub(super) struct Reorder {
    /// What each item's area is multiplied by.
    weights: Vec<f32>,
}

impl Reorder {
    pub fn new(problem: &Problem) -> Self {
        Self { weights: vec![1.0; problem.items.len()] }
    }

    /// Runs one pass, which may lower `best`. Returns the work done.
    pub fn attempt(
        &mut self,
        problem: &Problem,
        best: &mut Packing,
        bound_bytes: u64,
        rng: &mut Rng,
    ) -> u64 {
        // Positive floats sort as their bits do.
        let order = problem.order_by(|index, item| {
            Reverse((item.area() as f32 * self.weights[index] * (1.0 + 0.1 * rng.f32())).to_bits())
        });
        let (packing, work) = greedy::pass(problem, &order);

        let goal_bytes = bound_bytes.midpoint(best.peak_bytes);
        for (weight, top) in self.weights.iter_mut().zip(problem.tops(&packing.offsets)) {
            *weight = 1.0 + (*weight - 1.0) * MEMORY;
            if top > goal_bytes {
                *weight = MAX_WEIGHT.min(*weight * (1.0 + 0.7 * rng.f32()));
            }
        }
        if packing.peak_bytes < best.peak_bytes {
            *best = packing;
        }
        work
    }
}
