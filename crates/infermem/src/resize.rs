//! Growing and shrinking a cache while it runs.

use crate::{KvCache, ResizeError};

impl KvCache {
    /// Grows or shrinks the cache to `num_blocks`, and tells whether it has got there. No block
    /// moves, and every tensor keeps its address.
    ///
    /// Shrinking waits for the streams, evicts what is cached in the higher blocks, and gives their
    /// pages back to the device. It cannot finish while a sequence holds one of those blocks, or a
    /// graph or a clone holds a buffer from [`tensors`](Self::tensors): call it again in each
    /// step, after the releases and before the reservations, which would reuse those blocks. Take
    /// the tensors anew after any call, since their length changes. To keep what is evicted in host
    /// memory, [`flush`](Self::flush) first.
    ///
    /// ```
    /// use infermem::{DType, Device, KvCache, KvLayout};
    ///
    /// let layout = KvLayout::new(2, 8, 128, DType::BF16);
    /// let mut cache = KvCache::builder(&Device::host(), layout).num_blocks(64).resizable(4096).build()?;
    /// assert!(cache.resize(cache.layout().num_blocks_in(64 << 20)?)?);
    /// assert_eq!(cache.num_blocks(), 511);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn resize(&mut self, num_blocks: usize) -> Result<bool, ResizeError> {
        let max_blocks = self.max_blocks.ok_or(ResizeError::Fixed)?;
        let out_of_range = || ResizeError::OutOfRange { num_blocks, max_blocks };
        if num_blocks > max_blocks {
            return Err(out_of_range());
        }

        let old_ids = self.num_storage_blocks();
        if num_blocks < old_ids {
            // Blocks that are released already may still be in use by a step under way.
            self.shards.iter().try_for_each(|shard| shard.stream.synchronize())?;
        } else if let Err(error) =
            self.shards.iter_mut().try_for_each(|shard| shard.map(num_blocks + 1))
        {
            self.unmap(old_ids);
            return Err(error.into());
        }
        self.manager.resize(num_blocks).map_err(|_| out_of_range())?;

        let num_ids = self.num_storage_blocks();
        self.shards.iter_mut().try_for_each(|shard| shard.expose(num_ids))?;
        if let Some(worker) = &mut self.worker {
            for (rank, shard) in self.shards.iter().enumerate() {
                let outcome = worker.set_buffers(rank, shard.buffers());
                debug_assert!(outcome.is_ok(), "only the buffers' lengths have changed");
            }
        }
        Ok(self.unmap(num_ids) && num_ids == num_blocks + 1)
    }

    /// Tells whether every shard gave back all its memory beyond `num_ids` blocks.
    fn unmap(&mut self, num_ids: usize) -> bool {
        self.shards.iter_mut().map(|shard| shard.unmap(num_ids)).filter(|done| !done).count() == 0
    }
}
