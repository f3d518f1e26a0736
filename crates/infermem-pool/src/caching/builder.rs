//! The allocator's settings.

use std::sync::{Arc, Mutex};

use infermem_device::Device;

use super::checker::Checker;
use super::heap::Heap;
use super::state::State;
use super::{CachingAllocator, Result};

/// The settings of a [`CachingAllocator`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CachingAllocatorBuilder {
    device: Device,
    limit_bytes: usize,
    segment_bytes: Option<usize>,
    is_checking: bool,
}

impl CachingAllocatorBuilder {
    pub(super) fn new(device: &Device) -> Self {
        let device = device.clone();
        Self { device, limit_bytes: usize::MAX, segment_bytes: None, is_checking: false }
    }

    /// The most that it may take from the device, cache and arenas included. Only whole pages count.
    pub fn limit_bytes(self, limit_bytes: usize) -> Self {
        Self { limit_bytes, ..self }
    }

    /// Grows by separate allocations of this size, even if the device has virtual memory. One that
    /// has none gets segments of 32 MiB by default. A segment is exactly as large as its first
    /// buffer if that is larger, or if memory is short.
    pub fn segment_bytes(self, segment_bytes: usize) -> Self {
        Self { segment_bytes: Some(segment_bytes), ..self }
    }

    /// Puts canaries around each buffer, and fills new and freed memory with
    /// [`POISON`](super::POISON), for [`CachingAllocator::check`]. This is slow, and even the same
    /// stream reuses a range only once its work is done.
    pub fn checking(self, is_checking: bool) -> Self {
        Self { is_checking, ..self }
    }

    /// Makes the allocator, which takes addresses and no memory.
    pub fn build(self) -> Result<CachingAllocator> {
        let heap = Heap::new(&self.device, self.limit_bytes, self.segment_bytes)?;
        let checker = self.is_checking.then(|| Checker::new(&self.device)).transpose()?;
        let state = Arc::new(Mutex::new(State::new(heap, checker)));
        Ok(CachingAllocator { device: self.device, state })
    }
}
