//! Starting anew, when the weights change or a worker dies.

use infermem_kv::{KvError, KvManager};

use super::{TieredManager, TransferKind, identity};
use crate::plan::Task;
use crate::{SetupError, TransferError};

impl TieredManager {
    /// Forgets everything cached, as is needed when the model's weights change. See
    /// [`KvManager::reset`].
    ///
    /// Host and disk tiers are emptied, of other models' blocks too, and the next flush tells if one
    /// could not be. The old fingerprint no longer describes the weights, so from now on blocks are
    /// stored under one that no other cache has, and hand-off is an error. To go on sharing, use
    /// [`reset_to`](Self::reset_to).
    pub fn reset(&mut self) -> Result<(), KvError> {
        self.empty(|kv| kv.reset().and_then(|()| kv.switch_weights(0)))?;
        self.config.fingerprint = None;
        self.namespace = identity::namespace(&self.config);
        self.namespaces = vec![self.namespace];
        for store in 0..self.config.stores.len() {
            self.table.start(TransferKind::Clear { store }, Task::Clear { store });
        }
        Ok(())
    }

    /// Forgets what is on the device, and goes on with the weights of another
    /// [fingerprint](crate::TierConfig::fingerprint). The tiers keep what they have under each,
    /// so [`offload_idle`](Self::offload_idle) first if the old weights may come back.
    pub fn reset_to(&mut self, fingerprint: &[u8]) -> Result<(), TransferError> {
        if fingerprint.is_empty() {
            return Err(TransferError::NoFingerprint);
        }
        let config = self.config.clone().fingerprint(fingerprint);
        let namespace = identity::namespace(&config);
        let known = self.namespaces.iter().position(|&other| other == namespace);
        let number = known.unwrap_or(self.namespaces.len()) as u32;
        self.empty(|kv| kv.switch_weights(number))?;
        self.namespaces.extend(known.is_none().then_some(namespace));
        (self.config, self.namespace) = (config, namespace);
        Ok(())
    }

    fn empty(
        &mut self,
        reset: impl FnOnce(&mut KvManager) -> Result<(), KvError>,
    ) -> Result<(), KvError> {
        reset(&mut self.kv).inspect_err(|_| self.cancel_backlogs(0))?;
        // The only exports left were copied but never collected. They hold no block.
        self.handoffs.clear();
        self.forget_dropped();
        Ok(())
    }

    /// Carries on with a new worker for `rank`, once the old one's process has ended. Send the new
    /// worker the next plan first, and no earlier one.
    ///
    /// The old worker's memory is gone, so every block on the device and in host memory is
    /// [invalidated](KvManager::invalidate_all): release each running sequence, or truncate it to 0.
    /// Every transfer fails, and frees its blocks once the other ranks have reported it. The stores
    /// keep what they have.
    pub fn replace_worker(&mut self, rank: usize) -> Result<(), SetupError> {
        if rank >= self.config.num_ranks {
            return Err(SetupError::WrongRank { rank, expected: 0..self.config.num_ranks });
        }
        tracing::warn!(rank, "a worker is replaced, and all that was cached in memory is lost");
        self.kv.invalidate_all();
        self.handoffs.cancel_held(&mut self.kv);
        self.workers.replace(rank, self.table.num_plans);
        for (id, kind, outcome) in self.table.lose_rank(rank) {
            self.end(id, kind, outcome);
        }
        Ok(())
    }
}
