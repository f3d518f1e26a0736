//! Pinned chunks that queued uploads pass through, so that their source can be reused at once.
//!
//! Each stream has a ring of chunks. Uploads fill the newest, and a chunk is reused once the last
//! operation that reads it is done.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use super::context::Context;
use super::driver::{self, Driver, call, code_of};
use super::memory::{allocate_pinned, free_pinned};
use super::stream::{GpuStream, Queue};
use crate::backend::{deferred, host_memory};
use crate::{ALIGNMENT_BYTES, Result};

pub(super) const CHUNK_BYTES: usize = 1 << 20;
/// With this many in flight, an upload waits for the oldest.
const MAX_CHUNKS: usize = 8;

struct Chunk {
    context: Arc<Context>,
    address: usize,
    used_bytes: usize,
    /// The latest operation that reads it.
    number: u64,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        free_pinned(&self.context, self.address);
    }
}

/// The oldest chunk first.
#[derive(Default)]
pub(super) struct Staging(VecDeque<Chunk>);

impl GpuStream {
    /// Queues `src` piece by piece, each as an operation, of which the first is `queue.last + 1`.
    ///
    /// # Safety
    ///
    /// The context is current, and `dst` has room for `src` until they are all done.
    pub(super) unsafe fn upload_staged(
        &self,
        driver: &Driver,
        queue: &mut Queue,
        src: &[u8],
        dst: usize,
    ) -> Result<()> {
        for (index, piece) in src.chunks(CHUNK_BYTES).enumerate() {
            let (from, to) = (self.stage(driver, queue, piece)?, dst + index * CHUNK_BYTES);
            queue.last += 1;
            // SAFETY: the caller vouches for `dst`, and the chunk is not reused until this copy is
            // done.
            unsafe {
                call!(driver, cuMemcpyAsync(to as u64, from as u64, piece.len(), self.handle))
            }?;
        }
        Ok(())
    }

    /// Copies at most a chunk of bytes to pinned memory, and gives their address. They stay there
    /// until the operation `queue.last + 1` is done.
    pub(super) fn stage(&self, driver: &Driver, queue: &mut Queue, bytes: &[u8]) -> Result<usize> {
        assert!(bytes.len() <= CHUNK_BYTES);
        let mut chunk = self.take_chunk(driver, queue, bytes.len())?;
        let address = chunk.address + chunk.used_bytes;
        chunk.number = queue.last + 1;
        chunk.used_bytes += bytes.len().next_multiple_of(ALIGNMENT_BYTES);
        queue.staging.0.push_back(chunk);
        // SAFETY: the chunk has room, and no queued work reads this part of it.
        unsafe {
            ptr::with_exposed_provenance_mut::<u8>(address)
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        Ok(address)
    }

    /// Allocates the first chunk before a host function is queued. Doing so afterwards could
    /// deadlock: pinning memory may wait for the function, which may wait for the uploading thread.
    pub(super) fn prime_staging(&self, driver: &Driver, queue: &mut Queue) -> Result<()> {
        if queue.staging.0.is_empty() && deferred::may_block() {
            queue.staging.0.push_back(self.new_chunk(driver)?);
        }
        Ok(())
    }

    /// Takes a chunk with room for `len_bytes` off the list. The caller must put it back.
    fn take_chunk(&self, driver: &Driver, queue: &mut Queue, len_bytes: usize) -> Result<Chunk> {
        let is_idle = |chunk: &mut Chunk| self.progress.has_done(chunk.number);
        let emptied = |mut chunk: Chunk| {
            chunk.used_bytes = 0;
            chunk
        };
        let chunks = &mut queue.staging.0;
        let has_room = |chunk: &mut Chunk| chunk.used_bytes + len_bytes <= CHUNK_BYTES;
        if let Some(chunk) =
            chunks.pop_back_if(is_idle).map(emptied).or_else(|| chunks.pop_back_if(has_room))
        {
            return Ok(chunk);
        }
        if chunks.is_empty() {
            return self.new_chunk(driver);
        }
        self.record_marker(queue)?;
        self.poll()?;
        let chunks = &mut queue.staging.0;
        // Where waiting might never end, the list grows instead, and is cut back here later.
        if chunks.len() >= MAX_CHUNKS && deferred::may_block() {
            self.wait_for_marker(chunks[chunks.len() - MAX_CHUNKS].number)?;
            while chunks.len() > MAX_CHUNKS && chunks.pop_front_if(is_idle).is_some() {}
        }
        if let Some(chunk) = chunks.pop_front_if(is_idle) {
            return Ok(emptied(chunk));
        }
        self.new_chunk(driver)
    }

    fn new_chunk(&self, driver: &Driver) -> Result<Chunk> {
        let address =
            allocate_pinned(driver, CHUNK_BYTES).map_err(|error| match code_of(&error) {
                Some(driver::OUT_OF_MEMORY) => host_memory::out_of_memory(CHUNK_BYTES),
                _ => error,
            })?;
        Ok(Chunk { context: Arc::clone(&self.context), address, used_bytes: 0, number: 0 })
    }
}

/// How many operations an upload takes.
pub(super) fn num_pieces(len_bytes: usize) -> u64 {
    len_bytes.div_ceil(CHUNK_BYTES) as u64
}
