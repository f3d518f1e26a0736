//! Decides by depth-first search whether the items fit in a given capacity.
//!
//! If they fit at all, they fit with each one resting on the ground or on another, so the search
//! builds only such packings, from the bottom up. At each step it takes the section with the
//! fewest options, the least spare room and the most failures so far, and either rests an item on
//! it or bans that item from resting there. A dead end names the sections that cause it, and the
//! search jumps back over the moves that did not touch them.

mod choose;
mod partial;

use choose::{Chooser, Conflict, Move};
use partial::{Partial, Segment};

use super::problem::{Packing, Problem};

/// A search that has this many changes to undo gives up, which bounds its memory.
const MAX_CHANGES: usize = 1 << 22;

const WORK_PER_CHANGE: u64 = 2;

/// What steers a search.
pub(super) struct Heuristics {
    /// For each item. The lowest is tried first.
    pub ranks: Vec<u32>,
    /// For each section, the dead ends that it has caused. The search adds to them.
    pub failures: Vec<f32>,
}

/// When a search gives up.
pub(super) struct Limits {
    pub dead_ends: u64,
    pub work: u64,
}

pub(super) enum Outcome {
    Fits(Packing),
    Impossible,
    GaveUp,
}

enum Decision {
    Placed(usize),
    /// The item was placed here before, and that ended in this conflict.
    Banned(usize, Conflict),
    Filled(Segment),
}

/// The work of a move, apart from what the chooser counts.
pub(super) fn work_per_move(problem: &Problem) -> u64 {
    (32 + problem.items.len() / 2 + 2 * problem.loads.len()) as u64
}

/// Returns the work done too. `capacity_bytes` is at least the largest load.
pub(super) fn fit(
    problem: &Problem,
    capacity_bytes: u64,
    heuristics: &mut Heuristics,
    mut limits: Limits,
) -> (Outcome, u64) {
    let mut partial = Partial::new(problem);
    let mut chooser = Chooser::new(&partial, capacity_bytes, heuristics);
    let mut decisions = Vec::new();
    while partial.num_unplaced > 0 {
        let mark = partial.mark();
        if chooser.work >= limits.work || limits.dead_ends == 0 || mark > MAX_CHANGES {
            return (Outcome::GaveUp, chooser.work);
        }
        match chooser.next_move(&partial) {
            Ok(Move::Place(index)) => {
                partial.place(index);
                decisions.push((mark, Decision::Placed(index)));
            }
            Ok(Move::Fill(segment)) => {
                partial.fill(&segment);
                decisions.push((mark, Decision::Filled(segment)));
            }
            Err(conflict) => {
                limits.dead_ends -= 1;
                if !jump_back(&mut partial, &mut decisions, conflict) {
                    return (Outcome::Impossible, chooser.work);
                }
            }
        }
        chooser.work +=
            work_per_move(problem) + WORK_PER_CHANGE * partial.mark().abs_diff(mark) as u64;
    }
    (Outcome::Fits(partial.into_packing()), chooser.work)
}

/// Turns the latest placement that bears on the conflict into a ban. False if there is none.
fn jump_back(
    partial: &mut Partial,
    decisions: &mut Vec<(usize, Decision)>,
    mut conflict: Conflict,
) -> bool {
    let items = &partial.problem.items;
    while let Some((mark, decision)) = decisions.pop() {
        partial.undo(mark);
        let (changed, reason) = match &decision {
            Decision::Placed(index) => (items[*index].sections(), items[*index].sections()),
            Decision::Banned(index, reason) => (items[*index].sections(), reason.clone()),
            Decision::Filled(segment) => (segment.sections.clone(), segment.with_walls()),
        };
        if changed.start >= conflict.end || changed.end <= conflict.start {
            continue;
        }
        conflict = conflict.start.min(reason.start)..conflict.end.max(reason.end);
        if let Decision::Placed(index) = decision {
            partial.ban(index);
            decisions.push((mark, Decision::Banned(index, conflict)));
            return true;
        }
    }
    false
}
