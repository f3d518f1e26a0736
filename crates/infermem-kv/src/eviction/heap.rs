//! A binary min-heap of nodes from which any node can be removed.

use crate::index::NodeId;

/// `places[node]` is the node's position in the heap. It is kept outside, so that heaps with no
/// node in common can share one array.
#[derive(Clone, Debug, Default)]
pub(super) struct Heap {
    items: Vec<(u64, NodeId)>,
}

impl Heap {
    #[inline]
    pub(super) fn first(&self) -> Option<(u64, NodeId)> {
        self.items.first().copied()
    }

    pub(super) fn insert(&mut self, key: u64, node: NodeId, places: &mut [u32]) {
        self.items.push((key, node));
        self.sift(self.items.len() - 1, places);
    }

    pub(super) fn remove(&mut self, node: NodeId, places: &mut [u32]) {
        let place = places[node.index()] as usize;
        self.items.swap_remove(place);
        if place < self.items.len() {
            self.sift(place, places);
        }
    }

    /// Moves the item at `place` up or down to where it belongs.
    fn sift(&mut self, mut place: usize, places: &mut [u32]) {
        let items = &mut self.items[..];
        let item = items[place];
        loop {
            let (parent, left) = (place.saturating_sub(1) / 2, 2 * place + 1);
            let least =
                left + usize::from(left + 1 < items.len() && items[left + 1].0 < items[left].0);
            let next = if place > 0 && item.0 < items[parent].0 {
                parent
            } else if least < items.len() && items[least].0 < item.0 {
                least
            } else {
                break;
            };
            items[place] = items[next];
            places[items[place].1.index()] = place as u32;
            place = next;
        }
        items[place] = item;
        places[item.1.index()] = place as u32;
    }
}
