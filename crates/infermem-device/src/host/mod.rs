//! The back end for the CPU.
//!
//! `work` has what each operation does. An inline stream calls it at once, and needs no state. A
//! queued stream is a `Queue`, whose thread calls it for one job after another.

#![allow(unsafe_code)]

mod memory;
#[cfg(unix)]
mod pages;
mod queue;
mod streaming;
mod work;

use std::ptr;
use std::sync::Arc;

use self::queue::{HostEvent, Job, Queue};
use crate::backend::{
    AllocKind, AllocRequest, Backend, Op, RawEvent, RawStream, host_memory, run_host_task,
};
use crate::{
    ALIGNMENT_BYTES, Allocation, Device, DeviceKind, Error, MemoryInfo, MemoryType, Result,
    StreamMode,
};

/// The back end for the CPU and its memory.
///
/// Large allocations are anonymous mappings, which take no memory until they are touched and use
/// transparent huge pages on Linux. Pinned and managed memory are ordinary memory under their own
/// [`MemoryType`], since no other hardware needs them to be more.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HostBackend;

impl HostBackend {
    /// The back end, to pass to a wrapper or to [`Device::new`].
    pub fn new() -> Self {
        Self
    }
}

impl Device {
    /// A new device on the CPU.
    pub fn host() -> Self {
        Self::new(HostBackend::new())
    }
}

/// The handle of every inline stream and of its events, which are complete from the start.
const INLINE: usize = 0;

fn into_handle<T>(shared: Arc<T>) -> usize {
    Arc::into_raw(shared).expose_provenance()
}

/// # Safety
///
/// `handle` is `INLINE`, or came from `into_handle::<T>` and has not been released.
unsafe fn from_handle<T>(handle: usize) -> Option<Arc<T>> {
    let pointer = ptr::with_exposed_provenance::<T>(handle);
    // SAFETY: the handle owns a strong reference, so the `Arc` is live. The new `Arc` gets its own.
    (handle != INLINE).then(|| unsafe {
        Arc::increment_strong_count(pointer);
        Arc::from_raw(pointer)
    })
}

/// # Safety
///
/// As for `from_handle`, and the handle is never used again.
unsafe fn release_handle<T>(handle: usize) -> Option<Arc<T>> {
    // SAFETY: this takes over the strong reference that the handle owned.
    (handle != INLINE).then(|| unsafe { Arc::from_raw(ptr::with_exposed_provenance(handle)) })
}

