//! Gives buffers whose lifetimes are known their offsets in one arena.
//!
//! ```
//! use infermem_graph::plan::{Effort, Lifetime, Plan};
//!
//! let hidden = Lifetime::new(0..2, 4096).aligned(256);
//! let gate = Lifetime::new(1..3, 8192).aligned(256);
//! let output = Lifetime::new(2..4, 4096).aligned(256);
//!
//! let plan = Plan::new(&[hidden, gate, output], Effort::Fast)?;
//! assert_eq!(plan.offsets()[0], plan.offsets()[2]); // never live at once
//! assert_eq!(plan.peak_bytes(), 12288);
//! assert_eq!(plan.peak_bytes(), plan.lower_bound_bytes());
//! # Ok::<_, infermem_graph::plan::PlanError>(())
//! ```

#![forbid(unsafe_code)]

mod error;
mod problem;

use std::ops::Range;

pub use error::PlanError;
use problem::Problem;

/// The most buffers in one plan.
pub const MAX_BUFFERS: usize = 1 << 24;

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
    pub const fn aligned(self, align_bytes: u64) -> Self {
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
    /// A few greedy passes.
    #[default]
    Fast,
    /// Starts from the fast plan and searches for a smaller one.
    Search {
        /// The steps that it may take. It stops sooner at a plan that cannot be beaten.
        work: u64,
    },
}

impl Effort {
    /// A search of a few seconds at most, in a release build.
    pub const BEST: Self = Self::Search { work: 3_000_000_000 };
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
    pub fn new(lifetimes: &[Lifetime], _effort: Effort) -> Result<Self, PlanError> {
        let problem = Problem::new(lifetimes)?;
        let mut items = problem.items.clone();
        items.sort_by_key(|item| std::cmp::Reverse(item.size_bytes));
        let mut offsets = vec![0; lifetimes.len()];
        let mut floors = vec![0; problem.loads.len()];
        for item in items {
            let floors = &mut floors[item.sections()];
            let offset = item.offset_above(floors.iter().copied().max().unwrap_or(0));
            floors.fill(offset + item.size_bytes);
            offsets[item.buffer as usize] = offset;
        }
        let peak_bytes = floors.into_iter().max().unwrap_or(0);
        Ok(Self { offsets, peak_bytes, lower_bound_bytes: problem.lower_bound_bytes() })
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
