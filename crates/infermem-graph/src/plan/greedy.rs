//! Greedy passes that fill the arena from the bottom up.
//!
//! This is skyline packing. The *skyline* is the top edge of what has been placed, and a
//! [`Segment`] is a flat stretch of it. A *valley* is a segment that is lower than both its
//! neighbours, which are its *walls*. A pass fills one valley at a time, and wastes a valley in
//! which no item fits.

use std::{cmp::Reverse, ops::Range};

use super::{
    problem::{Item, Packing, Problem},
    unplaced::Unplaced,
};

/// Which items a pass prefers: those with the largest key.
const PREFERENCES: [fn(&Item) -> u64; 3] = [
    Item::area,
    |item| u64::from(!item.start) << 32 | item.num_sections(),
    |item| u64::from(item.end) << 32 | item.num_sections(),
];

/// The work of ordering and placing an item, and of reading a node of the tree to find it.
const WORK_PER_ITEM: u64 = 150;
const WORK_PER_VISIT: u64 = 4;

/// The best of a pass for each preference. All of them always run, so that the time depends on
/// the number of items and not on luck.
pub(super) fn pack(problem: &Problem) -> Packing {
    let orders = PREFERENCES.iter().map(|key| problem.order_by(|_, item| Reverse(key(item))));
    let passes = orders.map(|order| pass(problem, &order).0);
    passes.min_by_key(|packing| packing.peak_bytes).unwrap_or_default()
}

/// Puts in a valley the first item of `order` that lies within it, or if none does, wastes the
/// valley up to its lower wall, until the skyline is flat. Also returns the work done.
pub(super) fn pass(problem: &Problem, order: &[u32]) -> (Packing, u64) {
    let mut unplaced = Unplaced::new(problem, order);
    let mut skyline = Skyline::default();
    skyline.push(0..problem.loads.len(), 0);
    let mut packing = Packing { offsets: vec![0; order.len()], peak_bytes: 0 };
    while let Some(Segment { sections, floor }) = skyline.pop_valley() {
        if let Some(index) = unplaced.take_within(sections.clone()) {
            let item = &problem.items[index];
            let offset = item.offset_above(floor);
            packing.offsets[index] = offset;
            packing.peak_bytes = packing.peak_bytes.max(offset + item.size_bytes);
            skyline.push(item.sections().end..sections.end, floor);
            skyline.push(item.sections(), offset + item.size_bytes);
            skyline.push(sections.start..item.sections().start, floor);
        } else if let Some(wall) = skyline.lower_wall() {
            skyline.push(sections, wall);
        }
    }
    (packing, WORK_PER_ITEM * order.len() as u64 + WORK_PER_VISIT * unplaced.num_visits)
}

/// A run of sections that are filled to one height.
struct Segment {
    sections: Range<usize>,
    floor: u64,
}

/// The top of what is placed, as the segments on either side of a cursor, each with the nearest
/// last. What happens in one valley cannot change another, so taking the leftmost gives the same
/// packing as taking the lowest, with no heap and few cache misses.
#[derive(Default)]
struct Skyline {
    /// Each is lower than the one before.
    left: Vec<Segment>,
    right: Vec<Segment>,
}

impl Skyline {
    /// Removes the leftmost segment that is below both its neighbours, and leaves the cursor there.
    fn pop_valley(&mut self) -> Option<Segment> {
        let mut segment = self.right.pop()?;
        loop {
            if let Some(next) = self.right.pop_if(|next| next.floor == segment.floor) {
                segment.sections.end = next.sections.end;
            } else if let Some(previous) = self.left.pop_if(|left| left.floor <= segment.floor) {
                self.right.push(std::mem::replace(&mut segment, previous));
            } else if let Some(next) = self.right.pop_if(|next| next.floor < segment.floor) {
                self.left.push(std::mem::replace(&mut segment, next));
            } else {
                return Some(segment);
            }
        }
    }

    fn lower_wall(&self) -> Option<u64> {
        self.left.last().into_iter().chain(self.right.last()).map(|segment| segment.floor).min()
    }

    /// Adds a segment just right of the cursor.
    fn push(&mut self, sections: Range<usize>, floor: u64) {
        if !sections.is_empty() {
            self.right.push(Segment { sections, floor });
        }
    }
}
