//! Pinned memory for blocks that are off the device.

use std::fmt;
use std::sync::{Arc, Mutex};

use infermem_device::{Buffer, DType, Device};
use infermem_pool::{BlockSpec, MemoryPool, PublicBlock};

use crate::{Error, Result, lock};

/// A fixed number of equal blocks of one device's pinned memory. Clones are the same pool.
#[derive(Clone, Debug)]
pub struct BlockPool {
    pool: Arc<Mutex<MemoryPool>>,
    device: Device,
    block_bytes: usize,
    num_blocks: usize,
}

impl BlockPool {
    /// Allocates all the blocks, in [large slabs](MemoryPool::pinned).
    pub fn new(device: &Device, block_bytes: usize, num_blocks: usize) -> Result<Self> {
        let mut pool = MemoryPool::pinned(device, BlockSpec::new(block_bytes, DType::U8));
        pool.allocate_public_blocks(num_blocks)?;
        Ok(Self {
            pool: Arc::new(Mutex::new(pool)),
            device: device.clone(),
            block_bytes,
            num_blocks,
        })
    }

    /// The device that copies to and from its blocks.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The size of each block.
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    /// Takes a block, which holds its last user's bytes.
    pub fn take(&self) -> Result<Block> {
        let mut pool = lock(&self.pool);
        let block = pool.pop_public_block().map_err(|_| self.shortage(1, 0))?;
        Ok(Block(Arc::new(PooledBlock { block: Some(block), pool: Arc::clone(&self.pool) })))
    }

    /// Takes `count` blocks, or none.
    pub fn take_many(&self, count: usize) -> Result<Vec<Block>> {
        let blocks = Vec::from_iter((0..count).map_while(|_| self.take().ok()));
        if blocks.len() < count { Err(self.shortage(count, blocks.len())) } else { Ok(blocks) }
    }

    fn shortage(&self, needed_blocks: usize, free_blocks: usize) -> Error {
        Error::OutOfBlocks { needed_blocks, free_blocks, num_blocks: self.num_blocks }
    }
}

/// The bytes of one block. Clones share them, and the last gives them back to their pool.
///
/// Write a block only before sharing it: a store may keep the very block that it was given.
#[derive(Clone)]
pub struct Block(Arc<PooledBlock>);

struct PooledBlock {
    /// Present until it is dropped.
    block: Option<PublicBlock>,
    pool: Arc<Mutex<MemoryPool>>,
}

impl Drop for PooledBlock {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            let outcome = lock(&self.pool).free_public_block(block);
            debug_assert!(outcome.is_ok(), "a block goes back to the pool that it came from");
        }
    }
}

impl Block {
    /// Its memory, for a store that copies from it by other means than [`read`](Self::read).
    pub fn buffer(&self) -> &Buffer {
        self.0.block.as_ref().expect("only dropping takes the block").payload()
    }

    /// Its size.
    pub fn len_bytes(&self) -> usize {
        self.buffer().len_bytes()
    }

    /// Lends its bytes to `work`.
    pub fn read<R>(&self, work: impl FnOnce(&[u8]) -> R) -> Result<R> {
        Ok(self.buffer().map(work)?)
    }

    /// Lends its bytes to `work`, to fill them.
    pub fn write<R>(&self, work: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        Ok(self.buffer().map_mut(work)?)
    }

    /// A copy in another device's pinned memory, which is all the device can read.
    pub(crate) fn copy_into(&self, pool: &BlockPool) -> Result<Self> {
        let (bytes, copy) = (self.read(<[u8]>::to_vec)?, pool.take()?);
        copy.write(|copy| copy.copy_from_slice(&bytes)).map(|()| copy)
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("len_bytes", &self.len_bytes()).finish_non_exhaustive()
    }
}
