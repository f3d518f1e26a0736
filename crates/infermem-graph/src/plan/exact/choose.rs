//! Finds that a partial packing is a dead end, or what to try next.

use std::ops::Range;

use super::{
    Heuristics,
    partial::{Level, NO_LIMIT, Partial, Segment},
};

/// Sections whose floors and unplaced items rule out a packing, whatever happens in the others.
pub(super) type Conflict = Range<usize>;

pub(super) enum Move {
    /// Rest this item on its segment. The alternative is to ban it from there.
    Place(usize),
    /// Nothing can rest on this segment. There is no alternative.
    Fill(Segment),
}

/// Added to a section's share of spare room, so that full sections still differ in urgency.
const MIN_SLACK: f32 = 0.02;

/// Picks the exact search's next move.
pub(super) struct Chooser<'a> {
    capacity_bytes: u64,
    heuristics: &'a mut Heuristics,
    /// For each section, an item that could last be its lowest. It usually still can.
    witnesses: Vec<usize>,
    /// How the number of items that can rest on a segment changes from each section to the next.
    deltas: Vec<i32>,
    /// Items and sections read.
    pub work: u64,
}

impl<'a> Chooser<'a> {
    pub fn new(partial: &Partial, capacity_bytes: u64, heuristics: &'a mut Heuristics) -> Self {
        let num_sections = partial.loads.len();
        let first_item = |section| partial.problem.starting_in(section..section + 1).start;
        let witnesses = (0..num_sections).map(first_item).collect();
        Self { capacity_bytes, heuristics, witnesses, deltas: vec![0; num_sections + 1], work: 0 }
    }

    /// Chooses among the valleys, the segments below both walls. Some item must be unplaced.
    pub fn next_move(&mut self, partial: &Partial) -> Result<Move, Conflict> {
        self.check_loads(partial)?;
        let (mut least_freedom, mut section, mut valley_start) = (f32::INFINITY, 0, 0);
        let mut next = 0;
        while next < partial.loads.len() {
            let segment = partial.segment(next);
            let start = std::mem::replace(&mut next, segment.sections.end);
            if partial.loads[start] == 0 || segment.lower_wall() < segment.floor {
                continue;
            }
            let Some((freedom, urgent)) = self.most_urgent(partial, &segment)? else {
                return Ok(Move::Fill(segment));
            };
            if freedom < least_freedom {
                (least_freedom, section, valley_start) = (freedom, urgent, start);
            }
        }
        let (problem, level) = (partial.problem, Level::at(partial.floors[section]));
        let rests = |&index: &usize| {
            partial.levels[index] == level && problem.items[index].end as usize > section
        };
        let items = problem.starting_in(valley_start..section + 1);
        self.work += items.len() as u64;
        let first = items.filter(rests).min_by_key(|&index| self.heuristics.ranks[index]);
        Ok(Move::Place(first.expect("an item can rest on the most urgent section")))
    }

    /// Each section needs an item that can go low enough for its whole load to fit above.
    fn check_loads(&mut self, partial: &Partial) -> Result<(), Conflict> {
        let Partial { problem, floors, crossing, levels, .. } = partial;
        for (section, &load) in partial.loads.iter().enumerate() {
            let max_floor = self.capacity_bytes - load;
            let is_low = |index: usize| levels[index] <= Level::at(max_floor);
            if load == 0 || is_low(self.witnesses[section]) {
                continue;
            }
            let items = problem.starting_in(0..section + 1);
            let is_witness = |&i: &usize| is_low(i) && problem.items[i].end as usize > section;
            let witness = items.clone().rfind(is_witness);
            self.work += (items.end - witness.unwrap_or(0)) as u64;
            let Some(witness) = witness else {
                // Every item here is banned, or reaches the nearest high floor on one side.
                let (mut start, mut end) = (section, section + 1);
                while crossing[start] > 0 && floors[start] <= max_floor {
                    start -= 1;
                }
                while crossing[end] > 0 && floors[end - 1] <= max_floor {
                    end += 1;
                }
                self.heuristics.failures[section] += 1.0;
                return Err(start..end);
            };
            self.witnesses[section] = witness;
        }
        Ok(())
    }

    /// The valley's section with the least freedom, among those on which an item can rest.
    fn most_urgent(
        &mut self,
        partial: &Partial,
        valley: &Segment,
    ) -> Result<Option<(f32, usize)>, Conflict> {
        let &Segment { sections: Range { start, end }, floor, .. } = valley;
        let items = partial.problem.starting_in(start..end);
        self.work += (items.len() + 4 * (end - start)) as u64;
        self.deltas[start..=end].fill(0);
        let (mut lowest_top, mut lowest_banned_top) = (NO_LIMIT, NO_LIMIT);
        for (item, &level) in
            partial.problem.items[items.clone()].iter().zip(&partial.levels[items])
        {
            let top = || item.offset_above(floor) + item.size_bytes;
            if level == Level::at(floor) {
                if top() > self.capacity_bytes {
                    return Err(item.sections());
                }
                self.deltas[item.start as usize] += 1;
                self.deltas[item.end as usize] -= 1;
                lowest_top = lowest_top.min(top());
            } else if level == Level::banned_at(floor) {
                lowest_banned_top = lowest_banned_top.min(top());
            }
        }
        if lowest_top == NO_LIMIT {
            // A banned item that fits in the wasted room could move there, and that has been tried.
            let dominated = lowest_banned_top <= valley.lower_wall();
            return if dominated { Err(valley.with_walls()) } else { Ok(None) };
        }

        // Where nothing rests on the floor, the lowest item lies on another or reaches a wall.
        let least_waste_bytes = lowest_top.min(valley.lower_wall()) - floor;
        let per_byte = 1.0 / self.capacity_bytes as f32;
        let (mut urgent, mut num_items) = ((f32::INFINITY, start), 0);
        for section in start..end {
            num_items += self.deltas[section];
            let spare_bytes = self.capacity_bytes - floor - partial.loads[section];
            let num_options = num_items + i32::from(spare_bytes >= least_waste_bytes);
            if num_options == 0 {
                self.heuristics.failures[section] += 1.0;
                return Err(valley.with_walls());
            }
            let slack = MIN_SLACK + spare_bytes as f32 * per_byte;
            let freedom =
                slack * (num_options - 1) as f32 / (1.0 + self.heuristics.failures[section]);
            if num_items > 0 && freedom < urgent.0 {
                urgent = (freedom, section);
            }
        }
        Ok(Some(urgent))
    }
}
