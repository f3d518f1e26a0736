//! Checks lifetimes, and restates them over sections of time.

use std::{cmp::Reverse, ops::Range};

use super::{Error, Lifetime, MAX_BUFFERS, MAX_TOTAL_BYTES};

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

    pub fn num_sections(&self) -> u64 {
        u64::from(self.end - self.start)
    }

    pub fn area(&self) -> u64 {
        self.size_bytes.saturating_mul(self.num_sections())
    }

    /// The lowest offset at or above `floor` that it may have.
    pub fn offset_above(&self, floor: u64) -> u64 {
        (floor + (self.align_bytes - 1)) & !(self.align_bytes - 1)
    }
}

/// An offset for each item.
#[derive(Debug, Default)]
pub(super) struct Packing {
    pub offsets: Vec<u64>,
    pub peak_bytes: u64,
}

/// Items in the order of their starts. A section is a largest set of items that are live at once,
/// so there are no more sections than items, and two items collide exactly if they share one.
#[derive(Debug)]
pub(super) struct Problem {
    pub items: Vec<Item>,
    /// The bytes live in each section.
    pub loads: Vec<u64>,
    /// The first item that starts in each section, and then the number of items.
    first_items: Vec<u32>,
}

impl Problem {
    pub fn new(lifetimes: &[Lifetime]) -> Result<Self, Error> {
        check(lifetimes)?;
        let roomy = (0u32..).zip(lifetimes).filter(|(_, l)| l.takes_room());
        let mut starts: Vec<_> = roomy.map(|(buffer, l)| (l.lower, l.upper, buffer)).collect();
        starts.sort_unstable();
        let mut ends: Vec<_> = starts.iter().map(|&(_, upper, _)| upper).zip(0u32..).collect();
        ends.sort_unstable();

        let mut items = Vec::with_capacity(starts.len());
        let mut starts = starts.into_iter().peekable();
        let mut num_sections = 0;
        for (upper, index) in ends {
            let start = num_sections;
            while let Some((.., buffer)) = starts.next_if(|&(lower, ..)| lower < upper) {
                let Lifetime { size_bytes, align_bytes, .. } = lifetimes[buffer as usize];
                items.push(Item { buffer, start, end: start, size_bytes, align_bytes });
                num_sections = start + 1;
            }
            items[index as usize].end = num_sections;
        }
        // Ties in any order fall back on this one, and items that are placed together lie together.
        items.sort_unstable_by_key(|item| {
            (item.start, Reverse((item.end, item.align_bytes, item.size_bytes)), item.buffer)
        });
        Ok(Self::of(items))
    }

    fn of(items: Vec<Item>) -> Self {
        let num_sections = items.last().map_or(0, |item| item.start as usize + 1);
        let mut first_items = vec![0; num_sections + 1];
        // First the change from one section to the next, which may be negative, then its sum.
        let mut loads = vec![0u64; num_sections + 1];
        for (next, item) in (1..).zip(&items) {
            let Range { start, end } = item.sections();
            first_items[start + 1] = next;
            loads[start] = loads[start].wrapping_add(item.size_bytes);
            loads[end] = loads[end].wrapping_sub(item.size_bytes);
        }
        loads.pop();
        for section in 1..num_sections {
            loads[section] = loads[section].wrapping_add(loads[section - 1]);
        }
        Self { items, loads, first_items }
    }

    /// Rounds sizes up to the smallest alignment. No buffer could use that padding, and counting
    /// it tightens every bound.
    pub fn padded(mut self) -> Self {
        let align_bytes = self.items.iter().map(|item| item.align_bytes).min().unwrap_or(1);
        for item in &mut self.items {
            item.size_bytes = item.size_bytes.next_multiple_of(align_bytes);
        }
        Self::of(self.items)
    }

    /// Splits it wherever no item lives on into the next section. Each part's items follow those
    /// of the part before.
    pub fn parts(&self) -> impl Iterator<Item = Self> {
        let mut end = 0;
        let overlaps = move |item: &Item, next: &Item| {
            end = item.end.max(end);
            next.start < end
        };
        self.items.chunk_by(overlaps).map(|items| {
            let first = items[0].start;
            let shift =
                |item: &Item| Item { start: item.start - first, end: item.end - first, ..*item };
            Self::of(items.iter().map(shift).collect())
        })
    }

    pub fn max_load_bytes(&self) -> u64 {
        self.loads.iter().copied().max().unwrap_or(0)
    }

    /// Whether stacking items can leave one at an offset that it may not have.
    pub fn needs_padding(&self) -> bool {
        let align_bytes = self.items.iter().map(|item| item.align_bytes).max().unwrap_or(1);
        self.items.iter().any(|item| item.size_bytes & (align_bytes - 1) != 0)
    }

    /// What every offset and top is a multiple of, when each item is as low as it can be.
    pub fn grain_bytes(&self) -> u64 {
        let sizes = self.items.iter().map(|item| item.size_bytes).fold(0, gcd);
        let alignments = self.items.iter().map(|item| item.align_bytes);
        if self.needs_padding() { alignments.fold(sizes, gcd) } else { sizes }
    }

    /// Where each item ends, at these offsets.
    pub fn tops(&self, offsets: &[u64]) -> impl Iterator<Item = u64> {
        self.items.iter().zip(offsets).map(|(item, offset)| offset + item.size_bytes)
    }

    /// The items that start in `sections`.
    pub fn starting_in(&self, sections: Range<usize>) -> Range<usize> {
        self.first_items[sections.start] as usize..self.first_items[sections.end] as usize
    }

    /// The items' indices, sorted by key.
    pub fn order_by<K: Ord>(&self, mut key: impl FnMut(usize, &Item) -> K) -> Vec<u32> {
        let keyed = |(index, item)| (key(index, item), index as u32);
        let mut keys: Vec<_> = self.items.iter().enumerate().map(keyed).collect();
        keys.sort_unstable();
        keys.into_iter().map(|(_, index)| index).collect()
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// No offset passes the sum checked here, so the rest of the planner cannot overflow.
fn check(lifetimes: &[Lifetime]) -> Result<(), Error> {
    if lifetimes.len() > MAX_BUFFERS {
        return Err(Error::TooManyBuffers { num_buffers: lifetimes.len() });
    }
    let mut total_bytes = 0u64;
    for (buffer, lifetime) in lifetimes.iter().enumerate() {
        let &Lifetime { lower, upper, size_bytes, align_bytes } = lifetime;
        if upper < lower {
            return Err(Error::Reversed { buffer, lower, upper });
        }
        if !align_bytes.is_power_of_two() {
            return Err(Error::BadAlignment { buffer, align_bytes });
        }
        total_bytes = total_bytes.saturating_add(size_bytes).saturating_add(align_bytes - 1);
        if total_bytes > MAX_TOTAL_BYTES {
            return Err(Error::Overflow { buffer });
        }
    }
    Ok(())
}
