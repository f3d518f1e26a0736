//! The items that a greedy pass has yet to place.

use std::ops::Range;

use super::problem::Problem;

/// A query that has an answer stops looking for a better one after this many nodes, which keeps
/// it logarithmic on any input.
const MAX_VISITS: u32 = 64;

/// What a subtree holds.
#[derive(Clone, Copy, PartialEq)]
struct Node {
    /// The rank of its first item in the order.
    rank: u32,
    /// That item's end.
    end: u32,
    /// The earliest end of any of its items.
    min_end: u32,
}

impl Node {
    const EMPTY: Self = Self { rank: u32::MAX, end: u32::MAX, min_end: u32::MAX };

    fn join(self, other: Self) -> Self {
        let first = if self.rank < other.rank { self } else { other };
        Self { min_end: self.min_end.min(other.min_end), ..first }
    }
}

/// A tournament tree whose leaves are the items, by start.
pub(super) struct Unplaced<'a> {
    problem: &'a Problem,
    order: &'a [u32],
    nodes: Vec<Node>,
    /// The nodes that queries have read.
    pub num_visits: u64,
}

impl<'a> Unplaced<'a> {
    pub fn new(problem: &'a Problem, order: &'a [u32]) -> Self {
        let len = order.len();
        let mut nodes = vec![Node::EMPTY; 2 * len];
        for (rank, &index) in (0..).zip(order) {
            let end = problem.items[index as usize].end;
            nodes[len + index as usize] = Node { rank, end, min_end: end };
        }
        for node in (1..len).rev() {
            nodes[node] = nodes[2 * node].join(nodes[2 * node + 1]);
        }
        Self { problem, order, nodes, num_visits: 0 }
    }

    /// Removes an item that lies within `sections`, as early in the order as can be found.
    pub fn take_within(&mut self, sections: Range<usize>) -> Option<usize> {
        let len = self.order.len();
        let items = self.problem.starting_in(sections.clone());
        let mut query = Query { end: sections.end as u32, rank: u32::MAX, visits: 0 };
        let (mut left, mut right) = (len + items.start, len + items.end);
        while left < right {
            if left % 2 == 1 {
                query.visit(&self.nodes, left);
            }
            if right % 2 == 1 {
                query.visit(&self.nodes, right - 1);
            }
            (left, right) = (left.div_ceil(2), right / 2);
        }
        self.num_visits += u64::from(query.visits);

        let index = *self.order.get(query.rank as usize)? as usize;
        let mut node = len + index;
        self.nodes[node] = Node::EMPTY;
        while node > 1 {
            node /= 2;
            let joined = self.nodes[2 * node].join(self.nodes[2 * node + 1]);
            if std::mem::replace(&mut self.nodes[node], joined) == joined {
                break;
            }
        }
        Some(index)
    }
}

struct Query {
    end: u32,
    /// The best answer so far.
    rank: u32,
    visits: u32,
}

impl Query {
    fn visit(&mut self, nodes: &[Node], index: usize) {
        let node = nodes[index];
        self.visits += 1;
        if node.min_end > self.end || node.rank >= self.rank {
            return;
        }
        if node.end <= self.end {
            self.rank = node.rank;
        } else if self.visits < MAX_VISITS || self.rank == u32::MAX {
            let first = 2 * index + usize::from(nodes[2 * index + 1].rank == node.rank);
            self.visit(nodes, first);
            self.visit(nodes, first ^ 1);
        }
    }
}
