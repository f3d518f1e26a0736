//! Losing all memory at once, and switching to other weights.

use super::{Engine, Kind};
use crate::{BlockId, tests::simulation::Tiers};

impl Engine {
    /// Overwrites the device and host memory, as when a worker dies, and tells the manager.
    pub(super) fn lose_memory(&mut self) {
        self.memory.wait_for_all();
        self.copy_all();
        for block in (1..self.kv.num_storage_blocks() as u32).map(BlockId) {
            self.memory.block_after(0, block).fill((usize::MAX, 2));
        }
        self.transfers.host.values_mut().for_each(|slots| slots.fill((usize::MAX, 2)));
        self.kv.invalidate_all();
        self.see("lost memory", true);
        let is_loading = self.transfers.flights.iter().any(|it| matches!(it.kind, Kind::Load(..)));
        self.see("lost memory during a load", is_loading);
    }

    /// Goes on with one of two sets of weights, which may be the same as now.
    pub(super) fn switch_weights(&mut self) {
        self.release_everything();
        self.offload_now();
        let weights = self.rng.u32(..2);
        self.kv.switch_weights(weights).unwrap();
        let transfers = &mut self.transfers;
        transfers.num_resets += 1;
        transfers.from_before_switch = transfers.host.keys().copied().collect();
        // A block's name does not tell its weights, so each set needs stores of its own.
        transfers.parked.clear();
        self.tiers = Tiers::new(self.tiers.len());
        self.past.iter_mut().chain(&mut transfers.old).for_each(|it| it.weights = weights);
    }
}