// SAFETY: `memory` returns zeroed and aligned memory. Every operation goes through `work`, which
// holds the same claims as `with_views`. A job owns its buffers, and is dropped before it counts
// as done.
unsafe impl Backend for HostBackend {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Host
    }

    fn memory_info(&self) -> Result<MemoryInfo> {
        host_memory::read()
    }

    fn is_mappable(&self, memory_type: MemoryType) -> bool {
        matches!(memory_type, MemoryType::Host | MemoryType::HostPinned | MemoryType::HostManaged)
    }

    fn allocate(&self, request: &AllocRequest<'_>) -> Result<Allocation> {
        let (len_bytes, pitch_bytes) = match request.kind {
            #[cfg(unix)]
            AllocKind::Page { address } => {
                // SAFETY: a request for a page names one that is reserved and not mapped.
                unsafe { pages::map(address) }?;
                let plain =
                    Allocation::new(address, pages::PAGE_BYTES, MemoryType::Host, request.label);
                return Ok(Allocation { is_page: true, ..plain });
            }
            AllocKind::Pitched { width_bytes, .. } => {
                (request.padded_bytes()?, Some(width_bytes.next_multiple_of(ALIGNMENT_BYTES)))
            }
            _ => (request.size_bytes, None),
        };
        let (address, reserved_bytes) = memory::allocate(len_bytes)?;
        let memory_type = self.kind().memory_type(request.kind);
        let plain = Allocation::new(address, request.size_bytes, memory_type, request.label);
        Ok(Allocation { reserved_bytes, pitch_bytes, ..plain })
    }

    unsafe fn free(&self, allocation: &Allocation) {
        #[cfg(unix)]
        if allocation.is_page {
            // SAFETY: the page is mapped, and the caller is done with it.
            return unsafe { pages::unmap(allocation.address) };
        }
        // SAFETY: the caller passes the record as `allocate` made it, once.
        unsafe { memory::free(allocation.address, allocation.reserved_bytes) };
    }

    #[cfg(unix)]
    fn page_bytes(&self) -> Result<usize> {
        Ok(pages::PAGE_BYTES)
    }

    #[cfg(unix)]
    fn reserve(&self, len_bytes: usize) -> Result<usize> {
        pages::reserve(len_bytes)
    }

    #[cfg(unix)]
    unsafe fn unreserve(&self, address: usize, len_bytes: usize) {
        // SAFETY: the caller passes a reserved range for the last time.
        unsafe { memory::mapped::unmap(address, len_bytes) };
    }

    fn create_stream(&self, mode: StreamMode) -> Result<RawStream> {
        Ok(RawStream(match mode {
            StreamMode::Inline => INLINE,
            StreamMode::Queued => into_handle(Queue::start()?),
        }))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        // SAFETY: the caller passes a live stream for the last time.
        if let Some(queue) = unsafe { release_handle::<Queue>(stream.0) } {
            queue.close();
        }
    }

    unsafe fn submit(&self, stream: RawStream, op: Op<'_>) -> Result<()> {
        // SAFETY: the caller passes a live stream.
        let queue = unsafe { from_handle::<Queue>(stream.0) };
        let push = |queue: Arc<Queue>, job| {
            queue.push(job);
            Ok(())
        };
        match (queue, op) {
            (queue, Op::Download { src, dst }) => {
                queue.map_or(Ok(()), |queue| queue.synchronize())?;
                work::download(src, dst)
            }
            // SAFETY: the caller passes a live event.
            (queue, Op::Wait(event)) => match (queue, unsafe { from_handle::<HostEvent>(event.0) })
            {
                (_, None) => Ok(()),
                (None, Some(event)) => event.wait(),
                (Some(queue), Some(event)) => push(queue, Job::Wait(event)),
            },
            #[cfg(feature = "cuda")]
            (_, Op::Cuda(_)) => Err(Error::Unsupported { operation: "CUDA on this device" }),
            (None, Op::Upload { src, dst }) => work::upload(src, dst),
            (None, Op::Copy { src, dst, ranges }) => work::copy(src, dst, ranges),
            (None, Op::CopyPieces(pieces)) => work::copy_pieces(pieces.iter().copied()),
            (None, Op::Memset { dst, value }) => work::memset(dst, value),
            (None, Op::Call(task)) => run_host_task(task),
            (Some(queue), Op::Upload { src, dst }) => {
                push(queue, Job::Upload(stage(src)?, dst.clone()))
            }
            (Some(queue), Op::Copy { src, dst, ranges }) => push(
                queue,
                Job::Copy { src: src.clone(), dst: dst.clone(), ranges: ranges.collect() },
            ),
            (Some(queue), Op::CopyPieces(pieces)) => {
                let owned = pieces.iter().map(|one| (one.src.clone(), one.dst.clone(), one.range));
                push(queue, Job::CopyPieces(owned.collect()))
            }
            (Some(queue), Op::Memset { dst, value }) => {
                push(queue, Job::Memset(dst.clone(), value))
            }
            (Some(queue), Op::Call(task)) => push(queue, Job::Call(task)),
        }
    }

    unsafe fn synchronize(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller passes a live stream.
        unsafe { from_handle::<Queue>(stream.0) }.map_or(Ok(()), |queue| queue.synchronize())
    }

    unsafe fn record_event(&self, stream: RawStream) -> Result<RawEvent> {
        // SAFETY: the caller passes a live stream.
        let queue = unsafe { from_handle::<Queue>(stream.0) };
        Ok(RawEvent(queue.map_or(INLINE, |queue| into_handle(queue.record()))))
    }

    unsafe fn poll_event(&self, event: RawEvent, block: bool) -> Result<bool> {
        // SAFETY: the caller passes a live event.
        match unsafe { from_handle::<HostEvent>(event.0) } {
            None => Ok(true),
            Some(event) if block => event.wait().map(|()| true),
            Some(event) => event.is_complete(),
        }
    }

    unsafe fn destroy_event(&self, event: RawEvent) {
        // SAFETY: the caller passes a live event for the last time.
        drop(unsafe { release_handle::<HostEvent>(event.0) });
    }
}

/// Copies the bytes of a queued upload, which its caller may reuse at once.
fn stage(bytes: &[u8]) -> Result<Vec<u8>, Error> {
    let mut staged = Vec::new();
    staged.try_reserve_exact(bytes.len()).map_err(|_| host_memory::out_of_memory(bytes.len()))?;
    staged.extend_from_slice(bytes);
    Ok(staged)
}
