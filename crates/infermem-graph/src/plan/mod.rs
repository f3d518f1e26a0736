//! Gives buffers whose lifetimes are known their offsets in one arena.
//!
//! Each buffer is a rectangle, as wide as its lifetime and as high as its size. The planner slides
//! the rectangles up and down until none overlap, and tries to keep the pile low.
//!
//! ```text
//!   offset ▲         ┌─── gate ────┐
//!          │         │             │
//!          │  ┌─ hidden ────┬──── output ─┐
//!          └──┴─────────────┴─────────────┴──▶ time
//! ```
//!
//! ```
//! use infermem_graph::plan::{Effort, Lifetime, Plan};
//!
//! let hidden = Lifetime::new(0..2, 4096).with_align_bytes(256);
//! let gate = Lifetime::new(1..3, 8192).with_align_bytes(256);
//! let output = Lifetime::new(2..4, 4096).with_align_bytes(256);
//!
//! let plan = Plan::new(&[hidden, gate, output], Effort::Fast)?;
//! assert_eq!(plan.offsets()[0], plan.offsets()[2]); // never live at once
//! assert_eq!(plan.peak_bytes(), 12288);
//! assert_eq!(plan.peak_bytes(), plan.lower_bound_bytes());
//! # Ok::<_, infermem_graph::plan::Error>(())
//! ```

#![forbid(unsafe_code)]

mod error;
mod exact;
mod greedy;
mod problem;
mod reorder;
mod restarts;
mod search;
mod unplaced;

use std::ops::Range;

pub use error::{Error, Result};
use problem::Problem;

/// The most buffers in one plan.
pub const MAX_BUFFERS: usize = 1 << 22;

/// The most that all sizes, each with the padding that its alignment may need, can add up to.
pub const MAX_TOTAL_BYTES: u64 = 1 << 62;

/// A buffer to place: when it is live, and the room that it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lifetime {
    lower: u64,
    upper: u64,
    size_bytes: u64,
    align_bytes: u64,
}

impl Lifetime {
    /// A buffer that is live over `live`, in any unit of time, and may start at any offset.
    pub const fn new(live: Range<u64>, size_bytes: u64) -> Self {
        Self { lower: live.start, upper: live.end, size_bytes, align_bytes: 1 }
    }

    /// Makes its offset a multiple of `align_bytes`, a power of two.
    #[must_use]
    pub const fn with_align_bytes(self, align_bytes: u64) -> Self {
        Self { align_bytes, ..self }
    }

    /// When it is live.
    pub const fn live(&self) -> Range<u64> {
        self.lower..self.upper
    }

    /// Its size.
    pub const fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// What its offset is a multiple of.
    pub const fn align_bytes(&self) -> u64 {
        self.align_bytes
    }

    fn takes_room(&self) -> bool {
        self.lower < self.upper && self.size_bytes > 0
    }
}

/// How hard to try. The same lifetimes and effort give the same plan on every machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Effort {
    /// Three greedy passes, in O(n log n) time.
    #[default]
    Fast,
    /// Starts from the fast plan and searches for a smaller one.
    Search {
        /// Its budget, in steps of one to three nanoseconds in a release build. A larger one never
        /// gives a larger plan. The search stops sooner at a plan that it knows to be the smallest.
        work: u64,
    },
}

impl Effort {
    /// A search of a few seconds at most, in a release build.
    pub const BEST: Self = Self::Search { work: 2_000_000_000 };
}

/// An offset for each buffer, such that buffers that are live at once share no byte.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    offsets: Vec<u64>,
    peak_bytes: u64,
    lower_bound_bytes: u64,
}

impl Plan {
    /// Places the buffers. One with no bytes, or that is never live, gets offset 0 and no room.
    ///
    /// # Errors
    ///
    /// A lifetime is reversed, an alignment is not a power of two, or the input passes
    /// [`MAX_BUFFERS`] or [`MAX_TOTAL_BYTES`].
    pub fn new(lifetimes: &[Lifetime], effort: Effort) -> Result<Self> {
        let problem = Problem::new(lifetimes)?;
        let lower_bound_bytes = problem.max_load_bytes();
        let problem = problem.padded();
        let mut packing = greedy::pack(&problem);
        if let Effort::Search { work } = effort {
            packing = search::improve(&problem, packing, work);
        }

        let mut plan = Self { offsets: vec![0; lifetimes.len()], peak_bytes: 0, lower_bound_bytes };
        for (item, offset) in problem.items.iter().zip(packing.offsets) {
            let buffer = item.buffer as usize;
            plan.offsets[buffer] = offset;
            plan.peak_bytes = plan.peak_bytes.max(offset + lifetimes[buffer].size_bytes);
        }
        Ok(plan)
    }

    /// Each buffer's offset in bytes, in the order of the lifetimes.
    pub fn offsets(&self) -> &[u64] {
        &self.offsets
    }

    /// The size of the arena. Its base needs the largest alignment of any buffer.
    pub fn peak_bytes(&self) -> u64 {
        self.peak_bytes
    }

    /// The most bytes live at once. No plan is smaller, and there may be none this small.
    pub fn lower_bound_bytes(&self) -> u64 {
        self.lower_bound_bytes
    }
}
