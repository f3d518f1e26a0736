//! The idle leaves, in the orders that eviction and expiry need.
//!
//! The policy sorts leaves into classes, and values a class by its age. So the next victim is the
//! oldest or the youngest leaf of some class, and each class has a heap from either end. The policy
//! is asked only about the tops of those heaps.

use std::time::Duration;

use super::{EvictionPolicy, heap::Heap};
use crate::index::{EvictionState, NodeId, Tree};

/// Ranking the classes for every block would cost more than the rest of a decode step, and values
/// change little in this time.
const STALE_MICROS: u64 = 500_000;
/// A heap key is a level above a tick.
const TICK_BITS: u32 = 55;
const TICK_MASK: u64 = (1 << TICK_BITS) - 1;

#[derive(Clone, Copy, Debug)]
struct Queued {
    class: u8,
    expires: bool,
}

/// A class is queued from both ends, since its value may rise with age before it falls: a person
/// takes a while to reply.
#[derive(Clone, Debug, Default)]
struct Class {
    oldest: Heap,
    youngest: Heap,
}

#[derive(Debug, Default)]
pub(crate) struct LeafQueue {
    classes: Vec<Class>,
    len: usize,
    expiring: Heap,
    /// By node.
    queued: Vec<Option<Queued>>,
    oldest_places: Vec<u32>,
    youngest_places: Vec<u32>,
    expiring_places: Vec<u32>,
    /// The newest leaf and its key, which are not in its class yet. Eviction mostly goes on with the parent of the
    /// run that it has just taken, and that run then never has to enter the heaps.
    newest: Option<(NodeId, u64)>,
    /// The last choice, which stands until the queue changes or the choice grows stale.
    victim: Option<NodeId>,
    chosen_micros: u64,
}

impl LeafQueue {
    pub(crate) fn new(num_nodes: usize) -> Self {
        Self {
            queued: Vec::with_capacity(num_nodes),
            oldest_places: Vec::with_capacity(num_nodes),
            youngest_places: Vec::with_capacity(num_nodes),
            expiring_places: Vec::with_capacity(num_nodes),
            ..Self::default()
        }
    }

    #[inline]
    pub(crate) fn contains(&self, node: NodeId) -> bool {
        matches!(self.queued.get(node.index()), Some(Some(_)))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Queues a leaf, unless it is queued already. Only one with no children at all `may_expire`.
    pub(crate) fn insert(&mut self, node: NodeId, eviction: &EvictionState, may_expire: bool) {
        if self.contains(node) {
            return;
        }
        if self.queued.len() <= node.index() {
            self.queued.resize(node.index() + 1, None);
            for places in
                [&mut self.oldest_places, &mut self.youngest_places, &mut self.expiring_places]
            {
                places.resize(node.index() + 1, 0);
            }
        }
        let queued = Queued {
            class: eviction.mark.class,
            expires: may_expire && eviction.highest.expires_micros < u64::MAX,
        };
        if queued.expires {
            self.expiring.insert(eviction.highest.expires_micros, node, &mut self.expiring_places);
        }
        self.rank_newest();
        self.newest = Some((node, u64::from(eviction.highest.level) << TICK_BITS | eviction.tick));
        self.queued[node.index()] = Some(queued);
        self.len += 1;
        self.victim = None;
    }

    fn rank_newest(&mut self) {
        let Some((node, key)) = self.newest.take() else { return };
        let class = usize::from(self.queued[node.index()].map_or(0, |queued| queued.class));
        if self.classes.len() <= class {
            self.classes.resize_with(class + 1, Class::default);
        }
        self.classes[class].oldest.insert(key, node, &mut self.oldest_places);
        self.classes[class].youngest.insert(key ^ TICK_MASK, node, &mut self.youngest_places);
    }

    /// Takes a node out of the queue, if it is there.
    #[inline]
    pub(crate) fn remove(&mut self, node: NodeId) {
        let Some(queued) = self.queued.get_mut(node.index()).and_then(Option::take) else {
            return;
        };
        self.len -= 1;
        if self.newest.take_if(|(newest, _)| *newest == node).is_none() {
            let class = &mut self.classes[usize::from(queued.class)];
            class.oldest.remove(node, &mut self.oldest_places);
            class.youngest.remove(node, &mut self.youngest_places);
        }
        if queued.expires {
            self.expiring.remove(node, &mut self.expiring_places);
        }
        self.victim = None;
    }

    /// Makes `node`, which the policy cannot tell from the last victim, the next one.
    #[inline]
    pub(crate) fn continue_with(&mut self, node: NodeId) {
        self.victim = Some(node);
    }

    pub(crate) fn expired(&self, now_micros: u64) -> Option<NodeId> {
        self.expiring.first().filter(|(expires, _)| *expires <= now_micros).map(|(_, node)| node)
    }

    /// The leaf to evict from next.
    #[inline]
    pub(crate) fn victim(
        &mut self,
        tree: &Tree,
        policy: &dyn EvictionPolicy,
        now_micros: u64,
    ) -> Option<NodeId> {
        if self.victim.is_none() || now_micros - self.chosen_micros > STALE_MICROS {
            self.chosen_micros = now_micros;
            self.rank_newest();
            let ends = self
                .classes
                .iter()
                .flat_map(|class| [class.oldest.first(), class.youngest.first()]);
            let ranked = ends.flatten().map(|(_, node)| {
                let eviction = &tree[node].eviction;
                let age =
                    Duration::from_micros(now_micros.saturating_sub(eviction.released_micros));
                (
                    eviction.highest.level,
                    policy.value(eviction.mark.class, age),
                    eviction.tick,
                    node,
                )
            });
            let least =
                ranked.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)).then(a.2.cmp(&b.2)));
            self.victim = least.map(|(.., node)| node);
        }
        self.victim
    }
}
