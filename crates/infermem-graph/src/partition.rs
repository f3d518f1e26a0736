//! How a list of launches is split into graphs.

/// The lengths of an executor's graphs. An eager launch, or the end of the list, cuts one short.
///
/// Small graphs first let the device start while the host updates the later ones. Large graphs cost
/// fewer calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Partition {
    /// 4, 4, 8, 16, 32, … launches with no cap, as in tinygrad.
    #[default]
    Doubling,
    /// `first`, twice that, four times that, … launches, and never more than `max`.
    Capped {
        /// The length of the first graph.
        first: usize,
        /// The greatest length.
        max: usize,
    },
    /// One graph for all the launches between two eager ones.
    Single,
}

impl Partition {
    /// The most launches in the graph with this index.
    pub(crate) fn len_of(self, graph: usize) -> usize {
        let doubled =
            |len: usize, times: usize| len.saturating_mul(1 << times.min(usize::BITS as usize - 1));
        match self {
            Self::Doubling => doubled(4, graph.saturating_sub(1)),
            Self::Capped { first, max } => doubled(first, graph).min(max),
            Self::Single => usize::MAX,
        }
    }
}
