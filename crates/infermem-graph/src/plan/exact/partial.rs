//! A packing that is built from the bottom up, and can be taken apart again.

use std::ops::Range;

use crate::plan::problem::{Packing, Problem};

/// Higher than any offset, and safe to double.
pub(super) const NO_LIMIT: u64 = u64::MAX / 2;

/// How low an item can still go: the highest floor among its sections, and whether it is banned
/// from resting there. A ban sorts just above its floor, since that is what it means.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Level(u64);

impl Level {
    const PLACED: Self = Self::at(NO_LIMIT);

    pub const fn at(floor: u64) -> Self {
        Self(2 * floor)
    }

    pub const fn banned_at(floor: u64) -> Self {
        Self(2 * floor + 1)
    }

    fn is_banned(self) -> bool {
        self.0 % 2 == 1
    }
}

/// A longest run of sections with one floor that unplaced items join together.
pub(super) struct Segment {
    pub sections: Range<usize>,
    pub floor: u64,
    /// The floors to the left and right, or [`NO_LIMIT`] where no unplaced item reaches across.
    pub walls: [u64; 2],
}

impl Segment {
    pub fn lower_wall(&self) -> u64 {
        self.walls[0].min(self.walls[1])
    }

    pub fn with_walls(&self) -> Range<usize> {
        let [left, right] = self.walls.map(|wall| usize::from(wall < NO_LIMIT));
        self.sections.start - left..self.sections.end + right
    }
}

enum Undo {
    Level { index: u32, level: Level },
    Floor { sections: Range<u32>, floor: u64 },
    Place { index: u32 },
}

pub(super) struct Partial<'a> {
    pub problem: &'a Problem,
    /// For each section, the height below which nothing more will go.
    pub floors: Vec<u64>,
    /// For each section, the bytes of its unplaced items.
    pub loads: Vec<u64>,
    /// For each section and one more, the unplaced items that it shares with the one before.
    pub crossing: Vec<u32>,
    /// For each item.
    pub levels: Vec<Level>,
    pub num_unplaced: usize,
    offsets: Vec<u64>,
    trail: Vec<Undo>,
    /// No item ever needs padding, so two with the same sections can trade places in a stack.
    swappable: bool,
}

impl<'a> Partial<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let (items, num_sections) = (&problem.items, problem.loads.len());
        let mut ending = vec![0; num_sections + 1];
        items.iter().for_each(|item| ending[item.end as usize] += 1);
        let mut crossing = vec![0; num_sections + 1];
        for next in 1..=num_sections {
            let starting = problem.starting_in(next - 1..next).len() as u32;
            crossing[next] = crossing[next - 1] + starting - ending[next];
        }
        Self {
            problem,
            floors: vec![0; num_sections],
            loads: problem.loads.clone(),
            crossing,
            levels: vec![Level::at(0); items.len()],
            num_unplaced: items.len(),
            offsets: vec![0; items.len()],
            trail: Vec::new(),
            swappable: !problem.needs_padding(),
        }
    }

    pub fn into_packing(self) -> Packing {
        Packing { offsets: self.offsets, peak_bytes: self.floors.into_iter().max().unwrap_or(0) }
    }

    /// The segment that starts at `start`.
    pub fn segment(&self, start: usize) -> Segment {
        let floor = self.floors[start];
        let mut end = start + 1;
        while self.crossing[end] > 0 && self.floors[end] == floor {
            end += 1;
        }
        let left = if self.crossing[start] > 0 { self.floors[start - 1] } else { NO_LIMIT };
        let right = if self.crossing[end] > 0 { self.floors[end] } else { NO_LIMIT };
        Segment { sections: start..end, floor, walls: [left, right] }
    }

    /// Rests an item on the segment that it lies within.
    pub fn place(&mut self, index: usize) {
        let item = &self.problem.items[index];
        let Range { start, end } = item.sections();
        self.offsets[index] = item.offset_above(self.floors[start]);
        self.set_level(index, Level::PLACED);
        self.trail.push(Undo::Place { index: index as u32 });
        self.loads[start..end].iter_mut().for_each(|load| *load -= item.size_bytes);
        self.crossing[start + 1..end].iter_mut().for_each(|count| *count -= 1);
        self.num_unplaced -= 1;
        self.raise(start..end, self.offsets[index] + item.size_bytes, self.swappable);
    }

    /// Wastes the room between a segment and its lower wall.
    pub fn fill(&mut self, segment: &Segment) {
        self.raise(segment.sections.clone(), segment.lower_wall(), false);
    }

    /// Bans an item, and those that are just like it, from resting on the segment that it lies
    /// within.
    pub fn ban(&mut self, index: usize) {
        let items = &self.problem.items;
        let start = items[index].start as usize;
        let shape = |i: usize| (items[i].end, items[i].size_bytes, items[i].align_bytes);
        let floor = self.floors[start];
        for twin in self.problem.starting_in(start..start + 1) {
            if self.levels[twin] == Level::at(floor) && shape(twin) == shape(index) {
                self.set_level(twin, Level::banned_at(floor));
            }
        }
    }

    /// The number of changes so far, to [`Self::undo`] to.
    pub fn mark(&self) -> usize {
        self.trail.len()
    }

    pub fn undo(&mut self, mark: usize) {
        for change in self.trail.drain(mark..).rev() {
            match change {
                Undo::Level { index, level } => self.levels[index as usize] = level,
                Undo::Floor { sections, floor } => {
                    self.floors[sections.start as usize..sections.end as usize].fill(floor);
                }
                Undo::Place { index } => {
                    let item = &self.problem.items[index as usize];
                    let Range { start, end } = item.sections();
                    self.loads[start..end].iter_mut().for_each(|load| *load += item.size_bytes);
                    self.crossing[start + 1..end].iter_mut().for_each(|count| *count += 1);
                    self.num_unplaced += 1;
                }
            }
        }
    }

    /// With `keep_bans`, banned items with exactly these sections stay banned: the stack that they
    /// would make has been tried in the other order.
    fn raise(&mut self, sections: Range<usize>, floor: u64, keep_bans: bool) {
        let Range { start, end } = sections;
        let undo = Undo::Floor { sections: start as u32..end as u32, floor: self.floors[start] };
        self.trail.push(undo);
        self.floors[start..end].fill(floor);
        let items = &self.problem.items[self.problem.starting_in(0..end)];
        for (index, (item, level)) in (0..).zip(items.iter().zip(&mut self.levels)) {
            if item.end as usize > start && *level < Level::at(floor) {
                self.trail.push(Undo::Level { index, level: *level });
                let banned = keep_bans && level.is_banned() && item.sections() == sections;
                *level = if banned { Level::banned_at(floor) } else { Level::at(floor) };
            }
        }
    }

    fn set_level(&mut self, index: usize, level: Level) {
        let level = std::mem::replace(&mut self.levels[index], level);
        self.trail.push(Undo::Level { index: index as u32, level });
    }
}
