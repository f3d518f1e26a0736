//! Copies to host memory, and saves of whole prefixes.

use super::{Engine, Kind, Request};
use crate::transfer::{BlockName, Offload, Save};
use crate::{BlockId, Medium};

impl Engine {
    pub(super) fn offload(&mut self) {
        let max_blocks = self.rng.usize(1..40);
        let offload = match self.rng.u8(..4) {
            0 => self.kv.begin_full_offload(max_blocks),
            1 if let Some(waiting) = self.transfers.waiting.first() => {
                self.kv.begin_offload_for(&waiting.sequence, max_blocks).unwrap()
            }
            _ => self.kv.begin_offload(max_blocks),
        };
        offload.into_iter().for_each(|offload| self.take_off(Kind::Offload(offload)));
    }

    /// Copies idle blocks and evicts some at once, so that prompts are often split between the two.
    pub(super) fn push_to_host(&mut self) {
        self.offload_now();
        self.kv.evict_idle(self.rng.usize(..self.kv.num_blocks()));
    }

    pub(super) fn offload_now(&mut self) {
        if let Some(offload) = self.kv.begin_full_offload(usize::MAX) {
            self.take_off(Kind::Offload(offload));
            self.land(self.transfers.flights.len() - 1);
        }
    }

    /// Notes the modes in which a load reads these blocks of host memory.
    pub(super) fn see_host_hit(&mut self, request: &Request, blocks: &[usize]) {
        let shape = &self.kv.index.shape;
        let is_old = |block| self.transfers.from_before_switch.contains(block);
        for (case, has_happened) in [
            ("host hit", true),
            ("host hit across a switch", blocks.iter().any(is_old)),
            ("host hit with append-only tables", self.append_only),
            ("host hit with draft layers", shape.draft_depth > 0),
            ("host hit with media", !request.media.is_empty()),
            ("host hit with windows or states", shape.is_hybrid()),
        ] {
            self.see(case, has_happened && !blocks.is_empty());
        }
    }

    pub(super) fn copy_to_host(&mut self, fence: usize, blocks: Vec<(BlockId, usize)>) {
        for (block, host_block) in blocks {
            self.transfers.from_before_switch.remove(&host_block);
            self.transfers.host.insert(host_block, self.memory.block_after(fence, block).to_vec());
        }
    }

    pub(super) fn finish_offload(&mut self, offload: Offload) {
        let mut is_copied = Vec::new();
        for (_, host_block) in offload.blocks() {
            is_copied.push(self.rng.u8(..32) > 0);
            if is_copied.last() == Some(&false) {
                self.transfers.host.remove(&host_block);
            }
        }
        self.kv.finish_offload(offload, |at| is_copied[at]).unwrap();
    }

    pub(super) fn save_prefix(&mut self, tier: usize) -> bool {
        if self.rng.u8(..16) == 0 {
            self.kv.check_all(tier);
        }
        let (max_blocks, may_have) = (self.rng.usize(1..24), self.kv.may_have_unsaved(tier));
        let Some(save) = self.kv.begin_save(tier, max_blocks) else { return false };
        assert!(may_have && (save.is_check() || save.blocks().len() <= max_blocks));
        self.take_off(Kind::Prefix(save, tier));
        true
    }

    pub(super) fn finish_prefix(&mut self, save: Save, tier: usize) {
        let names = names(&save, self.kv.groups().len());
        let is_due = Vec::from_iter(names.iter().map(|&name| !self.tiers.is_in(tier, name)));
        self.see("repair", save.is_check() && is_due.contains(&true));
        self.kv.log_saved(Medium::Disk, &save, |at| (!is_due[at]).then_some(at as u64));
        let digest = save.prefix().digests().last().copied().filter(|_| self.rng.bool());
        self.kv.finish_save(save, |at| is_due[at], digest).unwrap();
    }
}

pub(super) fn names(save: &Save, num_groups: usize) -> Vec<BlockName> {
    let name = |&index: &u32| BlockName {
        digest: save.prefix().digests()[index as usize / num_groups],
        group: index as usize % num_groups,
    };
    save.indices().iter().map(name).collect()
}
