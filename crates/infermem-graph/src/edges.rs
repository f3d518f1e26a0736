//! Which nodes of a graph wait for which, from the bytes that they read and write.
//!
//! Nodes overlap only within a window: the first node of each later window waits for all before it,
//! and all after it wait for that node. So finding a node's edges, and checking a rebound buffer
//! against the nodes that may run beside it, cost the same in a graph of any size.

use crate::Launch;

const WINDOW_NODES: usize = 256;

/// A set of the nodes of one window.
#[derive(Clone, Copy, Debug, Default)]
struct NodeSet([u64; WINDOW_NODES / 64]);

impl NodeSet {
    fn contains(&self, node: usize) -> bool {
        self.0[node / 64] >> (node % 64) & 1 == 1
    }

    fn insert(&mut self, node: usize) {
        self.0[node / 64] |= 1 << (node % 64);
    }

    fn insert_all(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(word, other)| *word |= other);
    }
}

/// The positions of the bits that are set, in rising order.
#[inline]
pub(crate) fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(position)
    })
}

/// The launches that may run at the same time as one launch.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Unordered {
    window_start: usize,
    nodes: NodeSet,
}

impl Unordered {
    /// Their indices in the recorded list.
    #[inline]
    pub(crate) fn launches(&self) -> impl Iterator<Item = usize> {
        let starts = (self.window_start..).step_by(64);
        starts.zip(self.nodes.0).flat_map(|(start, word)| ones(word).map(move |bit| start + bit))
    }
}

/// The order among the nodes of one graph.
///
/// Two nodes are ordered, directly or through others, if one writes a byte that the other reads or
/// writes. No edge is implied by other edges.
#[derive(Clone, Debug)]
pub struct Edges {
    /// Where each node's part of `sources` starts, and then the end.
    starts: Vec<usize>,
    sources: Vec<usize>,
}

impl Edges {
    /// The earlier nodes that `node` waits for directly.
    ///
    /// # Panics
    ///
    /// If the graph has no such node.
    pub fn before(&self, node: usize) -> &[usize] {
        &self.sources[self.starts[node]..self.starts[node + 1]]
    }

    /// The edges of a graph, and what they leave unordered for each node.
    pub(crate) fn new<K>(
        first_launch: usize,
        launches: &[Launch<K>],
        in_order: bool,
    ) -> (Self, Vec<Unordered>) {
        let mut edges = Self { starts: vec![0], sources: Vec::new() };
        let mut unordered = Vec::with_capacity(launches.len());
        // For each node of the window so far, those that end before it starts.
        let mut ancestors: Vec<NodeSet> = Vec::new();
        for (start, window) in (0..).step_by(WINDOW_NODES).zip(launches.chunks(WINDOW_NODES)) {
            let mut awaited = NodeSet::default();
            ancestors.iter().for_each(|set| awaited.insert_all(set));
            let ends = (0..ancestors.len()).filter(|&node| !awaited.contains(node));
            edges.sources.extend(ends.map(|node| start - WINDOW_NODES + node));
            ancestors.clear();

            let window_start = first_launch + start;
            for (node, launch) in window.iter().enumerate() {
                let (mut before, mut beside) = (NodeSet::default(), NodeSet::default());
                // Latest first, so that what an edge implies is known before it is looked at.
                for earlier in (0..node).rev() {
                    let conflicts = |arg| window[earlier].conflict_with(arg).is_some();
                    if before.contains(earlier) {
                        continue;
                    } else if in_order
                        || (start > 0 && earlier == 0)
                        || launch.args.iter().any(conflicts)
                    {
                        edges.sources.push(start + earlier);
                        before.insert(earlier);
                        before.insert_all(&ancestors[earlier]);
                    } else {
                        beside.insert(earlier);
                        let Unordered { nodes, .. } = &mut unordered[start + earlier];
                        nodes.insert(node);
                    }
                }
                edges.starts.push(edges.sources.len());
                ancestors.push(before);
                unordered.push(Unordered { window_start, nodes: beside });
            }
        }
        (edges, unordered)
    }
}
