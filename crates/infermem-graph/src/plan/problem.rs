//! Checks lifetimes, and restates them over sections of time.

use std::ops::Range;

use super::{Lifetime, MAX_BUFFERS, MAX_TOTAL_BYTES, PlanError};

/// A buffer that takes up room.
#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    /// Its index among the caller's lifetimes.
    pub buffer: u32,
    /// The first section in which it is live.
    pub start: u32,
    /// The section after its last.
    pub end: u32,
    pub size_bytes: u64,
    pub align_bytes: u64,
}

impl Item {
    pub fn sections(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    /// The lowest offset at or above `floor` that it may have.
    pub fn offset_above(&self, floor: u64) -> u64 {
        (floor + (self.align_bytes - 1)) & !(self.align_bytes - 1)
    }
}

/// Items in the order of their starts. A section is a largest set of items that are live at once,
/// so there are no more sections than items, and two items collide exactly if they share one.
#[derive(Debug)]
pub(super) struct Problem {
    pub items: Vec<Item>,
    /// The bytes live in each section.
    pub loads: Vec<u64>,
}

impl Problem {
    pub fn new(lifetimes: &[Lifetime]) -> Result<Self, PlanError> {
        check(lifetimes)?;
        let roomy = || (0u32..).zip(lifetimes).filter(|(_, l)| l.takes_room());
        let mut starts: Vec<_> = roomy().map(|(buffer, l)| (l.lower, buffer)).collect();
        starts.sort_unstable();
        let mut ends: Vec<_> =
            (0u32..).zip(&starts).map(|(i, &(_, b))| (lifetimes[b as usize].upper, i)).collect();
        ends.sort_unstable();

        let mut items = Vec::with_capacity(starts.len());
        let mut loads = Vec::new();
        let mut starts = starts.into_iter().peekable();
        let mut live_bytes = 0;
        for (upper, index) in ends {
            let (num_started, start) = (items.len(), loads.len() as u32);
            while let Some((_, buffer)) = starts.next_if(|&(lower, _)| lower < upper) {
                let Lifetime { size_bytes, align_bytes, .. } = lifetimes[buffer as usize];
                items.push(Item { buffer, start, end: start, size_bytes, align_bytes });
                live_bytes += size_bytes;
            }
            if items.len() > num_started {
                loads.push(live_bytes);
            }
            let item = &mut items[index as usize];
            item.end = loads.len() as u32;
            live_bytes -= item.size_bytes;
        }
        Ok(Self { items, loads })
    }

    pub fn lower_bound_bytes(&self) -> u64 {
        self.loads.iter().copied().max().unwrap_or(0)
    }
}

/// No offset passes the sum checked here, so the rest of the planner cannot overflow.
fn check(lifetimes: &[Lifetime]) -> Result<(), PlanError> {
    if lifetimes.len() > MAX_BUFFERS {
        return Err(PlanError::TooManyBuffers { num_buffers: lifetimes.len() });
    }
    let mut total_bytes = 0u64;
    for (buffer, lifetime) in lifetimes.iter().enumerate() {
        let &Lifetime { lower, upper, size_bytes, align_bytes } = lifetime;
        if upper < lower {
            return Err(PlanError::Reversed { buffer, lower, upper });
        }
        if !align_bytes.is_power_of_two() {
            return Err(PlanError::BadAlignment { buffer, align_bytes });
        }
        total_bytes = total_bytes.saturating_add(size_bytes).saturating_add(align_bytes - 1);
        if total_bytes > MAX_TOTAL_BYTES {
            return Err(PlanError::Overflow { buffer });
        }
    }
    Ok(())
}
