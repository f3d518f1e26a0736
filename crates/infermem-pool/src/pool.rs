//! The pool, after ColossalAI's Elixir.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use infermem_device::{DType, Device};

use crate::block::NO_POOL;
use crate::{BlockSpec, Error, ForeignBlock, PrivateBlock, PublicBlock, Result};

#[derive(Debug, Default)]
struct PrivateBlocks {
    left: Vec<PrivateBlock>,
    num_allocated: usize,
}

/// The public and private blocks of one device. The [crate page](crate) has an example.
///
/// A call that fails changes nothing. Blocks that are out stay valid if the pool is dropped.
#[derive(Debug)]
pub struct MemoryPool {
    device: Device,
    is_pinned: bool,
    number: u64,
    public_spec: BlockSpec,
    num_public: usize,
    free: Vec<PublicBlock>,
    /// Blocks that were freed while something else still held their payload.
    pending: Vec<PublicBlock>,
    private: HashMap<BlockSpec, PrivateBlocks>,
}

impl MemoryPool {
    /// An empty pool whose public blocks will hold 1,024 `f32`.
    pub fn new(device: &Device) -> Self {
        Self::with_public_spec(device, BlockSpec::new(1024, DType::F32))
    }

    /// An empty pool whose public blocks will be of `public_spec`.
    pub fn with_public_spec(device: &Device, public_spec: BlockSpec) -> Self {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(NO_POOL + 1);
        Self {
            device: device.clone(),
            is_pinned: false,
            number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed),
            public_spec,
            num_public: 0,
            free: Vec::new(),
            pending: Vec::new(),
            private: HashMap::new(),
        }
    }

    /// An empty pool whose blocks will be [pinned](Device::alloc_pinned) host memory for `device`.
    ///
    /// More than 32 public blocks are cut from slabs of about 1 GiB, the last of which is only as
    /// large as it must be. Work on one block never waits for work on another.
    pub fn pinned(device: &Device, public_spec: BlockSpec) -> Self {
        Self { is_pinned: true, ..Self::with_public_spec(device, public_spec) }
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The spec of every public block.
    pub fn public_spec(&self) -> BlockSpec {
        self.public_spec
    }

    /// Allocates the public blocks: all of them or none, and only once.
    pub fn allocate_public_blocks(&mut self, num_blocks: usize) -> Result<()> {
        if self.num_public > 0 {
            return Err(Error::AlreadyAllocated { num_blocks: self.num_public });
        }
        let spec = self.public_spec;
        self.check_fit(spec, spec.times(num_blocks, spec.padded_bytes()?)?)?;
        self.free =
            PublicBlock::all_in_pool(&self.device, spec, self.is_pinned, self.number, num_blocks)?;
        self.free.reverse();
        self.pending.reserve_exact(num_blocks);
        self.num_public = num_blocks;
        Ok(())
    }

    /// Takes the public block that was freed last, in constant time.
    ///
    /// Only when none is free does it look through the [pending](Self::public_pending_count) ones.
    #[inline]
    pub fn pop_public_block(&mut self) -> Result<PublicBlock> {
        match self.free.pop() {
            Some(block) => Ok(block),
            None => self.pop_pending(),
        }
    }

    /// Gives a public block back, in constant time. Another pool's block comes back in the error.
    ///
    /// It is safe to free a block with work still queued on it: while queued work, a graph or any
    /// other handle shares its payload, the block is pending, and is not given out again.
    #[inline]
    pub fn free_public_block(&mut self, block: PublicBlock) -> Result<(), ForeignBlock> {
        if block.pool() != self.number {
            return Err(ForeignBlock(block));
        }
        if block.payload().is_unique() {
            self.free.push(block);
        } else {
            self.pending.push(block);
        }
        Ok(())
    }

    /// Makes free the pending blocks that nothing shares any more, and returns how many they were.
    pub fn reclaim(&mut self) -> usize {
        let num_free = self.free.len();
        self.free.extend(self.pending.extract_if(.., |block| block.payload().is_unique()));
        self.free.len() - num_free
    }

    /// The number of public blocks that are out.
    pub fn public_used_count(&self) -> usize {
        self.num_public - self.free.len() - self.pending.len()
    }

    /// The number of public blocks that are ready to be popped.
    pub fn public_free_count(&self) -> usize {
        self.free.len()
    }

    /// The number of public blocks that were shared when freed, and have not been reclaimed.
    pub fn public_pending_count(&self) -> usize {
        self.pending.len()
    }

    /// The [ids](PublicBlock::id) of the public blocks that are out, in rising order.
    pub fn public_used_blocks(&self) -> Vec<usize> {
        let mut is_out = vec![true; self.num_public];
        self.free.iter().chain(&self.pending).for_each(|block| is_out[block.id()] = false);
        (0..self.num_public).filter(|&id| is_out[id]).collect()
    }

    /// The [ids](PublicBlock::id) of the free public blocks, in the order they would be popped.
    pub fn public_free_blocks(&self) -> Vec<usize> {
        self.free.iter().rev().map(PublicBlock::id).collect()
    }

    /// Allocates one private block for each spec: all of them or none. Later calls add more.
    pub fn allocate_private_blocks(
        &mut self,
        specs: impl IntoIterator<Item = BlockSpec>,
    ) -> Result<()> {
        let specs = Vec::from_iter(specs);
        // One block needs no check here: the device itself refuses a size that can never fit.
        if let [_, .., last] = specs[..] {
            let add = |sum: usize, spec: &BlockSpec| Ok(sum.saturating_add(spec.padded_bytes()?));
            self.check_fit(last, specs.iter().try_fold(0, add)?)?;
        }
        let blocks =
            specs.into_iter().map(|spec| PrivateBlock::in_pool(&self.device, spec, self.is_pinned));
        for block in blocks.collect::<Result<Vec<_>>>()? {
            let of_spec = self.private.entry(block.spec()).or_default();
            of_spec.num_allocated += 1;
            of_spec.left.push(block);
        }
        Ok(())
    }

    /// Takes a private block of exactly this spec. Each block is given once.
    pub fn get_private_block(&mut self, num_elements: usize, dtype: DType) -> Result<PrivateBlock> {
        let spec = BlockSpec::new(num_elements, dtype);
        let of_spec = self.private.get_mut(&spec).ok_or(Error::UnknownSpec { spec })?;
        of_spec.left.pop().ok_or(Error::SpecExhausted { spec, num_blocks: of_spec.num_allocated })
    }

    #[cold]
    fn pop_pending(&mut self) -> Result<PublicBlock> {
        self.reclaim();
        let (num_used, num_pending) = (self.public_used_count(), self.pending.len());
        self.free.pop().ok_or(Error::NoFreeBlocks { num_used, num_pending })
    }

    /// Refuses at once a total that can never fit, rather than filling the device to find out.
    fn check_fit(&self, spec: BlockSpec, requested_bytes: usize) -> Result<()> {
        let info =
            if self.is_pinned { Device::host().memory_info() } else { self.device.memory_info() };
        let cause = match info {
            Ok(info) if requested_bytes > info.total_bytes => infermem_device::Error::TooLarge {
                requested_bytes,
                capacity_bytes: info.total_bytes,
            },
            Ok(_) | Err(infermem_device::Error::Unsupported { .. }) => return Ok(()),
            Err(cause) => cause,
        };
        Err(Error::Device { spec, cause })
    }
}
