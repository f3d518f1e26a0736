//! Blocks that are being copied out of the pool.

use std::collections::VecDeque;

use super::{BlockName, Transfer, TransferId, save::take_unsaved};
use crate::{BlockId, EntryId, Event, Foreign, KvManager, Medium, OffloadedBlock, index::Index};

/// Blocks that keep their contents until [`end_lease`](KvManager::end_lease) consumes this.
#[derive(Debug)]
#[must_use = "a lease holds its blocks until it is ended"]
pub struct Lease {
    pub(super) id: TransferId,
    pub(super) blocks: Vec<BlockId>,
    pub(super) names: Vec<BlockName>,
    /// Empty unless events are on.
    pub(super) entries: Vec<EntryId>,
}

impl Lease {
    /// The blocks to copy.
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// What each is called. The blocks of a whole sequence have no names, only their order.
    #[deprecated(note = "use `Save::prefix` and `Save::indices`, from `KvManager::begin_save`")]
    pub fn names(&self) -> &[BlockName] {
        &self.names
    }
}

impl KvManager {
    /// Leases up to `max_blocks` of the cached blocks that `tier` has not been given, oldest first.
    /// Unlike [`begin_save`](Self::begin_save), this hashes on the caller's thread, and also gives
    /// window blocks that are unlikely to be hit.
    ///
    /// Each is handed out once for each tier. Until then it can be evicted like any other, so take
    /// only what can be copied at once. There are none while a [published](Self::publish) step is
    /// still to be prepared.
    #[deprecated(note = "use `begin_save` and `finish_save`")]
    pub fn lease_unsaved(&mut self, tier: usize, max_blocks: usize) -> Option<Lease> {
        let mut transfer = Transfer::default();
        let (mut blocks, mut names, mut entries) = (Vec::new(), Vec::new(), Vec::new());
        while blocks.len() < max_blocks
            && let index = &mut self.index
            && index.unwritten.is_empty()
            && let Some(node) = index.save_queues.current(&index.tree, tier, VecDeque::pop_front)
        {
            index.save_queues.flags(node).used &= !(1 << tier);
            let listed = take_unsaved(index, tier, node, max_blocks - blocks.len(), |_, _| true);
            let places = listed.places.clone();
            let Some(save) = self.save(tier, listed, false, true) else { continue };
            let (index, digests) = (&mut self.index, save.prefix().digests());
            let end = places[places.len() - 1].0 + 1;
            for &(position, group) in &places {
                let digest = digests[digests.len() - (end - position) as usize];
                names.push(BlockName { digest, group: group as usize });
                if index.events.is_on() {
                    let run = index.tree.ancestor_reaching(node, position + 1);
                    entries.push(index.events.entry(&index.tree, run, position));
                }
            }
            let last = index.tree.ancestor_reaching(node, end);
            index.save_queues.set_digest(last, digests.last().map(|&digest| (end, digest)));
            blocks.extend_from_slice(save.blocks());
            if let Some(own) = save.id.and_then(|id| self.transfers.in_flight.remove(&id)) {
                transfer.nodes.extend(own.nodes);
                transfer.blocks.extend(own.blocks);
            }
        }
        (!blocks.is_empty()).then(|| Lease {
            id: self.transfers.insert(transfer),
            blocks,
            names,
            entries,
        })
    }

    /// False if [`begin_save`](Self::begin_save) is sure to give nothing for `tier`.
    #[inline]
    pub fn may_have_unsaved(&self, tier: usize) -> bool {
        self.index.save_queues.is_pending(tier) && self.index.unwritten.is_empty()
    }

    /// Makes every cached block due again, for a tier that has lost some. It takes time in
    /// proportion to the pool.
    pub fn mark_unsaved(&mut self, tier: usize) {
        let Index { tree, save_queues, shape, .. } = &mut self.index;
        for id in tree.runs().take_while(|_| tier < save_queues.queues.len()).collect::<Vec<_>>() {
            for group in 0..shape.groups.len() {
                let blocks = tree.blocks(id, group).iter().filter(|block| !block.is_null());
                blocks.for_each(|&block| save_queues.mark_unsaved(id, &[block], 1 << tier));
            }
        }
    }

    /// Lets a lease's blocks be reused, once nothing reads them any more.
    pub fn end_lease(&mut self, lease: Lease) -> Result<(), Foreign<Box<Lease>>> {
        let transfer =
            self.transfers.in_flight.remove(&lease.id).ok_or_else(|| Foreign(lease.into()))?;
        self.end_transfer(transfer);
        Ok(())
    }

    /// Records an [`Event::Offloaded`], with a tag for each block of `lease`, if events are on.
    #[deprecated(note = "use `log_saved`, with a save from `begin_save`")]
    pub fn log_offloaded(
        &mut self,
        medium: Medium,
        lease: &Lease,
        tags: impl Iterator<Item = u64>,
    ) {
        let block = |((&entry, name), tag): ((_, &BlockName), _)| OffloadedBlock {
            entry,
            group: name.group,
            tag,
        };
        if !lease.entries.is_empty() && self.transfers.in_flight.contains_key(&lease.id) {
            let blocks = lease.entries.iter().zip(&lease.names).zip(tags).map(block).collect();
            self.index.events.pending.push(Event::Offloaded { medium, blocks });
        }
    }

    /// Records an [`Event::Dropped`] for blocks that a store has lost, if events are on.
    pub fn log_dropped(&mut self, medium: Medium, tags: impl Iterator<Item = u64>) {
        if self.index.events.is_on() {
            self.index.log_dropped(medium, tags.collect());
        }
    }
}
