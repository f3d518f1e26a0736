//! Sorting a model's layers into groups of equal size, so that one pool of blocks serves them all.

use crate::kv::Group;

#[derive(Debug)]
pub(crate) struct Grouping {
    pub(crate) groups: Vec<Group>,
    pub(crate) layers_per_group: usize,
    /// For each layer, its group and its place in that group.
    pub(crate) places: Vec<(usize, usize)>,
}

impl Grouping {
    pub(crate) fn new(layers: impl Iterator<Item = Group>) -> Self {
        let mut kinds: Vec<(Group, Vec<usize>)> = Vec::new();
        for (layer, kind) in layers.enumerate() {
            match kinds.iter_mut().find(|(known, _)| *known == kind) {
                Some((_, members)) => members.push(layer),
                None => kinds.push((kind, vec![layer])),
            }
        }
        let num_layers = kinds.iter().map(|(_, members)| members.len()).sum();

        // Fewer, larger groups mean fewer tables, but a group that is short of layers wastes the
        // rest of each block. Allow a quarter of waste, and none in what grows with the sequence.
        let is_good = |&size: &usize| {
            let padded = |members: &[usize]| members.len().next_multiple_of(size);
            let total: usize = kinds.iter().map(|(_, members)| padded(members)).sum();
            4 * total <= 5 * num_layers
                && kinds
                    .iter()
                    .all(|(kind, members)| *kind != Group::Full || padded(members) == members.len())
        };
        let largest = kinds.iter().map(|(_, members)| members.len()).max().unwrap_or(1);
        let layers_per_group = (1..=largest).rev().find(is_good).unwrap_or(1);

        let (mut groups, mut places) = (Vec::new(), vec![(0, 0); num_layers]);
        for (kind, members) in &kinds {
            for members in members.chunks(layers_per_group) {
                for (place, &layer) in members.iter().enumerate() {
                    places[layer] = (groups.len(), place);
                }
                groups.push(*kind);
            }
        }
        Self { groups, layers_per_group, places }
    }
}
